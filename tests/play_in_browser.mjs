// Takes the discounting task as a participant would, for test_browser.py, and prints what was on the screen.
// Usage: node play_in_browser.mjs BROWSER URL FOLDER ANSWERS, where each answer is 0 (today), 1 (later) or - (none).

import { createRequire } from "node:module";

const { chromium } = createRequire(new URL("../examples/browser/", import.meta.url))("playwright-core");
const [executablePath, url, folder, answers] = process.argv.slice(2);

const browser = await chromium.launch({
  executablePath,
  args: ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"],
});
try {
  const page = await browser.newPage({ viewport: { width: 900, height: 560 } });
  const report = { offers: [], errors: [], requests: [] };
  page.on("pageerror", (error) => report.errors.push(error.message));
  page.on("request", (request) => report.requests.push(request.url()));
  await page.clock.install();
  await page.goto(url);
  await page.getByRole("button", { name: "Start" }).click();

  for (const [index, answer] of [...answers].entries()) {
    const heading = page.getByText(`Question ${index + 1}`, { exact: true });
    await heading.waitFor();
    const offers = [/today/, /100 in/].map((name) => page.getByRole("button", { name }));
    report.offers.push(await Promise.all(offers.map((offer) => offer.textContent())));
    if (index === 1) await page.screenshot({ path: `${folder}/question.png` });
    await (answer === "-" ? page.clock.fastForward(60_000) : offers[answer].click());
  }

  const download = page.waitForEvent("download");
  await page.getByRole("button", { name: "Download answers" }).click();
  await (await download).saveAs(`${folder}/answers.csv`);

  // The page's buttons cannot give a bad response, so this calls its `Experiment` directly.
  report.refusals = await page.evaluate(async () => {
    const experiment = await (await import("./experiment.js")).Experiment.open("policy.onnx");
    const first = experiment.propose();
    const trials = [[2], [0.5], [NaN], [1, 1], [], [null], [""]].map((outcome) => [first, outcome]);
    const refusals = [];
    for (const trial of [...trials, [[NaN, 1], [1]], [[Infinity, 1], null]]) {
      const refused = await experiment.record(...trial).then(() => false, () => true);
      refusals.push(refused && String(experiment.propose()) === String(first));
    }
    return refusals;
  });
  console.log(JSON.stringify(report));
} finally {
  await browser.close();
}

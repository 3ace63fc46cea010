// Delay discounting: an amount today, or 100 later? The policy chooses each question from the answers so far.

import { Experiment } from "./experiment.js";

const CURRENCY = "£";
const SECONDS_TO_ANSWER = 20;
const COLUMNS = ["trial", "proposed_now", "proposed_delay", "now", "delay", "y", "missed", "rt"];

const experiment = await Experiment.open("policy.onnx").catch((error) => {
  document.body.textContent = `Cannot load policy.onnx. Run make_policy.py first. (${error.message})`;
  throw error;
});
document.body.replaceChildren();

const jsPsych = initJsPsych();
const fileName = `discounting-${jsPsych.randomization.randomID(8)}.csv`;
const answers = () => jsPsych.data.get().filter({ task: "choice" });
let question;
let unsaved = false;

// People read whole pounds, and whole days or years. The policy is told these rounded values.
function nextQuestion() {
  const [proposedNow, proposedDelay] = experiment.propose();
  const [unit, days] = proposedDelay > 730 ? ["year", 365] : ["day", 1];
  const count = Math.max(1, Math.round(proposedDelay / days));
  const now = Math.min(99, Math.max(1, Math.round(proposedNow)));
  const offers = [
    { y: 0, label: `<strong>${CURRENCY}${now}</strong> today` },
    { y: 1, label: `<strong>${CURRENCY}100</strong> in ${count} ${unit}${count === 1 ? "" : "s"}` },
  ];
  return {
    offers: jsPsych.randomization.shuffle(offers),
    row: { trial: answers().count() + 1, proposed_now: proposedNow, proposed_delay: proposedDelay, now, delay: count * days },
  };
}

const welcome = {
  type: jsPsychHtmlButtonResponse,
  stimulus: `<h1>Now or later?</h1>
    <p>Each question offers some money today, or ${CURRENCY}100 after a wait. Choose the one you would rather have.</p>
    <p>The money is imaginary, and there are no right answers. You have ${SECONDS_TO_ANSWER} seconds for each.</p>`,
  choices: ["Start"],
};

const choice = {
  type: jsPsychHtmlButtonResponse,
  stimulus: () => `<p>Question ${question.row.trial}</p><h2>Which would you rather have?</h2>`,
  choices: () => question.offers.map((offer) => offer.label),
  button_html: (label) => `<button class="jspsych-btn offer">${label}</button>`,
  trial_duration: 1000 * SECONDS_TO_ANSWER,
  post_trial_gap: 400,
  on_finish: async (data) => {
    const missed = data.response === null;
    const y = missed ? "" : question.offers[data.response].y;
    Object.assign(data, question.row, { task: "choice", y, missed: Number(missed), rt: data.rt ?? "" });
    unsaved = true;
    await experiment.record([data.now, data.delay], missed ? null : [y]);
  },
};

const questions = {
  timeline: [{ timeline: [choice], on_timeline_start: () => (question = nextQuestion()) }],
  loop_function: () => !experiment.done,
};

// This screen repeats, so a download that was cancelled can be made again.
const download = {
  timeline: [
    {
      type: jsPsychHtmlButtonResponse,
      stimulus: "<h1>Thank you</h1><p>Download your answers, and give the file to the experimenter.</p>",
      choices: ["Download answers"],
      on_finish: () => {
        answers().filterColumns(COLUMNS).localSave("csv", fileName);
        unsaved = false;
      },
    },
  ],
  loop_function: () => true,
};

addEventListener("beforeunload", (event) => unsaved && event.preventDefault());
await jsPsych.run([welcome, questions, download]);

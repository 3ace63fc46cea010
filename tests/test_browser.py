import csv
import functools
import http.server
import json
import runpy
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

import pyro_dad as dad

PAGE = Path(__file__).parents[1] / "examples" / "browser"
BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
ANSWERS = "1001-1101000110-0110"

pytestmark = [
    pytest.mark.filterwarnings("ignore::pyro_dad.DesignWarning"),  # five steps make a poor policy
    pytest.mark.skipif(not BROWSER, reason="the browser test needs Chromium on PATH"),
    pytest.mark.skipif(
        not (shutil.which("node") and (PAGE / "node_modules").is_dir()),
        reason="the browser test needs Node.js and npm, and `npm ci` in examples/browser (`make test` runs that)",
    ),
]


@pytest.fixture(scope="module")
def visit(tmp_path_factory):
    """One participant's pass through a copy of the page, with a briefly trained policy."""
    folder = tmp_path_factory.mktemp("browser")
    for name in ("index.html", "task.js", "experiment.js", "node_modules"):
        (folder / name).symlink_to(PAGE / name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["make_policy.py", "--steps", "5", "--folder", str(folder)])
        runpy.run_path(str(PAGE / "make_policy.py"))

    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        command = ["node", Path(__file__).with_name("play_in_browser.mjs"), BROWSER, url, folder, ANSWERS]
        try:
            played = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=300)
        finally:
            server.shutdown()
    assert played.returncode == 0, played.stderr
    with open(folder / "answers.csv", newline="", encoding="utf-8") as file:
        return SimpleNamespace(folder=folder, url=url, rows=list(csv.DictReader(file)), **json.loads(played.stdout))


def test_the_page_gives_pythons_designs_after_rounded_and_missed_trials(visit):
    run = dad.Run(dad.load(visit.folder / "policy.safetensors"))
    for row, answer in zip(visit.rows, ANSWERS, strict=True):
        proposed = {name: float(row[f"proposed_{name}"]) for name in ("now", "delay")}
        assert proposed == pytest.approx(run.propose(), rel=1e-4)
        shown = {name: int(row[name]) for name in proposed}
        run.skip(shown) if answer == "-" else run.record({"y": int(answer)}, shown)
    assert run.done and run.t == 20


def test_the_download_holds_what_the_participant_saw_and_did(visit):
    history = dad.read_trials(visit.folder / "answers.csv", dad.models.discounting())
    assert history.missed.tolist() == [answer == "-" for answer in ANSWERS]
    assert history.answered().outcomes["y"].tolist() == [int(answer) for answer in ANSWERS if answer != "-"]
    for (today, later), now, delay in zip(visit.offers, history.designs["now"], history.designs["delay"], strict=True):
        count, unit = later.removeprefix("£100 in ").split()
        assert today == f"£{now:.0f} today" and int(count) * (365 if unit.startswith("year") else 1) == delay


def test_the_browser_refuses_bad_trials_and_changes_nothing(visit):
    assert visit.refusals == [True] * 9


def test_the_page_has_no_errors_and_asks_only_its_own_server(visit):
    assert visit.errors == []
    assert visit.requests and all(url.removeprefix("blob:").startswith(visit.url) for url in visit.requests)

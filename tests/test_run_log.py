import csv
import os
import random
import signal
import time
import warnings

import pyro
import pyro.distributions as dist
import pytest
from lab import T, answer, discounting, line, policy, random_policy, same, task, traced

import pyro_dad as dad

either = pytest.mark.parametrize("make", [policy, random_policy])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "p01.csv"


def rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_each_trial_is_one_row_with_the_shown_design_unrounded(path):
    run = dad.Run(policy(task), log=path)
    proposed = run.propose()
    run.record({"choice": True, "time": 0.1 + 0.2}, shown={"place": [[1 / 3, -2.0]]})
    assert list(rows(path)[0].items())[:10] == [
        ("trial", "1"),
        ("proposed_level", str(proposed["level"])),
        ("proposed_place[0][0]", repr(proposed["place"][0][0])),
        ("proposed_place[0][1]", repr(proposed["place"][0][1])),
        ("level", str(proposed["level"])),
        ("place[0][0]", repr(1 / 3)),
        ("place[0][1]", "-2.0"),
        ("choice", "1"),
        ("time", repr(0.1 + 0.2)),
        ("missed", "0"),
    ]
    run.skip()
    assert [rows(path)[1][name] for name in ("trial", "choice", "time", "missed")] == ["2", "", "", "1"]
    assert same(dad.read_trials(path, traced(task)), run.history)
    run.to_csv(path.with_name("copy.csv"))
    assert path.with_name("copy.csv").read_bytes() == path.read_bytes()


def test_an_existing_file_is_never_overwritten(path):
    path.write_text("precious")
    with pytest.raises(FileExistsError, match="resume=True"):
        dad.Run(policy(line), log=path)
    with pytest.raises(FileExistsError):
        dad.Run(policy(line)).to_csv(path)
    with pytest.raises(ValueError, match="not a log"):
        dad.Run(policy(line), log=path, resume=True)
    assert path.read_text() == "precious"


@pytest.mark.parametrize("answers", [(), (1.0, None)])
def test_another_policys_log_is_refused_but_a_reloaded_policy_is_the_same(path, answers):
    run = dad.Run(policy(line), log=path)
    answer(run, *answers)
    text = path.read_bytes()
    for other in (policy(line, seed=1), random_policy(line), policy(discounting)):
        with pytest.raises(ValueError, match="policy"):
            dad.Run(other, log=path, resume=True)
    assert path.read_bytes() == text
    policy(line).save(path.with_name("policy.safetensors"))
    assert dad.Run(dad.load(path.with_name("policy.safetensors")), log=path, resume=True).propose() == run.propose()


@either
def test_a_resumed_run_has_the_same_next_design_from_the_first_on(make, path):
    run = dad.Run(make(discounting), log=path, resume=True)
    for y in (1, None, 0):
        resumed = dad.Run(make(discounting), log=path, resume=True)
        assert resumed.propose() == run.propose() and same(resumed.history, run.history)
        answer(run, y)


@pytest.mark.filterwarnings("ignore:.*half-written")
def test_a_log_cut_at_any_byte_resumes_with_its_whole_rows(path):
    designs = answer(dad.Run(policy(line), log=path), 1.25, None, -0.5)
    whole = path.read_bytes()
    for size in range(len(whole) - 1):
        path.write_bytes(whole[:size] + b"\0" * (size % 3))
        run = dad.Run(policy(line), log=path, resume=True)
        kept = max(0, whole[: size + 1].count(b"\n") - 1)
        assert run.t == kept and answer(run, *(1.25, None, -0.5)[kept:]) == designs[kept:]
        assert path.read_bytes() == whole


def test_a_half_written_row_is_reported_and_never_read_as_a_trial(path):
    answer(dad.Run(policy(line), log=path), 1.25, 0.123456)
    path.write_bytes(path.read_bytes().partition(b"0.123456")[0] + b"0.12")
    with pytest.warns(dad.DesignWarning, match="half-written"):
        assert dad.read_trials(path, traced(line)).outcomes["y"].tolist() == [1.25]
    with pytest.warns(dad.DesignWarning, match="half-written"):
        assert dad.Run(policy(line), log=path, resume=True).t == 1


def act(run, number):
    """The child's action with this number. Each response is its own action's number, so a log shows how far it got."""
    run.undo() if number % 5 == 3 else run.record({"y": number})


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*half-written", "ignore:.*fork")
def test_fifty_kills_lose_no_recorded_trial(tmp_path):
    policies, chance = [policy(line), random_policy(line)], random.Random(0)
    dad.Run(policies[0])
    progress = []
    for attempt in range(50):
        settings = {"policy": policies[attempt % 2], "max_trials": 10_000, "seed": attempt}
        path, (reader, writer) = tmp_path / f"{attempt}.csv", os.pipe()
        if not (child := os.fork()):
            try:
                os.write(writer, b".")
                run = dad.Run(log=path, **settings)
                for number in range(10_000):
                    act(run, number)
                    os.write(writer, b".")
            finally:
                os._exit(1)
        os.close(writer)
        with open(reader, "rb") as pipe:
            heard = pipe.read(1 + chance.randrange(12))
            time.sleep(chance.uniform(0, 0.004))
            os.kill(child, signal.SIGKILL)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
            finished = len(heard + pipe.read()) - 1
        resumed, reference = dad.Run(log=path, resume=True, **settings), dad.Run(**settings)
        for number in range(finished):
            act(reference, number)
        if resumed.t != reference.t:  # the action in progress had reached the file
            act(reference, finished)
        assert same(resumed.history, reference.history) and resumed.propose() == reference.propose()
        progress.append(finished)
    assert len(set(progress)) > 5


@pytest.mark.parametrize("answers", [(), (1.0, 2.0)])
def test_a_failed_write_changes_nothing(path, answers):
    resource = pytest.importorskip("resource")
    run = dad.Run(policy(line), log=path)
    answer(run, *answers)
    text, design, limits = path.read_bytes(), run.propose(), resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(text) + 10, limits[1]))  # as a disk that fills in mid-row
        with pytest.raises(OSError):
            run.record({"y": 3.0})
        if answers:
            resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))
            with pytest.raises(OSError):
                run.undo()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (path.read_bytes(), run.propose(), run.t) == (text, design, len(answers))
    assert os.listdir(path.parent) == [path.name]
    answer(run, 3.0)
    assert rows(path)[-1]["y"] == "3.0"


def test_two_runs_cannot_both_write_one_log(path):
    first = dad.Run(policy(line), log=path)
    answer(first, 1.0)
    answer(dad.Run(policy(line), log=path, resume=True), 2.0)
    for call in (first.skip, first.undo):
        with pytest.raises(OSError, match="has changed"):
            call()
    assert [row["y"] for row in rows(path)] == ["1.0", "2.0"]


@either
def test_a_log_saved_again_by_a_spreadsheet_is_continued(make, path):
    run = dad.Run(make(line), log=path)
    answer(run, 1.0, None, 2.0)
    saved = b"\xef\xbb\xbf" + path.read_bytes().replace(b".0,", b",").replace(b"\n", b"\r\n").rstrip()
    path.write_bytes(saved)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        resumed = dad.Run(make(line), log=path, resume=True)
    assert answer(resumed, 3.0) == [run.propose()]
    assert path.read_bytes().startswith(saved) and same(dad.read_trials(path, traced(line)), resumed.history)


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace(",", ";").replace(".", ",").rstrip(),
        lambda text: text.replace("\n", ",note\n"),
        lambda text: text.replace("\n2,", "\n7,"),
        lambda text: text.replace(",2.0,", ",two,"),
        lambda text: text.replace(",2.0,", ",inf,"),
        lambda text: text + "the participant sneezed",
    ],
)
def test_a_log_that_cannot_be_continued_is_left_as_it_is(path, change):
    answer(dad.Run(policy(line), log=path), 1.0, 2.0)
    path.write_text(text := change(path.read_text()))
    with pytest.raises(ValueError):
        dad.Run(policy(line), log=path, resume=True)
    assert path.read_text() == text


def test_sites_keep_their_names_and_formulas_stay_text(path):
    @dad.experiment(design=["trial", '=SUM(1,"2")'], outcome=["Missed", "proposed_trial", "policy"])
    def model():
        shift = pyro.sample("shift", dist.Normal(0.0, 1.0))
        total = sum(pyro.sample(name, dist.Normal(0.0, 1.0)) for name in model.design)
        for name in model.outcome:
            pyro.sample(name, dist.Normal(shift + total, 1.0))

    own = dad.Policy(model, T)
    run = dad.Run(own, log=path)
    run.record({"Missed": 1.0, "proposed_trial": 2.0, "policy": 3.0}, shown={"trial": 4.0})
    (row,) = rows(path)
    assert len(row) == 12 and not any(name.startswith("=") for name in row) and '\'=SUM(1,"2")' in row
    assert (row["trial"], row["trial_"], row["Missed"], row["missed_"]) == ("4.0", "1", "1.0", "0")
    assert same(dad.read_trials(path, model), run.history)
    assert same(dad.Run(own, log=path, resume=True).history, run.history)

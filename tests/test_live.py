import copy
import math
import threading

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from lab import T, answer, counting, discounting, line, location, policy, random_policy, same, task, traced

import pyro_dad as dad
from pyro_dad.preparation import prepare

either = pytest.mark.parametrize("make", [policy, random_policy])


def samples(model, run):
    return dad.posterior(traced(model), run.history, seed=0).samples


def test_the_shown_design_drives_later_proposals_and_the_posterior():
    run, plain = dad.Run(policy(line)), dad.Run(policy(line))
    run.record({"y": 1.0}, shown={"x": 1.23456789})
    plain.record({"y": 1.0})
    history = dad.History({"x": [1.23456789]}, {"y": [1.0]})
    assert run.history.designs["x"].equal(history.designs["x"])
    assert run.propose()["x"] == policy(line)(history)["x"].item() != plain.propose()["x"]
    assert samples(line, run)["slope"].mean() == pytest.approx(4 * 1.23456789 / (1 + 4 * 1.23456789**2), abs=0.03)


def test_shown_may_name_some_sites_and_lie_outside_the_design_space():
    run = dad.Run(policy(discounting))
    proposed = run.propose()
    run.record({"y": 1}, shown={"now": 250})
    assert {name: value.item() for name, value in run.history.designs.items()} == {**proposed, "now": 250}
    assert 0 <= run.propose()["now"] <= 100


def test_a_missed_trial_counts_but_leaves_the_posterior_alone():
    run = dad.Run(policy(line))
    answer(run, 0.7)
    before = samples(line, run)
    run.skip(shown={"x": 2})
    assert run.t == 2 and run.history.missed.tolist() == [False, True] and run.history.designs["x"][1] == 2
    assert samples(line, run)["slope"].equal(before["slope"])


@either
def test_undo_restores_the_proposal_and_the_posterior(make):
    run = dad.Run(make(line))
    with pytest.raises(ValueError, match="nothing to undo"):
        run.undo()
    answer(run, 0.3)
    history, before = run.history, samples(line, run)
    designs = answer(run, 1.0, None, -2.0)
    for _ in designs:
        run.undo()
    assert same(run.history, history) and samples(line, run)["slope"].equal(before["slope"])
    assert answer(run, 1.0, None, -2.0) == designs


@either
@pytest.mark.parametrize("bad", [2, 0.5, -1, 1 + 1e-12, math.nan, math.inf, 10**400, [1], [0, 1], "1", None, 1j])
def test_a_bad_response_is_refused_and_changes_nothing(make, bad, tmp_path):
    run = dad.Run(make(discounting), log=tmp_path / "log.csv")
    answer(run, 1)
    design, history, text = run.propose(), run.history, (tmp_path / "log.csv").read_bytes()
    with pytest.raises(ValueError, match=r"'y'.*0 or 1"):
        run.record({"y": bad})
    assert run.propose() == design and same(run.history, history) and (tmp_path / "log.csv").read_bytes() == text


@pytest.mark.parametrize(
    ("outcomes", "shown", "message"),
    [
        ({"choice": 1}, None, "keys"),
        ({"choice": 1, "time": 1, "other": 1}, None, "keys"),
        (1, None, "keys"),
        ({"choice": 1, "time": -1.0}, None, "'time'.*from 0"),
        ({"choice": 1, "time": 1e60}, None, "'time'"),
        ({"choice": 1, "time": 1}, {"level": 3}, "'level'.*from 0 up to 2"),
        ({"choice": 1, "time": 1}, {"level": 0.5}, "'level'.*from 0 up to 2"),
        ({"choice": 1, "time": 1}, {"place": [0, 0]}, r"'place'.*shape \(1, 2\)"),
        ({"choice": 1, "time": 1}, {"place": [[0, 1e60]]}, "'place'.*finite"),
        ({"choice": 1, "time": 1}, {"Level": 1}, "keys"),
    ],
)
def test_bad_names_shapes_and_designs_are_refused(outcomes, shown, message):
    run = dad.Run(policy(task))
    with pytest.raises(ValueError, match=message):
        run.record(outcomes, shown)
    assert run.t == 0


def test_a_support_that_moves_with_the_design_is_checked():
    run = dad.Run(policy(counting))
    with pytest.raises(ValueError, match="'count'"):
        run.record({"count": 6}, shown={"size": 5})
    run.record({"count": 5}, shown={"size": 5})
    assert run.t == 1


def test_values_may_be_booleans_arrays_or_tensors_and_proposals_are_plain():
    run = dad.Run(policy(task))
    design = run.propose()
    assert type(design["level"]) is int and [type(v) for v in design["place"][0]] == [float, float]
    run.record({"choice": True, "time": np.float32(2)}, {"level": torch.tensor(1), "place": np.ones((1, 2))})
    assert run.history.designs["level"].dtype == torch.int64 and run.history.outcomes["choice"].tolist() == [1]


@either
def test_asking_twice_gives_one_design_and_uses_no_trial(make):
    run = dad.Run(make(location))
    first = run.propose()
    kept = copy.deepcopy(first)
    first["xi"][0] = 99.0
    assert run.propose() == kept and run.t == 0


@pytest.mark.parametrize("model", [line, task, counting, discounting, location])
def test_the_recorded_step_agrees_with_the_policy_itself(model):
    assert prepare(policy(model)).step is not None
    trial, run = traced(model), dad.Run(policy(model))
    latents = trial.prior.sample(1)
    while not run.done:
        design = {name: torch.tensor(value) for name, value in run.propose().items()}
        torch.testing.assert_close(design, policy(model)(run.history))
        outcome = trial.draw_outcome(latents, trial.designs.pack(design, (1,)), trial.space.start(1).context)
        run.skip() if run.t == 2 else run.record(trial.outcomes.unpack(outcome[0]))


class Branching(dad.networks.DesignNetwork):
    def start(self, n):
        return torch.zeros(n, 1)

    def propose(self, state, t):
        return state + 0.1 * t.tolist()

    def update(self, state, x, y, t):
        return state + y / 10


class Growing(Branching):
    def propose(self, state, t):
        return state.sum(1, keepdim=True) / state.shape[1]

    def update(self, state, x, y, t):
        return torch.cat([state, y], 1)


@pytest.mark.parametrize("network", [Branching(), Growing(), dad.networks.SumPool()])
def test_other_networks_run_as_written(network):
    own = dad.Policy(traced(line), T, network)
    run = dad.Run(own)
    for y in (0.5, -1.0, 2.0):
        run.record({"y": y})
        assert run.propose()["x"] == pytest.approx(own(run.history)["x"].item(), abs=1e-6)


def test_training_on_does_not_change_a_run_in_progress():
    own = dad.Policy(traced(line), T)
    expected, run = answer(dad.Run(own), 1.0, None, 1.0, 1.0), dad.Run(own)
    with torch.no_grad():
        for weight in own.parameters():
            weight += 0.1
    assert answer(run, 1.0, None, 1.0, 1.0) == expected != answer(dad.Run(own), 1.0, None, 1.0, 1.0)


def test_extreme_histories_still_give_valid_designs():
    run = dad.Run(policy(line), max_trials=300)
    while not run.done:
        assert -2 <= run.propose()["x"] <= 2
        run.record({"y": (-1) ** run.t * 1e30}, shown={"x": 1e30} if run.t % 3 else None)


@either
def test_a_run_is_done_after_t_and_goes_on_only_when_asked(make):
    run = dad.Run(make(discounting))
    answer(run, 1, 0, None, 1, 1)
    assert not run.done and run.stop_reason is None
    answer(run, 0)
    assert run.done and run.stop_reason == "max_trials"
    for call in (run.propose, run.skip, lambda: run.record({"y": 1})):
        with pytest.raises(RuntimeError, match="extend"):
            call()
    run.extend(10)
    assert all(0 <= d["now"] <= 100 and d["delay"] > 0 for d in answer(run, *[1, 0] * 5))
    assert run.done and run.t == T + 10


@either
def test_the_trial_that_uses_up_the_designs_is_still_recorded(make):
    run = dad.Run(make(task))
    while not run.done:
        run.record({"choice": 1, "time": 0.5})
    assert run.history.designs["level"].sort().values.tolist() == [0, 0, 1, 1, 2, 2]
    run.extend()
    with pytest.raises(dad.ModelError, match="no allowed value"):
        run.propose()


@either
def test_interleaved_runs_match_runs_made_alone(make, tmp_path):
    answers = [(1, 0, None, 1, 1, 0), (0, 0, 1, None, 1, 1)]

    def runs(name):
        return [dad.Run(make(discounting), log=tmp_path / f"{name}{i}.csv", seed=i) for i in range(2)]

    for run, ys in zip(runs("alone"), answers):
        answer(run, *ys)
    mixed = runs("mixed")
    for pair in zip(*answers):
        for run, y in zip(mixed, pair):
            torch.rand(3)
            answer(run, y)
    threads = [threading.Thread(target=answer, args=(run, *ys)) for run, ys in zip(runs("threads"), answers)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    for i in range(2):
        assert len({(tmp_path / f"{name}{i}.csv").read_bytes() for name in ("alone", "mixed", "threads")}) == 1


def test_random_runs_differ_by_trial_and_by_run_and_spare_the_global_stream():
    designs = [d["x"] for _ in range(2) for d in answer(dad.Run(random_policy(line)), *[0.0] * T)]
    assert len(set(designs)) == 2 * T
    before = torch.get_rng_state()
    answer(dad.Run(random_policy(line), seed=1), 0.0, None)
    assert torch.get_rng_state().equal(before)


def test_a_baseline_with_its_own_posterior_resumes_exactly(tmp_path):
    greedy = dad.baselines.Greedy(traced(line), T)
    run = dad.Run(greedy, log=tmp_path / "log.csv")
    answer(run, 1.0, None, -0.5)
    assert dad.Run(greedy, log=tmp_path / "log.csv", resume=True).propose() == run.propose()


def test_a_run_starts_from_any_history(tmp_path):
    history = dad.History({"x": [0.5, -1.0, 2.0]}, {"y": [0.1, math.nan, 0.7]}, missed=[False, True, False])
    run = dad.Run(policy(line), log=tmp_path / "log.csv", history=history)
    assert run.t == 3 and same(run.history, history)
    assert run.propose()["x"] == pytest.approx(policy(line)(history)["x"].item())
    with pytest.raises(ValueError, match="nothing to undo"):
        run.undo()
    answer(run, 1.0)
    assert same(dad.Run(policy(line), log=tmp_path / "log.csv", history=history, resume=True).history, run.history)
    with pytest.raises(ValueError, match="does not start with"):
        dad.Run(policy(line), log=tmp_path / "log.csv", history=dad.History({"x": [1.0]}, {"y": [0.0]}), resume=True)


def test_bounds_that_follow_the_past_follow_the_shown_design():
    @dad.experiment(design="time", outcome="y")
    def ordered(past):
        rate = pyro.sample("rate", dist.Normal(0.0, 1.0))
        last = past.last("time", 0.0)
        pyro.sample("y", dist.Normal(rate * pyro.sample("time", dist.Uniform(last + 1, last + 2)), 1.0))

    run = dad.Run(dad.Policy(ordered, 3))
    run.record({"y": 0.0}, shown={"time": 7.0})
    assert 8 <= run.propose()["time"] <= 9
    run.skip(shown={"time": 20.0})
    assert 21 <= run.propose()["time"] <= 22


@pytest.mark.parametrize(
    ("width", "least", "trials", "reason"),
    [(0.75, 1, 5, "precision"), (5.0, 3, 3, "precision"), (0.1, 1, 6, "max_trials")],
)
def test_a_run_stops_on_precision_within_its_limits(width, least, trials, reason, tmp_path):
    # After t trials at x = 1 the 90% interval is 3.29 / sqrt(1 + 4t) wide: 0.798 at t = 4, and 0.718 at t = 5.
    settings = {"model": traced(line), "precision": {"slope": width}, "min_trials": least, "log": tmp_path / "log.csv"}
    run = dad.Run(policy(line), **settings)
    while not run.done:
        run.record({"y": 0.4}, shown={"x": 1.0})
    assert (run.t, run.stop_reason) == (trials, reason)
    assert f",{reason}," in (tmp_path / "log.csv").read_text().splitlines()[-1]
    assert dad.Run(policy(line), resume=True, **settings).stop_reason == reason
    run.undo()
    assert not run.done and reason not in (tmp_path / "log.csv").read_text()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"precision": {"slope": 1}}, "model="),
        ({"precision": {"slop": 1}, "model": line}, "slope"),
        ({"precision": {"slope": -1}, "model": line}, "width"),
        ({"precision": {"slope": 1}, "model": line, "level": 90}, "level"),
        ({"precision": {"theta": 1}, "model": location}, "sites"),
        ({"min_trials": 9}, "max_trials"),
        ({"history": dad.History({"x": [[1.0]]}, {"y": [[1.0]]})}, "batch"),
    ],
)
def test_bad_settings_are_refused_before_a_log_is_made(settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        dad.Run(policy(line), log=tmp_path / "log.csv", **settings)
    assert not list(tmp_path.iterdir())

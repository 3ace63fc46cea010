import gc
import math
import random
import subprocess
import sys
import warnings
from types import SimpleNamespace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from known import Affine, linear_gaussian, logistic
from pyro.infer import SVI

import pyro_dad as dad
from pyro_dad.advice import advise
from pyro_dad.budget import Budget
from pyro_dad.monitor import CheckTime, Monitor
from pyro_dad.tracing.trial import Trial

pytestmark = pytest.mark.filterwarnings("ignore::pyro_dad.DesignWarning")
EMPTY = dad.History({}, {})


def fit(model, T, steps, **options):
    return dad.fit(model, T, steps=steps, **{"seed": 0, "progress": False, **options})


def weights(policy):
    return torch.cat([weight.detach().flatten() for weight in policy.parameters()])


@pytest.fixture(scope="module")
def trial():
    return Trial(logistic, 3)


def test_a_seed_repeats_a_fit_and_the_process_is_left_as_it_was():
    slope = pyro.param("fitted_slope", torch.tensor(2.0))

    @dad.experiment(design="x", outcome="y")
    def model():
        theta, x = pyro.sample("theta", dist.Normal(0.0, 1.0)), pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(torch.tanh(pyro.param("fitted_slope") * (theta - x)), 0.3))

    def process():
        rngs = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
        settings = torch.distributions.Distribution._validate_args, torch.get_num_threads(), torch.get_default_dtype()
        return rngs, settings, list(pyro.get_param_store().keys()), float(torch.tensor(1e-30) * 1e-10)

    gc.collect()
    before = process()
    first, other, second = fit(model, 2, 8), fit(model, 2, 8, seed=1), fit(model, 2, 8)
    assert process() == before
    assert (slope.item(), slope.grad) == (2.0, None)
    assert weights(first).equal(weights(second))
    assert not weights(first).equal(weights(other))
    assert (first.gradient, first.curve[-1].step) == ("posterior-pathwise", 8)
    del pyro.get_param_store()["fitted_slope"]


def test_a_users_own_svi_loop_trains_with_a_scheduler(trial):
    policy = dad.Policy(trial, 3, Affine())
    optim = pyro.optim.ExponentialLR({"optimizer": torch.optim.Adam, "optim_args": {"lr": 0.1}, "gamma": 0.98})
    svi, losses = SVI(logistic, policy, optim, loss=dad.SequentialPCE(T=3)), []
    for _ in range(40):
        losses.append(svi.step())
        optim.step()
    assert np.mean(losses[-10:]) < losses[0] - 0.05
    del svi, policy, optim
    gc.collect()
    assert not [name for name in list(pyro.get_param_store().keys()) if "pyro_dad" in name]


def test_fit_drives_a_users_scheduler(trial):
    optim = pyro.optim.StepLR({"optimizer": torch.optim.Adam, "optim_args": {"lr": 0.01}, "step_size": 2, "gamma": 0.5})
    fit(trial, 3, 4, optim=optim, network=Affine())
    assert [scheduler.get_last_lr() for scheduler in optim.optim_objs.values()] == [[0.0025]]


def interrupt_at(monkeypatch, step):
    real, calls = SVI.step, iter(range(10**6))

    def interrupted(self):
        if next(calls) == step:
            raise KeyboardInterrupt
        return real(self)

    monkeypatch.setattr(SVI, "step", interrupted)


def test_ctrl_c_returns_the_policy_so_far(trial, monkeypatch):
    interrupt_at(monkeypatch, 5)
    policy = fit(trial, 3, 500)
    assert policy.curve[-1].step == 5
    assert policy(EMPTY)["x"].isfinite()


def test_a_checkpoint_carries_on_to_the_same_weights(trial, tmp_path, monkeypatch):
    path, small = tmp_path / "fit.safetensors", dad.networks.Recurrent(16)
    monkeypatch.setattr("pyro_dad.fitting.make_plan", lambda *a: dad.plan.make_plan(*a)._replace(checks=3))
    whole = fit(trial, 3, 30, network=small)
    interrupt_at(monkeypatch, 24)
    fit(trial, 3, 30, network=small, checkpoint=path)
    assert dad.load(path).curve[-1].step == 20
    resumed = fit(trial, 3, 30, network=small, checkpoint=path)
    assert weights(resumed).equal(weights(whole))
    assert [check.information for check in resumed.curve] == [check.information for check in whole.curve]

    @dad.experiment(design="x", outcome="y")
    def steeper():
        theta, x = pyro.sample("theta", dist.Normal(0.0, 1.0)), pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Bernoulli(logits=3 * (x - theta)))

    with pytest.raises(ValueError, match="another model"):
        fit(steeper, 3, 30, network=small, checkpoint=path)
    whole.save(path)
    with pytest.raises(FileExistsError):
        fit(trial, 3, 30, network=small, checkpoint=path)


def test_the_best_weights_outlive_worse_ones(trial):
    policy = dad.Policy(trial, 3, Affine())
    monitor, good = Monitor(trial, policy, CheckTime(0.1, 6.0)), weights(policy)
    first, _ = monitor.check()
    with torch.no_grad():
        policy.network.weights.fill_(5.0)
    assert monitor.check()[0] < first
    monitor.restore_best()
    assert weights(policy).equal(good)


def test_the_curve_passes_the_ceiling():
    policy = fit(linear_gaussian(2, 0.001), 3, 2)
    assert policy.curve[-1].information > 9


def test_a_check_with_little_time_left_stays_at_the_ceiling():
    trial = Trial(linear_gaussian(2, 0.001), 3)
    monitor = Monitor(trial, dad.Policy(trial, 3), CheckTime(0.1, 6.0))
    assert monitor.check(seconds_left=0.01)[0] == pytest.approx(math.log(2049), abs=0.2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        advise(monitor.policy, monitor)
    assert not [warning for warning in caught if "random" in str(warning.message)]  # both are at the ceiling
    assert monitor.check(seconds_left=100)[0] > math.log(2049)


def test_slow_checks_are_spaced_out_and_the_last_is_paid_for(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr("pyro_dad.budget.time", clock)
    now, checks = 0.0, 0
    budget = Budget(100, None)
    while budget.done < 1:
        with budget.stepping(lambda: 0):
            now += 1
        if budget.done == 1 or budget.allows_check():
            now, checks = now + 5, checks + 1
            budget.note_check(5)
    assert 2 <= checks <= 3 and 85 < now <= 95


def test_a_non_finite_step_is_skipped_and_persistent_ones_name_the_site():
    @dad.experiment(design="x", outcome="y")
    def kinked():
        theta, x = pyro.sample("theta", dist.Normal(0.0, 1.0)), pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(theta * (0 * x).sqrt() + theta, 1.0))

    policy = dad.Policy(kinked, 2)
    before, svi = weights(policy), SVI(kinked, policy, pyro.optim.Adam({}), dad.SequentialPCE(2))
    svi.step()
    assert weights(policy).equal(before)
    with pytest.raises(dad.ModelError, match="'y'"):
        fit(kinked, 2, 100)


def test_probabilities_of_exactly_zero_and_one_train():
    @dad.experiment(design="x", outcome="y")
    def certain():
        theta, x = pyro.sample("theta", dist.Normal(0.0, 1.0)), pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Bernoulli(torch.sigmoid(200 * (x - theta))))

    policy = fit(certain, 2, 40)
    assert policy.gradient == "stepwise"
    assert np.log(2) + 0.2 < policy.curve[-1].information < 2 * np.log(2) + 0.05


def test_looking_ahead_beats_greedy_where_greedy_must_lose():
    """Question 0 says little itself, but tells which of two other questions is worth asking."""

    @dad.experiment(design="question", outcome="y")
    def doors():
        door = pyro.sample("door", dist.Bernoulli(0.5))
        prize = pyro.sample("prize", dist.Categorical(torch.ones(8)))
        coins = pyro.sample("coins", dist.Categorical(torch.ones(3)).expand([2]).to_event(1))
        question = pyro.sample("question", dist.Categorical(torch.ones(5)))
        eye, blank = torch.eye(8), torch.ones(8) / 8
        behind = [torch.where(door == side, eye[prize], blank) for side in (0, 1)]
        pyro.sample("y", dist.Categorical(torch.stack([eye[door.long()], *behind, *eye[coins]])[question]))

    # Each coin gives log 3 = 1.10, more than any other first question, so greedy gains 2 log 3 = 2.20.
    # Asking for the door and then looking behind it gains log 2 + log 8 = 2.77.
    policy = fit(doors, 2, 200, network=dad.networks.Recurrent(32))
    estimate = dad.evaluate(doors, policy, rollouts=512, seed=0)
    assert estimate.lower - 4 * estimate.lower_se > 2 * np.log(3)
    assert policy(EMPTY)["question"] == 0


@pytest.mark.parametrize("kind", ["round", "moving support"])
def test_designs_with_no_pathwise_gradient_still_train(kind):
    @dad.experiment(design="x", outcome="y")
    def model():
        theta, x = pyro.sample("theta", dist.Normal(0.0, 1.0)), pyro.sample("x", dist.Uniform(0.0, 10.0))
        if kind == "round":
            pyro.sample("y", dist.Normal(theta * torch.exp(-((x.round() - 8) ** 2) / 8), 0.3))
        else:
            centre = theta * torch.exp(-((x - 8) ** 2) / 8)
            pyro.sample("y", dist.Uniform(centre - 0.5, centre + 0.5))

    with pytest.raises(dad.ModelError, match="cannot differentiate"):
        fit(model, 1, 1, gradient="pathwise")
    assert float(fit(model, 1, 100)(EMPTY)["x"]) == pytest.approx(8, abs=0.6)


@pytest.mark.parametrize(("scale", "shift"), [(1e6, 0.0), (1e-6, 0.0), (1.0, 1000.0)])
def test_units_do_not_change_the_fit(scale, shift):
    def model(scale, shift):
        @dad.experiment(design="x", outcome="y")
        def scaled():
            theta = pyro.sample("theta", dist.Normal(0.0, 1.0))
            x = (pyro.sample("x", dist.Normal(shift, scale)) - shift) / scale
            pyro.sample("y", dist.Normal(shift + scale * torch.tanh(3 * (theta - x)), 0.2 * scale))

        return scaled

    def score(model):
        return dad.evaluate(
            model, fit(model, 3, 25, network=Affine()), rollouts=1024, L=1024, bounds="contrastive", seed=0
        )

    plain, changed = score(model(1.0, 0.0)), score(model(scale, shift))
    assert changed.lower == pytest.approx(plain.lower, abs=plain.lower_se)


def test_advice_after_a_fit():
    def heard(model, T, steps):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fit(model, T, steps)
        return " ".join(str(warning.message) for warning in caught if warning.category is dad.DesignWarning)

    @dad.experiment(design="x", outcome="y")
    def deaf():
        theta, _ = pyro.sample("theta", dist.Normal(0.0, 1.0)), pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(theta, 1.0))

    linear = heard(linear_gaussian(1, 1.0), 2, 100)
    assert "sticks at a bound of design 'x'" in linear
    assert "ignores outcomes" in linear
    assert "no better than random" in heard(deaf, 2, 3)
    assert heard(logistic, 3, 60) == ""


@pytest.mark.parametrize(
    "options",
    [{"T": 0}, {"T": 2.5}, {"T": 10**9}, {"seconds": -1}, {"steps": 0}, {"device": "meta"}, {"seed": "a"}],
    ids=str,
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        dad.fit(logistic, **{"T": 2, **options})


def test_a_step_too_large_for_memory_is_refused(trial):
    with pytest.raises(ValueError, match="GB of memory"):
        dad.SequentialPCE(3, batch=10**6, L=10**6).loss(trial, dad.Policy(trial, 3))


def test_two_processes_end_with_the_same_weights_from_different_rollouts(tmp_path):
    script = tmp_path / "both.py"
    script.write_text(
        "import os, sys, torch, pyro_dad as dad\n"
        "from pyro_dad.methods.rollout import Roller\n"
        "seen, call = [], Roller.__call__\n"
        "Roller.__call__ = lambda self, u: seen.append((u, self.policy.network.clock.data.clone())) or call(self, u)\n"
        "model = dad.models.location_finding(1, 1)\n"
        "policy = dad.fit(model, 2, steps=6, seed=0)\n"
        "lower = dad.evaluate(model, policy, rollouts=128).lower\n"
        "torch.save((seen[-1], policy.state_dict(), lower), f'{sys.argv[1]}/{os.environ[\"RANK\"]}.pt')\n"
    )
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    subprocess.run(
        [*launch, "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", script, tmp_path], check=True, timeout=300
    )
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert not first[0][0].equal(second[0][0])
    assert first[0][1].equal(second[0][1]), "the weights must stay in step during training"
    assert all(value.equal(second[1][name]) for name, value in first[1].items())
    assert first[2] == second[2]


def test_a_checkpoint_keeps_its_network_under_a_larger_budget(trial, tmp_path, monkeypatch):
    path = tmp_path / "fit.safetensors"
    fit(trial, 3, 2, checkpoint=path)
    monkeypatch.setattr("pyro_dad.plan._WORTH_WIDENING", 3)
    resumed = fit(trial, 3, 4, checkpoint=path)
    assert (resumed.network.width, resumed.curve[-1].step) == (64, 4)
    assert fit(trial, 3, 4).network.width == 96


def test_a_precise_censored_reading_is_kept_within_its_range():
    """A larger gain sharpens the reading until it is censored, as nine in ten are at the start, for under 2 nats."""

    @dad.experiment(design="gain", outcome="y")
    def meter():
        theta, gain = pyro.sample("theta", dist.Normal(0.0, 1.0)), pyro.sample("gain", dist.LogNormal(2.0, 2.0))
        pyro.sample("y", dad.distributions.Censored(dist.Normal(gain * theta, 0.001), low=-1.0, high=1.0))

    policy = fit(meter, 2, 150, network=dad.networks.Recurrent(16))
    assert dad.evaluate(meter, policy, rollouts=128, seed=0).lower > 6


class Chaotic(dad.networks.DesignNetwork):
    """The first rollout's gradient grows by `gain` for each trial that it passes back through."""

    gain = 1.0

    def build(self, sizes):
        self.weights = torch.nn.Parameter(torch.tensor([0.5, 0.5]))

    def start(self, n):
        return torch.zeros(n, 1)

    def propose(self, state, t):
        return self.weights[0] * state

    def update(self, state, x, y, t):
        growth = (self.gain - 1) * (torch.arange(len(state)) == 0)[:, None]
        return state + growth * (state - state.detach()) - self.weights[1] * y


@pytest.mark.parametrize(("gradient", "tamed"), [("auto", True), ("score", False)])
def test_an_exploding_gradient_is_tamed_unless_the_estimator_is_a_plain_one(gradient, tamed):
    policy, loss = dad.Policy(logistic, 10, Chaotic()), dad.SequentialPCE(10, gradient, batch=32, look_ahead=0)

    def gradient_norm():
        loss.loss_and_grads(logistic, policy)
        return float(policy.network.weights.grad.norm())

    usual = max(gradient_norm() for _ in range(12))
    estimator = loss.estimator(logistic, policy)
    assert not estimator.roller.tamed
    policy.network.gain = 20.0
    assert gradient_norm() > 1e4 * usual
    assert (gradient_norm() < 30 * usual) == tamed

    resumed = dad.SequentialPCE(10, gradient).estimator(logistic, policy)
    resumed.set_state(estimator.get_state())
    assert resumed.roller.tamed == tamed
    resumed.set_state({"sharp": False})
    assert not resumed.roller.tamed

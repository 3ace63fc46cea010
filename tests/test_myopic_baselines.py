"""The variational and SeqBED baselines."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.contrib.oed import eig
from torch.utils._pytree import tree_leaves

import pyro_dad as dad
from pyro_dad.baselines import variational
from pyro_dad.baselines.eig import NAMES, Estimator
from pyro_dad.baselines.elbo import Normals, targets_first
from pyro_dad.baselines.lfire import Ratios
from pyro_dad.baselines.seqbed import SeqBED
from pyro_dad.baselines.variational import Variational
from pyro_dad.strategy import play
from pyro_dad.tracing.trial import Trial


def angled(**roles):
    @dad.experiment(design="angle", outcome="y", **roles)
    def model():
        a = pyro.sample("a", dist.Normal(0.0, 1.0))
        b = pyro.sample("b", dist.Normal(0.0, 2.0))
        angle = pyro.sample("angle", dist.Uniform(-1.0, 2.5))
        pyro.sample("y", dist.Normal(a * angle.cos() + b * angle.sin(), 1.0))

    return Trial(model, 3)


@pytest.fixture(scope="module")
def linear():
    return angled()


@pytest.fixture(scope="module")
def targeted():
    return angled(targets="b")


@pytest.fixture(scope="module")
def items():
    @dad.experiment(design="item", outcome="y", max_uses=1, constraint=lambda item: item != 4)
    def model():
        ability = pyro.sample("ability", dist.Normal(0.0, 1.0))
        item = pyro.sample("item", dist.Categorical(torch.ones(9)))
        pyro.sample("y", dist.Bernoulli(logits=3 * (ability - 0.7 * (item - 4))))

    return Trial(model, 4)


@pytest.fixture(scope="module")
def schedule():
    @dad.experiment(design=["arm", "time"], outcome="y")
    def model(past):
        rate = pyro.sample("rate", dist.LogNormal(0.0, 0.5))
        arm = pyro.sample("arm", dist.Categorical(torch.ones(2)))
        time = pyro.sample("time", dist.Uniform(past.last("time", 0.0) + 1, 8.0 + past.t))
        pyro.sample("y", dist.Poisson(rate * time * (0.02 + arm)))

    return Trial(model, 3)


def estimate(trial, name, designs, samples):
    """Under the prior, split between two equal components."""
    places, size = targets_first(trial).argsort(), trial.prior.size
    u = trial.prior.sample(100_000)[:, places]
    belief = Normals(torch.full((1, 2), 0.5).log(), u.mean(0).expand(1, 2, -1), u.std(0).diag().expand(1, 2, size, -1))
    with torch.no_grad():
        return Estimator(trial, name, samples)(belief, designs[None], trial.space.start(1).context)[0]


def after(policy, designs, outcomes, n=1):
    state = policy.start(n)
    for design, outcome in zip(designs, outcomes):
        state = policy.update(state, torch.full((n, 1), design), torch.full((n, 1), outcome))
    return state


@pytest.mark.parametrize("name", NAMES)
def test_estimators_with_automatic_guides_find_the_closed_form(linear, name):
    angles = torch.tensor([0.0, 0.7, 1.5])
    exact = 0.5 * (angles.cos() ** 2 + 4 * angles.sin() ** 2).log1p()
    # The nested ones draw about 1,000 outcomes, for a standard error of 0.03.
    assert estimate(linear, name, angles[:, None], 2**16) == pytest.approx(exact, abs=0.1)


@pytest.mark.parametrize("name", ["nmc", "posterior"])
def test_targets_leave_out_the_nuisance(targeted, name):
    angles = torch.tensor([0.0, 0.7, 1.5])
    exact = 0.5 * (4 * angles.sin() ** 2 / (1 + angles.cos() ** 2)).log1p()
    assert estimate(targeted, name, angles[:, None], 2**16) == pytest.approx(exact, abs=0.12)


def test_marginal_guides_for_discrete_outcomes_match_quadrature(items, schedule):
    z = dist.Normal(0.0, 1.0).icdf((torch.arange(2000) + 0.5) / 2000)

    def exact(chances):
        mean = chances.mean(-1)
        return float((chances.xlogy(chances).mean(-1) - mean.xlogy(mean)).sum())

    yes = exact(dist.Bernoulli(logits=3 * (z - 0.7)).log_prob(torch.arange(2.0)[:, None]).exp())
    assert estimate(items, "marginal", torch.tensor([[5.0]]), 2**14).item() == pytest.approx(yes, abs=0.025)
    counts = exact(dist.Poisson((z / 2).exp() * 5 * 1.02).log_prob(torch.arange(80.0)[:, None]).exp())
    # This guide is judged on about 1,400 outcomes, for a standard error of 0.02.
    assert estimate(schedule, "marginal", torch.tensor([[1.0, 5.0]]), 2**17).item() == pytest.approx(counts, abs=0.07)


def test_svi_finds_the_correlated_posterior(targeted):
    angles, outcomes = torch.tensor([0.6, 0.7, 0.8]), torch.tensor([2.0, 3.0, 2.5])
    belief = after(Variational(targeted, 3), angles.tolist(), outcomes.tolist(), n=16).memory.belief
    values = targeted.prior.values(belief.sample((1000, 16)).flatten(0, 1)[:, targets_first(targeted)])
    draws, rows = torch.stack([values["a"], values["b"]]), torch.stack([angles.cos(), angles.sin()], 1)
    covariance = (torch.tensor([1.0, 0.25]).diag() + rows.T @ rows).inverse()
    assert draws.mean(1) == pytest.approx(covariance @ rows.T @ outcomes, abs=0.1)
    assert draws.cov().flatten() == pytest.approx(covariance.flatten(), rel=0.2)


def test_svi_learns_a_discrete_latent():
    @dad.experiment(design="x", outcome="y")
    def model():
        kind = pyro.sample("kind", dist.Categorical(torch.ones(3)))
        pyro.sample("y", dist.Normal(kind * pyro.sample("x", dist.Uniform(0.0, 5.0)), 1.0))

    policy = Variational(model, 2)
    belief = after(policy, [4.0], [8.0], n=8).memory.belief
    assert (policy.trial.prior.values(belief.sample((200, 8)))["kind"] == 2).float().mean() > 0.9


@pytest.mark.parametrize("name", [*NAMES, "seqbed"])
def test_the_next_design_asks_what_is_still_unknown(linear, name):
    policy = SeqBED(linear, 3) if name == "seqbed" else Variational(linear, 3, name, effort=0.3)
    angle = policy.propose(after(policy, [0.0, 0.0], [0.5, 0.3], n=2))
    assert (angle.sin().abs() > 0.8).all()
    angle = policy.propose(after(policy, [math.pi / 2] * 5, [0.5, 0.3, 0.0, 0.9, 0.4], n=2))
    assert (angle.cos().abs() > 0.75).all()


def test_the_default_calls_pyro_and_leaves_no_trace(linear, monkeypatch):
    calls, original = [], eig.marginal_eig
    monkeypatch.setattr(eig, "marginal_eig", lambda *a, **k: calls.append(1) or original(*a, **k))
    with pyro.get_param_store().scope(), poutine.trace() as outer:
        pyro.param("mine", torch.ones(1))
        play(linear, Variational(linear, 3, effort=0.02), linear.prior.sample(2))
        assert list(pyro.get_param_store().keys()) == ["mine"] == list(outer.trace.nodes)
    assert calls


def make(kind, trial):
    if kind == "seqbed":
        return SeqBED(trial, trial.T, particles=200, evaluations=6)
    return Variational(trial, trial.T, kind, effort=0.1)


@pytest.mark.parametrize("kind", ["marginal", "pce", "seqbed"])
def test_constraints_uses_and_moving_bounds_hold(items, schedule, kind):
    asked = play(items, make(kind, items), items.prior.sample(3)).designs[..., 0]
    assert all(len(set(row)) == 4 and 4 not in row for row in asked.tolist())
    assert set(asked[:, 0].tolist()) <= {3, 5}
    arm, time = play(schedule, make(kind, schedule), schedule.prior.sample(2)).designs.unbind(-1)
    assert (arm == 1).all() and (time.diff() >= 1 - 1e-5).all() and (time <= 8 + torch.arange(3)).all()


@pytest.mark.parametrize("kind", ["marginal", "seqbed"])
def test_states_are_values_and_a_missed_trial_teaches_nothing(linear, kind):
    policy = make(kind, linear)
    state = policy.start(2)
    before = [leaf.clone() for leaf in tree_leaves(state.memory[0])]
    design = policy.propose(state)
    later = policy.update(state, design, torch.tensor([[math.nan], [4.0]]), torch.tensor([False, True]))
    assert policy.propose(later).isfinite().all() and policy.propose(state).equal(design)
    assert all(old.equal(new) for old, new in zip(before, tree_leaves(state.memory[0])))
    old, new = (s.memory.particles if kind == "seqbed" else s.memory.belief.loc for s in (state, later))
    assert old[0].equal(new[0]) and not old[1].equal(new[1])


def test_blocks_keep_each_history_with_its_own_design(items, monkeypatch):
    monkeypatch.setattr(variational, "_MOST_ROWS", 2)
    answers = torch.tensor([1.0, 0.0, 0.0, 1.0, 1.0])[:, None].expand(-1, 2)
    history = dad.History({"item": torch.tensor([3, 5]).expand(5, -1)}, {"y": answers})
    assert (Variational(items, 4)(history)["item"] > 4).tolist() == [True, False, False, True, True]


def test_lfire_finds_the_closed_form(linear):
    particles, context = linear.prior.sample(4000), linear.space.start(1).context[0]
    found = Ratios(linear, 32).information(particles, torch.tensor([math.pi / 2]), context)
    assert found == pytest.approx(0.5 * math.log(5), abs=0.06)


def test_refusals(linear, targeted):
    for name in ("marginal", "vnmc", "pce"):
        with pytest.raises(dad.ModelError, match=r"'b'.*'nmc'"):
            Variational(targeted, 3, name)
    with pytest.raises(dad.ModelError, match="'b'"):
        SeqBED(targeted, 3)
    with pytest.raises(ValueError, match="estimator must be"):
        Variational(linear, 3, "laplace")
    with pytest.raises(ValueError, match="effort"):
        Variational(linear, 3, effort=math.nan)


def test_the_default_estimator_suits_the_model(linear, items, schedule, targeted):
    chosen = [Variational(trial, trial.T).estimator for trial in (linear, items, schedule, targeted)]
    assert chosen == ["marginal", "marginal", "posterior", "posterior"]

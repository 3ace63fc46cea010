import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from known import Listed, assert_brackets, linear_gaussian, linear_information, logistic

import pyro_dad as dad
from pyro_dad.evaluation import simulate, with_enough_moves
from pyro_dad.flattening import flatten
from pyro_dad.methods.bounds import Effort
from pyro_dad.methods.modes import misfits, search_again
from pyro_dad.methods.particles import Particles, resample
from pyro_dad.strategy import play
from pyro_dad.tracing.trial import Trial


def designs(T, size):
    return 2 * torch.rand(T, size, generator=torch.Generator().manual_seed(1)) - 1


@pytest.mark.parametrize(("size", "noise", "nats"), [(1, 0.5, 1), (2, 0.08, 5), (3, 0.01, 12), (4, 0.0025, 25)])
def test_tight_bounds_bracket_the_closed_form(size, noise, nats):
    trial, x = Trial(linear_gaussian(size, noise), 6), designs(6, size)
    truth = linear_information(x, noise)
    assert truth == pytest.approx(nats, rel=0.2)
    estimate = dad.evaluate(trial, Listed(trial, x), rollouts=128, seed=0)
    assert_brackets(estimate, truth)
    assert estimate.upper - estimate.lower < 0.05
    assert not estimate.wide


def test_contrastive_bounds_saturate_and_say_so():
    trial, x = Trial(linear_gaussian(3, 0.02), 6), designs(6, 3)
    estimate = dad.evaluate(trial, Listed(trial, x), rollouts=256, L=100, bounds="contrastive", seed=0)
    assert math.log(101) - 0.05 < estimate.lower <= math.log(101) + 1e-6
    assert_brackets(estimate, linear_information(x, 0.02))
    assert "wide" in str(estimate)


def test_standard_errors_cover_the_spread_between_runs():
    """With few contrastives, what a group shares is a large part of the error."""
    trial = Trial(linear_gaussian(1, 0.3), 2)
    policy = Listed(trial, designs(2, 1))
    runs = [dad.evaluate(trial, policy, rollouts=1024, L=4, bounds="contrastive", seed=seed) for seed in range(30)]
    spread = torch.tensor([run.lower for run in runs]).std()
    assert 0.65 < spread / torch.tensor([run.lower_se for run in runs]).mean() < 1.4


def test_a_seed_repeats_and_leaves_the_random_state():
    trial = Trial(logistic, 3)
    policy, before = dad.Policy(trial, 3), torch.get_rng_state()
    first, second = (dad.evaluate(trial, policy, rollouts=70, seed=3) for _ in range(2))
    assert first == second
    assert first.rollouts == 70
    assert torch.get_rng_state().equal(before)


def nuisance_model(noise, **roles):
    @dad.experiment(design="x", outcome="y", **roles)
    def model():
        slope, offset = pyro.sample("slope", dist.Normal(0.0, 1.0)), pyro.sample("offset", dist.Normal(0.0, 2.0))
        pyro.sample("y", dist.Normal(slope * pyro.sample("x", dist.Uniform(0.0, 1.0)) + offset, noise))

    return model


def slope_information(x, noise):
    rows = torch.stack([x, torch.ones_like(x)], 1).double()
    precision = torch.diag(torch.tensor([1.0, 0.25])) + rows.T @ rows / noise**2
    return float(-0.5 * precision.inverse()[0, 0].log())


@pytest.mark.parametrize(("noise", "rollouts"), [(0.5, 512), (0.003, 32)])
def test_targeted_bounds_match_the_closed_form(noise, rollouts):
    trial, x = Trial(nuisance_model(noise, targets="slope"), 3), torch.tensor([0.1, 0.9, 0.5])
    estimate = dad.evaluate(trial, Listed(trial, x[:, None]), rollouts=rollouts, seed=0)
    assert_brackets(estimate, slope_information(x, noise))
    assert estimate.upper - estimate.lower < 0.1


@pytest.mark.filterwarnings("ignore::pyro_dad.DesignWarning")
def test_targets_change_the_best_designs():
    """One trial says most about both latents at x = 1, and most about the offset alone at x = 0."""
    chosen = [
        float(dad.fit(nuisance_model(0.5, **roles), 1, steps=120, seed=0, progress=False)(dad.History({}, {}))["x"])
        for roles in ({}, {"targets": "offset"})
    ]
    assert chosen[0] > 0.85
    assert chosen[1] < 0.15


def test_smc_finds_the_evidence_and_the_posterior():
    trial, x = Trial(linear_gaussian(2, 0.05), 5), designs(5, 2)
    trials = play(trial, Listed(trial, x), trial.prior.sample(32))
    source = Particles(trial)
    cloud = source.absorb(source.draw(256, n=32), trials)
    y = trials.outcomes[..., 0]
    error = cloud.log_evidence - dist.MultivariateNormal(torch.zeros(5), x @ x.T + 0.05**2 * torch.eye(5)).log_prob(y)
    assert error.mean().abs() < 4 * error.std() / 32**0.5 + 0.05
    covariance = (torch.eye(2) + x.T @ x / 0.05**2).inverse()
    z = (
        trial.prior.values(cloud.particles.mT)["theta"] - (y @ x @ covariance / 0.05**2)[:, None]
    ) / covariance.diag().sqrt()
    assert z.mean().abs() < 0.05
    assert z.std() == pytest.approx(1, abs=0.05)


def test_resampling_follows_the_weights_and_never_takes_an_impossible_particle():
    weights = torch.rand(200, 7).where(torch.rand(200, 7) < 0.7, 0) + torch.eye(7)[3] * 0.1
    counts = torch.nn.functional.one_hot(resample(weights.log(), 50), 7).sum(1)
    assert (counts - 50 * weights / weights.sum(1, keepdim=True)).abs().max() < 1.001
    assert not counts[weights == 0].any()


@pytest.mark.parametrize("options", [{"bounds": "loose"}, {"rollouts": 1}, {"L": 0}, {"T": 0}, {"L": 2.5}])
def test_bad_options_are_refused(options, policy):
    with pytest.raises(ValueError, match=next(iter(options))):
        dad.evaluate(logistic, policy, **options)


@pytest.fixture(scope="module")
def policy():
    return dad.Policy(logistic, 2)


def test_a_mode_that_tempering_loses_is_found_again(monkeypatch):
    """The wider basin wins while the likelihood is weak, but even its best point misses the reading by 50 sd."""

    @dad.experiment(design="x", outcome="y")
    def trap():
        theta = pyro.sample("theta", dist.Normal(torch.zeros(3), 1.0).to_event(1))
        pyro.sample("x", dist.Normal(0.0, 1.0))
        reading = torch.minimum(20 * (theta - 1.5).norm(), 0.5 + 2 * (theta + 1).norm())
        pyro.sample("y", dist.Normal(reading, 0.01))

    history = dad.History({"x": torch.zeros(1)}, {"y": torch.zeros(1)})
    trial = Trial(trap, 1)
    trials = flatten(history, trial.space)[0].rows(torch.zeros(4, dtype=torch.int64))
    source = Particles(trial)
    lost = source.absorb(source.draw(256, n=4), trials).particles
    assert misfits(source, lost, trials).all()
    found = search_again(source, lost, trials, torch.arange(4) == 1, lambda rows: source.draw(256, n=4), 8)
    assert misfits(source, found, trials).tolist() == [True, False, True, True]
    assert (dad.posterior(trap, history, seed=0).samples["theta"] - 1.5).abs().max() < 0.01

    monkeypatch.setattr("pyro_dad.posterior_sampling._ROUNDS", 0)  # as if importance sampling had failed
    with pytest.warns(dad.DesignWarning):
        assert (dad.posterior(trap, history, seed=0).samples["theta"] - 1.5).abs().max() < 0.01


@pytest.mark.parametrize(("needed", "rollouts", "expected"), [(8, 256, 8), (20, 256, 32), (999, 256, 64), (20, 255, 8)])
def test_moves_double_while_the_pilot_loses_modes(needed, rollouts, expected):
    trial = Trial(logistic, 2)

    def judge(truth, trials, effort):
        return torch.tensor([[1.0], [1.1 if effort.moves >= needed else 50.0]]).expand(2, len(truth))

    judge.trial = trial
    pilot = next(simulate(trial, dad.baselines.Random(trial, 2), 64, seed=0))
    assert with_enough_moves(judge, *pilot, Effort(512, 384, 8), rollouts).moves == expected

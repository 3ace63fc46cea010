import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from lab import discounting, line, location, policy, traced
from pyro import poutine
from pyro.infer import MCMC, NUTS

import pyro_dad as dad
from pyro_dad.posterior_sampling import _anneal, _Source
from pyro_dad.readout import infer
from pyro_dad.strategy import RandomDesigns, play
from pyro_dad.tracing.sites import Trials
from pyro_dad.tracing.trial import Trial

pytestmark = pytest.mark.filterwarnings("error::pyro_dad.DesignWarning")


def line_data(t):
    x = 4 * torch.rand(t) - 2
    return x, 0.8 * x + 0.5 * torch.randn(t)


def exact_line(x, y, prior_sd=1.0):
    """The slope's posterior mean and sd, and the log evidence."""
    x, y = x.double(), y.double()
    precision = prior_sd**-2 + 4 * x @ x
    mean = 4 * x @ y / precision
    evidence = dist.Normal(0.0, 0.5).log_prob(y).sum() + precision * mean**2 / 2 - (precision * prior_sd**2).log() / 2
    return mean.item(), precision.item() ** -0.5, evidence.item()


def assert_matches(found, name, mean, sd, evidence):
    error = 4 / math.sqrt(found.ess)
    assert found.reliable and found.ess > 500
    assert found.summary()[name]["mean"].item() == pytest.approx(mean, abs=error * sd)
    assert found.summary()[name]["sd"].item() == pytest.approx(sd, rel=1.5 * error)
    assert found.log_evidence == pytest.approx(evidence, abs=error)


@pytest.mark.parametrize("t", [0, 1, 20, 1500])
def test_a_linear_model_matches_its_closed_form(t):
    x, y = line_data(t)
    found = dad.posterior(traced(line), dad.History({"x": x}, {"y": y}))
    mean, sd, evidence = exact_line(x, y)
    assert_matches(found, "slope", mean, sd, evidence)
    ends = [end.item() for end in found.interval("slope")]
    assert ends == pytest.approx([mean - 1.645 * sd, mean + 1.645 * sd], abs=0.2 * sd)


def test_discounting_matches_quadrature_with_repeats_and_missed_trials():
    now, delay = torch.tensor([50.0, 70, 70, 70, 60, 20]), torch.tensor([30.0, 30, 30, 30, 90, 365])
    y = torch.tensor([1, 0, 0, 1, math.nan, 0])
    log_k, alpha = torch.linspace(-12, 3, 1501).double()[:, None], torch.linspace(0.01, 11.99, 600).double()
    joint = dist.Normal(-4.25, 1.5).log_prob(log_k) + dist.HalfNormal(2.0).log_prob(alpha) + math.log(0.01 * 0.02)
    for i in (0, 1, 2, 3, 5):
        later = 0.5 + 0.49 * torch.erf((100 / (1 + log_k.exp() * delay[i]) - now[i]) / (alpha + 1e-3))
        joint = joint + (later if y[i] else 1 - later).log()
    weights = joint.logsumexp(1).softmax(0)
    mean = weights @ log_k[:, 0]
    found = dad.posterior(discounting, dad.History({"now": now, "delay": delay}, {"y": y}, missed=y.isnan()))
    assert found.summary()["log_k"]["mean"].item() == pytest.approx(mean.item(), abs=0.02)
    assert found.log_evidence == pytest.approx(joint.logsumexp((0, 1)).item(), abs=4 / math.sqrt(found.ess))


def test_separate_modes_keep_their_weights():
    @dad.experiment(design="x", outcome="y")
    def squared():
        root = pyro.sample("root", dist.Normal(0.5, 1.0))
        pyro.sample("y", dist.Normal(root**2 + pyro.sample("x", dist.Normal(0.0, 1.0)), 0.01))

    found = dad.posterior(squared, dad.History({"x": [0.0]}, {"y": [4.0]}))
    root = found.samples["root"]
    assert (root.abs() - 2).abs().max() < 0.02 and found.ess > 500
    assert (root < 0).float().mean().item() == pytest.approx(1 / (1 + math.e**2), abs=4 * 0.33 / found.ess**0.5)


def test_intervals_cover_the_truth_in_location_finding_and_both_labellings_survive():
    trial, count = Trial(location, 10), 20
    latents = trial.prior.sample(count)
    trials, covered = play(trial, RandomDesigns(trial.space, 10), latents), []
    for i, truth in enumerate(trial.prior.values(latents)["theta"]):
        found = infer(trial, trials.rows(slice(i, i + 1)))
        (lower, upper), theta = found.interval("theta"), found.samples["theta"]
        covered.append(((lower <= truth) & (truth <= upper)).float().mean())
        assert (theta[:, 0, 0] < theta[:, 1, 0]).float().mean().item() == pytest.approx(0.5, abs=2.5 / found.ess**0.5)
    covered = torch.stack(covered)
    assert covered.mean().item() == pytest.approx(0.9, abs=3 * covered.std().item() / count**0.5)


def test_the_effective_sample_size_does_not_overstate_the_accuracy():
    x, y = line_data(8)
    mean, sd, _ = exact_line(x, y)
    trial, trials = traced(line), Trials.of(x[None, :, None], y[None, :, None])
    whole, annealed = [], []
    for _ in range(30):
        found = infer(trial, trials)
        whole.append((found.samples["slope"].mean() - mean) ** 2 / sd**2 * found.ess)
        draws = _anneal(_Source(trial), trials, 4000)[0]
        annealed.append((trial.prior.values(draws.particles[0].T)["slope"].mean() - mean) ** 2 / sd**2 * draws.ess)
    assert sum(whole) / 30 < 1.8 and sum(annealed) / 30 < 1.8  # an honest one gives 1 ± 0.26


@dad.experiment(design="x", outcome="y", per_trial="lapse")
def switching(past):
    kind = pyro.sample("kind", dist.Categorical(torch.tensor([0.2, 0.3, 0.5])))
    x = pyro.sample("x", dist.Normal(0.0, 1.0))
    lapse = pyro.sample("lapse", dist.Bernoulli(0.1))
    pyro.sample("y", dist.Normal((1 - lapse) * kind * x + past.last("y", 0.5) + past.t, 1.0))


def test_discrete_latents_per_trial_sites_and_the_past():
    x, y = torch.tensor([1.0, 2.0, 0.5, -1.0]), torch.tensor([1.2, math.nan, 3.1, 5.0])
    base, kind = torch.tensor([0.5, 0, 2.5, 6.1]), torch.arange(3)[:, None]
    each = sum(p * (-0.5 * (y - base - k * x) ** 2).exp() for p, k in ((0.9, kind), (0.1, 0))) / math.sqrt(2 * math.pi)
    joint = torch.tensor([0.2, 0.3, 0.5]) * each[:, [0, 2, 3]].prod(1)
    history = dad.History({"x": x}, {"y": y}, missed=y.isnan())
    found = dad.posterior(switching, history)
    torch.testing.assert_close(found.samples["kind"].bincount() / 4000, joint / joint.sum(), atol=0.04, rtol=0)
    assert found.log_evidence == pytest.approx(joint.sum().log().item(), abs=0.05)
    whole = poutine.condition(dad.history_model(switching, history), {"kind": torch.tensor(1)})
    assert poutine.trace(whole).get_trace().log_prob_sum().item() == pytest.approx(joint[1].log().item(), abs=1e-4)


@dad.experiment(design="x", outcome="y")
def window():
    centre = pyro.sample("centre", dist.Uniform(0.0, 10.0))
    x = pyro.sample("x", dist.Uniform(0.5, 2.0))
    pyro.sample("y", dist.Uniform(centre - x.sqrt(), centre + x.sqrt()))


def test_outcomes_that_rule_latents_out():
    found = dad.posterior(traced(window), dad.History({"x": [1.0, 1.0]}, {"y": [4.0, 5.9]}))
    assert_matches(found, "centre", 4.95, 0.1 / math.sqrt(12), math.log(0.01 / 4))


@pytest.mark.parametrize("x", [1.0, -1.0])
def test_an_impossible_history_warns_without_nan_and_proposals_go_on(x):
    run = dad.Run(policy(window), model=traced(window), precision={"centre": 100}, min_trials=2)
    for y in (1.0, 9.0):
        run.record({"y": y}, shown={"x": x})
    with pytest.warns(dad.DesignWarning, match="effective sample size of 0"):
        found = dad.posterior(traced(window), run.history)
        assert 0.5 <= run.propose()["x"] <= 2
    assert (found.ess, found.log_evidence, found.reliable) == (0, -math.inf, False)
    assert found.samples["centre"].isfinite().all() and "nan" not in str(found.summary())


def test_a_history_is_read_under_another_model():
    @dad.experiment(design="x", outcome="y")
    def sceptical():
        slope = pyro.sample("slope", dist.Normal(0.0, 0.1))
        pyro.sample("y", dist.Normal(slope * pyro.sample("x", dist.Normal(0.0, 5.0)), 0.5))

    run = dad.Run(policy(line))
    while not run.done:
        run.record({"y": 1.5}, shown={"x": 2.0})
    x, y = run.history.designs["x"], run.history.outcomes["y"]
    assert_matches(dad.posterior(sceptical, run.history), "slope", *exact_line(x, y, 0.1))
    with pytest.raises(ValueError, match="xi"):
        dad.posterior(traced(location), run.history)


def test_a_seed_repeats_the_draws_and_spares_the_global_stream():
    history, before = dad.History({"x": [1.0]}, {"y": [1.0]}), torch.get_rng_state()
    first, second = (dad.posterior(line, history, seed=3, draws=500).samples["slope"] for _ in range(2))
    assert first.shape == (500,) and first.equal(second) and torch.get_rng_state().equal(before)


def test_bad_histories_are_refused():
    with pytest.raises(ValueError, match="batch"):
        dad.posterior(traced(line), dad.History({"x": [[1.0]]}, {"y": [[1.0]]}))
    with pytest.raises(ValueError, match="'y' cannot be nan on trial 2"):
        dad.posterior(traced(line), dad.History({"x": [1.0, 1.0]}, {"y": [1.0, math.nan]}))


def test_the_summary_and_the_plot_name_every_element():
    found = dad.posterior(traced(location), dad.History({}, {}))
    assert found.summary()["theta"]["upper"].shape == (2, 2)
    table = str(found.summary(level=0.95)).splitlines()
    assert table[0].split() == ["mean", "sd", "2.5%", "median", "97.5%"] and table[-1].startswith("theta[1][1]")
    pytest.importorskip("matplotlib").use("Agg")
    panels = found.plot().axes
    assert len(panels) == 10 and {panel.get_xlabel() for panel in panels} == {row.split()[0] for row in table[1:]}


def test_the_history_model_has_the_exact_density_and_gradient():
    x, y = line_data(5)
    slope = torch.tensor(0.1, requires_grad=True)
    whole = poutine.condition(dad.history_model(traced(line), dad.History({"x": x}, {"y": y})), {"slope": slope})
    found = poutine.trace(whole).get_trace().log_prob_sum()
    exact = dist.Normal(0.0, 1.0).log_prob(slope) + dist.Normal(slope * x, 0.5).log_prob(y).sum()
    torch.testing.assert_close((found, torch.autograd.grad(found, slope)), (exact, torch.autograd.grad(exact, slope)))


def test_nuts_on_the_history_model_finds_the_closed_form():
    x, y = line_data(10)
    mean, sd, _ = exact_line(x, y)
    kernel = NUTS(dad.history_model(line, dad.History({"x": x}, {"y": y})), max_tree_depth=4)
    mcmc = MCMC(kernel, 150, 50, disable_progbar=True)
    mcmc.run()
    assert list(mcmc.get_samples()) == ["slope"]
    assert mcmc.get_samples()["slope"].mean().item() == pytest.approx(mean, abs=0.6 * sd)
    assert mcmc.get_samples()["slope"].std().item() == pytest.approx(sd, rel=0.4)


def test_nuts_refuses_a_discrete_latent_clearly():
    whole = dad.history_model(switching, dad.History({"x": [1.0]}, {"y": [1.0]}))
    with pytest.raises(dad.ModelError, match="'kind'"):
        MCMC(NUTS(whole), 1, 1, disable_progbar=True).run()

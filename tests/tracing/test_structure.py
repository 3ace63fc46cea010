"""Models whose structure is not the plainest, against closed forms and quadrature."""

import math
import pickle
import random

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoDelta
from torch import nn

import pyro_dad as dad
from pyro_dad.distributions import Censored
from pyro_dad.strategy import RandomDesigns, play
from pyro_dad.tracing.sites import Trials
from pyro_dad.tracing.trial import Trial

pytestmark = pytest.mark.filterwarnings("ignore:The policy")  # advice on fits that are only a few steps long
experiment = dad.experiment("x", "y")
GRID = torch.linspace(-12, 12, 2401, dtype=torch.float64)


def sign():
    """A design that is -1 or 1, so that every policy learns the same."""
    return 2 * pyro.sample("x", dist.Bernoulli(0.5)) - 1


def gaussian(variance, noise, T):
    return 0.5 * math.log1p(T * variance / noise**2)


def entropy(density):
    return float(-torch.xlogy(density, density).sum(-1) * (GRID[1] - GRID[0]))


def bump(centre, width=1.0):
    return dist.Normal(centre, width).log_prob(GRID).exp()


def binary_entropy(p):
    return -p * math.log(p) - (1 - p) * math.log(1 - p)


@experiment
def hierarchical():
    theta = pyro.sample("theta", dist.Normal(pyro.sample("mu", dist.Normal(0.0, 1.0)), 2.0))
    pyro.sample("y", dist.Normal(theta * sign(), 1.0))


@experiment
def moving_prior_support():
    """theta has density -log(theta) on (0, 1), so a threshold at 0.5 is passed with probability (1 - log 2) / 2."""
    theta = pyro.sample("theta", dist.Uniform(0.0, pyro.sample("top", dist.Uniform(0.0, 1.0))))
    sign()
    pyro.sample("y", dist.Bernoulli((theta > 0.5).float()))


@experiment
def rival_models():
    which = pyro.sample("which", dist.Categorical(torch.tensor([0.2, 0.8])))
    pyro.sample("y", dist.Normal(torch.tensor([-1.0, 1.0])[which] * sign(), 1.0))


@experiment
def moving_outcome_support():
    """Two draws within a window of width 1 leave a posterior of width 1 - |y1 - y2|; the prior's edges are far."""
    theta = pyro.sample("theta", dist.Uniform(0.0, 200.0))
    centre = theta + sign()
    pyro.sample("y", dist.Uniform(centre, centre + 1))


@experiment
def certain_classes():
    which = pyro.sample("which", dist.Categorical(torch.tensor([0.5, 0.0, 0.5])))
    sign()
    pyro.sample("y", dist.Categorical(torch.eye(3)[which]))


@dad.experiment("x", "y", per_trial="lapse")
def lapsing():
    theta = pyro.sample("theta", dist.Normal(0.0, 2.0))
    x, lapse = sign(), pyro.sample("lapse", dist.Bernoulli(0.3))
    pyro.sample("y", dist.Normal((1 - lapse) * theta * x, 1.0))


def lapsing_information():
    centres = torch.linspace(-9, 9, 181, dtype=torch.float64)
    weights = dist.Normal(0.0, 2.0).log_prob(centres).softmax(0)
    given = sum(float(w) * entropy(0.3 * bump(0.0) + 0.7 * bump(c)) for w, c in zip(weights, centres))
    return entropy(0.3 * bump(0.0) + 0.7 * bump(0.0, 5**0.5)) - given


@dad.experiment("x", "y", targets="theta")
def targeted():
    theta = pyro.sample("theta", dist.Normal(0.0, 2.0))
    bias = pyro.sample("bias", dist.Normal(theta, 1.0))
    pyro.sample("y", dist.Normal((theta + bias) * sign(), 1.0))


@experiment
def autoregressive(past):
    theta = pyro.sample("theta", dist.Normal(0.0, 1.0))
    noise = torch.tensor([1.0, 0.5, 2.0])[past.t]
    pyro.sample("y", dist.Normal(0.9 * past.last("y", 0.0) + theta * sign(), noise))


@dad.experiment("x", ["first", "second"])
def chained_outcomes():
    theta = pyro.sample("theta", dist.Normal(0.0, 1.0))
    first = pyro.sample("first", dist.Normal(theta * sign(), 1.0))
    pyro.sample("second", dist.Normal(first + theta, 1.0))


@experiment
def plated_outcomes():
    theta, x = pyro.sample("theta", dist.Normal(0.0, 1.0)), sign()
    with pyro.plate("columns", 3), pyro.plate("rows", 2):
        pyro.sample("y", dist.Normal(theta * x, 1.0))


@experiment
def hurdle():
    """Whether the outcome is zero says nothing, and the rest is a Normal on the log scale."""
    theta = pyro.sample("theta", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.ZeroInflatedDistribution(dist.LogNormal(theta * sign(), 1.0), gate=torch.tensor(0.4)))


@experiment
def censored():
    theta = 2 * pyro.sample("theta", dist.Bernoulli(0.5)) - 1
    sign()
    pyro.sample("y", Censored(dist.Normal(theta, 1.0), low=0.0))


def censored_information():
    seen, below = (GRID > 0) + 0.5 * (GRID == 0), 0.5 * math.erfc(2**-0.5)
    each = [(bump(c) * (bump(c) / (0.5 * bump(-1.0) + 0.5 * bump(1.0))).log() * seen).sum() * 0.01 for c in (-1.0, 1.0)]
    return float(sum(each)) / 2 + 0.5 * (math.log(2) - binary_entropy(below))


KNOWN = {
    "hierarchical": (hierarchical, 2, gaussian(5, 1, 2)),
    "moving prior support": (moving_prior_support, 2, binary_entropy((1 - math.log(2)) / 2)),
    "rival models": (rival_models, 1, entropy(0.2 * bump(-1.0) + 0.8 * bump(1.0)) - entropy(bump(0.0))),
    "moving outcome support": (moving_outcome_support, 2, math.log(200) + 0.5),
    "probabilities of 0 and 1": (certain_classes, 2, math.log(2)),
    "per_trial": (lapsing, 1, lapsing_information()),
    "targets": (targeted, 2, gaussian(16, 1.5**0.5, 1)),
    "past": (autoregressive, 3, 0.5 * math.log(1 + 1 + 4 + 0.25)),
    "chained outcomes": (chained_outcomes, 2, gaussian(1, 1, 4)),
    "plates over outcomes": (plated_outcomes, 2, gaussian(1, 1, 12)),
    "zero-inflated density": (hurdle, 1, 0.6 * gaussian(1, 1, 1)),
    "censored": (censored, 1, censored_information()),
}


def assert_information(model, policy, expected, **sizes):
    sizes = {"rollouts": 1024, "L": 1024} | sizes
    found = dad.evaluate(model, policy, bounds="contrastive", seed=0, progress=False, **sizes)
    assert found.lower - 4 * found.lower_se - 0.01 < expected < found.upper + 4 * found.upper_se + 0.01
    assert found.lower > expected - 0.2


@pytest.mark.parametrize("name", KNOWN)
def test_information_matches_the_known_answer(name):
    model, T, expected = KNOWN[name]
    trial = Trial(model, T)
    assert not trial.looped
    assert_information(trial, RandomDesigns(trial.space, T), expected, L=4096 if expected > 5 else 512)


@pytest.mark.parametrize("name", KNOWN)
def test_a_policy_trains_with_finite_weights(name):
    model, T, _ = KNOWN[name]
    trial = Trial(model, T)
    policy, loss = dad.Policy(trial, T), dad.SequentialPCE(T, batch=16, L=32, compile=False)
    loss.differentiable_loss(trial, policy).backward()
    assert all(weight.grad.isfinite().all() for weight in policy.parameters() if weight.grad is not None)


def rescaled(
    design_unit=1.0, design_origin=0.0, outcome_unit=1.0, outcome_origin=0.0, latent_unit=1.0, latent_origin=0.0
):
    @experiment
    def model():
        theta = (pyro.sample("theta", dist.Normal(latent_origin, latent_unit)) - latent_origin) / latent_unit
        x = (pyro.sample("x", dist.Normal(design_origin, design_unit)) - design_origin) / design_unit
        pyro.sample("y", dist.Normal(outcome_origin + outcome_unit * (theta - x).abs(), 0.3 * outcome_unit))

    return model


def untrained_information(model):
    torch.manual_seed(0)
    trial = Trial(model, 3)
    policy, loss = dad.Policy(trial, 3), dad.SequentialPCE(3)
    loss.estimator(trial, policy)
    found = dad.evaluate(trial, policy, rollouts=128, L=128, bounds="contrastive", seed=0, progress=False)
    return policy.gradient, found.lower


@pytest.fixture(scope="module")
def unscaled():
    return untrained_information(rescaled())


@pytest.mark.parametrize("role", ["design", "outcome", "latent"])
@pytest.mark.parametrize(("kind", "amount"), [("unit", 1e6), ("unit", 1e-6), ("origin", 1000.0)])
def test_units_do_not_matter(unscaled, role, kind, amount):
    gradient, information = untrained_information(rescaled(**{f"{role}_{kind}": amount}))
    assert gradient == unscaled[0] and information == pytest.approx(unscaled[1], abs=0.01)


def test_a_default_dtype_of_float64():
    torch.set_default_dtype(torch.float64)
    try:
        trial = Trial(hierarchical, 2)
        policy = dad.fit(trial, 2, steps=2, progress=False)
        assert trial.dtype == torch.get_default_dtype() == torch.float64
        assert_information(trial, policy, gaussian(5, 1, 2), rollouts=512, L=512)
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_looped_fit_gives_one_message():
    @experiment
    def model():
        theta, x = pyro.sample("theta", dist.Normal(0.0, 1.0)), pyro.sample("x", dist.Uniform(-1.0, 1.0))
        pyro.sample("y", dist.Normal(theta if x > 0 else -theta, 1.0))

    with pytest.warns(dad.DesignWarning) as caught:
        dad.fit(model, 1, steps=1, progress=False)
    assert ["theta if x > 0" in str(w.message) for w in caught if "loop" in str(w.message)] == [True]


def test_no_gradient_flows_through_a_scored_outcome():
    @dad.experiment("x", ["reading", "smooth"])
    def model():
        theta, x = pyro.sample("theta", dist.Normal(0.0, 1.0)), pyro.sample("x", dist.Normal(0.0, 1.0))
        reading = pyro.sample("reading", Censored(dist.Normal(theta + x, 1.0), low=0.0))
        pyro.sample("smooth", dist.Normal(reading + 3 * x, 1.0))

    trial, x = Trial(model, 1), torch.randn(50, 1, requires_grad=True)
    y = trial.draw_outcome(trial.prior.sample(50), x, trial.space.start(50).context)
    assert trial.scored == ("reading",)
    assert (torch.autograd.grad(y.sum(), x)[0] == 3).all()


def test_a_missed_outcome_gives_the_default_to_the_next_trial():
    trial = Trial(autoregressive, 2)
    trials = Trials.of(torch.ones(2, 2, 1), torch.full((2, 2, 1), 5.0), torch.tensor([[True, True], [False, True]]))
    u = trial.prior.sample(1)
    found = trial.log_likelihood(u, *(field[:, 1] for field in trials[:3]))
    expected = dist.Normal(torch.tensor([4.5, 0.0]) + trial.prior.values(u)["theta"], 0.5).log_prob(torch.tensor(5.0))
    torch.testing.assert_close(found, expected)


@pytest.fixture
def store():
    with pyro.get_param_store().scope():
        yield pyro.get_param_store()


def test_values_changed_between_fits_are_seen(store):
    settings, offset, layer = {"gain": 1.0}, torch.zeros(()), nn.Linear(1, 1, bias=False)
    store["scale"], layer.weight.data = torch.tensor(1.0), torch.ones(1, 1)

    @experiment
    def model():
        theta = pyro.sample("theta", dist.Normal(0.0, 1.0))
        mean = settings["gain"] * pyro.param("scale", torch.randn(())) * layer(theta[None] * sign())[0] + offset
        pyro.sample("y", dist.Normal(mean, 1e-3))

    def mean(trial):
        u = trial.prior.sample(1)
        y = trial.draw_outcome(u, torch.ones(1, 1), trial.space.start(1).context)
        return float(y), float(trial.prior.values(u)["theta"])

    first = Trial(model, 1)
    y, theta = mean(first)
    assert not first.looped and y == pytest.approx(theta, abs=0.01)
    settings["gain"], store["scale"] = 2.0, torch.tensor(3.0)
    offset.add_(7), layer.weight.data.mul_(5)
    y, theta = mean(Trial(model, 1))
    assert y == pytest.approx(30 * theta + 7, abs=0.01)
    y, theta = mean(first)
    assert y == pytest.approx(theta, abs=0.01)


@pytest.mark.parametrize("validation", [True, False])
def test_the_process_is_left_as_it_was_found(store, validation):
    layer = nn.Linear(1, 1)
    weight, noise = layer.weight, pyro.param("noise", torch.tensor(0.5), constraint=dist.constraints.positive)

    @experiment
    def model():
        theta, x = pyro.sample("theta", dist.Normal(0.0, 1.0)), pyro.sample("x", dist.Uniform(-1.0, 1.0))
        mean = pyro.module("layer", layer, update_module_params=True)((theta * x)[None])[0]
        pyro.sample("y", dist.Normal(mean, pyro.param("noise")))

    def state():
        flags = pyro.infer.util.is_validation_enabled(), dist.is_validation_enabled(), dist.Normal(0, 1)._validate_args
        numpy = [np.asarray(part).tolist() for part in np.random.get_state()]
        values = [value.tolist() for value in (torch.get_rng_state(), weight, store["noise"])]
        return flags, numpy, values, random.getstate(), set(store.keys()), torch.is_grad_enabled()

    with pyro.validation_enabled(validation):
        before = state()
        policy = dad.fit(model, 2, steps=2, seed=0, progress=False)
        dad.evaluate(model, policy, rollouts=32, L=32, bounds="contrastive", seed=0, progress=False)
        assert state() == before
    assert layer.weight is weight and weight.requires_grad
    assert weight.grad is None and noise.unconstrained().grad is None


def test_handlers_around_a_call_do_not_see_the_model():
    with pyro.poutine.trace() as outer, pyro.plate("outer", 5):
        trial = Trial(hierarchical, 1)
        assert play(trial, RandomDesigns(trial.space, 1), trial.prior.sample(3)).outcomes.shape == (3, 1, 1)
    assert list(outer.trace.nodes) == ["outer"]


def test_the_decorated_model_is_still_a_pyro_model(store):
    draws = Predictive(autoregressive, num_samples=500, parallel=True)()
    assert draws["y"].std() == pytest.approx(2**0.5, rel=0.15)
    observed = pyro.condition(autoregressive, {"x": torch.tensor(1.0), "y": torch.tensor(3.0)})
    guide = AutoDelta(observed)
    svi = SVI(observed, guide, pyro.optim.SGD({"lr": 0.3}), Trace_ELBO())
    for _ in range(20):
        svi.step()
    assert guide.median()["theta"] == pytest.approx(1.5, abs=1e-3)
    chain = MCMC(NUTS(observed), num_samples=100, warmup_steps=30, disable_progbar=True)
    chain.run()
    assert chain.get_samples()["theta"].mean() == pytest.approx(1.5, abs=0.5)


def test_a_decorated_model_pickles():
    assert pickle.loads(pickle.dumps(hierarchical)) is hierarchical
    assert pickle.loads(pickle.dumps(dad.experiment("x", "z")(sign))).outcome == ("z",)


def test_a_model_is_traced_under_inference_mode():
    with torch.inference_mode():
        trial = Trial(hierarchical, 2)
        assert not trial.looped
        assert_information(trial, RandomDesigns(trial.space, 2), gaussian(5, 1, 2), rollouts=512, L=512)


@pytest.mark.parametrize("T", [0, -1, 2.5, True, "3", None, math.nan, math.inf])
def test_T_must_be_a_count(T):
    with pytest.raises(ValueError, match="T must be a whole number"):
        Trial(hierarchical, T)


@pytest.mark.parametrize("roles", [("x", "x"), ([], "y"), ("x", 3)])
def test_roles_must_be_distinct_names(roles):
    with pytest.raises(dad.ModelError, match=r"named twice|site name"):
        dad.experiment(*roles)(lambda: None)


def test_a_projected_normal_outcome_is_refused():
    @dad.experiment(design="x", outcome="y")
    def model():
        theta, x = pyro.sample("theta", dist.Normal(0.0, 1.0)), pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.ProjectedNormal(torch.stack([theta, x])))

    with pytest.raises(dad.ModelError, match="'y' draws from ProjectedNormal"):
        dad.Policy(model, 2)

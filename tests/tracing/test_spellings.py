"""One linear-Gaussian model, y ~ Normal(theta · x, 0.5), in every way that users write it or get it wrong."""

import functools
import math
import random

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.nn import PyroModule, PyroParam, PyroSample
from pyro.ops.indexing import Vindex
from torch import nn

import pyro_dad as dad
from pyro_dad.tracing.trial import Trial

experiment = dad.experiment(design="x", outcome="y")
ZERO, ONE, EYE = torch.zeros(2), torch.ones(2), torch.eye(2)
GENERATOR = np.random.default_rng(0)


def normal(name="theta"):
    return pyro.sample(name, dist.Normal(ZERO, 1.0).to_event(1))


def box():
    return pyro.sample("x", dist.Uniform(-ONE, ONE).to_event(1))


def observe(mean):
    pyro.sample("y", dist.Normal(mean, 0.5))


def linear(mean=lambda theta, x: theta @ x, prior=normal, design=box, outcome=observe, **options):
    return dad.experiment("x", "y", **options)(lambda: outcome(mean(prior(), design())))


def inside(handler, site):
    def wrapped(*args):
        with handler():
            return site(*args)

    return wrapped


def plated():
    with pyro.plate("coefficients", 2):
        return pyro.sample("theta", dist.Normal(0.0, 1.0))


def nested_plates():
    with pyro.plate("columns", 2, dim=-1), pyro.plate("rows", 1, dim=-2):
        return pyro.sample("theta", dist.Normal(0.0, 1.0))[0]


def sequential_plate():
    return torch.stack([pyro.sample(f"theta{i}", dist.Normal(0.0, 1.0)) for i in pyro.plate("each", 2)])


def accumulate(theta, x):
    total = theta[0] * x[0]
    total += theta[1] * x[1]
    return total


def write_into_copy(theta, x):
    terms = theta.clone()
    terms[0] *= x[0]
    terms[1] = terms[1] * x[1]
    return terms.sum()


def write_into_fresh(theta, x):
    terms = torch.zeros(2)
    terms[0], terms[1] = theta[0] * x[0], theta[1] * x[1]
    return terms.sum()


def branch(theta, x):
    if x[0] > 0:
        return theta @ x
    return x @ theta


def ordinal_branch(theta, x):
    shares = dist.OrderedLogistic(x[0], ZERO[:1]).probs
    if shares[0] > 0.5:
        return theta @ x
    return x @ theta


def identity_network():
    network = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Dropout(0.5), nn.BatchNorm1d(2, eps=1e-12)).eval()
    network[0].weight.data.copy_(EYE)
    return network


NETWORK = identity_network()


def with_noise(noise):
    observe_with = lambda mean: pyro.sample("y", dist.Normal(mean, noise))  # noqa: E731
    observe_with(normal() @ box())


class Callable:
    noise = 0.5

    def __call__(self):
        with_noise(self.noise)

    @experiment
    def method(self):
        with_noise(self.noise)


class DecoratedCall:
    @experiment
    def __call__(self):
        with_noise(0.5)


class Module(PyroModule):
    def __init__(self):
        super().__init__()
        self.theta = PyroSample(dist.Normal(ZERO, 1.0).to_event(1))
        self.noise = PyroParam(torch.tensor(0.5), constraint=dist.constraints.positive)
        self.gain = nn.Parameter(torch.tensor(1.0))

    def forward(self):
        first = self.theta[0]
        x = box()
        pyro.sample("y", dist.Normal(self.gain * (first * x[0] + self.theta[1] * x[1]), self.noise))


class DecoratedModule(Module):
    forward = experiment(Module.forward)


class Shifted(dist.Normal):
    """Overrides both methods, so nothing that is known of its parent holds."""

    def rsample(self, sample_shape=()):
        return super().rsample(sample_shape) + 1

    def log_prob(self, value):
        return super().log_prob(value - 1)


class ThroughNumpy(dist.TorchDistribution):
    arg_constraints, support = {}, dist.constraints.real

    def __init__(self, loc):
        self.loc = loc
        super().__init__()

    def sample(self, sample_shape=()):
        return torch.tensor(self.loc.numpy() + 0.5 * torch.randn(()).numpy())

    def log_prob(self, value):
        return dist.Normal(self.loc, 0.5).log_prob(value)


class NoDensity(ThroughNumpy):
    log_prob = torch.distributions.Distribution.log_prob


class NumpySampler(ThroughNumpy):
    def sample(self, sample_shape=()):
        return self.loc + 0.5 * GENERATOR.normal()


def design_first():
    x = box()
    observe(normal() @ x)


FAST = {
    "matmul": linear(),
    "sum": linear(lambda theta, x: (theta * x).sum()),
    "python sum": linear(lambda theta, x: sum(a * b for a, b in zip(theta, x))),
    "indexing": linear(lambda theta, x: theta[0] * x[0] + theta[..., -1] * x[1:][0]),
    "tensor indices": linear(lambda theta, x: theta[torch.tensor([1, 0])] @ x.flip(0)),
    "computed index": linear(lambda theta, x: theta[x.argmax()] * x.max() + theta[..., x.argmin()] * x.min()),
    "two computed indices": linear(
        lambda t, x: t.outer(x)[x.argmax(), x.argmax()] + t.outer(x)[None, :, x.argmin()][0, x.argmin()]
    ),
    "Vindex": linear(lambda theta, x: Vindex(theta * x)[x.argmax()] + Vindex(theta * x)[x.argmin()]),
    "one_hot": linear(lambda t, x: ((nn.functional.one_hot(x.argmax(), 2) + EYE[x.argmin()]) * t) @ x),
    "constant mask": linear(lambda theta, x: (theta * x)[torch.tensor([True, True])].sum()),
    "einsum": linear(lambda theta, x: torch.einsum("i,i->", theta, x)),
    "matrices": linear(lambda theta, x: (theta[None] @ EYE @ x.view(2, 1)).squeeze()),
    "solve": linear(lambda theta, x: torch.linalg.solve(2 * EYE, 2 * theta) @ x),
    "mean": linear(lambda theta, x: 2 * (theta * x).mean(0)),
    "cumsum": linear(lambda theta, x: (theta * x).cumsum(0)[-1]),
    "sort": linear(lambda theta, x: (theta * x).sort().values.sum()),
    "where": linear(lambda theta, x: torch.where(x[0] > 0, theta @ x, x @ theta)),
    "in-place sum": linear(accumulate),
    "writing into a copy": linear(write_into_copy),
    "detach": linear(lambda theta, x: theta @ x.detach()),
    "numpy constants": linear(lambda theta, x: theta @ torch.from_numpy(np.eye(2, dtype="float32")) @ x),
    "deterministic": linear(lambda theta, x: pyro.deterministic("mean", theta @ x)),
    "Delta": linear(lambda theta, x: pyro.sample("mean", dist.Delta(theta @ x))),
    "plate": linear(prior=plated),
    "nested plates": linear(prior=nested_plates),
    "sequential plate": linear(prior=sequential_plate),
    "sample_shape": linear(prior=lambda: pyro.sample("theta", dist.Normal(0.0, 1.0), sample_shape=(2,))),
    "expand": linear(prior=lambda: pyro.sample("theta", dist.Normal(0.0, 1.0).expand([2]))),
    "MultivariateNormal": linear(prior=lambda: pyro.sample("theta", dist.MultivariateNormal(ZERO, EYE))),
    "torch.distributions": linear(prior=lambda: pyro.sample("theta", dist.Independent(dist.Normal(ZERO, ONE), 1))),
    "plate over outcomes": linear(outcome=inside(lambda: pyro.plate("readings", 1), observe)),
    "obs=None": linear(outcome=lambda mean: pyro.sample("y", dist.Normal(mean, 0.5), obs=None)),
    "own subclass": linear(outcome=lambda mean: pyro.sample("y", Shifted(mean - 1, 0.5))),
    "param": linear(lambda theta, x: pyro.param("gain", torch.tensor(1.0)) * theta @ x),
    "lazy param": linear(lambda theta, x: pyro.param("gain", lambda: ONE, dist.constraints.positive) * theta @ x),
    "nn.Module": linear(lambda theta, x: theta @ NETWORK(x[None])[0]),
    "pyro.module": linear(lambda theta, x: theta @ pyro.module("network", NETWORK)(x[None])[0]),
    "PyroModule": experiment(Module()),
    "decorated forward": DecoratedModule(),
    "partial": experiment(functools.partial(with_noise, 0.5)),
    "partial of an experiment": functools.partial(experiment(with_noise), noise=0.5),
    "callable object": experiment(Callable()),
    "decorated __call__": DecoratedCall(),
    "method": Callable().method,
    "float64": linear(lambda theta, x: theta.double() @ x.double()),
    "float64 prior": linear(
        lambda theta, x: (theta * x).sum(), lambda: pyro.sample("theta", dist.Normal(ZERO.double(), 1.0))
    ),
    "design first": experiment(design_first),
    "past": experiment(lambda past: observe(normal() @ box() * ONE[past.t] + 0 * past.last("y", 0))),
}

# Each with a part of the line that the message must point at.
LOOPED = {
    "if": (linear(branch), "if x[0] > 0"),
    "item": (linear(lambda theta, x: torch.tensor((theta @ x).item())), "(theta @ x).item()"),
    "math": (linear(lambda theta, x: theta @ x + 0 * math.exp(x[0])), "math.exp"),
    "tensor of tensors": (linear(lambda theta, x: torch.tensor([theta[0], theta[1]]) @ x), "torch.tensor(["),
    "numpy": (linear(lambda theta, x: torch.tensor(np.dot(theta.numpy(), x.numpy()))), "np.dot"),
    "fresh tensor": (linear(write_into_fresh), "terms[0], terms[1] ="),
    "varying mask": (linear(lambda theta, x: (theta * x)[x > 0].sum() + (theta * x)[x <= 0].sum()), "[x > 0]"),
    "sampler": (linear(outcome=lambda mean: pyro.sample("y", ThroughNumpy(mean))), "self.loc.numpy()"),
}


def outcome_first():
    observe(normal().sum())
    box()


def sometimes(theta, x):
    return pyro.sample("extra", dist.Normal(0.0, 1.0)) if theta[0] > 0 else theta @ x


def reseeding(theta, x):
    torch.manual_seed(3)
    return theta @ x


def after(statement):
    return linear(lambda theta, x: (statement(theta, x), theta @ x)[1])


def saturating(mean):
    pyro.sample("y", dist.TransformedDistribution(dist.Normal(30 * mean, 1.0), dist.transforms.SigmoidTransform()))


def bernoulli(name="lapse"):
    return pyro.sample(name, dist.Bernoulli(0.5))


HIDDEN = "'y' depends on randomness.*pyro.sample"
REFUSED = {
    "undecorated": (design_first, "dad.experiment"),
    "factory": (dad.models.ces, "call it first"),
    "misspelt design": (dad.experiment("xx", "y")(design_first), "'xx'.*Did you mean 'x'"),
    "missing outcome": (linear(outcome=lambda mean: None), "never draws a site named 'y'"),
    "missing target": (linear(targets="thetta"), "'thetta'.*Did you mean 'theta'"),
    "missing argument": (experiment(with_noise), "'noise'.*functools.partial"),
    "outcome first": (experiment(outcome_first), "'y' is drawn before design 'x'"),
    "no latent": (linear(prior=lambda: ONE), "no latent"),
    "factor": (after(lambda theta, x: pyro.factor("penalty", theta.sum())), "'penalty' is a pyro.factor"),
    "scale": (linear(outcome=inside(lambda: poutine.scale(scale=2.0), observe)), "'y' is scaled"),
    "subsample": (linear(outcome=inside(lambda: pyro.plate("p", 9, subsample_size=3), observe)), "'y' is scaled"),
    "mask": (linear(outcome=inside(lambda: poutine.mask(mask=False), observe)), "'y' is masked"),
    "dist.mask": (linear(prior=lambda: pyro.sample("theta", dist.Normal(ZERO, 1).mask(False))), "'theta' is masked"),
    "pilot data": (after(lambda t, x: pyro.sample("pilot", dist.Normal(t, 1), obs=ONE)), "'pilot' is observed.*prior"),
    "condition": (experiment(poutine.condition(design_first, {"theta": ONE})), "'theta' is observed"),
    "drawn twice": (after(lambda theta, x: normal()), "'theta' is drawn twice"),
    "drawn sometimes": (linear(prior=lambda: sometimes(normal(), ONE) * ONE), "'extra' is not drawn.*every run"),
    "latent after design": (after(lambda theta, x: bernoulli()), "'lapse' is drawn after the design.*per_trial"),
    "latent given design": (
        experiment(lambda: observe(pyro.sample("theta", dist.Normal(box().sum(), 1.0)))),
        "'theta' depends on the design",
    ),
    "design given latent": (
        experiment(lambda: observe(pyro.sample("x", dist.Normal(normal().sum(), 1.0)))),
        "'x' depends on a latent",
    ),
    "continuous per_trial": (linear(lambda t, x: t @ normal("jitter"), per_trial="jitter"), "'jitter' is continuous"),
    "target given nuisance": (
        linear(prior=lambda: pyro.sample("theta", dist.Normal(normal("mu"), 1.0)), targets="theta"),
        "target 'theta' depends on a latent",
    ),
    "random": (linear(lambda theta, x: theta @ x + random.random()), HIDDEN),
    "rare random": (linear(lambda theta, x: theta @ x * (random.random() > 1e-6)), HIDDEN),
    "numpy.random": (linear(lambda theta, x: theta @ x + np.random.normal()), HIDDEN),
    "numpy generator": (linear(lambda theta, x: theta @ x + GENERATOR.normal()), HIDDEN),
    "numpy sampler": (linear(outcome=lambda mean: pyro.sample("y", NumpySampler(mean))), HIDDEN),
    "torch.randn": (linear(lambda theta, x: theta @ x + torch.randn(())), HIDDEN),
    "rare torch.rand": (linear(lambda theta, x: theta @ x * (torch.rand(()) > 1e-6)), HIDDEN),
    "bare sample": (linear(lambda theta, x: dist.Normal(theta @ x, 1.0).sample()), HIDDEN),
    "dropout": (linear(lambda theta, x: nn.functional.dropout(theta) @ x), HIDDEN),
    "manual_seed": (linear(reseeding), HIDDEN),
    "unknown param": (linear(lambda theta, x: pyro.param("unset") * theta @ x), "'unset' is not in the param store"),
    "no density": (linear(outcome=lambda mean: pyro.sample("y", NoDensity(mean))), "'y' lacks a sampler, a density"),
    "improper prior": (
        linear(prior=lambda: pyro.sample("theta", dist.ImproperUniform(dist.constraints.real, (), (2,)))),
        "'theta' lacks a sampler",
    ),
    "Delta outcome": (linear(outcome=lambda mean: pyro.sample("y", dist.Delta(mean))), "'y' is a Delta"),
    "negative prior scale": (
        linear(prior=lambda: pyro.sample("theta", dist.Normal(ZERO, -1.0))),
        "'theta' has invalid",
    ),
    "negative noise": (linear(outcome=lambda mean: pyro.sample("y", dist.Normal(0.0, mean))), "'y' has invalid"),
    "probability past 1": (linear(outcome=lambda mean: pyro.sample("y", dist.Bernoulli(mean))), "'y' has invalid"),
    "negative concentration": (
        linear(lambda theta, x: theta * x, outcome=lambda mean: pyro.sample("y", dist.Dirichlet(mean + 2))),
        "'y' has invalid",
    ),
    "empty design range": (linear(design=lambda: pyro.sample("x", dist.Uniform(ONE, -ONE))), "'x' has an empty range"),
    "noise lost to rounding": (linear(lambda theta, x: theta @ x + 1e8), "'y' is lost to rounding.*float64"),
    "saturating outcome": (linear(outcome=saturating), "'y' pile up.*Censored"),
    "censored prior": (
        linear(prior=lambda: pyro.sample("theta", dad.distributions.Censored(dist.Normal(ZERO, 1.0), low=0.0))),
        "'theta' mixes point masses",
    ),
    "infinite tensor bound": (
        linear(prior=lambda: pyro.sample("theta", dad.distributions.TruncatedNormal(ZERO, 1.0, ZERO, ONE / ZERO))),
        "'theta' has a bound",
    ),
    "transformed count": (
        linear(
            prior=lambda: pyro.sample(
                "theta", dist.TransformedDistribution(dist.Poisson(ONE), dist.transforms.AffineTransform(9.0, 1.0))
            )
        ),
        "'theta' is a transformed discrete",
    ),
    "past of a latent": (experiment(lambda past: observe(normal() @ box() + past.last("theta", 0.0))), "'theta'"),
    "past of another shape": (experiment(lambda past: observe(normal() @ box() + past.last("x", 0.0)[0])), "shape"),
    "table too short": (experiment(lambda past: observe(normal() @ box() * ONE[past.t])), "trial 3.*past.t"),
    "past not handed over": (experiment(lambda: FAST["past"]()), "'x' takes `past`"),
    "count lost to rounding": (
        linear(outcome=lambda mean: pyro.sample("y", dist.NegativeBinomial(1e7 * mean.exp(), 0.5))),
        "'y' is lost to rounding",
    ),
    "continuous max_uses": (linear(max_uses=1), "'x' is continuous"),
}


def assert_linear_gaussian(trial, n):
    u, context = trial.prior.sample(n), trial.space.start(n).context
    x = trial.space.sample(trial.space.start(n)).requires_grad_(not trial.looped)
    y = trial.draw_outcome(u, x, context)
    theta = torch.cat([value.reshape(n, -1) for value in trial.prior.values(u).values()], 1).to(x.dtype)
    for draws, spread in ((theta, 1), (x, 3**-0.5), (y - (theta * x).sum(1, keepdim=True), 0.5)):
        assert (draws.mean(0).abs() < 4.5 * spread / n**0.5).all()
        assert ((draws.std(0) / spread - 1).abs() < 4.5 / (2 * n) ** 0.5).all()
    # Two latents against two trials: a size at which mixing up the batch with the vector would go unnoticed.
    found = trial.log_likelihood(u[:2, None], x[None, :2], y[None, :2], context[None, :2])
    torch.testing.assert_close(found, dist.Normal(theta[:2] @ x[:2].T, 0.5).log_prob(y[:2].T), rtol=1e-4, atol=1e-4)
    if not trial.looped:
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], theta, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", FAST)
def test_spelling_is_batched_and_right(name):
    stored = set(pyro.get_param_store().keys())
    trial = Trial(FAST[name], 2)
    assert not trial.looped
    assert_linear_gaussian(trial, 2000)
    assert set(pyro.get_param_store().keys()) == stored


@pytest.mark.parametrize("name", LOOPED)
def test_spelling_is_looped_and_right(name):
    model, line = LOOPED[name]
    with pytest.warns(dad.DesignWarning, match="plain loop.*test_spellings.py, line.*torch.where") as caught:
        trial = Trial(model, 2)
        assert_linear_gaussian(trial, 200)
    assert len(caught) == 1 and line in str(caught[0].message)


def test_an_operation_with_no_batching_rule_is_silent_and_left_uncompiled(capfd):
    trial = Trial(linear(lambda theta, x: theta @ x + 0 * torch.histc(x.detach()).sum()), 1)
    u = trial.prior.sample(3)
    trial.log_likelihood(u, u, u[:, :1], trial.space.start(3).context)
    assert not trial.looped and not trial.density.fusable and not capfd.readouterr().err


def test_a_branch_on_a_tensor_that_pyro_filled_is_not_frozen():
    with pytest.warns(dad.DesignWarning, match="plain loop"):
        assert Trial(linear(ordinal_branch), 1).looped


@pytest.mark.filterwarnings("ignore::pyro_dad.DesignWarning")
@pytest.mark.parametrize("name", REFUSED)
def test_spelling_is_refused_before_training(name):
    model, message = REFUSED[name]
    before = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2:]
    with pytest.raises(dad.ModelError, match=message):
        dad.Policy(model, 3)
    assert before == (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2:])

"""A jump must be found, since a pathwise gradient misses it. A mere kink must not be."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_dad as dad
from pyro_dad.distributions import Censored, TruncatedNormal
from pyro_dad.tracing.jumps import find_jumps
from pyro_dad.tracing.trial import Trial

TABLE, EDGES = torch.tensor([0.3, 1.0, -0.5, 2.0]), torch.tensor([-1.0, 0.0, 1.0])


def model(outcome, unit=1.0, origin=0.0):
    @dad.experiment("x", "y")
    def trial(past):
        theta = pyro.sample("theta", dist.Normal(0.0, 1.0))
        x = (pyro.sample("x", dist.Uniform(origin - 2 * unit, origin + 2 * unit)) - origin) / unit
        pyro.sample("y", outcome(theta, x, past))

    return trial


def through(effect, **units):
    return model(lambda theta, x, past: dist.Normal(theta * effect(x, theta), 1.0), **units)


def moving(bound):
    @dad.experiment("x", "y")
    def trial(past):
        theta = pyro.sample("theta", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(theta * pyro.sample("x", dist.Uniform(0.0, bound(past))), 1.0))

    return trial


DESIGN, OUTCOME, BOTH, NEITHER = (True, False), (False, True), (True, True), (False, False)
CASES = {
    "round": (through(lambda x, _: x.round()), DESIGN),
    "fine round": (through(lambda x, _: x.round(decimals=5)), DESIGN),
    "floor division": (through(lambda x, _: x // 0.5), DESIGN),
    "comparison": (through(lambda x, _: x > 0.3), DESIGN),
    "comparison with a latent": (through(lambda x, theta: (x > theta).float()), DESIGN),
    "small step": (through(lambda x, _: x + 0.02 * (x > 1.5)), DESIGN),
    "step among kinks": (through(lambda x, _: (x + 1).abs() + torch.where(x > 1, x, 1) + (x > 0)), DESIGN),
    "tiny units": (through(lambda x, _: x > 0.3, unit=1e-6), DESIGN),
    "far origin": (through(lambda x, _: x > 0.3, origin=1000.0), DESIGN),
    "sign": (through(lambda x, _: x.sign()), DESIGN),
    "x / |x|": (through(lambda x, _: x / x.abs()), DESIGN),
    "angle": (through(lambda x, theta: torch.atan2(x, theta)), DESIGN),
    "remainder": (through(lambda x, _: x % 0.7), DESIGN),
    "threshold": (through(lambda x, _: torch.threshold(x, 1.0, 0.0)), DESIGN),
    "cast": (through(lambda x, _: x.long()), DESIGN),
    "table": (through(lambda x, _: TABLE[(x + 2).long().clamp(max=3)]), DESIGN),
    "bucketize": (through(lambda x, _: TABLE[torch.bucketize(x, EDGES)]), DESIGN),
    "searchsorted": (through(lambda x, _: TABLE[torch.searchsorted(EDGES, x[None])[0]]), DESIGN),
    "nearest": (through(lambda x, _: TABLE[(x - EDGES).abs().argmin()]), DESIGN),
    "broken where": (through(lambda x, _: torch.where(x > 0, x + 1, x)), DESIGN),
    "support moves with both": (model(lambda theta, x, _: dist.Uniform(theta * x, theta * x + 1)), BOTH),
    "support moves with the design": (model(lambda theta, x, _: TruncatedNormal(theta, 1.0, low=x)), BOTH),
    "support moves with the latent": (model(lambda theta, x, _: TruncatedNormal(x, 1.0, low=theta)), OUTCOME),
    "limit moves with the design": (model(lambda theta, x, _: Censored(dist.Normal(theta, 1.0), low=x)), DESIGN),
    "step in the last outcome": (
        model(lambda theta, x, past: dist.Normal(theta * x + (past.last("y", 0.0) > 0), 1)),
        OUTCOME,
    ),
    "step in the last design": (
        model(lambda theta, x, past: dist.Normal(theta * (x + past.last("x", 0.0).round()), 1)),
        DESIGN,
    ),
    "bound steps with the last outcome": (moving(lambda past: 1.0 + (past.last("y", 0.0) > 0)), OUTCOME),
    "smooth": (through(lambda x, _: x.sin()), NEITHER),
    "where": (through(lambda x, _: torch.where(x > 0, x, 0.1 * x)), NEITHER),
    "where, far from zero": (through(lambda x, _: torch.where(x > 0, x, 0.1 * x), origin=1000.0), NEITHER),
    "where on a latent": (through(lambda x, theta: torch.where(theta > 0, x, x + 1)), NEITHER),
    "product with a mask": (through(lambda x, theta: (x > theta) * (x - theta)), NEITHER),
    "clamp": (through(lambda x, _: x.clamp(-1, 1)), NEITHER),
    "relu": (through(lambda x, theta: (x - theta).relu()), NEITHER),
    "abs": (through(lambda x, theta: (x - theta).abs()), NEITHER),
    "cusp": (through(lambda x, theta: (1e-4 + (x - theta).abs()).log()), NEITHER),
    "signed square": (through(lambda x, _: x.sign() * x.square()), NEITHER),
    "max": (through(lambda x, theta: torch.maximum(x, theta) + (x * TABLE).max() + (x * TABLE).max(0).values), NEITHER),
    "sort": (through(lambda x, _: (x * TABLE).sort().values[1]), NEITHER),
    "wrapped phase": (through(lambda x, _: (4 * x % (2 * math.pi)).cos()), NEITHER),
    "rounded latent": (through(lambda x, theta: x * theta.round()), NEITHER),
    "table of trials": (model(lambda theta, x, past: dist.Normal(theta * x * TABLE[past.t], 1.0)), NEITHER),
    "Laplace": (model(lambda theta, x, _: dist.Laplace(theta * x, 1.0)), NEITHER),
    "Gamma": (model(lambda theta, x, _: dist.Gamma(2.0, (theta * x).exp())), NEITHER),
    "Beta": (model(lambda theta, x, _: dist.Beta(2 + (theta * x).tanh(), 2.0)), NEITHER),
    "fixed truncation": (model(lambda theta, x, _: TruncatedNormal(theta * x, 1.0, -1.0, 2.0)), NEITHER),
    "fixed censoring": (model(lambda theta, x, _: Censored(dist.Normal(theta * x, 0.2), low=0.0)), NEITHER),
    "Bernoulli": (model(lambda theta, x, _: dist.Bernoulli(logits=theta - x)), NEITHER),
    "ordered times": (moving(lambda past: 1 + past.last("x", 0.0)), NEITHER),
}


@pytest.mark.parametrize("name", CASES)
def test_jumps(name):
    trial = Trial(CASES[name][0], 2)
    assert not trial.looped and find_jumps(trial) == CASES[name][1]


@pytest.mark.parametrize("name", ["round", "support moves with both"])
def test_the_pathwise_gradient_is_refused_at_a_jump(name):
    with pytest.raises(dad.ModelError, match=r"cannot differentiate.*'x'"):
        dad.fit(CASES[name][0], 2, gradient="pathwise", steps=1, progress=False)

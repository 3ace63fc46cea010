"""Small models for the tests of live runs, posteriors and trial files. Each is traced once."""

import functools

import pyro
import pyro.distributions as dist
import torch

import pyro_dad as dad
from pyro_dad.process import seeded
from pyro_dad.tracing.trial import Trial

T = 6


@dad.experiment(design="x", outcome="y")
def line():
    slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
    x = pyro.sample("x", dist.Uniform(-2.0, 2.0))
    pyro.sample("y", dist.Normal(slope * x, 0.5))


@dad.experiment(design=["level", "place"], outcome=["choice", "time"], max_uses=2)
def task():
    skill = pyro.sample("skill", dist.Normal(0.0, 1.0))
    level = pyro.sample("level", dist.Categorical(torch.ones(3)))
    place = pyro.sample("place", dist.Normal(torch.zeros(1, 2), 1.0).to_event(2))
    pyro.sample("choice", dist.Bernoulli(logits=skill - level + place.sum()))
    pyro.sample("time", dist.LogNormal(-skill, 0.5))


@dad.experiment(design="size", outcome="count")
def counting():
    rate = pyro.sample("rate", dist.Beta(2.0, 2.0))
    size = pyro.sample("size", dist.Categorical(torch.ones(20)))
    pyro.sample("count", dist.Binomial(size.float(), rate))


discounting = dad.models.discounting()
location = dad.models.location_finding()


@functools.cache
def traced(model):
    return Trial(model, T)


@functools.cache
def policy(model, seed=0):
    with seeded(seed):
        return dad.Policy(traced(model), T)


@functools.cache
def random_policy(model):
    return dad.baselines.Random(traced(model), T)


def answer(run, *answers):
    """Gives these answers, with None for a missed one, and returns the designs that they met."""
    designs = []
    for y in answers:
        designs.append(run.propose())
        run.skip() if y is None else run.record({"y": y})
    return designs


def same(a, b):
    """Whether two histories are identical."""
    torch.testing.assert_close(
        (a.designs, a.outcomes, a.missed), (b.designs, b.outcomes, b.missed), rtol=0, atol=0, equal_nan=True
    )
    return True

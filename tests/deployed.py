"""Models of every kind of design space, for the tests of saved and exported policies."""

import functools

import pyro
import pyro.distributions as dist
import torch
from torch import nn

import pyro_dad as dad
from pyro_dad.belief import belief_policy
from pyro_dad.process import seeded
from pyro_dad.strategy import RandomDesigns, play
from pyro_dad.tracing.trial import Trial

T = 6


@dad.experiment(design=["sooner", "later"], outcome="y", constraint=lambda sooner, later: sooner < later, max_uses=1)
def pairs():
    """Exactly T designs are allowed."""
    theta = pyro.sample("theta", dist.Normal(0.0, 1.0))
    sooner = pyro.sample("sooner", dist.Categorical(torch.ones(4)))
    later = pyro.sample("later", dist.Categorical(torch.ones(4)))
    amounts = torch.tensor([1.0, 2.0, 5.0, 9.0])
    logit = theta * amounts[later] - amounts[sooner]
    pyro.sample("y", dist.Categorical(logits=torch.stack([logit, -logit, 0 * logit])))


def schedule(gap=1.0):
    @dad.experiment(design=["tube", "time"], outcome=["count", "level"])
    def model(past):
        """Mixed designs that both depend on the past, and two outcomes, one with a support that moves."""
        rate = pyro.sample("rate", dist.LogNormal(-2.0, 0.5))
        tube = pyro.sample("tube", dist.Binomial(1.0 + past.t % 2, 0.5)).long()
        time = pyro.sample("time", dist.Uniform(past.last("time", 0.0) + gap, 24.0 - 2 * gap * (T - 1 - past.t)))
        pyro.sample("count", dist.Binomial(torch.tensor([5.0, 10.0, 20.0])[tube], torch.exp(-rate * time)))
        pyro.sample("level", dist.LogNormal(-rate * time, 0.3))

    return model


@dad.experiment(design=["blend", "dose", "heat"], outcome="y")
def mixture():
    """float64, with a simplex, transformed designs, and bounds that float32 cannot hold."""
    one = torch.ones((), dtype=torch.float64)
    theta = pyro.sample("theta", dist.Normal(0 * one.expand(3), one).to_event(1))
    blend = pyro.sample("blend", dist.Dirichlet(one.expand(3)))
    dose = pyro.sample(
        "dose", dist.TransformedDistribution(dist.Uniform(-3 * one, one), dist.transforms.ExpTransform())
    )
    heat = pyro.sample("heat", dist.Uniform(-0.7 * one, 0.1 + dose.erf() + dose.atan()))
    reading = dist.Normal(((theta * blend).sum() * dose + heat).sigmoid(), 0.2 * one)
    pyro.sample("y", dad.distributions.Censored(reading, low=0.1, high=0.7))


def branching(step=2.0):
    @dad.experiment(design="x", outcome="y")
    def model(past):
        """Its bounds cannot be traced."""
        theta = pyro.sample("theta", dist.Normal(0.0, 1.0))
        x = pyro.sample("x", dist.Uniform(0.0, step if past.t % 2 else 1.0))
        pyro.sample("y", dist.Normal(theta * x, 1.0))

    return model


class Gru(dad.networks.DesignNetwork):
    """A user's own network."""

    def __init__(self, gain=1.0):
        super().__init__()
        self.gain = gain

    def build(self, sizes):
        self.cell, self.out = nn.GRUCell(sizes.design + sizes.outcome, 8), nn.Linear(8, sizes.design)

    def start(self, n):
        return torch.ones(n, 8)

    def propose(self, state, t):
        return self.gain * self.out(state)

    def update(self, state, x, y, t):
        return self.cell(torch.cat([x, y], 1), state)

    def settings(self):
        return {"gain": self.gain}


MODELS = {
    "location": dad.models.location_finding(),
    "discounting": dad.models.discounting(),
    "pairs": pairs,
    "schedule": schedule(),
    "mixture": mixture,
    "branching": branching(),
}
NETWORKS = [
    name
    for name in dad.networks.__all__
    if name != "DesignNetwork" and issubclass(getattr(dad.networks, name), dad.networks.DesignNetwork)
] + ["Handover"]


@functools.cache
def traced(model):
    return Trial(MODELS[model], T)


@functools.cache
def policy_for(model, network="Recurrent"):
    """An untrained policy. Its weights are shaken, so that none keeps a value that a fresh policy would share."""
    made = {"Gru": Gru, "Handover": lambda: dad.networks.Recurrent(handover=True)}
    with seeded(1), torch.no_grad():
        if network == "Belief":
            return belief_policy(traced(model))
        policy = dad.Policy(traced(model), T, made.get(network, getattr(dad.networks, network, None))())
        for weight in policy.parameters():
            weight += 0.03 * torch.randn_like(weight)
    return policy


def random_trials(model, n):
    """Flat histories of random designs, with about a quarter of the responses missed."""
    trial = traced(model)
    with seeded(2):
        trials = play(trial, RandomDesigns(trial.space, T), trial.prior.sample(n))
        answered = torch.rand(n, T) > 0.25
    return trials.of(trials.designs, trials.outcomes * answered[..., None], answered)

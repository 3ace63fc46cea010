"""Small models whose information is known, and ways to compare with it."""

import itertools
import math

import pyro
import pyro.distributions as dist
import torch
from torch import nn

import pyro_dad as dad
from pyro_dad.strategy import Strategy
from pyro_dad.tracing.trial import Trial


def linear_gaussian(size, noise, scale=1.0, shift=0.0, **roles):
    """y = θ·x + noise for a standard Normal θ, with the outcome in other units if asked."""

    @dad.experiment(design="x", outcome="y", **roles)
    def model():
        theta = pyro.sample("theta", dist.Normal(torch.zeros(size), 1.0).to_event(1))
        x = pyro.sample("x", dist.Uniform(-torch.ones(size), 1.0).to_event(1))
        pyro.sample("y", dist.Normal(shift + scale * (theta @ x), scale * noise))

    return model


def linear_information(designs, noise):
    designs = designs.double()
    return float(torch.logdet(torch.eye(designs.shape[1]) + designs.T @ designs / noise**2) / 2)


@dad.experiment(design="x", outcome="y")
def logistic():
    theta = pyro.sample("theta", dist.Normal(0.0, 1.0))
    x = pyro.sample("x", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Bernoulli(logits=2 * (x - theta)))


class Listed(Strategy):
    """Asks the rows of `designs` in turn."""

    def __init__(self, model, designs):
        self.designs, self.T = designs, len(designs)
        self.space = Trial.of(model, self.T).space

    def choose(self, memory, position):
        return self.designs[position.context[:, 0].long()].to(self.space.designs.dtype)


class Affine(nn.Module):
    """A policy with so few weights that each one's gradient can be checked."""

    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(torch.tensor([0.7, -0.3, 0.4]))

    def start(self, n):
        return torch.zeros(n, 2)

    def propose(self, state, t):
        return self.weights[:1] + state @ self.weights[1:, None]

    def update(self, state, x, y, t):
        return state + torch.cat([x, y[:, :1]], 1)


def exact_information(policy, log_likelihood, values):
    """The information under a standard Normal latent, by quadrature over it and a sum over every history."""
    theta = torch.linspace(-6, 6, 241)
    log_prior = (-0.5 * theta**2).log_softmax(0)
    total = 0
    for history in itertools.product(values, repeat=policy.T):
        memory, position, score = policy.begin(1), policy.space.start(1), 0
        for y in torch.tensor(history)[:, None, None]:
            design = policy.choose(memory, position)
            score = score + log_likelihood(theta, design[0, 0], y[0, 0])
            memory = policy.absorb(memory, position, design, y, None)
            position = policy.space.advance(position, design, y)
        total = total + ((log_prior + score).exp() * (score - (log_prior + score).logsumexp(0))).sum()
    return total


def mean_and_error(draw, repeats):
    draws = torch.stack([draw() for _ in range(repeats)])
    return draws.mean(0), draws.std(0) / math.sqrt(repeats)


def assert_brackets(estimate, truth):
    assert estimate.lower - 4 * estimate.lower_se < truth < estimate.upper + 4 * estimate.upper_se, (estimate, truth)

"""Benchmark experiments from the literature. Each factory returns an ordinary decorated model."""

import math
from typing import Literal

import pyro
import torch
from pyro.distributions import Bernoulli, Binomial, Categorical, Dirichlet, HalfNormal, LogNormal, Normal, Uniform  # type: ignore[attr-defined]

from .distributions import Censored, TruncatedNormal
from .errors import require_count
from .tracing.declaration import Experiment, experiment

__all__ = ["ces", "death_process", "discounting", "location_finding", "pharmacokinetics", "prey"]


def location_finding(sources: int = 2, dim: int = 2) -> Experiment:
    """Find hidden sources `theta` by measuring their summed, inverse-square signal at points `xi`.

    From Foster et al. (2021), where T = 30. The outcome is the log signal, with Normal noise.
    """
    sources, dim = require_count("sources", sources), require_count("dim", dim)

    @experiment(design="xi", outcome="y")
    def model() -> None:
        theta = pyro.sample("theta", Normal(torch.zeros(sources, dim), 1.0).to_event(2))
        xi = pyro.sample("xi", Normal(torch.zeros(dim), 1.0).to_event(1))
        signal = 0.1 + (1 / (1e-4 + (theta - xi).square().sum(-1))).sum()
        pyro.sample("y", Normal(signal.log(), 0.5))

    return model


def discounting(link: Literal["erf", "normal"] = "erf") -> Experiment:
    """Hyperbolic discounting: `now` today, or 100 after `delay` days? y = 1 means the later option.

    From Foster et al. (2021), where T = 20. Their code uses the "erf" link. Later work uses the "normal" CDF, which is
    noisier by a factor of √2, so figures do not carry from one link to the other.
    """
    if link not in ("erf", "normal"):
        raise ValueError(f"link must be 'erf' or 'normal', not {link!r}.")

    @experiment(design=["now", "delay"], outcome="y")
    def model() -> None:
        log_k = pyro.sample("log_k", Normal(-4.25, 1.5))
        alpha = pyro.sample("alpha", HalfNormal(2.0))
        now = pyro.sample("now", Uniform(0.0, 100.0))
        delay = pyro.sample("delay", LogNormal(3.125, 1.0))
        width = alpha + 1e-3 if link == "erf" else math.sqrt(2) * alpha.clamp(min=1e-6)
        advantage = 100 / (1 + log_k.exp() * delay) - now
        pyro.sample("y", Bernoulli(0.5 + 0.49 * torch.erf(advantage / width)))

    return model


def death_process() -> Experiment:
    """Count how many of a fresh population of 50 are infected by `time`, to learn the infection rate `theta`.

    From Foster et al. (2021), where T = 4.
    """

    @experiment(design="time", outcome="y")
    def model() -> None:
        theta = pyro.sample("theta", TruncatedNormal(1.0, 1.0, low=0.0))
        time = pyro.sample("time", LogNormal(0.0, 1.0))
        pyro.sample("y", Binomial(50, 1 - torch.exp(-time * theta)))

    return model


def ces() -> Experiment:
    """Constant elasticity of substitution: rate one basket of three goods against another, on a slider from 0 to 1.

    `baskets` is (2, 3), and T is usually 10. Ratings within 2⁻²² of an end are censored there. The rating is
    float64, because float32 is too coarse near 1.
    """
    edge = 2.0**-22

    @experiment(design="baskets", outcome="y")
    def model() -> None:
        rho = pyro.sample("rho", Uniform(0.01, 1.0))
        alpha = pyro.sample("alpha", Dirichlet(torch.ones(3)))
        u = pyro.sample("u", LogNormal(1.0, 3.0))
        baskets = pyro.sample("baskets", Uniform(torch.zeros(2, 3), 100.0).to_event(2))
        utility = ((alpha * (rho * baskets.clamp(min=1e-6).log()).exp()).sum(-1).log() / rho).exp()
        distance = ((baskets[0] - baskets[1]).square().sum() + 1e-20).sqrt()
        preference = Normal((u * (utility[0] - utility[1])).double(), (0.005 * u * (1 + distance)).double())
        rating = pyro.distributions.TransformedDistribution(preference, torch.distributions.SigmoidTransform())
        pyro.sample("y", Censored(rating, low=edge, high=1 - edge))

    return model


def prey() -> Experiment:
    """Count the prey eaten in 24 hours from a `population` of 1 to 300, to learn attack rate and handling time.

    T is usually 10. The dynamics dN/dt = -aN² / (1 + ahN²) are solved exactly.
    """

    @experiment(design="population", outcome="y")
    def model() -> None:
        attack = pyro.sample("attack", LogNormal(-1.4, 1.35))
        handling = pyro.sample("handling", LogNormal(-1.4, 1.35))
        start = pyro.sample("population", Categorical((torch.arange(301) > 0) / 300)).to(attack.dtype)
        q = attack * handling
        b = 24 * attack - q * start + 1 / start
        root = (b.square() + 4 * q).sqrt()
        left = torch.where(b >= 0, 2 / (b.abs() + root), (root + b.abs()) / (2 * q))
        pyro.sample("y", Binomial(start, (1 - left / start).clamp(0, 1)))

    return model


def pharmacokinetics() -> Experiment:
    """Measure a drug's concentration at a `time` within 24 hours of a dose, in a new patient on each trial.

    The latents are the absorption and elimination rates and the volume of distribution. T is usually 5 or 10.
    """

    @experiment(design="time", outcome="y")
    def model() -> None:
        absorption = pyro.sample("absorption", LogNormal(0.0, math.sqrt(0.05)))
        elimination = pyro.sample("elimination", LogNormal(math.log(0.1), math.sqrt(0.05)))
        volume = pyro.sample("volume", LogNormal(math.log(20.0), math.sqrt(0.05)))
        time = pyro.sample("time", Uniform(0.0, 24.0))
        curve = torch.exp(-elimination * time) - torch.exp(-absorption * time)
        mean = 400 / volume * absorption / (absorption - elimination) * curve
        pyro.sample("y", Normal(mean, (0.01 * mean.square() + 0.1).sqrt()))

    return model

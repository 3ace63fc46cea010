"""The bundled models against their published formulas, written here with NumPy and SciPy."""

import numpy as np
import pytest
import torch
from scipy import integrate, special, stats

import pyro_dad as dad
from pyro_dad.strategy import RandomDesigns, play
from pyro_dad.tracing.trial import Trial


def location(theta, xi, y):
    return stats.norm.logpdf(y, np.log(0.1 + sum(1 / (1e-4 + np.sum((source - xi) ** 2)) for source in theta)), 0.5)


def discounting_erf(log_k, alpha, now, delay, y):
    takes_now = 0.01 + 0.98 * (1 + special.erf((now - 100 / (1 + np.exp(log_k) * delay)) / (alpha + 0.001))) / 2
    return np.log(1 - takes_now if y else takes_now)


def discounting_normal(log_k, alpha, now, delay, y):
    return stats.bernoulli.logpmf(y, 0.01 + 0.98 * stats.norm.cdf((100 / (1 + np.exp(log_k) * delay) - now) / alpha))


def death(theta, time, y):
    return stats.binom.logpmf(y, 50, -np.expm1(-time * theta))


def ces(rho, alpha, u, baskets, y):
    first, second = ((alpha @ basket**rho) ** (1 / rho) for basket in baskets)
    eta = stats.norm(u * (first - second), 0.005 * u * (1 + np.linalg.norm(baskets[0] - baskets[1])))
    if y <= 2**-22:
        return eta.logcdf(special.logit(y))
    return eta.logsf(special.logit(y)) if y >= 1 - 2**-22 else eta.logpdf(special.logit(y)) - np.log(y * (1 - y))


def prey(attack, handling, population, y):
    def rate(_, n):
        return -attack * n**2 / (1 + attack * handling * n**2)

    left = integrate.solve_ivp(rate, (0, 24), [population], "LSODA", rtol=1e-9, atol=1e-12).y[0, -1]
    return stats.binom.logpmf(y, population, 1 - left / population)


def pharmacokinetics(absorption, elimination, volume, time, y):
    mean = 400 / volume * absorption / (absorption - elimination)
    mean *= np.exp(-elimination * time) - np.exp(-absorption * time)
    return stats.norm.logpdf(y, mean, np.sqrt(0.01 * mean**2 + 0.1))


def log_normal(centre, spread):
    return stats.lognorm(spread, scale=np.exp(centre))


LOCATION = {"theta": stats.norm(), "xi": stats.norm()}
DISCOUNTING = {
    "log_k": stats.norm(-4.25, 1.5),
    "alpha": stats.halfnorm(0, 2),
    "now": stats.uniform(0, 100),
    "delay": log_normal(3.125, 1),
}
# A model, its likelihood, and the distribution of each element of its latents and random designs.
MODELS = {
    "location": (dad.models.location_finding(), location, LOCATION),
    "location in one dimension": (dad.models.location_finding(1, 1), location, LOCATION),
    "location in three": (dad.models.location_finding(4, 3), location, LOCATION),
    "discounting, erf": (dad.models.discounting(), discounting_erf, DISCOUNTING),
    "discounting, normal": (dad.models.discounting("normal"), discounting_normal, DISCOUNTING),
    "death": (dad.models.death_process(), death, {"theta": stats.truncnorm(-1, np.inf, 1, 1)}),
    "ces": (
        dad.models.ces(),
        ces,
        {
            "rho": stats.uniform(0.01, 0.99),
            "alpha": stats.beta(1, 2),
            "u": log_normal(1, 3),
            "baskets": stats.uniform(0, 100),
        },
    ),
    "prey": (
        dad.models.prey(),
        prey,
        {"attack": log_normal(-1.4, 1.35), "handling": log_normal(-1.4, 1.35), "population": stats.randint(1, 301)},
    ),
    "pharmacokinetics": (
        dad.models.pharmacokinetics(),
        pharmacokinetics,
        {
            "absorption": log_normal(0, 0.05**0.5),
            "elimination": log_normal(np.log(0.1), 0.05**0.5),
            "volume": log_normal(np.log(20), 0.05**0.5),
            "time": stats.uniform(0, 24),
        },
    ),
}


@pytest.mark.filterwarnings("error::pyro_dad.DesignWarning")
@pytest.mark.parametrize("name", MODELS)
def test_model_follows_its_formulas(name):
    model, likelihood, marginals = MODELS[name]
    trial = Trial(model, 1)
    u = trial.prior.sample(8000)
    design, outcome, context, _ = (field[:, 0] for field in play(trial, RandomDesigns(trial.space, 1), u))
    sites = {**trial.prior.values(u), **trial.designs.unpack(design), **trial.outcomes.unpack(outcome)}
    sites = {site: value.double().numpy() for site, value in sites.items()}
    for site, expected in marginals.items():
        assert stats.kstest(sites[site].reshape(len(u), -1)[:, -1], expected.cdf).statistic < 0.028

    found = trial.log_likelihood(u, design, outcome, context)
    assert found.isfinite().all()
    expected = [likelihood(**{site: value[row] for site, value in sites.items()}) for row in range(60)]
    torch.testing.assert_close(found[:60].double(), torch.tensor(expected), rtol=2e-3, atol=2e-3)


def test_bad_settings_are_refused():
    with pytest.raises(ValueError, match="link"):
        dad.models.discounting("logit")
    with pytest.raises(ValueError, match="sources"):
        dad.models.location_finding(0)

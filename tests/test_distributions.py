import math

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

from pyro_dad.distributions import Censored, TruncatedNormal

ENDS = [
    (0.0, None),
    (None, -1.0),
    (-1.0, 4.0),
    (0.0, math.inf),
    (21.0, 23.0),
    (None, -30.0),
    (101.0, None),
    (1.0, 1.01),
]


def truncnorm(loc, low, high):
    return stats.truncnorm(
        -np.inf if low is None else (low - loc) / 2, np.inf if high is None else (high - loc) / 2, loc, 2
    )


@pytest.mark.parametrize(("low", "high"), ENDS)
def test_truncated_normal_matches_scipy(low, high):
    loc, expected = torch.tensor(1.0, requires_grad=True), truncnorm(1, low, high)
    fn = TruncatedNormal(loc, 2.0, low, high)
    draws = fn.rsample((20_000,))
    assert stats.kstest(draws.detach(), expected.cdf).pvalue > 1e-4
    points = draws[:50].detach()
    np.testing.assert_allclose(fn.log_prob(points).detach(), expected.logpdf(points.double()), rtol=1e-4, atol=1e-4)
    # The mean of an exponential family moves with its natural parameter by its variance.
    assert torch.autograd.grad(draws.mean(), loc)[0] == pytest.approx(expected.var() / 4, rel=0.05, abs=1e-6)
    slope = torch.autograd.grad(fn.log_prob(points[0]), loc)[0]
    assert slope == pytest.approx((float(points[0]) - expected.mean()) / 4, abs=2e-3)


BASES = {
    "Normal": (dist.Normal(1.0, 2.0), stats.norm(1, 2)),
    "LogNormal": (dist.LogNormal(0.0, 1.0), stats.lognorm(1)),
    "Exponential": (dist.Exponential(0.5), stats.expon(scale=2)),
    "Weibull": (dist.Weibull(2.0, 1.5), stats.weibull_min(1.5, scale=2)),
    "Gamma": (dist.Gamma(2.0, 1.0), stats.gamma(2)),
    "mirrored": (
        dist.TransformedDistribution(dist.Normal(0.0, 1.0), dist.transforms.AffineTransform(1.0, -2.0)),
        stats.norm(1, 2),
    ),
}


@pytest.mark.parametrize(("low", "high"), [(0.5, None), (None, 3.0), (0.5, 3.0)])
@pytest.mark.parametrize("name", BASES)
def test_censored_matches_scipy(name, low, high):
    base, expected = BASES[name]
    fn = Censored(base, low, high)
    assert stats.ks_2samp(fn.sample((5000,)), expected.rvs(5000, random_state=0).clip(low, high)).pvalue > 1e-4
    answers = {1.7: expected.logpdf(1.7), low: low and expected.logcdf(low), high: high and expected.logsf(high)}
    for value in {1.7, low, high} - {None}:
        assert fn.log_prob(torch.tensor(value)) == pytest.approx(answers[value], rel=1e-4)


def test_censored_normal_is_accurate_far_into_the_tails():
    loc = torch.linspace(-60, 60, 241, requires_grad=True)
    found = Censored(dist.Normal(loc, 1.0), low=0.0).log_prob(torch.tensor(0.0))
    np.testing.assert_allclose(found.detach(), stats.norm.logcdf(-loc.detach()), rtol=1e-5, atol=1e-6)
    assert torch.autograd.grad(found.sum(), loc)[0].isfinite().all()


def test_shapes_follow_the_limits():
    limits = torch.tensor([0.0, 1.0, 2.0])
    for fn in (TruncatedNormal(0.0, 1.0, low=limits), Censored(dist.Normal(0.0, 1.0), low=limits)):
        draws = fn.expand([2, 3]).sample((4,))
        assert draws.shape == fn.log_prob(draws).shape == (4, 2, 3) and (draws >= limits).all()


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="low < high"):
        TruncatedNormal(0.0, 1.0, 2.0, 1.0)
    with pytest.raises(ValueError, match="low < high"):
        Censored(dist.Normal(0.0, 1.0), 2.0, 1.0)
    with pytest.raises(ValueError, match="continuous scalar"):
        Censored(dist.Poisson(1.0), high=3.0)
    with pytest.raises(ValueError, match="support"):
        TruncatedNormal(0.0, 1.0, low=0.0).log_prob(torch.tensor(-1.0))

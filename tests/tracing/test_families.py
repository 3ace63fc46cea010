"""Each common distribution as a prior, as a design and as an outcome, against Pyro's own sampler and density."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.distributions import transforms
from scipy import stats

import pyro_dad as dad
from pyro_dad.distributions import Censored, TruncatedNormal
from pyro_dad.tracing.trial import Trial

pytestmark = pytest.mark.filterwarnings("error")
N = 4000
EYE, STEPS = torch.eye(2), torch.tensor([1.0, 2.0, 3.0])
SAMPLES = torch.tensor([[0.5, 2e6], [1.5, -1.0], [-2.25, 0.0]])


def mixture(components):
    return dist.MixtureSameFamily(dist.Categorical(STEPS), components)


# Each takes a parameter between 1 and 2.
FAMILIES = {
    "Normal": lambda a: dist.Normal(a, a),
    "LogNormal": lambda a: dist.LogNormal(a, 0.5),
    "HalfNormal": lambda a: dist.HalfNormal(a),
    "HalfCauchy": lambda a: dist.HalfCauchy(a),
    "Cauchy": lambda a: dist.Cauchy(a, 1.0),
    "StudentT": lambda a: dist.StudentT(3 * a, a),
    "Laplace": lambda a: dist.Laplace(a, 1.0),
    "Logistic": lambda a: dist.Logistic(a, 1.0),
    "Gumbel": lambda a: dist.Gumbel(a, 1.0),
    "Exponential": lambda a: dist.Exponential(a),
    "Gamma": lambda a: dist.Gamma(a, 2.0),
    "InverseGamma": lambda a: dist.InverseGamma(4 * a, 2.0),
    "Weibull": lambda a: dist.Weibull(a, 2.0),
    "Pareto": lambda a: dist.Pareto(a, 5.0),
    "Uniform": lambda a: dist.Uniform(-a, 2 * a),
    "Beta": lambda a: dist.Beta(a, 3.0),
    "Kumaraswamy": lambda a: dist.Kumaraswamy(a, 3.0),
    "VonMises": lambda a: dist.VonMises(a, 2.0),
    "Dirichlet": lambda a: dist.Dirichlet(STEPS + a),
    "MultivariateNormal": lambda a: dist.MultivariateNormal(a * EYE[0], EYE + a),
    "LowRankMultivariateNormal": lambda a: dist.LowRankMultivariateNormal(a * EYE[0], EYE[:, :1] + a, 1 + EYE[0]),
    "MultivariateStudentT": lambda a: dist.MultivariateStudentT(5.0, a * EYE[0], EYE),
    "LKJCholesky": lambda a: dist.LKJCholesky(3, a),
    "LKJ": lambda a: dist.LKJ(3, a),
    "TruncatedNormal": lambda a: TruncatedNormal(a, 1.0, 0.5, 2 * a),
    "half-open TruncatedNormal": lambda a: TruncatedNormal(a, 1.0, 0.0, math.inf),
    "Folded": lambda a: dist.FoldedDistribution(dist.Normal(a, 1.0)),
    "log-uniform": lambda a: dist.TransformedDistribution(dist.Uniform(-a, a), transforms.ExpTransform()),
    "shifted Gamma": lambda a: dist.TransformedDistribution(dist.Gamma(3.0, 1.0), transforms.AffineTransform(a, -2.0)),
    "mixture of Normals": lambda a: mixture(dist.Normal(a * STEPS, 0.5)),
    "mixture of Uniforms": lambda a: mixture(dist.Uniform(a * STEPS, a * STEPS + 2)),
    "mixture of vectors": lambda a: mixture(dist.Normal(a * STEPS[:, None] * EYE[0], 1.0).to_event(1)),
    "Censored": lambda a: Censored(dist.Normal(a, 1.0), 0.5, 2.5),
    "Bernoulli": lambda a: dist.Bernoulli(a / 3),
    "Bernoulli logits": lambda a: dist.Bernoulli(logits=a - STEPS).to_event(1),
    "Categorical": lambda a: dist.Categorical(STEPS + a),
    "long Categorical": lambda a: dist.Categorical(logits=a * torch.linspace(0, 2, 50)),
    "OneHotCategorical": lambda a: dist.OneHotCategorical(STEPS + a),
    "OrderedLogistic": lambda a: dist.OrderedLogistic(a, STEPS),
    "Binomial": lambda a: dist.Binomial(10, a / 3),
    "BetaBinomial": lambda a: dist.BetaBinomial(a, 2.0, 10),
    "Multinomial": lambda a: dist.Multinomial(4, STEPS + a),
    "DirichletMultinomial": lambda a: dist.DirichletMultinomial(STEPS + a, 4),
    "Poisson": lambda a: dist.Poisson(3 * a),
    "Geometric": lambda a: dist.Geometric(a / 3),
    "NegativeBinomial": lambda a: dist.NegativeBinomial(2 * a, 0.4),
    "GammaPoisson": lambda a: dist.GammaPoisson(2 * a, 0.7),
    "ZeroInflatedPoisson": lambda a: dist.ZeroInflatedPoisson(3 * a, gate=a / 5),
    "ZeroInflatedNegativeBinomial": lambda a: dist.ZeroInflatedNegativeBinomial(2 * a, probs=0.4, gate_logits=-a),
    "mixture of Poissons": lambda a: mixture(dist.Poisson(a * STEPS**2)),
    "Empirical": lambda a: dist.Empirical(SAMPLES, a * STEPS.log()),
}
REFUSED = {("Censored", "prior"), ("Censored", "design"), ("DirichletMultinomial", "prior")}


def assert_same_distribution(found, fn):
    expected = fn.sample((N,))
    for ours, theirs in zip(found.reshape(N, -1).T, expected.reshape(N, -1).T):
        assert (
            stats.ks_2samp(*(v.detach().double().round(decimals=4) for v in (ours, theirs)), method="asymp").pvalue
            > 1e-5
        )


def fixed(name):
    return FAMILIES[name](torch.tensor(1.5))


def model_with(prior=None, design=None):
    @dad.experiment("x", "y")
    def model():
        theta = pyro.sample("theta", prior or dist.Normal(0.0, 1.0))
        x = pyro.sample("x", design or dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(theta.sum().float().tanh() * x.sum().float().tanh(), 1.0))

    return model


@pytest.mark.parametrize("name", FAMILIES)
def test_prior(name):
    if (name, "prior") in REFUSED:
        with pytest.raises(dad.ModelError, match=r"'theta'.*compute this value"):
            Trial(model_with(prior=fixed(name)), 1)
        return
    prior = Trial(model_with(prior=fixed(name)), 1).prior
    u = prior.sample(N)
    assert prior.has_density and not any(part.obstacle for part in prior.parts)
    assert_same_distribution(prior.values(u)["theta"], fixed(name))
    # The density is that of the draws: under it, a wide proposal's weights have mean 1 and give the same P(u > 0.5).
    proposal = dist.StudentT(1.0, torch.zeros(prior.size), 1.0).to_event(1)
    points = proposal.sample((10 * N,))
    weights = (prior.log_density(points) - proposal.log_prob(points)).exp().nan_to_num(0, 0)
    assert abs(weights.mean() - 1) < 5 * weights.std() / (10 * N) ** 0.5
    assert abs((weights * (points[:, 0] > 0.5)).mean() - (u[:, 0] > 0.5).float().mean()) < 0.04


@pytest.mark.parametrize("name", FAMILIES)
def test_design(name):
    trial, fn = Trial(model_with(design=fixed(name)), 1), fixed(name)
    if (name, "design") in REFUSED:
        with pytest.raises(dad.ModelError, match=r"'x'.*compute this value"):
            _ = trial.space
        return
    space = trial.space
    position = space.start(N)
    design = space.sample(position)
    assert_same_distribution(design, fn)
    again = space.decode(space.encode(design, position.context), space.index(design), position.context)
    assert torch.isclose(again, design, 1e-3, 1e-3).float().mean() > 0.9  # all but those out of reach
    anywhere = space.decode(torch.randn(N, space.free), space.index(design), position.context)
    for value in space.designs.unpack(anywhere[:20])["x"]:
        assert plain_log_prob(name, torch.tensor(1.5), value) > -math.inf


@pytest.mark.parametrize("name", FAMILIES)
def test_outcome(name):
    @dad.experiment("x", "y")
    def model():
        theta, x = pyro.sample("theta", dist.Uniform(0.0, 1.0)), pyro.sample("x", dist.Uniform(0.0, 1.0))
        pyro.sample("y", FAMILIES[name](1 + theta * x))

    trial = Trial(model, 1)
    u, context = trial.prior.sample(6), trial.space.start(1).context
    theta, x = trial.prior.values(u)["theta"], torch.full((N, 1), 0.9, requires_grad=True)
    y = trial.draw_outcome(u[:1], x, context)
    assert_same_distribution(y, FAMILIES[name](1 + theta[0] * 0.9))

    found = trial.log_likelihood(u[:, None], x[None, :8], y[None, :8], context[None])
    for row, a in zip(found.tolist(), 1 + theta * 0.9):
        for ours, value in zip(row, trial.outcomes.unpack(y[:8].detach())["y"]):
            assert ours == pytest.approx(plain_log_prob(name, a, value), abs=1e-3)

    assert y.requires_grad != bool(trial.scored)
    if y.requires_grad:  # the derivative of a bounded statistic's mean, against the same from torch's own sampler
        at = x.detach()[:, 0].requires_grad_()
        ours = torch.autograd.grad((y[:, 0] / 2).tanh().sum(), x)[0][:, 0]
        draws = torch.stack([FAMILIES[name](1 + theta[0] * a).rsample().flatten()[0] for a in at[:200]])
        theirs = torch.autograd.grad((draws / 2).tanh().sum(), at)[0][:200]
        assert abs(ours.mean() - theirs.mean()) <= 5 * ours.std() / 200**0.5 + 1e-5


def plain_log_prob(name, a, value):
    """Pyro's log density, with -inf wherever the draw is impossible."""
    if name == "mixture of Uniforms":
        return float(((STEPS / 12) * ((a * STEPS <= value) & (value < a * STEPS + 2))).sum().log())
    try:
        return float(FAMILIES[name](a).log_prob(value).sum())
    except ValueError:
        return -math.inf

"""Each estimator's mean against an exact gradient, within standard errors."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from known import Affine, exact_information, logistic, mean_and_error

import pyro_dad as dad
from pyro_dad.methods.particles import log_mean_exp
from pyro_dad.tracing.trial import Trial


def gradient_of(trial, policy, repeats, *args, **options):
    loss = dad.SequentialPCE(trial.T, *args, compile=False, **options)
    weights = policy.network.weights
    return mean_and_error(lambda: torch.autograd.grad(-loss.differentiable_loss(trial, policy), weights)[0], repeats)


def assert_agree(found, expected, slack=0.0):
    """Also requires enough precision that a gradient of zero would have failed."""
    error = (found[1] ** 2 + expected[1] ** 2).sqrt()
    assert ((found[0] - expected[0]).abs() < 4 * error + slack).all(), (found, expected)
    assert (expected[0].abs() > 2 * (4 * error + slack)).any(), (found, expected)


def exact_gradient(policy, log_likelihood, values):
    information = exact_information(policy, log_likelihood, values)
    return torch.autograd.grad(information, policy.network.weights)[0], torch.zeros(3)


@pytest.fixture(scope="module")
def yes_no():
    trial = Trial(logistic, 3)
    policy = dad.Policy(trial, 3, Affine())
    return (
        trial,
        policy,
        exact_gradient(policy, lambda th, x, y: dist.Bernoulli(logits=2 * (x - th)).log_prob(y), [0.0, 1.0]),
    )


@pytest.mark.parametrize(
    ("gradient", "options"),
    [("enumerate", {"L": 1023}), ("score", {"batch": 512, "L": 255}), ("auto", {"batch": 512, "L": 255, "draws": 64})],
)
def test_discrete_estimators_match_the_exact_gradient(yes_no, gradient, options):
    trial, policy, exact = yes_no
    assert_agree(gradient_of(trial, policy, 40, gradient, **options), exact, slack=0.004)


def test_the_one_step_gradient_alone_is_not_the_full_one(yes_no):
    trial, policy, exact = yes_no
    mean, error = gradient_of(trial, policy, 20, batch=512, L=255, draws=64, look_ahead=0.0)
    assert ((mean - exact[0]).abs() > 4 * error + 0.004).any()


def test_the_sampled_form_is_right_for_counts():
    @dad.experiment(design="x", outcome="y")
    def counts():
        theta, x = pyro.sample("theta", dist.Normal(0.0, 1.0)), pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Poisson(3 * torch.sigmoid(2 * (theta - x))))

    trial = Trial(counts, 2)
    policy = dad.Policy(trial, 2, Affine())
    values = [float(count) for count in range(13)]
    exact = exact_gradient(policy, lambda th, x, y: dist.Poisson(3 * torch.sigmoid(2 * (th - x))).log_prob(y), values)
    assert_agree(gradient_of(trial, policy, 30, batch=256, L=255, draws=64), exact, slack=0.006)


@dad.experiment(design="x", outcome="y")
def bump():
    theta, x = pyro.sample("theta", dist.Normal(0.0, 1.0)), pyro.sample("x", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Normal(torch.tanh(theta - x), 0.5))


@pytest.fixture(scope="module")
def gaussian():
    """The sPCE gradient by full autograd through every contrastive, from a rollout written out by hand."""
    trial = Trial(bump, 2)
    policy = dad.Policy(trial, 2, Affine())

    def full():
        theta = torch.randn(2048, 64)
        memory, position, scores = policy.begin(2048), policy.space.start(2048), 0
        for _ in range(2):
            x = policy.choose(memory, position)
            y = torch.tanh(theta[:, :1] - x) + 0.5 * torch.randn(2048, 1)
            scores = scores + dist.Normal(torch.tanh(theta - x), 0.5).log_prob(y)
            memory, position = policy.absorb(memory, position, x, y, None), policy.space.advance(position, x, y)
        return torch.autograd.grad((scores[:, 0] - log_mean_exp(scores)).mean(), policy.network.weights)[0]

    torch.manual_seed(0)
    return trial, policy, mean_and_error(full, 60)


@pytest.mark.parametrize("gradient", ["pathwise", "score"])
def test_plain_estimators_match_full_autograd(gaussian, gradient):
    trial, policy, expected = gaussian
    assert_agree(gradient_of(trial, policy, 80, gradient, batch=1024, L=63), expected)


def test_a_choice_with_a_reaction_time_agrees_with_the_score_gradient():
    @dad.experiment(design="x", outcome=["choice", "time"])
    def mixed():
        theta, x = pyro.sample("theta", dist.Normal(0.0, 1.0)), pyro.sample("x", dist.Normal(0.0, 1.0))
        choice = pyro.sample("choice", dist.Bernoulli(logits=2 * (x - theta)))
        pyro.sample("time", dist.LogNormal(torch.exp(-((x - theta) ** 2)) + 0.2 * choice, 0.5))

    trial = Trial(mixed, 2)
    policy = dad.Policy(trial, 2, Affine())
    expected = gradient_of(trial, policy, 60, "score", batch=1024, L=127)
    assert_agree(gradient_of(trial, policy, 30, batch=256, L=127, draws=48), expected, slack=0.005)


def test_the_gradient_is_right_at_a_censoring_boundary():
    def reading(theta, x):
        return dad.distributions.Censored(dist.Normal(theta - x, 0.5), low=0.0)

    @dad.experiment(design="x", outcome="y")
    def assay():
        pyro.sample("y", reading(pyro.sample("theta", dist.Normal(0.0, 1.0)), pyro.sample("x", dist.Normal(0.0, 1.0))))

    trial = Trial(assay, 1)
    policy = dad.Policy(trial, 1, Affine())
    theta, y = torch.linspace(-6, 6, 241), torch.cat([torch.zeros(1), torch.arange(0.005, 8, 0.01)])
    log_prior = (-0.5 * theta**2).log_softmax(0)
    scores = reading(theta, policy.choose(policy.begin(1), policy.space.start(1))).log_prob(y[:, None])
    terms = ((log_prior + scores).exp() * (scores - (log_prior + scores).logsumexp(1, keepdim=True))).sum(1)
    exact = torch.autograd.grad(terms[0] + 0.01 * terms[1:].sum(), policy.network.weights)[0]
    assert_agree(gradient_of(trial, policy, 30, batch=256, L=255, draws=64), (exact, torch.zeros(3)), slack=0.006)


def test_moves_keep_a_gradient_past_the_ceiling():
    """I = ½ log(1 + x² / σ²) is 11 nats here, so sPCE is flat, while dI/dx is about 1 / x."""

    @dad.experiment(design="x", outcome="y")
    def sharp():
        theta, x = (
            pyro.sample("theta", dist.Normal(torch.zeros(3), 1.0).to_event(1)),
            pyro.sample("x", dist.Normal(0.0, 1.0)),
        )
        pyro.sample("y", dist.Normal(theta * x, 0.02).to_event(1))

    trial = Trial(sharp, 1)
    policy = dad.Policy(trial, 1, Affine())
    slope = float(3 * policy.space.spread / policy(dad.History({}, {}))["x"])
    assert gradient_of(trial, policy, 10, "pathwise", L=15)[0][0] < 0.05 * slope
    assert 0.5 * slope < gradient_of(trial, policy, 10, L=15, moves=64)[0][0] < 1.1 * slope  # clipping shrinks it


def test_estimators_that_do_not_apply_are_refused():
    with pytest.raises(dad.ModelError, match=r"'y'.*discrete"):
        dad.fit(logistic, 2, gradient="pathwise")
    with pytest.raises(dad.ModelError, match="1,073,741,824 histories"):
        dad.fit(logistic, 30, gradient="enumerate")
    with pytest.raises(dad.ModelError, match="'y' has no finite list"):
        dad.fit(bump, 2, gradient="enumerate")
    with pytest.raises(ValueError, match="gradient must be"):
        dad.fit(bump, 2, gradient="reinforce")


def test_moving_only_a_few_posteriors_leaves_the_mean_gradient(monkeypatch):
    @dad.experiment(design="x", outcome="y")
    def steep():
        theta, x = pyro.sample("theta", dist.Normal(0.0, 1.0)), pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Bernoulli(logits=4 * (x - theta)))

    monkeypatch.setattr("pyro_dad.methods.rollout._clip_each_rollout", lambda grad: grad)
    trial, sizes = Trial(steep, 6), {"batch": 256, "L": 8, "draws": 8, "moves": 4, "look_ahead": 0.0}
    policy = dad.Policy(trial, 6, Affine())
    everything = gradient_of(trial, policy, 20, **sizes)
    monkeypatch.setattr("pyro_dad.methods.stepwise._MOVED_TRIALS", 2)
    found = gradient_of(trial, policy, 20, **sizes)
    assert_agree(found, everything)
    assert (found[1] > everything[1]).any(), "fewer posteriors must show as more noise"

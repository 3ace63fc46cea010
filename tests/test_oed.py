import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.contrib.oed import eig
from pyro.optim import Adam

import pyro_dad as dad

# y = (x₀ + x₁)·θ₀ + x₁·θ₁ + noise, written so that it would mix up a batch.
DESIGNS = torch.tensor([[0.3, 0.0], [-1.0, 1.0], [1.0, 0.5]])
SLOPES = torch.stack([DESIGNS.sum(1), DESIGNS[:, 1]], 1)
EXACT = 0.5 * SLOPES.square().sum(1).log1p()


@dad.experiment(design="x", outcome="y")
def linear():
    theta = pyro.sample("theta", dist.Normal(torch.zeros(2), 1.0).to_event(1))
    x = pyro.sample("x", dist.Normal(torch.zeros(2), 1.0).to_event(1))
    pyro.sample("y", dist.Normal(theta @ x + theta[0] * x.sum() - theta[0] * x[0], 1.0))


@pytest.fixture(scope="module")
def bridge():
    return dad.oed_model(linear)


@pytest.fixture(autouse=True)
def _private_params():
    with pyro.get_param_store().scope():
        yield


def marginal_guide(design, observation_labels, target_labels):
    pyro.sample("y", dist.Normal(0.0, pyro.param("log_scale", torch.zeros(3)).exp()))


def posterior_guide(outcomes, design, observation_labels, target_labels):
    loc = pyro.param("slope", torch.zeros(3, 2)) * outcomes["y"][..., None]
    root = pyro.param("root", torch.eye(2).repeat(3, 1, 1), constraint=dist.constraints.lower_cholesky)
    pyro.sample("theta", dist.MultivariateNormal(loc, scale_tril=root))


@pytest.mark.parametrize("name", ["nmc", "marginal", "posterior", "vnmc"])
def test_each_estimator_finds_the_closed_form(bridge, name):
    given, optim = (bridge, DESIGNS, "y", "theta"), Adam({"lr": 0.04})
    if name == "nmc":
        found = eig.nmc_eig(*given, N=3000, M=1000)
    elif name == "marginal":
        found = eig.marginal_eig(*given, 256, 40, marginal_guide, optim, final_num_samples=20_000)
    elif name == "posterior":
        found = eig.posterior_eig(*given, 512, 60, posterior_guide, optim, final_num_samples=20_000)
    else:
        found = eig.vnmc_eig(*given, (128, 2), 30, posterior_guide, optim, final_num_samples=(5000, 20))
    assert found.detach() == pytest.approx(EXACT, abs=0.06)  # standard errors are at most 0.02


def test_sites_keep_their_names_shapes_and_densities(bridge):
    trace = poutine.trace(bridge).get_trace(DESIGNS.expand(2, 3, 2))
    trace.compute_log_prob()
    theta, y = trace.nodes["theta"], trace.nodes["y"]
    assert theta["value"].shape == (2, 3, 2) and len(theta["value"].unique()) == 12
    assert torch.allclose(theta["log_prob"], dist.Normal(0.0, 1.0).log_prob(theta["value"]).sum(-1))
    mean = (theta["value"] * SLOPES).sum(-1)
    assert torch.allclose(y["log_prob"], dist.Normal(mean, 1.0).log_prob(y["value"]), atol=1e-5)
    assert bridge(DESIGNS[0])["y"].shape == ()


def test_gradients_reach_the_design(bridge):
    design = torch.tensor([[1.0, 0.5]], requires_grad=True)
    eig.nmc_eig(bridge, design, "y", "theta", N=2000, M=500).sum().backward()
    assert design.grad[0] == pytest.approx(torch.tensor([1.5, 2.0]) / 3.5, abs=0.08)


def test_bad_designs_are_refused(bridge):
    with pytest.raises(ValueError, match=r"'x' has shape \(4, 3\)"):
        bridge(torch.zeros(4, 3))
    with pytest.raises(ValueError, match="finite number"):
        bridge(torch.tensor([0.0, math.nan]))
    with pytest.raises(ValueError, match="the model's are"):
        bridge.pack(z=0.0)


def test_several_designs_and_a_dependent_nuisance_latent():
    @dad.experiment(design=["gain", "arm"], outcome="y", targets="theta")
    def model():
        theta = pyro.sample("theta", dist.Normal(0.0, 1.0))
        psi = pyro.sample("psi", dist.Normal(theta, 1.0))
        gain = pyro.sample("gain", dist.Uniform(0.0, 3.0))
        arm = pyro.sample("arm", dist.Categorical(torch.ones(2)))
        pyro.sample("y", dist.Normal(gain * torch.where(arm == 0, theta, psi), 1.0))

    bridge = dad.oed_model(model)
    designs = bridge.pack(gain=1.5, arm=[0, 1])
    assert designs.tolist() == [[1.5, 0.0], [1.5, 1.0]]
    found = eig.nmc_eig(bridge, designs, bridge.observation_labels, bridge.target_labels, N=3000, M=400, M_prime=200)
    assert found.tolist() == pytest.approx([0.5 * math.log(3.25), 0.5 * math.log(5.5 / 3.25)], abs=0.07)
    entropy = poutine.trace(bridge).get_trace(designs).nodes["psi"]["fn"].entropy()
    assert entropy.tolist() == pytest.approx([0.5 * math.log(2 * math.pi * math.e)] * 2, abs=0.03)
    with pytest.raises(ValueError, match="'arm' cannot be 2"):
        bridge(torch.tensor([1.0, 2.0]))


def test_a_per_trial_site_is_summed_out_of_two_outcomes():
    @dad.experiment(design="x", outcome=["a", "b"], per_trial="lapse")
    def model():
        kind = pyro.sample("kind", dist.Categorical(torch.ones(2)))
        x = pyro.sample("x", dist.Uniform(0.0, 1.0))
        lapse = pyro.sample("lapse", dist.Bernoulli(0.3))
        pyro.sample("a", dist.Bernoulli(0.1 + 0.8 * lapse))
        pyro.sample("b", dist.Bernoulli(torch.where(lapse > 0, 0.5, x * kind)))

    bridge, values = dad.oed_model(model), torch.tensor([0.0, 1.0])
    a, b = values[:, None], values[None, :]
    exact = 0.3 * dist.Bernoulli(0.9).log_prob(a).exp() * 0.5
    exact = exact + 0.7 * (dist.Bernoulli(0.1).log_prob(a) + dist.Bernoulli(0.8).log_prob(b)).exp()
    known = poutine.condition(bridge, {"kind": torch.tensor(1)})
    trace = poutine.trace(poutine.condition(known, {"a": a, "b": b})).get_trace(torch.full((2, 2), 0.8))
    trace.compute_log_prob()
    assert "lapse" not in trace.nodes
    assert torch.allclose((trace.nodes["a"]["log_prob"] + trace.nodes["b"]["log_prob"]).exp(), exact)
    drawn = known(torch.full((20_000,), 0.8))
    assert (2 * drawn["a"] + drawn["b"]).long().bincount() / 20_000 == pytest.approx(exact.flatten(), abs=0.015)


def test_a_model_in_a_plain_loop_gives_values_but_refuses_gradients():
    @dad.experiment(design="x", outcome="y")
    def model():
        theta = pyro.sample("theta", dist.Normal(0.0, 1.0))
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(theta if theta > x else x, 1.0))

    with pytest.warns(dad.DesignWarning, match="plain loop"):
        bridge = dad.oed_model(model)
    trace = poutine.trace(bridge).get_trace(torch.zeros(20))
    theta, y = trace.nodes["theta"]["value"], trace.nodes["y"]["value"]
    assert torch.allclose(trace.nodes["y"]["fn"].log_prob(y), dist.Normal(theta.relu(), 1.0).log_prob(y))
    with pytest.raises(dad.ModelError, match="gradient"):
        bridge(torch.zeros(2, requires_grad=True))

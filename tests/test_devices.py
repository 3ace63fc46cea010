"""All of device="cuda" but CUDA's own calls, on a stand-in device. The last test runs where there is a real one."""

import warnings

import pyro
import pyro.distributions as dist
import pytest
import torch
from deployed import MODELS, Gru
from known import Listed, assert_brackets, linear_gaussian, linear_information, logistic
from remote import pretend_gpu

import pyro_dad as dad
from pyro_dad.process import fresh_seed, seeded
from pyro_dad.tracing.trial import Trial

pytestmark = pytest.mark.filterwarnings("ignore::pyro_dad.DesignWarning")
SMALL = {"batch": 8, "L": 6, "draws": 4, "moves": 2}


@dad.experiment(design="x", outcome="y", targets="theta")
def cpu_constants():
    theta = pyro.sample("theta", dist.Normal(torch.tensor([0.0, 1.0], device="cpu"), 1.0).to_event(1))
    offset = pyro.sample("offset", dist.Normal(0.0, 1.0))
    x = pyro.sample("x", dist.Uniform(-1.0, 1.0))
    pyro.sample("y", dist.Normal(theta @ x ** torch.arange(1, 3) + offset, 0.01))


CASES = {
    **{name: (MODELS[name], "auto") for name in ("location", "discounting", "pairs", "schedule", "mixture")},
    **{name: (getattr(dad.models, name)(), "auto") for name in ("ces", "prey")},
    "constants and targets": (cpu_constants, "auto"),
    "enumerate": (logistic, "enumerate"),
    "score": (logistic, "score"),
}


@pytest.fixture
def gpu(monkeypatch):
    return lambda: pretend_gpu(monkeypatch)


def gradients(policy):
    return {name: weight.grad.clone() for name, weight in policy.named_parameters() if weight.grad is not None}


@pytest.mark.parametrize("name", CASES)
def test_a_step_gives_the_cpus_gradient_and_can_be_captured(name, gpu):
    model, gradient = CASES[name]
    trial = Trial(model, 3)
    policy, plain = dad.Policy(trial, 3, dad.networks.Recurrent(8)), dad.SequentialPCE(3, gradient, **SMALL)
    plain.estimator(trial, policy)
    trial.trace_for_methods()
    with seeded(1), seeded(fresh_seed()):
        expected = plain.loss_and_grads(trial, policy), gradients(policy)
    with gpu() as machine:
        loss = dad.SequentialPCE(3, gradient, device="cuda", **SMALL)
        loss.estimator(trial, policy)
        with seeded(1):
            found = loss.loss_and_grads(trial, policy), gradients(policy)
        for _ in range(4):
            loss.loss_and_grads(trial, policy)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
    assert any(grad.any() for grad in found[1].values())
    assert machine.captures == 2 and machine.replays == 2


def test_a_fit_learns_and_its_policy_loads_on_the_cpu(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr("pyro_dad.loss._GPU_SCALE", 1)
    trial = Trial(linear_gaussian(1, 1.0), 2)
    trial.trace_for_methods()
    optim = pyro.optim.Adam({"lr": 0.1})
    with gpu() as machine:
        policy = dad.fit(trial, 2, steps=16, network=Gru(), optim=optim, device="cuda", seed=0, progress=False)
    assert machine.replays > 10
    policy.save(tmp_path / "policy.safetensors")
    loaded = dad.load(tmp_path / "policy.safetensors", network=Gru())
    assert loaded(dad.History({}, {}))["x"].equal(policy(dad.History({}, {}))["x"])
    random = dad.evaluate(trial, dad.baselines.Random(trial, 2), rollouts=1024)
    assert dad.evaluate(trial, loaded, rollouts=1024).lower > random.upper + 4 * random.upper_se


@pytest.mark.parametrize("noise", [1.0, 0.001], ids=["from the prior", "by SMC"])
def test_the_bounds_hold_the_closed_form(gpu, noise):
    trial, designs = Trial(linear_gaussian(2, noise), 2), torch.tensor([[1.0, 0.0], [0.5, 1.0]])
    trial.trace_for_methods()
    with gpu() as machine:
        estimate = dad.evaluate(trial, Listed(trial, designs), rollouts=128, seed=0, device="cuda")
    assert machine.operations > 100
    assert_brackets(estimate, linear_information(designs, noise))


def test_compare_trains_fixed_there(gpu, monkeypatch):
    monkeypatch.setattr("pyro_dad.baselines.roster._FIXED_STEPS", 4)
    trial = Trial(logistic, 2)
    policy = dad.Policy(trial, 2)
    trial.trace_for_methods()
    with gpu() as machine:
        found = dad.compare(trial, policy, ["random", "fixed"], rollouts=64, device="cuda", progress=False)
    assert machine.captures and list(found) == ["dad", "random", "fixed"]


def test_a_failed_capture_only_costs_speed(gpu):
    def refuse(step):
        raise RuntimeError("operation not permitted when stream is capturing")

    trial = Trial(logistic, 2)
    policy, _ = dad.Policy(trial, 2), trial.trace_for_methods()
    with gpu() as machine, warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        machine.capture, loss = refuse, dad.SequentialPCE(2, device="cuda", **SMALL)
        values = [loss.loss(trial, policy) for _ in range(4)]
    assert len(set(values)) == 4
    assert sum("cannot be captured" in str(warning.message) for warning in heard) == 1


def test_a_model_in_a_plain_loop_is_refused(gpu):
    trial = Trial(MODELS["branching"], 2)
    policy = dad.Policy(trial, 2)
    with gpu(), pytest.raises(dad.ModelError, match=r"'y' cannot run on .* leave out device"):
        dad.evaluate(trial, policy, device="cuda")


@pytest.mark.parametrize("device", ["cuda:99", "mps", "gpu", 1.5])
def test_a_device_that_is_not_there_is_refused(device):
    policy = dad.baselines.Random(logistic, 2)
    for job in (dad.evaluate, dad.compare, lambda model, _, **options: dad.fit(model, 2, **options)):
        with pytest.raises(ValueError, match="device"):
            job(logistic, policy, device=device)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ["location", "discounting"])
def test_a_real_gpu_captures_the_step(name):
    model, state = MODELS[name], torch.cuda.get_rng_state()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*(cannot be captured|could not compile)")
        policy = dad.fit(model, 5, steps=300, device="cuda", seed=0, progress=False)
    there, here = (dad.evaluate(model, policy, rollouts=2048, seed=0, device=device) for device in ("cuda", "cpu"))
    assert abs(there.lower - here.lower) < 4 * here.lower_se
    assert here.lower > dad.evaluate(model, dad.baselines.Random(model, 5), rollouts=2048).upper
    assert torch.cuda.get_rng_state().equal(state)

"""The compiled path against plain Pyro and against the same code run eagerly."""

import os
import subprocess
import sys

import pytest
import torch
from known import logistic
from pyro import poutine

import pyro_dad as dad
from pyro_dad.methods.particles import Particles
from pyro_dad.methods.rollout import Roller
from pyro_dad.strategy import play
from pyro_dad.tracing import compiler, kernels
from pyro_dad.tracing.switch import Switch
from pyro_dad.tracing.trial import Trial

pytestmark = pytest.mark.filterwarnings("error:torch could not compile")


def compiled_scores(model):
    trial = Trial(model, 4)
    trial.switch.on = True
    trials = play(trial, dad.Policy(trial, 4), trial.prior.sample(8))
    source = Particles(trial)
    particles = source.draw(1024)
    return trial, trials, particles, source.total(particles, trials)


def test_compiled_scoring_matches_a_plain_pyro_loop_and_is_reused(monkeypatch):
    model = dad.models.location_finding()
    trial, trials, particles, scores = compiled_scores(model)
    assert Switch.warm
    for number, theta in enumerate(trial.prior.values(particles[0].T)["theta"][:6]):
        for row in range(3):
            total = 0
            for xi, y in zip(trials.designs[row], trials.outcomes[row, :, 0]):
                site = poutine.trace(poutine.condition(model, {"theta": theta, "xi": xi})).get_trace().nodes["y"]
                total += site["fn"].log_prob(y)
            assert scores[row, number] == pytest.approx(float(total), rel=1e-4, abs=1e-3)

    monkeypatch.setattr(compiler, "compile_graph", lambda *args: pytest.fail("compiled a second time"))
    assert compiled_scores(dad.models.location_finding())[3].isfinite().all()


def test_a_compiled_rollout_has_the_eager_gradient_and_follows_the_weights():
    trial = Trial(logistic, 3)
    policy = dad.Policy(trial, 3, dad.networks.Recurrent(width=8, slots=1))
    roller = Roller(trial, policy, reparameterised=False, randomised=False, clip=False)
    u, outcomes = trial.prior.sample(8), torch.randint(2, (8, 3, 1)).float()

    def gradient(compiled):
        trial.switch.on = compiled
        total = roller(u, outcomes).trials.designs.square().sum()
        return torch.cat([g.flatten() for g in torch.autograd.grad(total, list(policy.network.parameters()))])

    for _ in range(2):
        torch.testing.assert_close(gradient(True), gradient(False), rtol=1e-3, atol=1e-5)
        with torch.no_grad():
            policy.network.emit.weight.add_(0.1)


def test_a_compiled_kernel_keeps_a_stopped_gradient_stopped():
    switch, x = Switch(), torch.ones(3, requires_grad=True)
    switch.on = True
    kernels.Kernel(lambda x: x * x.detach(), switch)(x).sum().backward()
    assert x.grad.tolist() == [1, 1, 1]


def test_without_a_compiler_the_same_graph_runs_and_one_message_says_so():
    script = (
        "import warnings, pyro_dad as dad; warnings.simplefilter('always')\n"
        "model = dad.models.location_finding(1, 1); policy = dad.Policy(model, 2)\n"
        "loss = dad.SequentialPCE(2, compile=True)\n"
        "print(all(loss.loss_and_grads(model, policy) < 0 for _ in range(2)))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], env={**os.environ, "CXX": "no-such-compiler"}, capture_output=True, text=True
    )
    assert done.stdout.strip() == "True", done.stderr
    assert done.stderr.count("No C++ compiler") == 1

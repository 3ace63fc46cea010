"""One plain sPCE step at the paper's settings (its network, T=30, batch 2000, L=2000), beside eager PyTorch."""

import math
import resource
import statistics
import time

import pyro
import torch
from pyro.infer import SVI
from torch import nn

import pyro_dad as dad

T, BATCH, L = 30, 2000, 2000


def eager():
    """The estimator as the paper writes it, with autograd through every contrastive."""
    encoder, emitter = nn.Sequential(nn.Linear(3, 256), nn.ReLU(), nn.Linear(256, 16)), nn.Linear(16, 2)
    adam = torch.optim.Adam([*encoder.parameters(), *emitter.parameters()], 5e-5)

    def outcome(theta, xi):
        return torch.distributions.Normal(
            (0.1 + (1 / (1e-4 + (theta - xi[:, None]).square().sum(-1))).sum(-1)).log(), 0.5
        )

    def step():
        theta, pooled, scores = torch.randn(L + 1, BATCH, 2, 2), torch.zeros(BATCH, 16), 0
        for _ in range(T):
            xi = emitter(pooled)
            y = outcome(theta[0], xi).rsample()
            scores = scores + outcome(theta, xi).log_prob(y)
            pooled = pooled + encoder(torch.cat([xi, y[:, None]], 1))
        adam.zero_grad()
        (scores.logsumexp(0) - math.log(L + 1) - scores[0]).mean().backward()
        adam.step()

    return step


def ours():
    model = dad.models.location_finding()
    loss = dad.SequentialPCE(T, "pathwise", batch=BATCH, L=L, compile=True)
    return SVI(model, dad.Policy(model, T, dad.networks.SumPool()), pyro.optim.Adam({"lr": 5e-5}), loss).step


def seconds(step, repeats):
    step()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


if __name__ == "__main__":
    fast, slow = seconds(ours(), 15), seconds(eager(), 2)
    for name, (taken, peak) in (("pyro_dad", fast), ("eager PyTorch", slow)):
        print(f"{name}: {taken:.3f} s a step, peak memory {peak:.1f} GB")
    print(f"{slow[0] / fast[0]:.0f} times faster")

"""Trains a policy to find two hidden sources, and measures how much it learns. Takes about three minutes."""

import pyro
import pyro.distributions as dist
import torch

import pyro_dad as dad


@dad.experiment(design="xi", outcome="y")
def model():
    theta = pyro.sample("theta", dist.Normal(torch.zeros(2, 2), 1.0).to_event(2))
    xi = pyro.sample("xi", dist.Normal(torch.zeros(2), 1.0).to_event(1))
    signal = 0.1 + (1 / (1e-4 + (theta - xi).square().sum(-1))).sum()
    pyro.sample("y", dist.Normal(signal.log(), 0.5))


policy = dad.fit(model, T=30, seconds=120)
print(dad.evaluate(model, policy))

sources = torch.tensor([[0.8, -0.4], [-1.1, 0.6]])
run = dad.Run(policy)
while not run.done:
    trial = pyro.condition(model, {"theta": sources, "xi": torch.tensor(run.propose()["xi"])})
    run.record({"y": pyro.poutine.trace(trial).get_trace().nodes["y"]["value"]})
print("The sources:", sources.tolist())
print("One posterior draw, in either order:", dad.posterior(model, run.history).samples["theta"][0].tolist())

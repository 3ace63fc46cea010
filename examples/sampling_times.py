"""Five blood samples from one patient: in order, at least a quarter of an hour apart, and all within a day."""

import math

import pyro
import pyro.distributions as dist
import torch

import pyro_dad as dad

T, GAP, END = 5, 0.25, 24.0


@dad.experiment(design="time", outcome="concentration")
def model(past):
    absorption = pyro.sample("absorption", dist.LogNormal(0.0, 0.22))
    elimination = pyro.sample("elimination", dist.LogNormal(math.log(0.1), 0.22))
    volume = pyro.sample("volume", dist.LogNormal(math.log(20.0), 0.22))
    # The upper bound leaves room for the samples that are still to come.
    time = pyro.sample("time", dist.Uniform(past.last("time", 0.0) + GAP, END - GAP * (T - 1 - past.t)))
    curve = torch.exp(-elimination * time) - torch.exp(-absorption * time)
    mean = 400 / volume * absorption / (absorption - elimination) * curve
    pyro.sample("concentration", dist.Normal(mean, (0.01 * mean**2 + 0.1).sqrt()))


if __name__ == "__main__":
    policy = dad.fit(model, T, seconds=60)
    print(dad.compare(model, policy, baselines=["random", "fixed"]))

"""A detection threshold, with an unknown slope and lapse rate. Plots the staircase for three simulated observers."""

import matplotlib.pyplot as plt
import pyro
import pyro.distributions as dist
import torch

import pyro_dad as dad


def chance_of_yes(level, threshold, slope, lapse):
    return lapse + (1 - 2 * lapse) * torch.sigmoid(slope * (level - threshold))


@dad.experiment(design="level", outcome="seen")
def model():
    threshold = pyro.sample("threshold", dist.Normal(-20.0, 6.0))
    slope = pyro.sample("slope", dist.LogNormal(-0.7, 0.5))
    lapse = pyro.sample("lapse", dist.Uniform(0.0, 0.1))
    level = pyro.sample("level", dist.Uniform(-45.0, 0.0))
    pyro.sample("seen", dist.Bernoulli(chance_of_yes(level, threshold, slope, lapse)))


policy = dad.fit(model, T=30, seconds=90)
print(dad.evaluate(model, policy))

figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
for colour, threshold in (("C0", -28.0), ("C1", -20.0), ("C2", -11.0)):
    run = dad.Run(policy)
    while not run.done:
        run.record({"seen": chance_of_yes(torch.tensor(run.propose()["level"]), threshold, 0.5, 0.03).bernoulli()})
    levels, seen = run.history.designs["level"], run.history.outcomes["seen"]
    axes.axhline(threshold, color=colour, linestyle=":")
    axes.plot(range(1, 31), levels, color=colour, label=f"threshold {threshold:g} dB")
    axes.scatter(range(1, 31), levels, edgecolor=colour, c=[colour if yes else "white" for yes in seen], zorder=3)
axes.set(xlabel="Trial", ylabel="Level (dB)", title="Filled points were seen")
figure.legend(loc="outside lower center", ncols=3)
figure.savefig("psychometric.png")

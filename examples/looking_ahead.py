"""Figure 4 of Foster et al. (2021): one source on a line and two measurements.

The best single measurement is at 0, but that cannot tell left from right. The policy learns to give up a little at
first and to gain more afterwards. The myopic strategy, and every figure printed here, come from quadrature.
"""

import matplotlib.pyplot as plt
import torch

import pyro_dad as dad

THETA = torch.linspace(-4.5, 4.5, 3601)
PRIOR = (-(THETA**2) / 2).softmax(0)
Y = torch.linspace(-4, 11.5, 156)


def chances(design):
    """P(y | θ) on the two grids."""
    mean = (0.1 + 1 / (1e-4 + (THETA - design) ** 2)).log()
    return (-2 * (Y - mean[:, None]) ** 2).clamp(min=-60).softmax(1)


def gain(beliefs, design):
    each = chances(design)
    return torch.special.entr(beliefs @ each).sum(-1) - beliefs @ torch.special.entr(each).sum(1)


def after(first):
    """The chance of each first outcome, and the belief that it leads to."""
    joint = PRIOR * chances(first).T
    return joint.sum(1), joint / joint.sum(1, keepdim=True)


def myopic():
    grid = torch.linspace(-3, 3, 601)
    first = grid[torch.stack([gain(PRIOR, design) for design in grid]).argmax()]
    outcome, beliefs = after(first)
    grid = grid[grid >= 0] if first.abs() < 1e-6 else grid  # either side would do
    gains, best = torch.stack([gain(beliefs, design) for design in grid]).max(0)
    return first, grid[best], gain(PRIOR, first), outcome @ gains


def adaptive(policy):
    first = policy(dad.History({}, {}))["xi"]
    second = policy(dad.History({"xi": first.expand(len(Y), 1, 1)}, {"y": Y[:, None]}))["xi"][:, 0]
    outcome, beliefs = after(first)
    return first[0], second, gain(PRIOR, first), outcome @ torch.stack([*map(gain, beliefs, second)])


if __name__ == "__main__":
    policy = dad.fit(dad.models.location_finding(sources=1, dim=1), T=2, seconds=60)
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained", width_ratios=[2, 1])
    for name, (first, second, early, late) in {"Policy": adaptive(policy), "Myopic": myopic()}.items():
        print(f"{name}: first design {first:.2f}, information {early:.3f} + {late:.3f} = {early + late:.3f} nats")
        shown = (Y > -2.5) & (Y < 8)
        (line,) = left.plot(Y[shown], second[shown], label=f"{name}, after a first design of {first:.2f}")
        right.bar(name, early, color=line.get_color(), alpha=0.5)
        right.bar_label(right.bar(name, late, bottom=early, color=line.get_color()), [f"{early + late:.2f}"])
    left.set(xlabel="First outcome (log signal)", ylabel="Second design")
    left.legend()
    right.set(ylabel="Information (nats)", title="First trial (pale) and second", ylim=(0, 3.1))
    figure.savefig("looking_ahead.png")

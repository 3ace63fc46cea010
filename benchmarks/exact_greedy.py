"""Yes/no problems beside their exact greedy strategies, which are computed on grids without pyro_dad."""

import pyro
import pyro.distributions as dist
import torch

import pyro_dad as dad

_items = torch.Generator().manual_seed(0)
DISCRIMINATION = (0.3 + 0.4 * torch.randn(200, generator=_items)).exp()
DIFFICULTY = 1.3 * torch.randn(200, generator=_items)

THRESHOLD, SLOPE, LAPSE = dist.Normal(0.0, 1.5), dist.LogNormal(0.7, 0.5), dist.Uniform(0.0, 0.1)
ABILITY, FREQUENCY = dist.Normal(0.0, 1.0), dist.Uniform(0.0, 1.0)


def seen(x, threshold, slope, lapse):
    return lapse + (1 - 2 * lapse) * torch.sigmoid(slope * (x - threshold))


def correct(item, ability):
    return torch.sigmoid(DISCRIMINATION[item] * (ability - DIFFICULTY[item]))


def excited(wait, frequency):
    return 0.5 + 0.48 * torch.exp(-wait / 100) * torch.cos(frequency * wait)


@dad.experiment(design="x", outcome="y")
def psychometric():
    latents = pyro.sample("threshold", THRESHOLD), pyro.sample("slope", SLOPE), pyro.sample("lapse", LAPSE)
    pyro.sample("y", dist.Bernoulli(seen(pyro.sample("x", dist.Uniform(-6.0, 6.0)), *latents)))


@dad.experiment(design="item", outcome="y", max_uses=1)
def item_bank():
    ability = pyro.sample("ability", ABILITY)
    pyro.sample("y", dist.Bernoulli(correct(pyro.sample("item", dist.Categorical(torch.ones(200))), ability)))


@dad.experiment(design="wait", outcome="y")
def periodic():
    frequency = pyro.sample("frequency", FREQUENCY)
    pyro.sample("y", dist.Bernoulli(excited(pyro.sample("wait", dist.Uniform(0.0, 200.0)), frequency)))


def quantiles(prior, count):
    return prior.icdf((torch.arange(count) + 0.5) / count)


def entropy(p):
    return torch.special.entr(p) + torch.special.entr(1 - p)


def greedy(yes, T, rollouts=8000, once=False):
    """Total information and its standard error. `yes` is P(y = 1) for each equally likely latent and each design."""
    torch.manual_seed(0)
    both, totals = torch.cat([yes, entropy(yes)], 1), []
    for _ in range(rollouts // 500):
        belief, total = torch.full((500, len(yes)), 1 / len(yes)), torch.zeros(500)
        used = torch.zeros(500, yes.shape[1], dtype=torch.bool)
        for _ in range(T):
            predicted, noise = (belief @ both).chunk(2, 1)
            gain, design = (entropy(predicted.clamp(0, 1)) - noise).masked_fill(used, -1).max(1)
            used[torch.arange(500), design] = once
            answer = torch.rand(500, 1) < predicted.gather(1, design[:, None])
            belief = belief * torch.where(answer, yes.T[design], 1 - yes.T[design]) + 1e-25
            belief, total = belief / belief.sum(1, keepdim=True), total + gain
        totals.append(total)
    totals = torch.cat(totals)
    return float(totals.mean()), float(totals.std() / len(totals) ** 0.5)


def greedy_psychometric(T):
    grid = torch.cartesian_prod(quantiles(THRESHOLD, 150), quantiles(SLOPE, 12), quantiles(LAPSE, 4))
    return greedy(seen(torch.linspace(-6, 6, 161), *grid.T[..., None]), T, rollouts=4000)


def greedy_item_bank(T):
    return greedy(correct(torch.arange(200), quantiles(ABILITY, 400)[:, None]), T, once=True)


def greedy_periodic(T):
    return greedy(excited(torch.linspace(0, 200, 801), quantiles(FREQUENCY, 3000)[:, None]), T, rollouts=6000)

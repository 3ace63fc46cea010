"""Information for a given training time, with default settings.

python benchmarks/information.py CASE [CASE ...] [--seeds 0 1 2] [--seconds S] [--keep DIRECTORY]
"""

import argparse
import functools
import pathlib
import resource
import sys
import time

import exact_greedy
import torch

import pyro_dad as dad
from pyro_dad.evaluation import simulate
from pyro_dad.methods.particles import Particles
from pyro_dad.strategy import Strategy
from pyro_dad.tracing.trial import Trial

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))
import looking_ahead
import sampling_times


def paper_bounds(L, rollouts):
    return lambda model, policy: dad.evaluate(
        model, policy, bounds="contrastive", L=L, rollouts=rollouts, seed=100, progress=False
    )


def beside(name, rollouts=None):
    def measure(model, policy):
        found = dad.compare(model, policy, [name], rollouts=rollouts, seed=100, progress=False)
        return "; ".join(
            f"{label} {e.lower:.3f} ± {e.lower_se:.3f} ({e.rollouts:,} rollouts)" for label, e in found.items()
        )

    return measure


def exact(greedy):
    once = functools.cache(greedy)
    return lambda model, policy: "exact greedy {:.3f} ± {:.3f}".format(*once(policy.T))


def figure_four(model, policy):
    totals = [float(sum(found[2:])) for found in (looking_ahead.adaptive(policy), looking_ahead.myopic())]
    return "by quadrature {:.3f}, myopic {:.3f}".format(*totals)


def death_by_quadrature(model, policy):
    """Each trial's expected gain, summed over a log-spaced grid of rates and over all histories but the very rarest."""
    rates, counts = torch.logspace(-4, 0.8, 300), torch.arange(51.0)
    joint, total = (rates.log() - (rates - 1) ** 2 / 2).softmax(0)[None], 0.0
    times, seen = torch.zeros(1, 0), torch.zeros(1, 0)
    for t in range(policy.T):
        when, following = policy(dad.History({"time": times}, {"y": seen}))["time"], []
        for rows in torch.arange(len(when)).split(256):
            infected = (1 - torch.exp(-when[rows, None, None] * rates)).clamp(1e-7, 1 - 1e-7)
            chances = torch.distributions.Binomial(50, infected).log_prob(counts[:, None]).clamp(min=-50).exp()
            after, mass = joint[rows, None] * chances, joint[rows].sum(1)
            predicted = torch.special.entr(after.sum(2) / mass[:, None]).sum(1)
            total += float(mass @ predicted - (joint[rows] * torch.special.entr(chances).sum(1)).sum())
            row, count = (after.sum(2) > (1e-8 if t + 1 < policy.T else 1)).nonzero().T
            following.append((after[row, count], rows[row], counts[count]))
        joint, parent, answer = map(torch.cat, zip(*following))
        times, seen = torch.cat([times, when[:, None]], 1)[parent], torch.cat([seen[parent], answer[:, None]], 1)
    return f"by quadrature {total:.4f}"


class Disturbed(Strategy):
    """A lab that rounds each discounting design to 1% of its range, and replaces a tenth of them at random.

    The amount's range is 0 to 100. The delay has no upper end, so its range is that of log delay within 3 sd.
    """

    def __init__(self, inner):
        self.inner, self.space, self.T = inner, inner.space, inner.T
        self.begin, self.absorb = inner.begin, inner.absorb

    def choose(self, memory, position):
        design = self.inner.choose(memory, position)
        now, delay = design.where(torch.rand(len(design), 1) >= 0.1, self.space.sample(position)).unbind(1)
        return torch.stack([now.round(), ((delay.log() / 0.06).round() * 0.06).exp()], 1)


def disturbance(model, policy):
    lines = []
    for name, strategy, rollouts in (
        ("policy", policy, 8192),
        ("greedy", dad.baselines.Greedy(model, policy.T), 2048),
    ):
        clean, rough = (
            dad.evaluate(model, each, bounds="contrastive", L=16384, rollouts=rollouts, seed=100, progress=False)
            for each in (strategy, Disturbed(strategy))
        )
        loss = 1 - rough.lower / clean.lower
        lines.append(
            f"{name} {clean.lower:.3f} -> {rough.lower:.3f} ± {rough.lower_se:.3f} when disturbed ({loss:.1%} lost)"
        )
    return "; ".join(lines)


@functools.cache
def divergences(model, policy, rollouts=1024):
    """Each rollout's divergence of posterior from prior, on a grid over two latents. None stands for greedy."""
    trial = Trial(model, 10)
    truth, trials = next(simulate(trial, policy or dad.baselines.Greedy(trial, 10), rollouts, seed=100))
    source, axis, trial.switch.on = Particles(trial), torch.linspace(-5, 5, 320), True
    grid = torch.cartesian_prod(axis, axis).T[None].contiguous()
    prior = source.log_prior(grid).log_softmax(1)
    found = []
    for rows in torch.arange(len(truth)).split(16):
        posterior = (source.total(grid, trials.rows(rows)) + prior).log_softmax(1).clamp(min=-80)
        found.append((posterior.exp() * (posterior - prior)).sum(1))
    return torch.cat(found)


def share_of_greedy(model, policy):
    """Both meet the same latents, and the divergence has far less noise than a bound, so the ratio is precise."""
    ours, greedy = divergences(model, policy), divergences(model, None)
    error = (ours - greedy).std() / len(ours) ** 0.5 / greedy.mean()
    return (
        f"by quadrature {ours.mean():.3f}, greedy {greedy.mean():.3f}: {ours.mean() / greedy.mean():.1%} ± {error:.1%}"
    )


def tight(rollouts=None):
    return lambda model, policy: dad.evaluate(model, policy, rollouts=rollouts, seed=100, progress=False)


models = dad.models
CASES = {  # model, T, seconds, measures
    "location": (models.location_finding(), 30, 120, [paper_bounds(500_000, 512), tight()]),
    "location-long": (models.location_finding(), 30, 600, [tight()]),
    "discounting": (models.discounting(), 20, 120, [paper_bounds(50_000, 8192), disturbance]),
    "discounting-normal": (models.discounting("normal"), 20, 120, [paper_bounds(50_000, 8192)]),
    "death": (models.death_process(), 4, 60, [death_by_quadrature]),
    "figure-4": (models.location_finding(1, 1), 2, 60, [figure_four]),
    "psychometric": (exact_greedy.psychometric, 30, 90, [tight(), exact(exact_greedy.greedy_psychometric)]),
    "item-bank": (exact_greedy.item_bank, 15, 90, [tight(), exact(exact_greedy.greedy_item_bank)]),
    "periodic": (exact_greedy.periodic, 30, 180, [tight(), exact(exact_greedy.greedy_periodic)]),
    "sampling-times": (sampling_times.model, 5, 60, [beside("fixed", 16384)]),
    "pharmacokinetics": (models.pharmacokinetics(), 10, 120, [tight(65536)]),
    "prey": (models.prey(), 10, 120, [tight(16384), share_of_greedy]),
    "ces": (models.ces(), 10, 600, [tight(3072)]),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--seconds", type=float, help="in place of each case's own budget")
    parser.add_argument("--keep", type=pathlib.Path, help="a directory in which to save the policies")
    options = parser.parse_args()
    for case in options.cases:
        model, T, seconds, measures = CASES[case]
        for seed in options.seeds:
            policy = dad.fit(model, T, seconds=options.seconds or seconds, seed=seed, progress=False)
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
            print(
                f"{case}, seed {seed}: {policy.training_seconds:.1f} s, {policy.curve[-1].step:,} steps, "
                f"{type(policy.network).__name__}, peak memory {peak:.2f} GB",
                flush=True,
            )
            if options.keep:
                policy.save(options.keep / f"{case}-{seed}.safetensors")
            for measure in measures:
                start = time.perf_counter()
                print(f"    {measure(model, policy)} [{time.perf_counter() - start:.0f} s]", flush=True)

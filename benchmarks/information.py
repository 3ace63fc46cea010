"""Information for a given training time, with default settings.

python benchmarks/information.py CASE [CASE ...] [--seeds 0 1 2] [--seconds S] [--keep DIRECTORY]
"""

import argparse
import pathlib
import resource
import sys
import time

import exact_greedy
import torch

import pyro_dad as dad
from pyro_dad.strategy import Strategy

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))
import looking_ahead
import sampling_times


def paper_bounds(L, rollouts):
    return lambda model, policy: dad.evaluate(model, policy, bounds="contrastive", L=L, rollouts=rollouts, seed=100)


def beside(name, rollouts=None):
    def measure(model, policy):
        found = dad.compare(model, policy, [name], rollouts=rollouts, seed=100, progress=False)
        return "; ".join(
            f"{label} {e.lower:.3f} ± {e.lower_se:.3f} ({e.rollouts:,} rollouts)" for label, e in found.items()
        )

    return measure


def exact(greedy):
    return lambda model, policy: "exact greedy {:.3f} ± {:.3f}".format(*greedy(policy.T))


def figure_four(model, policy):
    totals = [float(sum(found[2:])) for found in (looking_ahead.adaptive(policy), looking_ahead.myopic())]
    return "by quadrature {:.3f}, myopic {:.3f}".format(*totals)


def death_by_quadrature(model, policy, rollouts=200_000):
    """Each trial's expected gain, summed over its outcomes and a grid of rates, along sampled histories."""
    rates, counts = torch.linspace(0.005, 6, 600), torch.arange(51.0)
    prior, totals = (-((rates - 1) ** 2) / 2).softmax(0), []
    for _ in range(rollouts // 2000):
        beliefs, total = prior.expand(2000, -1), 0
        times, seen = torch.zeros(2000, 0), torch.zeros(2000, 0)
        for _ in range(policy.T):
            when = policy(dad.History({"time": times}, {"y": seen}))["time"]
            distinct, which = when.unique(return_inverse=True)
            infected = (1 - torch.exp(-distinct[:, None, None] * rates[:, None])).clamp(1e-6, 1 - 1e-6)
            chances = torch.distributions.Binomial(50, infected).log_prob(counts).exp()[which]
            predicted = (beliefs[:, None] @ chances)[:, 0]
            total = total + torch.special.entr(predicted).sum(1) - (beliefs * torch.special.entr(chances).sum(2)).sum(1)
            answer = predicted.multinomial(1)
            beliefs = beliefs * chances.gather(2, answer[:, None].expand(-1, len(rates), 1))[..., 0]
            beliefs = beliefs / beliefs.sum(1, keepdim=True)
            times, seen = torch.cat([times, when[:, None]], 1), torch.cat([seen, answer], 1)
        totals.append(total)
    totals = torch.cat(totals)
    return f"by quadrature {totals.mean():.4f} ± {totals.std() / len(totals) ** 0.5:.4f}"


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
        ("policy", policy, 32768),
        ("greedy", dad.baselines.Greedy(model, policy.T), 2048),
    ):
        clean, rough = (
            dad.evaluate(model, each, bounds="contrastive", L=16384, rollouts=rollouts, seed=100)
            for each in (strategy, Disturbed(strategy))
        )
        loss = 1 - rough.lower / clean.lower
        lines.append(
            f"{name} {clean.lower:.3f} -> {rough.lower:.3f} ± {rough.lower_se:.3f} when disturbed ({loss:.1%} lost)"
        )
    return "; ".join(lines)


def tight(model, policy):
    return dad.evaluate(model, policy, seed=100, progress=False)


models = dad.models
CASES = {  # model, T, seconds, measures
    "location": (models.location_finding(), 30, 120, [paper_bounds(500_000, 512), tight]),
    "location-long": (models.location_finding(), 30, 600, [tight]),
    "discounting": (models.discounting(), 20, 120, [paper_bounds(50_000, 16384), disturbance]),
    "discounting-normal": (models.discounting("normal"), 20, 120, [paper_bounds(50_000, 16384)]),
    "death": (models.death_process(), 4, 60, [lambda *given: death_by_quadrature(*given, rollouts=10_000)]),
    "figure-4": (models.location_finding(1, 1), 2, 60, [figure_four]),
    "psychometric": (exact_greedy.psychometric, 30, 90, [tight, exact(exact_greedy.greedy_psychometric)]),
    "item-bank": (exact_greedy.item_bank, 15, 90, [tight, exact(exact_greedy.greedy_item_bank)]),
    "periodic": (exact_greedy.periodic, 30, 180, [tight, exact(exact_greedy.greedy_periodic)]),
    "sampling-times": (sampling_times.model, 5, 60, [beside("fixed", 16384)]),
    "pharmacokinetics": (models.pharmacokinetics(), 10, 120, [tight]),
    "prey": (models.prey(), 10, 120, [tight, beside("greedy")]),
    "ces": (models.ces(), 10, 600, [tight]),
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

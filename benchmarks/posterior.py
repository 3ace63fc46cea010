"""How often `dad.posterior`'s 90% intervals hold the truth, and how long it takes.

    python benchmarks/posterior.py [--histories 50] [--policy location=trained.safetensors]

Designs are random unless a saved policy is given. A trained one makes the posterior far narrower, and so harder.
Coverage is averaged over a model's latent elements, and its standard error comes from the spread between histories.
The last column tests whole distributions: the truth's rank among the draws should be uniform.
"""

import argparse
import statistics
import time
import warnings

import torch
from scipy.stats import kstest

import pyro_dad as dad
from pyro_dad.flattening import unflatten
from pyro_dad.strategy import RandomDesigns, play
from pyro_dad.tracing.sites import Trials
from pyro_dad.tracing.trial import Trial

PROBLEMS = {
    "discounting": (dad.models.discounting, 20),
    "location": (dad.models.location_finding, 30),
    "prey": (dad.models.prey, 10),
    "pharmacokinetics": (dad.models.pharmacokinetics, 10),
}


def measure(name: str, histories: int, policy_path: str | None) -> None:
    factory, T = PROBLEMS[name]
    model = factory()
    trial = Trial(model, T)
    policy = dad.load(policy_path) if policy_path else RandomDesigns(trial.space, T)
    latents = trial.prior.sample(histories)
    trials = play(trial, policy, latents)
    covered, ranks, seconds, found = [], [], [], []
    for number in range(histories):
        history = unflatten(Trials(*(field[number] for field in trials)), trial.space)
        start = time.perf_counter()
        posterior = dad.posterior(trial, history, seed=number)
        seconds.append(time.perf_counter() - start)
        truth = trial.prior.values(latents[number])
        rank = torch.cat(
            [(posterior.samples[site] < value).double().mean(0).flatten() for site, value in truth.items()]
        )
        covered.append(float(((rank > 0.05) & (rank < 0.95)).double().mean()))
        ranks.append(float(rank[number % len(rank)]))
        found.append(posterior)
    start = time.perf_counter()
    dad.posterior(model, history)
    whole = time.perf_counter() - start
    print(
        f"| {name} | {T} | {statistics.mean(covered):.3f} ± {statistics.stdev(covered) / histories**0.5:.3f} "
        f"| {statistics.median(p.ess for p in found):.0f} | {sum(not p.reliable for p in found)} "
        f"| {statistics.median(seconds):.2f} | {whole:.2f} | {kstest(ranks, 'uniform').pvalue:.2f} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--histories", type=int, default=50)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--policy", action="append", default=[], metavar="PROBLEM=FILE")
    arguments = parser.parse_args()
    policies = dict(pair.split("=", 1) for pair in arguments.policy)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.simplefilter("ignore", dad.DesignWarning)  # the table counts them
    print("| Model | T | Coverage | Median ESS | Warned | Sampling, s | With tracing, s | Uniform ranks, p |")
    print("|---" * 8 + "|")
    for name in arguments.problems:
        measure(name, arguments.histories, policies.get(name))


if __name__ == "__main__":
    main()

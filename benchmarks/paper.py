"""Rebuilds the tables and design figures of Foster et al. (2021, arXiv:2103.02438), ours beside the published.

    python benchmarks/paper.py [location] [discounting] [death] [--quick]

It prints Markdown tables and writes figures to docs/figures/. Our bounds are the tight ones. The paper's are sPCE and
sNMC, and a grid estimate for the death process.
"""

import argparse
import sys
import time
import warnings
from pathlib import Path

import pyro
import torch
from matplotlib import pyplot

import pyro_dad as dad
from pyro_dad.strategy import play
from pyro_dad.tracing.trial import Trial

# The lower bound, its standard error, and the upper bound.
PUBLISHED = {
    "location": {
        "dad": (10.926, 0.036, 12.382),
        "fixed": (8.838, 0.039, 8.914),
        "variational": (8.776, 0.143, 9.064),
        "random": (8.303, 0.043, 8.322),
    },
    "discounting": {
        "dad": (5.021, 0.013, 5.123),
        "badapted": (4.454, 0.016, 4.536),
        "frye": (3.500, 0.029, 3.513),
        "fixed": (2.518, 0.007, 2.524),
        "kirby": (1.861, 0.008, 1.864),
    },
    "death": {"dad": (2.113, 0.008, None), "variational": (2.076, 0.034, None), "fixed": (2.023, 0.007, None)},
}
# Seconds for one experiment, on the paper's hardware.
PUBLISHED_SECONDS = {
    "discounting": {"dad": 0.0901, "frye": 0.0902, "badapted": 25.27},
    "death": {"dad": 0.0051, "variational": 1935, "seqbed": 25911},
}
PUBLISHED_ROLLOUT = {"dad": 1.779, "variational": 1.719, "fixed": 1.678, "seqbed": 1.590}
NAMES = {"dad": "DAD", "seqbed": "SeqBED"}


def title(label):
    return NAMES.get(label, label.capitalize())


def table(heading, head, rows):
    print(f"\n### {heading}\n")
    for row in (head, ["---"] * len(head), *rows):
        print("| " + " | ".join(row) + " |", flush=True)


def run(section, heading, model, T, seconds, rollouts, options):
    """Trains a policy, compares the methods in `rollouts`, or else the default ones, and prints the table."""
    shown = {"seed": options.seed, "progress": sys.stderr.isatty()}
    if options.policies:
        policy = dad.load(options.policies / f"{section}-{options.seed}.safetensors")
    else:
        with warnings.catch_warnings(record=options.quick):  # a quick policy draws advice to train for longer
            policy = dad.fit(model, T, **({"steps": 20} if options.quick else {"seconds": seconds}), **shown)
    baselines = rollouts and [label for label in rollouts if label != "dad"]
    start = time.monotonic()
    result = dad.compare(model, policy, baselines, rollouts=4 if options.quick else rollouts, **shown)
    heading += f" (compare took {time.monotonic() - start:.0f} s)"
    rows = []
    for label, entry in result.items():
        lower, error, upper = PUBLISHED[section].get(label, (None, None, None))
        theirs = PUBLISHED_SECONDS.get(section, {}).get(label)
        rows.append(
            [
                title(label),
                f"{entry.lower:.3f} ± {entry.lower_se:.3f}",
                f"{entry.upper:.3f} ± {entry.upper_se:.3f}",
                "" if lower is None else f"{lower:.3f} ± {error:.3f}" + (f" to {upper:.3f}" if upper else ""),
                f"{entry.rollouts:,}",
                f"{entry.training_seconds:.0f}",
                "~" * entry.deployment_extrapolated + f"{entry.deployment_seconds:.3g}",
                "" if theirs is None else f"{theirs:,g}",
            ]
        )
    head = ["Method", "Lower", "Upper", "Published", "Rollouts", "Training (s)", "Deployment (s)", "Published (s)"]
    table(f"{heading}, T={T}, in nats", head, rows)
    return result


def save(figure, name, options):
    options.figures.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.figures / f"{name}.png", dpi=110)
    pyplot.close(figure)


def panels(result, labels, **shared):
    figure, axes = pyplot.subplots(1, len(labels), figsize=(4.2 * len(labels), 4.2), layout="constrained", **shared)
    for panel, label in zip(axes, labels):
        panel.set_title(title(label))
    return figure, [(panel, result.history(label)) for panel, label in zip(axes, labels)]


def location(options):
    result = run("location", "Location finding", dad.models.location_finding(), 30, 120, None, options)
    figure, drawn = panels(result, ["dad", "greedy", "fixed"], sharex=True, sharey=True)
    reach = 1.1 * float(torch.cat([result.latents()["theta"], *(h.designs["xi"] for _, h in drawn)]).abs().max())
    for panel, history in drawn:
        dots = panel.scatter(*history.designs["xi"].T, c=range(1, 31), label="designs")
        panel.scatter(*result.latents()["theta"].T, s=200, marker="+", color="red", label="sources")
        panel.set(xlabel="first coordinate", aspect="equal", xlim=(-reach, reach), ylim=(-reach, reach))
    drawn[0][0].set_ylabel("second coordinate")
    drawn[0][0].legend()
    figure.colorbar(dots, ax=[panel for panel, _ in drawn], label="trial", shrink=0.8)
    save(figure, "location_designs", options)


def discounting(options):
    rollouts = {"dad": 4096, "greedy": 256, "badapted": 256, "frye": 4096, "fixed": 4096, "random": 4096, "kirby": 4096}
    result = run("discounting", "Hyperbolic discounting", dad.models.discounting(), 20, 120, rollouts, options)
    figure, drawn = panels(result, ["frye", "badapted", "dad"], sharex=True, sharey=True)
    delays = torch.cat([history.designs["delay"] for _, history in drawn]).log10()
    days = torch.logspace(float(delays.min()) - 0.3, float(delays.max()) + 0.3, 200)
    for panel, history in drawn:
        panel.plot(days, 100 / (1 + result.latents()["log_k"].exp() * days), color="grey", label="true indifference")
        for answer, marker, text in ((0, "o", "chose now"), (1, "^", "chose later")):
            chosen = history.outcomes["y"] == answer
            where = history.designs["delay"][chosen], history.designs["now"][chosen]
            dots = panel.scatter(
                *where, c=chosen.nonzero()[:, 0] + 1, vmin=1, vmax=20, marker=marker, label=text, zorder=3
            )
        panel.set(xscale="log", xlabel="delay of 100 (days)")
    drawn[0][0].set_ylabel("amount now")
    drawn[0][0].legend()
    figure.colorbar(dots, ax=[panel for panel, _ in drawn], label="trial", ticks=[1, 5, 10, 15, 20])
    save(figure, "discounting_designs", options)
    save(result.plot(), "discounting_comparison", options)


def death(options):
    model = dad.models.death_process()
    rollouts = {"dad": 16384, "greedy": 1024, "variational": 512, "seqbed": 16, "fixed": 16384, "random": 16384}
    result = run("death", "Death process", model, 4, 60, rollouts, options)

    # The paper also follows one experiment with a known rate, and reports how far the entropy falls.
    trial, rate = Trial(model, 4), 1.5
    draws = trial.prior.sample(2**16)
    truth = draws[(trial.prior.values(draws)["theta"] - rate).abs().argmin()]
    grid = torch.linspace(0.0025, 7.9975, 1600, dtype=torch.float64)
    prior = (-0.5 * (grid - 1).square()).softmax(0)
    figure, panel = pyplot.subplots(figsize=(6.4, 4.2), layout="constrained")
    panel.plot(grid, prior / 0.005, "--", color="grey", label="prior")
    rows = []
    for label, published in PUBLISHED_ROLLOUT.items():
        torch.manual_seed(options.seed)
        trials = play(trial, result.policies[label], truth.expand(2 if options.quick else 8, -1))
        likelihood = pyro.distributions.Binomial(50, 1 - torch.exp(-trials.designs * grid)).log_prob(
            trials.outcomes.double()
        )
        posterior = (prior.log() + likelihood.sum(1)).softmax(1)
        falls = torch.special.entr(prior).sum() - torch.special.entr(posterior).sum(1)
        error = falls.std() / len(falls) ** 0.5
        rows.append([title(label), f"{falls[0]:.3f}", f"{falls.mean():.3f} ± {error:.3f}", f"{published:.3f}"])
        panel.plot(grid, posterior[0] / 0.005, label=title(label))
    head = ["Method", "One rollout", f"Mean of {len(falls)}", "Published, one rollout"]
    table(f"Death process at θ = {rate}: the fall in entropy, in nats", head, rows)
    panel.axvline(rate, color="black", linewidth=0.8, label="true rate")
    panel.set(xlim=(0, 3), xlabel="infection rate θ", ylabel="density", title="Posteriors after one experiment")
    panel.legend()
    save(figure, "death_posteriors", options)


def main():
    sections = {section.__name__: section for section in (location, discounting, death)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="section", help=f"{', '.join(sections)}; all by default")
    parser.add_argument(
        "--quick", action="store_true", help="barely train, and play few rollouts: a check that it runs"
    )
    parser.add_argument("--policies", type=Path, help="use the policies that information.py --keep put here")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--figures", type=Path, help="where figures go: docs/figures, or build/figures if quick")
    options = parser.parse_args()
    for name in set(options.sections) - set(sections):
        parser.error(f"there is no section {name!r}")
    options.figures = options.figures or Path(__file__).parents[1] / ("build" if options.quick else "docs") / "figures"
    for name in options.sections or sections:
        start = time.monotonic()
        sections[name](options)
        print(f"\nThis section took {time.monotonic() - start:.0f} s.")


if __name__ == "__main__":
    main()

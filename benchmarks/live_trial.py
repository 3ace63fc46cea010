"""The time to record a response and get the next design, beside questplus and ADOpy on the same problems.

    pip install questplus adopy    # for this benchmark only; either may be left out
    python benchmarks/live_trial.py

Each pair has the same likelihood, the same ranges of parameters and designs, and the same simulated observer. The
others' time grows with their grids, whose sizes are printed. A network's time does not depend on its weights, so the
policies are left untrained. Setting up is not timed, and pyro_dad's training is part of that.
"""

import importlib.util
import math
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch

import pyro_dad as dad

T, RUNS = 40, 5
# A started experiment: its first design, and a function from a design and a response to the next design.
Started = tuple[dict[str, float], Callable[[dict[str, float], int], dict[str, float]]]


def seen(intensity: Any, threshold: Any, slope: Any) -> Any:
    """A Weibull curve in decibels, from a guess rate of 0.5 to a lapse rate of 0.02."""
    return 0.98 - 0.48 * math.e ** -(10 ** (slope * (intensity - threshold) / 20))


def later(r_ss: Any, t_ll: Any, k: Any, tau: Any) -> Any:
    """The log odds of choosing 100 after `t_ll` days over `r_ss` now."""
    return tau * (100 / (1 + k * t_ll) - r_ss)


@dad.experiment(design="intensity", outcome="y")
def contrast() -> None:
    threshold = pyro.sample("threshold", dist.Uniform(-40.0, 0.0))
    slope = pyro.sample("slope", dist.Uniform(2.0, 5.0))
    intensity = pyro.sample("intensity", dist.Uniform(-40.0, 0.0))
    pyro.sample("y", dist.Bernoulli(seen(intensity, threshold, slope)))


@dad.experiment(design=["r_ss", "t_ll"], outcome="y")
def discounting() -> None:
    k = 10 ** pyro.sample("log_k", dist.Uniform(-4.0, 0.0))
    tau = pyro.sample("tau", dist.Uniform(0.1, 2.0))
    r_ss, t_ll = pyro.sample("r_ss", dist.Uniform(1.0, 99.0)), pyro.sample("t_ll", dist.Uniform(1.0, 365.0))
    pyro.sample("y", dist.Bernoulli(logits=later(r_ss, t_ll, k, tau)))


def start_dad(policy: dad.Policy, log: Path | None) -> Started:
    run = dad.Run(policy, log=log, max_trials=T + 1)

    def trial(design: dict[str, float], y: int) -> dict[str, float]:
        run.record({"y": y})
        return run.propose()

    return run.propose(), trial


def start_questplus() -> Started:
    from questplus import QuestPlusWeibull

    levels = np.arange(-40.0, 1.0)
    quest = QuestPlusWeibull(
        intensities=levels,
        thresholds=levels,
        slopes=np.linspace(2, 5, 16),
        lower_asymptotes=[0.5],
        lapse_rates=[0.02],
        stim_scale="dB",
    )

    def trial(design: dict[str, float], y: int) -> dict[str, float]:
        quest.update(intensity=design["intensity"], response="Yes" if y else "No")
        return {"intensity": quest.next_intensity}

    return {"intensity": quest.next_intensity}, trial


def start_adopy() -> Started:
    vars(np).update(int=int, float=float)  # ADOpy 0.4.1 uses these aliases, which NumPy has dropped
    from adopy.tasks.dd import EngineDD, ModelHyp

    designs = {"t_ss": [0], "t_ll": np.geomspace(1, 365, 20), "r_ss": np.arange(1.0, 100, 2), "r_ll": [100]}
    engine = EngineDD(ModelHyp(), designs, {"k": np.logspace(-4, 0, 50), "tau": np.linspace(0.1, 2, 20)})

    def trial(design: dict[str, float], y: int) -> dict[str, float]:
        engine.update(design, {"choice": y})
        return engine.get_design("optimal")

    return engine.get_design("optimal"), trial


def report(problem: str, method: str, start: Callable[[int], Started], chance: Callable[..., float]) -> None:
    observer, runs = random.Random(0), []
    for number in range(RUNS):
        (design, trial), times = start(number), []
        for _ in range(T):
            y = int(observer.random() < chance(design))
            began = time.perf_counter()
            design = trial(design, y)
            times.append(1e3 * (time.perf_counter() - began))
        runs.append(times)
    every = [value for times in runs for value in times]
    print(
        f"| {problem} | {method} | {statistics.median(every):.3f} | {np.quantile(every, 0.99):.3f} "
        f"| {max(times[0] for times in runs):.3f} |",
        flush=True,
    )


def compare(problem: str, model: Any, chance: Callable[..., float], peer: str, grid: str, start: Callable) -> None:
    policy = dad.Policy(model, T)
    report(problem, "pyro_dad", lambda _: start_dad(policy, None), chance)
    with tempfile.TemporaryDirectory(dir=".") as folder:
        report(problem, "pyro_dad, with a log", lambda number: start_dad(policy, Path(folder, f"{number}.csv")), chance)
    if importlib.util.find_spec(peer):
        report(problem, f"{peer}, {grid}", lambda _: start(), chance)
    else:
        print(f"| {problem} | {peer} is not installed, so it was skipped | | | |")


def main() -> None:
    torch.set_num_threads(1)
    print("| Problem | Method | Median, ms | 99th percentile, ms | Slowest first trial, ms |\n" + "|---" * 5 + "|")
    compare(
        "contrast threshold",
        contrast,
        lambda design: seen(design["intensity"], -18.0, 3.5),
        "questplus",
        "41 designs × 656 parameter values",
        start_questplus,
    )
    compare(
        "delay discounting",
        discounting,
        lambda design: 1 / (1 + math.exp(-later(design["r_ss"], design["t_ll"], 0.02, 0.5))),
        "adopy",
        "1,000 designs × 1,000 parameter values",
        start_adopy,
    )


if __name__ == "__main__":
    main()

"""Times import, fit, evaluate, compare, posterior and a live trial on each bundled model, and at ten times the size.

    python benchmarks/scaling.py [NAME ...]

Each row runs in a process of its own, so that its peak memory is its own. The jobs are short and of a fixed size (10
steps, 16 rollouts, and the Random baseline), so they mostly run uncompiled: read the table for growth, not for speed.
"""

import resource
import statistics
import subprocess
import sys
import time
import warnings

ROWS = {
    "location_finding": ("location_finding", (), 30),
    "location_finding, 10 x T": ("location_finding", (), 300),
    "location_finding, 10 x latents": ("location_finding", (20,), 30),
    **{
        name + suffix: (name, (), T * factor)
        for name, T in {"discounting": 20, "death_process": 4, "ces": 10, "prey": 10, "pharmacokinetics": 10}.items()
        for suffix, factor in (("", 1), (", 10 x T", 10))
    },
    "item bank of 500": ("bank", (500,), 15),
    "item bank, 10 x candidates": ("bank", (5000,), 15),
}


def timed(job):
    start = time.perf_counter()
    return job(), time.perf_counter() - start


def measure(label):
    dad, importing = timed(lambda: __import__("pyro_dad"))
    import pyro
    import pyro.distributions as dist
    import torch

    def bank(items):
        difficulty = torch.linspace(-3, 3, items)

        @dad.experiment(design="item", outcome="y", max_uses=1)
        def model():
            ability = pyro.sample("ability", dist.Normal(0.0, 1.0))
            item = pyro.sample("item", dist.Categorical(torch.ones(items)))
            pyro.sample("y", dist.Bernoulli(logits=2 * (ability - difficulty[item])))

        return model

    warnings.simplefilter("ignore", dad.DesignWarning)
    name, arguments, T = ROWS[label]
    model, quiet = getattr(dad.models, name, bank)(*arguments), {"seed": 0, "progress": False}
    policy, fitting = timed(lambda: dad.fit(model, T, steps=10, **quiet))
    _, evaluating = timed(lambda: dad.evaluate(model, policy, rollouts=16, **quiet))
    found, comparing = timed(lambda: dad.compare(model, policy, ["random"], rollouts=16, **quiet))
    history = found.history()
    _, inferring = timed(lambda: dad.posterior(model, history, seed=0))
    run = dad.Run(policy)
    shown = [{site: value[t] for site, value in history.designs.items()} for t in range(T)]
    trials = [
        timed(lambda t=t: (run.propose(), run.record({"y": history.outcomes["y"][t]}, shown=shown[t])))[1]
        for t in range(T)
    ]
    seconds = " | ".join(f"{taken:.1f}" for taken in (importing, fitting, evaluating, comparing, inferring))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"| {label} | {T} | {seconds} | {1000 * statistics.median(trials):.2f} | {peak:.2f} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--row"]:
        measure(sys.argv[2])
    else:
        print(
            "| Model | T | import (s) | fit (s) | evaluate (s) | compare (s) | posterior (s) | trial (ms) | peak (GB) |"
        )
        print("|---" * 9 + "|", flush=True)
        for label in ROWS:
            if not sys.argv[1:] or any(name in label for name in sys.argv[1:]):
                subprocess.run([sys.executable, __file__, "--row", label], check=True)

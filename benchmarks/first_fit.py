"""Information from a model's very first fit: in a new process, with nothing in torch's disk cache.

python benchmarks/first_fit.py [--seconds 15 30 60]
"""

import argparse
import os
import subprocess
import sys
import tempfile

import pyro_dad as dad

MODELS = {"location_finding": (30, 1024), "discounting": (20, 4096)}  # T, rollouts
FIT = "import pyro_dad as dad; dad.fit(dad.models.{}(), {}, seconds={}, seed=0, progress=False).save({!r})"


def first_fit(name, T, seconds):
    with tempfile.TemporaryDirectory() as empty:
        path = os.path.join(empty, "policy.safetensors")
        caches = {"TMPDIR": empty, "TORCHINDUCTOR_CACHE_DIR": empty}
        script = FIT.format(name, T, seconds, path)
        subprocess.run([sys.executable, "-W", "ignore", "-c", script], env=os.environ | caches, check=True)
        return dad.load(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", nargs="+", type=int, default=[15, 30, 60])
    budgets = parser.parse_args().seconds
    print("| Model | T |", *(f"{seconds} s |" for seconds in budgets), "\n|---|---|" + "---|" * len(budgets))
    for name, (T, rollouts) in MODELS.items():
        cells = []
        for seconds in budgets:
            policy = first_fit(name, T, seconds)
            found = dad.evaluate(getattr(dad.models, name)(), policy, rollouts=rollouts, seed=100, progress=False)
            cells.append(f"{found.lower:.2f} ± {found.lower_se:.2f} ({policy.training_seconds:.0f} s) |")
        print(f"| {name} | {T} |", *cells, flush=True)

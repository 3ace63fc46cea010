"""Times one record-and-propose through onnxruntime, with the caller in examples/onnx_runtime.py. The aim is 0.1 ms.

Training does not change the amount of work, so the policies are untrained. Run this on an otherwise idle machine.
"""

import argparse
import multiprocessing
import runpy
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime

Experiment = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "onnx_runtime.py"))["Experiment"]
CASES = {"discounting": 20, "location_finding": 30}


def trial_times(path, runs):
    """Milliseconds, by run and trial. Each run opens a new session."""
    random, times = np.random.default_rng(0), []
    for _ in range(runs):
        experiment = Experiment(path)
        times.append([])
        for outcome in [{"y": y} for y in random.integers(2, size=experiment.about["T"]).tolist()]:
            start = time.perf_counter()
            experiment.record(outcome)
            experiment.propose()
            times[-1].append(1000 * (time.perf_counter() - start))
    return np.array(times)


def main():
    import pyro_dad as dad  # only here, so that the timed process has no torch, as on a lab machine

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    runs = parser.parse_args().runs
    print(f"onnxruntime {onnxruntime.__version__}, one thread, {runs} runs\n")
    print("| Model | Export (s) | File (kB) | Median (ms) | 99th percentile (ms) | First trial (ms) |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(1) as lab:
        path = Path(folder) / "policy.onnx"
        for name, T in CASES.items():
            policy, start = dad.fit(getattr(dad.models, name)(), T, steps=1, progress=False), time.perf_counter()
            policy.export(path)
            seconds, times = time.perf_counter() - start, lab.apply(trial_times, (path, runs))
            figures = np.median(times), np.percentile(times, 99), np.median(times[:, 0])
            size = path.stat().st_size / 1000
            print(f"| {name} | {seconds:.1f} | {size:.0f} | " + " | ".join(f"{ms:.3f}" for ms in figures) + " |")


if __name__ == "__main__":
    main()

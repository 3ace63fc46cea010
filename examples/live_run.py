"""A delay-discounting session with a simulated participant: run, log, crash, resume, and read out.

python examples/live_run.py [policy.safetensors]
"""

import math
import random
import sys
import tempfile
from pathlib import Path

import pyro_dad as dad

LOG_K, NOISE = -3.5, 2.0  # the participant's true values
chance = random.Random(0)


def ask(now: float, delay: float) -> bool | None:
    """Whether the participant waits for 100. Now and then they do not answer. Put your own task here."""
    if chance.random() < 0.1:
        return None
    advantage = 100 / (1 + math.exp(LOG_K) * delay) - now
    return chance.random() < 0.5 + 0.49 * math.erf(advantage / NOISE)


def trial(run: dad.Run) -> None:
    design = run.propose()
    shown = {"now": round(design["now"], 2), "delay": max(1, round(design["delay"]))}  # whole cents and days
    waits = ask(**shown)
    if waits is None:
        run.skip(shown)
    else:
        run.record({"y": waits}, shown)
    answer = {None: "no answer", True: "waits", False: "takes it now"}[waits]
    print(f"{run.t:2}. {shown['now']:5.2f} now, or 100 in {shown['delay']} days? {answer}")


def main() -> None:
    model = dad.models.discounting()
    policy = dad.load(sys.argv[1]) if len(sys.argv) > 1 else dad.fit(model, T=20, seconds=30, seed=0)
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "p01.csv")
        run = dad.Run(policy, log=log)
        for _ in range(policy.T // 2):
            trial(run)
        print("The program stops here, and starts again from its log.")
        run = dad.Run(policy, log=log, resume=True)
        while not run.done:
            trial(run)
        print(dad.posterior(model, dad.read_trials(log, model), seed=0).summary())
    print(f"The true values are log_k = {LOG_K} and alpha = {NOISE}.")


if __name__ == "__main__":
    main()

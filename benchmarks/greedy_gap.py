"""Sets policies from `information.py --keep DIRECTORY` beside the greedy baseline, on the same latents.

python benchmarks/greedy_gap.py DIRECTORY [CASE ...]
"""

import pathlib
import sys

from information import CASES

import pyro_dad as dad

ROLLOUTS = {"location-long": 512, "pharmacokinetics": 4096, "ces": 256, "prey": 6144}

if __name__ == "__main__":
    for case in sys.argv[2:] or ROLLOUTS:
        policy = dad.load(pathlib.Path(sys.argv[1]) / f"{case}-0.safetensors")
        found = dad.compare(CASES[case][0], policy, ["greedy"], rollouts=ROLLOUTS[case], seed=100, progress=False)
        print(f"{case}: {found['dad'].lower / found['greedy'].lower:.1%} of greedy\n{found}\n", flush=True)

"""Plots information against training time on location finding, from what information.py printed.

python benchmarks/information.py location location-long --seeds 0 1 2 > location.txt
python benchmarks/headline.py location.txt
"""

import pathlib
import re
import sys

from matplotlib import pyplot

HOURS = 12 * 3600
# Lower and upper bounds. The DAD paper gives its budget in steps, so its figure is drawn as a line.
TESTBED = {"Action-BED": (18.563, 20.034), "DAD with a time embedding": (15.423, 15.587), "DAD": (12.051, 12.052)}
PAPER = 10.926

text = "".join(pathlib.Path(name).read_text() for name in sys.argv[1:])
runs = re.findall(r"location[\w-]*, seed \d+: ([\d.]+) s.*?lower ([\d.]+) ± ([\d.]+)", text, re.DOTALL)
seconds, lower, errors = ([float(value) for value in column] for column in zip(*runs))

figure, axes = pyplot.subplots(figsize=(7.5, 3.9), layout="constrained")
axes.errorbar(
    seconds, lower, errors, fmt="o", label="pyro_dad on two CPU cores: tight lower bound, three fits at each budget"
)
for number, (name, (low, high)) in enumerate(TESTBED.items()):
    label = None if number else "TestBED, 12 h on a GH200: sPCE up to sNMC, L = 10⁹"
    axes.errorbar(HOURS, low, [[0], [high - low]], fmt="s", color="C1", capsize=3, label=label)
    axes.annotate(name, (HOURS, low), (-9, 0), textcoords="offset points", ha="right", va="center")
axes.axhline(PAPER, color="grey", linestyle="--", label="The DAD paper, 50,000 steps: sPCE, L = 500,000")
axes.set(xscale="log", xlim=(40, 1e5), ylim=(5.5, 23), xlabel="Training time", ylabel="Information (nats)")
axes.set_xticks([60, 600, 3600, HOURS], ["1 min", "10 min", "1 h", "12 h"])
axes.set_title("Location finding, 30 trials")
axes.legend(loc="lower left", fontsize=9, frameon=False)
figure.savefig(pathlib.Path(__file__).parents[1] / "docs" / "figures" / "headline.png", dpi=110)

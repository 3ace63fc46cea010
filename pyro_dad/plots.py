"""Plots of a comparison. They need matplotlib, the extra `plot`."""

from typing import TYPE_CHECKING, Any

import numpy

try:
    from matplotlib import pyplot
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator
except ImportError as error:
    raise ImportError("Plots need matplotlib. Install it with `pip install matplotlib`.") from error

if TYPE_CHECKING:
    from .comparison import Comparison

KINDS = ("all", "information", "designs", "training")
_MOST_DESIGN_PANELS = 4
_MARKERS = "os^Dv<>P"


def plot(comparison: "Comparison", kind: str = "all") -> Figure:
    """A new pyplot figure. With "all", the training curve is left out if no policy has one."""
    if kind not in KINDS:
        raise ValueError(f"kind must be one of {KINDS}, not {kind!r}.")
    if kind == "training" and not _trained(comparison):
        raise ValueError("No policy in this comparison has a training curve. Only dad.fit records one.")
    kinds = [kind] if kind != "all" else ["information", "designs", *(["training"] if _trained(comparison) else [])]
    figure = pyplot.figure(figsize=(0.8 + 5 * len(kinds), 4.6), layout="constrained")
    grid = figure.add_gridspec(1, len(kinds))
    for number, name in enumerate(kinds):
        cell = grid[number]
        if name == "designs":
            count = min(_MOST_DESIGN_PANELS, comparison.policies["dad"].space.designs.size)
            designs(comparison, list(cell.subgridspec(count, 1).subplots(sharex=True, squeeze=False)[:, 0]))
        else:
            (information if name == "information" else training)(comparison, figure.add_subplot(cell))
    return figure


def information(comparison: "Comparison", axes: Axes) -> None:
    """Information against trial number. Dotted lines lead from each baseline's total to where the policy reaches it."""
    saved, T, lines, labels = comparison.trials_saved(), comparison.T, [], []
    for label, entry in comparison.items():
        style = _style(comparison, label)
        lines += axes.plot(*zip(*comparison.by_trial(label).items()), **style)
        axes.errorbar(T, entry.lower, entry.lower_se, color=style["color"], capsize=3)
        if saved.get(label, 0) > 0:
            axes.hlines(entry.lower, T - saved[label], T, style["color"], ":")
        verb = "saves" if saved.get(label, 0) >= 0 else "loses"
        labels.append(_text(label) + (f" (dad {verb} {abs(saved[label]):.1f} trials)" if label in saved else ""))
    axes.set(title="Information gathered", xlabel="trials", ylabel="information (nats, lower bound)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(lines, labels, fontsize="small")


def designs(comparison: "Comparison", panels: list[Axes], rollout: int = 0) -> None:
    """The designs that each method asks under the same latents. Each panel shows one number of the design."""
    lines = []
    for label in comparison:
        columns = [
            (name + (str(list(place)) if place else ""), value[(slice(None), *place)])
            for name, value in comparison.history(label, rollout).designs.items()
            for place in numpy.ndindex(*value.shape[1:])
        ]
        style = _style(comparison, label)
        if label != "dad":
            style.update(linewidth=0.6, alpha=0.7)
        for axes, (name, values) in zip(panels, columns):
            (line,) = axes.plot(range(1, len(values) + 1), values.numpy(), **style)
            axes.set_ylabel(_text(name))
        lines.append(line)
    for axes in panels:
        low, high = axes.dataLim.intervaly
        if low > 0 and high > 30 * numpy.median([line.get_ydata() for line in axes.lines]):
            axes.set_yscale("log")
    shown = f" (first {len(panels)} of {len(columns)} numbers)" if len(columns) > len(panels) else ""
    panels[0].set_title("Designs of one rollout" + shown, pad=8 + 14 * -(-len(lines) // 5))
    place: dict[str, Any] = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "borderaxespad": 0, "frameon": False}
    panels[0].legend(lines, map(_text, comparison), ncols=5, fontsize="small", columnspacing=0.8, **place)
    panels[-1].set_xlabel("trial")
    panels[-1].xaxis.set_major_locator(MaxNLocator(integer=True))


def training(comparison: "Comparison", axes: Axes) -> None:
    """The held-back checks of each trained policy, with bars of one standard error."""
    lines, curves = [], _trained(comparison)
    for label, curve in curves.items():
        seconds, value, error = numpy.array([(check.seconds, check.information, check.se) for check in curve]).T
        lines += axes.plot(seconds, value, **_style(comparison, label))
        axes.errorbar(seconds, value, error, fmt="none", color=lines[-1].get_color(), capsize=3)
    axes.set(title="Training", xlabel="seconds", ylabel="held-back information (nats, lower bound)")
    axes.set_xlim(left=0)
    axes.legend(lines, map(_text, curves), fontsize="small")


def _trained(comparison: "Comparison") -> dict[str, Any]:
    return {label: curve for label in comparison if (curve := getattr(comparison.policies[label], "curve", None))}


def _style(comparison: "Comparison", label: str) -> dict[str, Any]:
    number = list(comparison).index(label)
    return {
        "color": f"C{number}",
        "marker": _MARKERS[number % len(_MARKERS)],
        "markersize": 4,
        "zorder": 2 + (not number),
    }


def _text(name: str) -> str:
    """Stops matplotlib from reading a user's name as mathematics."""
    return name.replace("$", r"\$")

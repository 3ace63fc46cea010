"""Draws a posterior."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .columns import element_names

if TYPE_CHECKING:
    from .readout import Posterior

_MOST_PAIRED = 6
_MOST_PANELS = 60


def plot(posterior: "Posterior", names: Sequence[str]) -> Any:
    """Histograms, with a scatter plot of each pair below them if there are few enough elements."""
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots need matplotlib: pip install matplotlib.") from error
    if not names or not set(names) <= set(posterior.samples):
        raise ValueError(f"Name some of the latents {list(posterior.samples)}, not {list(names)}.")
    columns = [
        (label.replace("$", r"\$"), values, name in posterior.discrete)
        for name in names
        for draws in [posterior.samples[name].double().numpy()]
        for label, values in zip(element_names(name, draws.shape[1:]), draws.reshape(len(draws), -1).T)
    ]
    count = len(columns)
    if count > _MOST_PANELS:
        raise ValueError(f"These latents have {count} elements, and a plot holds {_MOST_PANELS}. Name fewer.")
    paired = count <= _MOST_PAIRED
    rows, across = (count, count) if paired else (-(-count // _MOST_PAIRED), _MOST_PAIRED)
    size = (1.5 + 2 * across, 1 + 2 * rows)
    figure, axes = pyplot.subplots(rows, across, figsize=size, squeeze=False, layout="constrained")
    for i, (label, values, discrete) in enumerate(columns):
        _marginal(axes[i, i] if paired else axes.flat[i], label, values[np.isfinite(values)], discrete)
        for j, (other, against, _) in enumerate(columns[:i] if paired else []):
            axes[i, j].scatter(against, values, s=3, alpha=0.2, linewidths=0, rasterized=True)
            axes[i, j].set(xlabel=other, ylabel=label)
    for panel in axes.flat:
        if not panel.has_data():
            panel.remove()
    return figure


def _marginal(panel: Any, label: str, values: np.ndarray, discrete: bool) -> None:
    if discrete:
        levels, counts = np.unique(values, return_counts=True)
        panel.bar(levels, counts / len(values))
        panel.set(xlabel=label, ylabel="probability")
    else:
        panel.hist(values, bins=50, density=True)
        panel.set(xlabel=label, ylabel="density")

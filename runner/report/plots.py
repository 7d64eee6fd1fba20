"""Draws learning curves and histograms with matplotlib."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from runner.report.metrics import LogEntry

_MIN_RATIO_FOR_LOG_SCALE = 3
"""If the values span a smaller ratio, a logarithmic axis shows no more, and its labels are hard to read."""


def learning_curves(runs: Mapping[str, Sequence[LogEntry]], metrics: Sequence[str]) -> Figure:
    """Plots the training loss beside the validation `metrics`. `runs` holds the log entries by run."""
    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    losses = {name: _curve(entries, "train", "loss") for name, entries in runs.items()}
    _draw(left, "Training loss", losses, "-")
    curves = {}
    for name, entries in runs.items():
        for metric in metrics:
            if len(runs) == 1:
                label = metric
            elif len(metrics) == 1:
                label = name
            else:
                label = f"{name} {metric}"
            curves[label] = _curve(entries, "val", metric)
    _draw(right, f"Validation {', '.join(metrics)}" if len(runs) > 1 else "Validation", curves, ".-")
    return figure


def histograms(values: Mapping[str, Mapping[str, np.ndarray]]) -> Figure:
    """Plots `values[title][split]`, with a panel for each title and a histogram for each split.

    The counts are on a logarithmic axis, so that a single outlier is visible.
    """
    columns = min(math.ceil(math.sqrt(len(values))) + 1, len(values))
    rows = math.ceil(len(values) / columns)
    figure = Figure(figsize=(3.2 * columns, 2.4 * rows), layout="constrained")
    for number, (title, splits) in enumerate(values.items(), 1):
        axes = figure.add_subplot(rows, columns, number)
        everything = np.concatenate(list(splits.values()))
        low, high = everything.min(), everything.max()
        margin = (0.02 * (high - low) + 1e-6 * abs(high)) or 0.5
        for split, array in splits.items():
            axes.hist(array, 50, range=(low - margin, high + margin), histtype="step", log=True, label=split)
        axes.set_title(title, parse_math=False, fontsize="medium")
        axes.locator_params("x", nbins=4)
    figure.axes[0].legend(fontsize="small")
    return figure


def _curve(entries: Sequence[LogEntry], split: str, metric: str) -> dict[int, float]:
    """Returns the values of one metric by step."""
    return {
        entry["step"]: entry[metric]
        for entry in entries
        if entry["split"] == split and entry.get(metric) is not None
    }


def _draw(axes: Axes, title: str, curves: Mapping[str, Mapping[int, float]], style: str) -> None:
    """Draws the curves that have any points into one panel. The keys of `curves` form the legend."""
    curves = {label: curve for label, curve in curves.items() if curve}
    lines = []
    for curve in curves.values():
        lines += axes.plot(list(curve), list(curve.values()), style if len(curve) > 1 else "o")
    axes.set_title(title, parse_math=False)
    axes.set_xlabel("step")
    axes.grid(alpha=0.3, which="both")
    values = [value for curve in curves.values() for value in curve.values()]
    if values and 0 < _MIN_RATIO_FOR_LOG_SCALE * min(values) < max(values):
        axes.set_yscale("log")
    if any(curves):  # A single run's training loss has an empty label, and needs no legend.
        for text in axes.legend(lines, list(curves), fontsize="small").get_texts():
            text.set_parse_math(False)

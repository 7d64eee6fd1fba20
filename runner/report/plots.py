"""Learning curves and histograms."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from runner.report.metrics import LogEntry

_WIDE_RANGE = 3
"""Over a smaller ratio a logarithmic axis shows no more, and its labels are hard to read."""


def learning_curves(runs: Mapping[str, Sequence[LogEntry]], scores: Sequence[str]) -> Figure:
    """The training loss beside the given validation scores, for one run or several."""
    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    _draw(left, "Training loss", {name: _curve(rows, "train", "loss") for name, rows in runs.items()}, "-")
    several = len(runs) > 1
    curves = {
        (f"{name} {score}" if len(scores) > 1 else name) if several else score: _curve(rows, "val", score)
        for name, rows in runs.items()
        for score in scores
    }
    _draw(right, f"Validation {', '.join(scores)}" if several else "Validation", curves, ".-")
    return figure


def histograms(values: Mapping[str, Mapping[str, np.ndarray]]) -> Figure:
    """A panel for each title, with a curve for each split. The scale lets a single value show."""
    columns = min(math.ceil(math.sqrt(len(values))) + 1, len(values))
    rows = math.ceil(len(values) / columns)
    figure = Figure(figsize=(3.2 * columns, 2.4 * rows), layout="constrained")
    for number, (title, splits) in enumerate(values.items(), 1):
        axes, everything = figure.add_subplot(rows, columns, number), np.concatenate(list(splits.values()))
        low, high = everything.min(), everything.max()
        margin = 0.02 * (high - low) + 1e-6 * abs(high) or 0.5
        for split, own in splits.items():
            axes.hist(own, 50, range=(low - margin, high + margin), histtype="step", log=True, label=split)
        axes.set_title(title, parse_math=False, fontsize="medium")
        axes.locator_params("x", nbins=4)
    figure.axes[0].legend(fontsize="small")
    return figure


def _curve(rows: Sequence[LogEntry], split: str, key: str) -> dict[int, float]:
    return {row["step"]: row[key] for row in rows if row["split"] == split and row.get(key) is not None}


def _draw(axes: Axes, title: str, curves: Mapping[str, Mapping[int, float]], style: str) -> None:
    curves = {name: curve for name, curve in curves.items() if curve}
    lines = [axes.plot(list(c), list(c.values()), style if len(c) > 1 else "o")[0] for c in curves.values()]
    axes.set_title(title, parse_math=False)
    axes.set_xlabel("step")
    axes.grid(alpha=0.3, which="both")
    values = [value for curve in curves.values() for value in curve.values()]
    if values and 0 < _WIDE_RANGE * min(values) < max(values):
        axes.set_yscale("log")
    if any(curves):
        for text in axes.legend(lines, list(curves), fontsize="small").get_texts():
            text.set_parse_math(False)

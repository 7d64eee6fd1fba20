"""Draws learning curves and histograms with matplotlib."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from runner.report.metrics import LogEntry

_MIN_RATIO_FOR_LOG_SCALE = 3
"""If the values span a smaller ratio, a logarithmic axis shows no more, and its labels are hard to read."""


@dataclass(frozen=True)
class Curve:
    """The mean of a metric over some runs, and its standard deviation, at the positions `x`."""

    x: np.ndarray
    mean: np.ndarray
    deviation: np.ndarray


@dataclass(frozen=True)
class Contestant:
    """One entry of a comparison's legend."""

    label: str
    train: Curve
    val: Curve
    is_finished: bool


def learning_curves(entries: Sequence[LogEntry], metrics: Sequence[str]) -> Figure:
    """Plots the training loss in a run's log `entries` beside its validation `metrics`."""
    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    _draw(left, "Training loss", {"": _curve(entries, "train", "loss")}, "-")
    _draw(right, "Validation", {metric: _curve(entries, "val", metric) for metric in metrics}, ".-")
    return figure


def compared_curves(rows: Sequence[tuple[str, Sequence[Contestant]]], x_label: str) -> Figure:
    """Plots a row for each title and its contestants: the training loss, the objective, and the legend."""
    labels = [[_wrapped(each.label) for each in contestants] for _, contestants in rows]
    heights = [max(4.0, 1 + sum(0.16 * label.count("\n") + 0.25 for label in each)) for each in labels]
    figure = Figure(figsize=(13, sum(heights)), layout="constrained")
    grid = figure.subplots(len(rows), 2, squeeze=False, height_ratios=heights)
    for (left, right), (title, contestants), texts in zip(grid, rows, labels, strict=True):
        handles = []
        for number, each in enumerate(contestants):
            # The best line lies on top.
            style = {
                "color": f"C{number}",
                "linestyle": "-" if each.is_finished else "--",
                "zorder": 20 - number,
            }
            _draw_band(left, each.train, style)
            handles.append(_draw_band(right, each.val, style))
        _label(left, "Training loss", x_label, [v for each in contestants for v in each.train.mean])
        _label(right, _wrapped(title), x_label, [v for each in contestants for v in each.val.mean])
        for axes in (left, right):
            axes.locator_params("x", integer=x_label in ("step", "samples"))
        legend = right.legend(handles, texts, loc="upper left", bbox_to_anchor=(1.02, 1), fontsize="small")
        for text in legend.get_texts():
            text.set_parse_math(False)
    return figure


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 46, max_lines=3, placeholder=" …", break_on_hyphens=False)


def _draw_band(axes: Axes, curve: Curve, style: Mapping[str, Any]) -> Line2D:
    (line,) = axes.plot(curve.x, curve.mean, marker="." if len(curve.x) < 20 else "", **style)
    if len(curve.x) == 1:
        axes.errorbar(curve.x, curve.mean, curve.deviation, color=style["color"], alpha=0.4)
    elif curve.deviation.any():
        # A band that reached below zero would stretch a logarithmic axis without end.
        floor = curve.mean.min() / 2 if curve.mean.min() > 0 else -np.inf
        low, high = np.maximum(curve.mean - curve.deviation, floor), curve.mean + curve.deviation
        axes.fill_between(curve.x, low, high, color=style["color"], alpha=0.08, linewidth=0)
    return line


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
        margin = 0.02 * (high - low) + 1e-6 * abs(high) if high > low else abs(high) / 2 or 0.5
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
    _label(axes, title, "step", [value for curve in curves.values() for value in curve.values()])
    if any(curves):  # A single run's training loss has an empty label, and needs no legend.
        for text in axes.legend(lines, list(curves), fontsize="small").get_texts():
            text.set_parse_math(False)


def _label(axes: Axes, title: str, x_label: str, values: Sequence[float]) -> None:
    """Gives a panel its title and grid, and a logarithmic axis if that suits its `values`."""
    axes.set_title(title, parse_math=False)
    axes.set_xlabel(x_label)
    axes.grid(alpha=0.3, which="both")
    if values and 0 < _MIN_RATIO_FOR_LOG_SCALE * min(values) < max(values):
        axes.set_yscale("log")

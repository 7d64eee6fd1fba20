"""Draws a potential's plots: predictions against labels, and the curves with which a run ends."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from runner.contracts import Arrays
from runner.domains.atomistic.training.curves import Curve
from runner.domains.atomistic.training.losses.terms import Term

MOST_POINTS = 5000


def parity_figure(examples: Sequence[Arrays], terms: Sequence[Term]) -> Figure | None:
    """Draws a panel for each term.

    An example maps a term's name to its (2, values) labels and predictions.
    """
    points = [(term, np.concatenate([example[term.name] for example in examples], 1)) for term in terms]
    points = [(term, values) for term, values in points if values.size]
    if not points:
        return None
    figure = Figure(figsize=(4.2 * len(points), 4.2), layout="constrained")
    for axes, (term, values) in zip(figure.subplots(1, len(points), squeeze=False)[0], points, strict=True):
        rmse = np.sqrt(np.mean(np.square(values[1] - values[0])))
        shown = values[:, np.random.default_rng(0).permutation(values.shape[1])[:MOST_POINTS]]
        axes.plot(*shown, ".", markersize=3 if shown.shape[1] > 500 else 7, alpha=0.5)
        ends = [np.nanmin(shown), np.nanmax(shown)]
        axes.plot(ends, ends, color="0.3", linewidth=0.8)
        unit = f" ({term.unit})" if term.unit else ""
        name = term.label.name + ("" if any(term.weights) else " (not trained)")
        axes.set_title(f"{name}: RMSE {rmse:.3g} {term.unit}", parse_math=False)
        shift = " − baseline" if term.label.name == "energy" else ""
        axes.set_xlabel(f"label{shift}{unit}")
        axes.set_ylabel(f"prediction{shift}{unit}")
        axes.ticklabel_format(useOffset=False)
        axes.locator_params(nbins=4)
    figure.suptitle(f"{len(examples)} validation frames", fontsize="medium")
    return figure


def curves_figure(dimers: Sequence[Curve], crystal: Curve | None) -> Figure:
    """Draws the dimer curves, and beside them the crystal's energy against its volume."""
    figure = Figure(figsize=(11 if crystal else 5.5, 4.2), layout="constrained")
    panels = figure.subplots(1, 2 if crystal else 1, squeeze=False)[0]
    _draw_curves(panels[0], dimers, top=20)
    panels[0].set(xlabel="distance (Å)", ylabel="energy (eV)", title="Dimers; a dot marks the wall's radius")
    if dimers:
        panels[0].legend(ncols=1 + len(dimers) // 12, fontsize="x-small", loc="upper right")
    if crystal:
        _draw_curves(panels[1], [crystal], top=10)
        title = "Crystal; a dot marks its minimum within the data"
        panels[1].set(xlabel="volume / V0", ylabel="energy (eV/atom)", title=title)
    return figure


def _draw_curves(axes: Axes, curves: Sequence[Curve], top: float) -> None:
    """Draws curves up to the energy `top`. One with a hole is dashed."""
    for curve in curves:
        label = curve.name + (" (hole)" if curve.hole else "")
        (line,) = axes.plot(curve.coordinates, curve.energies, "--" if curve.hole else "-", label=label)
        height = np.interp(curve.limit, curve.coordinates, curve.energies)
        axes.plot(curve.limit, height, "o", color=line.get_color(), markersize=4)
    values = np.concatenate([[0.0], *(curve.energies[np.isfinite(curve.energies)] for curve in curves)])
    low, high = values.min(), min(values.max(), top)
    margin = 0.05 * (high - low) or 1.0
    axes.set_ylim(low - margin, high + margin)
    axes.axhline(0, color="0.3", linewidth=0.8)

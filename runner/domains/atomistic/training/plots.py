"""Draws parity plots: predictions against labels."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from runner.contracts import Arrays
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

"""Truth, prediction and error, side by side."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

Example = tuple[np.ndarray, np.ndarray, np.ndarray | None]
"""Truth and prediction, (*points, channels), and the positions of a mesh."""


def comparison(examples: Sequence[Example]) -> Figure:
    """A row for each example's first channel. Truth and prediction share their colours."""
    figure = Figure(figsize=(10, 2.7 * len(examples)), layout="constrained")
    for row, (truth, prediction, pos) in zip(
        figure.subplots(len(examples), 3, squeeze=False), examples, strict=True
    ):
        truth, prediction = truth[..., 0], prediction[..., 0]
        error = prediction - truth
        shared = {"vmin": truth.min(), "vmax": truth.max(), "cmap": "viridis"}
        signed = {"vmin": -abs(error).max(), "vmax": abs(error).max(), "cmap": "RdBu_r"}
        panels = {"truth": (truth, shared), "prediction": (prediction, shared), "error": (error, signed)}
        for axes, (title, (values, colours)) in zip(row, panels.items(), strict=True):
            axes.set_title(title)
            if (drawn := _draw(axes, values, pos, colours)) is not None:
                axes.set(xticks=[], yticks=[])
                figure.colorbar(drawn, ax=axes)
    return figure


def _draw(axes: Axes, values: np.ndarray, pos: np.ndarray | None, colours: dict[str, Any]) -> Any:
    """A 3-D grid shows its middle plane, and a mesh its first two coordinates."""
    if pos is not None and pos.shape[1] > 1:
        return axes.scatter(
            pos[:, 0], pos[:, 1], c=values, s=min(40, 2e4 / len(pos)), linewidths=0, **colours
        )
    if values.ndim > 1:
        return axes.imshow(
            values[len(values) // 2] if values.ndim == 3 else values, origin="lower", **colours
        )
    axes.plot(np.arange(len(values)) if pos is None else pos[:, 0], values, ".")
    return None

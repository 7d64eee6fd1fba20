"""Plots of the true field, the prediction and the error, side by side."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

Example = tuple[np.ndarray, np.ndarray, np.ndarray | None]
"""Truth and prediction, shaped (frames, *points, channels), and the positions of a mesh or a curved grid."""

MOST_CHANNELS = 12
MOST_POINTS = 50_000


def comparison(examples: Sequence[Example], names: Sequence[str]) -> Figure:
    """Draws the last frame of each example. `names` are those of the channels."""
    rows = [(name, truth[-1], ours[-1], pos) for name, truth, ours, pos in _by_channel(examples, names)]
    steps = len(examples[0][0])
    return _panels(rows, f"after {steps} steps" if steps > 1 else "")


def space_and_time(examples: Sequence[Example], names: Sequence[str]) -> Figure:
    """Draws a line of each example against time.

    The line runs along the first axis, through the middle of the others. A mesh's points are sorted by x.
    """

    def line(field: np.ndarray, pos: np.ndarray | None) -> np.ndarray:
        middle = field[:, :, *(size // 2 for size in field.shape[2:])]
        if pos is None or pos.ndim > 2:
            return middle
        return middle[:, pos[:, 0].argsort()[:: -(-len(pos) // MOST_POINTS)]]

    rows = [
        (name, line(truth, pos), line(ours, pos), None)
        for name, truth, ours, pos in _by_channel(examples, names)
    ]
    figure = _panels(rows, "space along the page, time upwards")
    for axes in figure.axes:
        if axes.images:
            axes.set_aspect("auto")
    return figure


def error_by_step(examples: Sequence[tuple[np.ndarray, ...]], names: Sequence[str]) -> Figure:
    """Draws the relative error at each step of a roll-out, beside that of persistence.

    The last entry of each example is the last frame that the model was given.
    """
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for number, name in enumerate(names[:MOST_CHANNELS]):
        for side, label, style in ((1, name, "-"), (3, f"{name}, persistence", "--")):
            pairs = [(each[0][..., number], each[side][..., number]) for each in examples]
            errors = np.ma.masked_invalid(
                [_norms(ours - truth) / _norms(truth) for truth, ours in pairs]
            ).mean(0)
            axes.plot(range(1, len(errors) + 1), errors, style, marker=".", color=f"C{number}", label=label)
    axes.set(
        xlabel="step",
        ylabel="relative L2 error",
        yscale="log",
        title=f"{len(examples)} validation trajectories",
    )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    for text in axes.legend(fontsize="small").get_texts():
        text.set_parse_math(False)
    return figure


def _norms(frames: np.ndarray) -> np.ndarray:
    """Returns the norm of each frame over the cells that have values, or NaN in place of zero."""
    norms = np.sqrt(np.nansum(np.square(frames.reshape(len(frames), -1)), 1))
    return np.where(norms > 0, norms, np.nan)


def _by_channel(examples: Sequence[Example], names: Sequence[str]) -> list[tuple[Any, ...]]:
    """Returns a row for each channel, of as many examples as keep the figure short."""
    return [
        (name, truth[..., number], ours[..., number], pos)
        for truth, ours, pos in examples[: max(3 // len(names), 1)]
        for number, name in enumerate(names[:MOST_CHANNELS])
    ]


def _panels(rows: Sequence[tuple[Any, ...]], heading: str) -> Figure:
    """Draws truth, prediction and error for each row. Truth and prediction share their colour scale."""
    figure = Figure(figsize=(10, 2.7 * len(rows)), layout="constrained")
    for row, (name, truth, prediction, pos) in zip(
        figure.subplots(len(rows), 3, squeeze=False), rows, strict=True
    ):
        # Cells without a value stay blank, and so does a prediction that is not finite.
        truth, error = np.ma.masked_invalid(truth), np.ma.masked_invalid(prediction - truth)
        largest = np.ma.filled(abs(error), 0).max()
        limits = (truth.min(), truth.max()) if truth.count() else (0, 1)
        shared = {"vmin": limits[0], "vmax": limits[1], "cmap": "viridis"}
        signed = {"vmin": -largest, "vmax": largest, "cmap": "RdBu_r"}
        panels = {"truth": (truth, shared), "prediction": (prediction, shared), "error": (error, signed)}
        for axes, (title, (values, colours)) in zip(row, panels.items(), strict=True):
            axes.set_title(f"{name}: {title}", parse_math=False)
            if (drawn := _draw(axes, values, pos, colours)) is not None:
                axes.set(xticks=[], yticks=[])
                figure.colorbar(drawn, ax=axes)
    if heading:
        figure.suptitle(heading, fontsize="medium")
    return figure


def _draw(axes: Axes, values: np.ndarray, pos: np.ndarray | None, colours: dict[str, Any]) -> Any:
    """Draws one panel, and returns its image if it has colours.

    A 3-D grid shows its middle plane, and a mesh the two coordinates along which it is longest.
    """
    if pos is not None:
        stride = -(-values.size // MOST_POINTS)
        values, pos = values.ravel()[::stride], pos.reshape(values.size, -1)[::stride]
    if pos is not None and pos.shape[1] > 1:
        across, up = pos[:, np.sort(np.argsort(-np.ptp(pos, axis=0), kind="stable")[:2])].T
        return axes.scatter(across, up, c=values, s=min(40, 2e4 / len(pos)), linewidths=0, **colours)
    if values.ndim > 1:
        return axes.imshow(
            values[len(values) // 2] if values.ndim == 3 else values, origin="lower", **colours
        )
    axes.plot(np.arange(len(values)) if pos is None else pos[:, 0], values, ".")
    return None

"""Draws maps, metrics against the lead time, and series at stations."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure

from runner.domains.weather.grid import Grid


def draw_maps(truth: np.ndarray, forecast: np.ndarray, grid: Grid, title: str, units: str) -> Figure:
    """Draws truth, forecast and error. Both fields are (H, W), and cells without a value stay grey."""
    forecast = np.where(np.isnan(truth), np.nan, forecast) if grid.is_stations else forecast
    error, shown = forecast - truth, np.stack([truth, forecast])
    low, high = (np.nanmin(shown), np.nanmax(shown)) if np.isfinite(shown).any() else (0, 1)
    largest = np.abs(error[np.isfinite(error)]).max(initial=0) or 1

    figure = Figure(figsize=(12, 3.2), layout="constrained")
    axes = figure.subplots(1, 3, sharex=True, sharey=True)
    _draw(axes[0], truth, grid, "Truth", cmap="viridis", vmin=low, vmax=high)
    values = _draw(axes[1], forecast, grid, "Forecast", cmap="viridis", vmin=low, vmax=high)
    errors = _draw(axes[2], error, grid, "Forecast − truth", cmap="RdBu_r", vmin=-largest, vmax=largest)
    for image, beside in ((values, axes[1]), (errors, axes[2])):
        figure.colorbar(image, ax=beside).set_label(units, parse_math=False)
    axes[0].set_ylabel("Latitude (°N)")
    figure.suptitle(title, parse_math=False)
    return figure


def _draw(axes: Axes, values: np.ndarray, grid: Grid, title: str, **colours: object) -> ScalarMappable:
    axes.set(title=title, xlabel="Longitude (°E)", facecolor="0.85")
    lat, lon = np.broadcast_arrays(grid.lat, grid.lon - 360 if grid.lon.min() >= 180 else grid.lon)
    if grid.is_stations:
        size = float(np.clip(4000 / values.size, 4, 120))
        return axes.scatter((lon + 180) % 360 - 180, lat, size, values, **colours)  # type: ignore[arg-type]
    return axes.pcolormesh(lon, lat, values, shading="nearest", rasterized=True, **colours)  # type: ignore[arg-type]


Curves = Mapping[str, tuple[Any, Any]]
MOST_PANELS = 12
_STYLES = {"persistence": "--", "climatology": ":", "calibrated": ":"}


def draw_curves(panels: Mapping[str, tuple[str, Curves]], x_label: str, from_zero: bool = True) -> Figure:
    """Draws a panel for each title in `panels`, which gives the label of its y axis and its named curves."""
    shown = list(panels.items())[:MOST_PANELS]
    columns = min(len(shown), 3 if from_zero else 1)
    rows = math.ceil(len(shown) / columns)
    figure = Figure(
        figsize=(4.5 * columns if from_zero else 10, 3.2 * rows if from_zero else 2.2 * rows),
        layout="constrained",
    )
    for number, (title, (y_label, curves)) in enumerate(shown, 1):
        axes = figure.add_subplot(rows, columns, number)
        for name, (x, y) in curves.items():
            axes.plot(
                x, y, _STYLES.get(name, "-"), marker="o" if len(x) < 30 else ".", markersize=4, label=name
            )
        axes.set_title(title, parse_math=False)
        axes.set_xlabel(x_label, parse_math=False)
        axes.set_ylabel(y_label, parse_math=False)
        axes.grid(alpha=0.3)
        if from_zero:
            axes.set(xlim=(0, None), ylim=(0, 1.05 * axes.get_ylim()[1]))
    figure.axes[0].legend(fontsize="small")
    return figure

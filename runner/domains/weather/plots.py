"""Draws maps, curves, rank histograms and power spectra."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure

from runner.domains.weather.grid import Grid


class MapStyle(NamedTuple):
    """What all maps of one field have in common."""

    grid: Grid
    title: str
    units: str
    turn: float = 0
    """A full turn if the field is a direction."""
    land: np.ndarray | None = None
    """The share of land in each cell, (H, W), from which the coastline is drawn."""

    def colours(self, *fields: np.ndarray) -> dict[str, Any]:
        """Returns one colour scale for these fields."""
        if self.turn:
            return {"cmap": "twilight", "vmin": 0, "vmax": self.turn}
        known = np.concatenate([field[np.isfinite(field)] for field in fields])
        low, high = (known.min(), known.max()) if known.size else (0, 1)
        return {"cmap": "viridis", "vmin": low, "vmax": high}


def draw_maps(truth: np.ndarray, forecast: np.ndarray, style: MapStyle) -> Figure:
    """Draws truth, forecast and error. Both fields are (H, W), and cells without a value stay grey."""
    forecast = np.where(np.isnan(truth), np.nan, forecast) if style.grid.is_stations else forecast
    error, colours = forecast - truth, style.colours(truth, forecast)
    if style.turn:
        error -= style.turn * np.round(error / style.turn)
    largest = np.abs(error[np.isfinite(error)]).max(initial=0) or 1

    figure = Figure(figsize=(12, 3.2), layout="constrained")
    axes = figure.subplots(1, 3, sharex=True, sharey=True)
    _draw(axes[0], truth, style, "Truth", **colours)
    values = _draw(axes[1], forecast, style, "Forecast", **colours)
    errors = _draw(axes[2], error, style, "Forecast − truth", cmap="RdBu_r", vmin=-largest, vmax=largest)
    for image, beside in ((values, axes[1]), (errors, axes[2])):
        figure.colorbar(image, ax=beside).set_label(style.units, parse_math=False)
    figure.suptitle(style.title, parse_math=False)
    return figure


def draw_members(truth: np.ndarray, members: np.ndarray, style: MapStyle) -> Figure:
    """Draws the truth, (H, W), beside single members, (E, H, W), on one colour scale."""
    fields = {"Truth": truth} | {f"Member {number}": member for number, member in enumerate(members)}
    colours, rows = style.colours(truth, members), math.ceil(len(fields) / 3)
    figure = Figure(figsize=(12, 3 * rows), layout="constrained")
    for number, (title, field) in enumerate(fields.items(), 1):
        image = _draw(figure.add_subplot(rows, 3, number), field, style, title, **colours)
    figure.colorbar(image, ax=figure.axes).set_label(style.units, parse_math=False)
    figure.suptitle(style.title, parse_math=False)
    return figure


def _draw(axes: Axes, values: np.ndarray, style: MapStyle, title: str, **colours: Any) -> ScalarMappable:
    grid = style.grid
    axes.set(title=title, xlabel="Longitude (°E)", ylabel="Latitude (°N)", facecolor="0.85")
    axes.label_outer()
    lat, lon = np.broadcast_arrays(grid.lat, grid.lon - 360 if grid.lon.min() >= 180 else grid.lon)
    if grid.is_stations:
        size = float(np.clip(4000 / values.size, 4, 120))
        return axes.scatter((lon + 180) % 360 - 180, lat, size, values, **colours)
    if (
        style.land is not None
        and min(grid.shape) > 1
        and (style.land < 0.5).any()
        and (style.land > 0.5).any()
    ):
        axes.contour(lon, lat, style.land, [0.5], colors="black", linewidths=0.5)
    return axes.pcolormesh(lon, lat, values, shading="nearest", rasterized=True, **colours)


Curves = Mapping[str, tuple[Any, Any]]
MOST_PANELS = 12
_STYLES = {"persistence": "--", "climatology": ":", "calibrated": ":"}


def _panels(panels: Mapping[str, Any], columns: int, width: float, height: float) -> tuple[Figure, list[Any]]:
    """Returns a figure, and a pair of titled axes and content for each of the first `panels`."""
    shown = list(panels.items())[:MOST_PANELS]
    columns = min(len(shown), columns)
    rows = math.ceil(len(shown) / columns)
    figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
    for number, (title, _) in enumerate(shown, 1):
        figure.add_subplot(rows, columns, number).set_title(title, parse_math=False)
    return figure, [(axes, content) for axes, (_, content) in zip(figure.axes, shown, strict=True)]


def draw_curves(panels: Mapping[str, tuple[str, Curves]], x_label: str, from_zero: bool = True) -> Figure:
    """Draws a panel for each title in `panels`, which gives the label of its y axis and its named curves."""
    figure, shown = _panels(panels, 3, 4.5, 3.2) if from_zero else _panels(panels, 1, 10, 2.2)
    for axes, (y_label, curves) in shown:
        for name, (x, y) in curves.items():
            axes.plot(
                x, y, _STYLES.get(name, "-"), marker="o" if len(x) < 30 else ".", markersize=4, label=name
            )
        axes.set_xlabel(x_label, parse_math=False)
        axes.set_ylabel(y_label, parse_math=False)
        axes.grid(alpha=0.3)
        if from_zero:
            axes.set(xlim=(0, None), ylim=(0, 1.05 * axes.get_ylim()[1]))
    figure.axes[0].legend(fontsize="small")
    return figure


def draw_rank_histograms(panels: Mapping[str, Mapping[str, np.ndarray]], title: str) -> Figure:
    """Draws a panel for each field, with the counts of the truth's ranks at each lead time."""
    figure, shown = _panels(panels, 3, 4.5, 3.2)
    for axes, by_lead in shown:
        width = 0.8 / len(by_lead)
        for number, (lead, counts) in enumerate(by_lead.items()):
            places = np.arange(len(counts)) - 0.4 + number * width
            axes.bar(places, counts / (counts.sum() or 1), width, align="edge", label=lead)
        axes.axhline(1 / len(counts), color="black", linestyle=":", label="calibrated")
        axes.set(xlabel="members below the truth", ylabel="share")
        axes.locator_params(axis="x", integer=True)
    figure.axes[0].legend(fontsize="small")
    figure.suptitle(f"Rank histograms of {title}")
    return figure


def draw_spectra(panels: Mapping[str, Mapping[str, np.ndarray]], width: int, title: str) -> Figure:
    """Draws a panel for each field, with named spectra over 1, 2, … waves in a row of `width` cells."""
    figure, shown = _panels(panels, 3, 4.5, 3.2)
    for axes, spectra in shown:
        for name, power in spectra.items():
            style = {"color": "black"} if name == "truth" else {}
            axes.plot(width / np.arange(1, len(power) + 1), power, label=name, **style)
        axes.set(xlabel="wavelength along a row, in cells", ylabel="variance")
        axes.set_xscale("log", base=2)
        axes.xaxis.set(major_formatter="{x:g}", inverted=True)
        if any((power > 0).any() for power in spectra.values()):
            axes.set_yscale("log", nonpositive="mask")
        axes.grid(alpha=0.3)
    figure.axes[0].legend(fontsize="small")
    figure.suptitle(f"Power spectra of {title}")
    return figure

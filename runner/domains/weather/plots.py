"""Maps of truth, forecast and error."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure

from runner.domains.weather.grid import Grid


def draw_maps(truth: np.ndarray, forecast: np.ndarray, grid: Grid, title: str, units: str) -> Figure:
    """Both fields are (H, W) and share one colour scale. Cells without a truth stay grey."""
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

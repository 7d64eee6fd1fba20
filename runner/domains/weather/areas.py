"""The weight of each cell in a mean: its area, and whether it lies in a region."""

from collections.abc import Mapping, Sequence

import numpy as np

from runner.contracts import OptionError
from runner.domains.weather.grid import TOLERANCE_DEGREES, Grid

REGIONS: dict[str, list[list[float]]] = {
    "tropics": [[-20, 20]],
    "extra_tropics": [[20, 90], [-90, -20]],
    "northern_hemisphere": [[20, 90]],
    "southern_hemisphere": [[-90, -20]],
    "europe": [[35, 75, -12.5, 42.5]],
}
"""WeatherBench 2's regions, as boxes: south, north, and perhaps west and east."""
_FEWEST_IN_A_RING = 12


def cell_areas(grid: Grid) -> np.ndarray:
    """Returns the cells' areas in any unit, as an array that broadcasts to (H, W).

    Stations count alike, unless they form the rings of a reduced grid.
    """
    if grid.is_regular:
        widths = np.gradient(grid.lon[0]) if grid.shape[1] > 1 else np.ones(1)
        bands = _bands(grid.lat[::-1, 0], grid.is_periodic)[::-1, None]
        return bands if np.ptp(widths) <= 4 * TOLERANCE_DEGREES else bands * widths
    if grid.is_stations:
        rings, ring, counts = np.unique(grid.file_lat.ravel(), return_inverse=True, return_counts=True)
        if counts.min() < _FEWEST_IN_A_RING:
            return np.ones(grid.shape)
        return np.nan_to_num(grid.pack((_bands(rings, True) / counts)[ring].reshape(grid.file_shape)))
    if min(grid.shape) < 2:
        return np.ones(grid.shape)
    lat, lon = np.deg2rad(grid.lat), np.deg2rad(grid.lon)
    points = np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], -1)
    return np.linalg.norm(np.cross(*np.gradient(points, axis=(0, 1))), axis=-1)


def without_repeated_columns(grid: Grid, areas: np.ndarray | None) -> np.ndarray | None:
    """Gives no area to a curvilinear grid's last columns if they repeat its first, as NEMO's halo does.

    `areas` is (H, W), or None for those of `cell_areas`. It is returned as it is if nothing repeats.
    """
    if grid.is_regular or grid.is_stations:
        return areas
    for count in range(1, min(4, grid.shape[1] // 2)):
        north, east = (degrees[:, -count:] - degrees[:, :count] for degrees in (grid.lat, grid.lon))
        if np.abs([north, (east + 180) % 360 - 180]).max() < TOLERANCE_DEGREES:
            areas = np.array(cell_areas(grid) if areas is None else areas)
            areas[:, -count:] = 0
            break
    return areas


def _bands(lat: np.ndarray, is_periodic: bool) -> np.ndarray:
    """Returns sin(upper edge) − sin(lower edge) for rising latitudes. A globe's outer edges are the poles."""
    if len(lat) < 2:
        return np.ones(1)
    halves = np.diff(lat)[[0, -1]] / 2
    outer = np.array([-lat[0], lat[-1]]) + halves
    outer = np.where(outer + is_periodic * halves >= 90 - TOLERANCE_DEGREES, 90, outer)
    return np.diff(np.sin(np.deg2rad(np.r_[-outer[0], (lat[1:] + lat[:-1]) / 2, outer[1]])))


def region_masks(grid: Grid, regions: Sequence[str] | Mapping[str, list[float]]) -> dict[str, np.ndarray]:
    """Returns an (H, W) boolean mask for each region. A cell on a border belongs to both sides."""
    masks = {}
    for name in regions:
        masks[name] = np.zeros(grid.shape, bool)
        boxes = [regions[name]] if isinstance(regions, Mapping) else REGIONS[name]
        for south, north, *sides in boxes:
            west, east = sides or (0, 360)
            width = 360 if east - west >= 360 else (east - west) % 360
            is_between = (grid.lon - west + TOLERANCE_DEGREES) % 360 <= width + 2 * TOLERANCE_DEGREES
            masks[name] |= is_between & (
                abs(grid.lat - (south + north) / 2) <= (north - south) / 2 + TOLERANCE_DEGREES
            )
        if not masks[name].any():
            raise OptionError(
                "data.regions",
                regions,
                f"the region {name} holds none of the data's {grid.describe()}. Remove or move it.",
            )
    return masks

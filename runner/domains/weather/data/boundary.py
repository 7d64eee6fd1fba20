"""Reads the values that a regional model is given on its boundary, the outer ring of its grid."""

from dataclasses import replace
from typing import Any

import numpy as np

from runner.contracts import InputError, OptionError
from runner.domains.weather.clock import format_time
from runner.domains.weather.data.components import Components
from runner.domains.weather.data.names import requests_of, units_differ
from runner.domains.weather.data.opening import open_grid
from runner.domains.weather.data.series import Series
from runner.domains.weather.form import Form, Variables
from runner.domains.weather.grid import TOLERANCE_DEGREES, Grid
from runner.domains.weather.options import GridDataOptions

KEY = "data.boundary_path"


class Boundary:
    """The ring of `form`, from a driving `series`. That is the source's own series, or that of other files.

    A driving series on another regular grid is interpolated bilinearly.
    """

    def __init__(self, series: Series, form: Form) -> None:
        self.series, self._form = series, form
        self._stencil = None if series.grid.is_close(form.grid) else _stencil(series.grid, form)

    def at(self, time: int) -> np.ndarray:
        """Returns the driven fields (F, H, W) at one time, with NaN inside the ring and where unknown."""
        values, ring = self.series.fields(time, self._form.driven), self._form.ring
        if self._stencil is None:
            return np.where(ring, values, np.nan)
        cells, weights = self._stencil
        corners = values.reshape(len(values), -1)[:, cells]
        # Beside a coast, the corners that have values share the whole weight.
        weights = weights * ~np.isnan(corners)
        totals = weights.sum(1)
        result = np.full((len(values), *ring.shape), np.nan, values.dtype)
        result[:, ring] = (weights * np.nan_to_num(corners)).sum(1) / np.where(totals > 0, totals, np.nan)
        return result

    def check_values(self, own: Series, time: int) -> None:
        """Refuses driving files that lack a variable's whole ring at a time when the `own` series has it."""
        driven = self._form.driven
        has_own, has_given = (
            ~np.isnan(each[:, self._form.ring]) for each in (own.fields(time, driven), self.at(time))
        )
        for name, span in driven.spans.items():
            if has_own[span].any() and not has_given[span].any():
                when = format_time(time, own.calendar)
                raise InputError(
                    f"{KEY}: '{own.labels[name]}' has no value on the ring at {when}. Give files with "
                    "values for the boundary cells."
                )


def check_ring(form: Form) -> None:
    """Refuses a boundary that this source cannot have."""
    if form.grid.is_stations:
        problem = "stations have no boundary. Leave it at 0."
    elif form.ring.all():
        problem = f"that leaves none of the {form.grid.describe()} to forecast. Give a narrower ring."
    elif not form.driven.fields:
        problem = "no field is both an input and an output, so there is none to give on the ring."
    else:
        return
    raise OptionError("data.boundary_cells", form.boundary_cells, problem)


def open_driver(options: GridDataOptions, series: Series, form: Form) -> Series:
    """Opens `data.boundary_path` for the driven fields. They must be like those of the source's `series`."""
    driven, turns = form.with_angles.driven, dict(form.directions)
    listed = {
        r.name: r.listed for r in requests_of(options) if r.group != "static" and r.name in driven.spans
    }
    changes: dict[str, Any] = {
        "path": options.boundary_path,
        "needs_windows": False,
        "surf_vars": [listed[name] for name in driven.surf],
        "atmos_vars": [listed[name] for name in driven.atmos],
        "atmos_levels": list(driven.levels) or None,
    }
    for key in ("valid_ranges", "accumulations"):
        changes[key] = {name: each for name, each in getattr(options, key).items() if name in listed.values()}
    unset: tuple[str, ...] = ("static_vars", "output_levels", "input_only", "output_only", "directions")
    unset += ("time_axis", "time_units", "calendar")  # They correct the source's own files.
    driver = open_grid(replace(options, **changes, **{key: options.defaults()[key] for key in unset}), KEY)
    _check_alike(driver, series, driven)
    turns = {name: turn for name, turn in turns.items() if name in driven.spans}
    return Components(driver, turns) if turns else driver


def _check_alike(driver: Series, series: Series, driven: Variables) -> None:
    """Refuses driving files whose calendar or units differ from those of the source's `series`."""
    stated = [("the calendar", driver.calendar, series.calendar)]
    stated += [(f"'{series.labels[name]}'", driver.units[name], series.units[name]) for name in driven.spans]
    if driven.atmos:
        stated.append(("the level", driver.level_units, series.level_units))
    for what, theirs, ours in stated:
        if units_differ(theirs, ours):
            raise InputError(f"{KEY}: {what} is in {theirs}, but in {ours} in data.path. Convert it.")


def _stencil(driver: Grid, form: Form) -> tuple[np.ndarray, np.ndarray]:
    """Returns the four driving cells around each cell of the ring, and their weights, each (4, cells)."""
    grid = form.grid
    if not driver.is_regular:
        raise InputError(
            f"{KEY}: its grid is neither a regular one nor that of data.path. Regrid it to one of those."
        )
    lat, lon = (np.broadcast_to(degrees, grid.shape)[form.ring] for degrees in (grid.lat, grid.lon))
    (height, width), meridians = driver.shape, driver.lon[0]
    lon = (lon - meridians[0] + TOLERANCE_DEGREES) % 360 + meridians[0] - TOLERANCE_DEGREES
    if driver.is_periodic:
        meridians = np.r_[meridians, meridians[0] + 360]
    places = []
    for wanted, axis in ((-lat, -driver.lat[:, 0]), (lon, meridians)):
        if wanted.min() < axis[0] - 2 * TOLERANCE_DEGREES or wanted.max() > axis[-1] + 2 * TOLERANCE_DEGREES:
            raise InputError(
                f"{KEY}: its {driver.describe()} do not cover the model's {grid.describe()}. Give files for "
                "a larger region."
            )
        places.append(np.divmod(np.interp(wanted, axis, np.arange(len(axis))), 1))
    (row, down), (column, across) = places
    corners = [(0, 0), (0, 1), (1, 0), (1, 1)]
    cells = [np.minimum(row + i, height - 1) * width + (column + j) % width for i, j in corners]
    weights = [(down if i else 1 - down) * (across if j else 1 - across) for i, j in corners]
    return np.array(cells, np.int64), np.array(weights)

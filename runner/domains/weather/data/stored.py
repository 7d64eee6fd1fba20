"""One variable in one file, with the axes that it has there."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from runner.base.netcdf import valid_range
from runner.contracts import InputError
from runner.domains.weather.clock import to_seconds
from runner.domains.weather.data.axes import attribute, find_time, holds_dates
from runner.domains.weather.data.files import Files, Place
from runner.domains.weather.data.levels import find_levels
from runner.domains.weather.data.names import standard_name
from runner.domains.weather.data.periods import Periods, find_periods
from runner.domains.weather.data.places import NoPlacesError, find_places
from runner.domains.weather.grid import Grid

NAME_THE_TIME = "If the times do not follow the CF conventions, give data.time_axis and data.time_units."
SMALLEST_FILL_VALUE = 1e19
"""CMIP's 1e20 and NetCDF's 9.97e36 mean missing, also where the file does not declare them."""


class StoredVariable:
    """Reads one variable as (levels, H, W) in the model's order, one time at a time.

    `dataset` is number `group` of the file's Datasets. `select` chooses a value on each further axis, and
    `factor` converts the units. `conventions` is the option of that name.
    """

    times: Any
    """The times in seconds, or None."""
    calendar: str | None
    levels: Any
    """The levels, or None. Pressures are in hPa."""
    level_dims: tuple[str, ...]
    level_attributes: dict[str, str]
    periods: Periods
    every_step: "StoredVariable | None"
    """If `select` chose among a forecast's steps or starts, the variable with all of them."""
    is_chosen: Any
    """Whether `select` chose each time. Only `every_step` has times that it did not."""

    def __init__(
        self,
        dataset: Any,
        path: Place,
        name: str,
        select: Mapping[str, Any],
        stations: bool = False,
        factor: float = 1.0,
        group: int = 0,
        conventions: bool = True,
    ) -> None:
        self.path, self.name, self.factor, self.group = path, name, factor, group
        variable = dataset.variables[name]
        self.units, self.standard_name = attribute(variable, "units"), standard_name(name, variable.attrs)
        stated = {key: attribute(variable, key) for key in ("long_name", "standard_name")}
        self.name_attributes = {key: text for key, text in stated.items() if text not in ("", "unknown")}
        self.is_own_forecast = attribute(dataset, "source") == "runner"
        self.valid_range = valid_range(variable)
        measure = re.search(r"area:\s*(\S+)", str(variable.attrs.get("cell_measures", "")))
        self.area_name = measure[1] if measure else None
        self.dims: tuple[str, ...] = variable.dims
        self.grid, self.grid_dims = self._find_grid(dataset, stations, conventions)
        self.times, self.calendar, self.periods, self.every_step = None, None, Periods(), None
        self.is_chosen = None
        self._time_dims: tuple[str, ...] = ()
        self._time_shape: tuple[int, ...] = ()
        if (time := find_time(dataset, name)) is not None:
            where = {dim: self._pick(dataset, dim, select) for dim in time.dims if dim in select}
            chosen = time.isel(where)
            self._time_dims, self._time_shape = chosen.dims, chosen.shape
            self.times, self.calendar = self._decode_times(chosen)
            self.is_chosen = np.ones(len(self.times), bool)
            if conventions:
                self.periods = find_periods(dataset, name, time, where)
            if conventions and where and not time.isnull().any():
                rest = {dim: value for dim, value in select.items() if dim not in where}
                self.every_step = StoredVariable(dataset, path, name, rest, stations, factor, group)
                is_chosen = np.zeros(time.shape, bool)
                is_chosen[tuple(where.get(dim, slice(None)) for dim in time.dims)] = True
                self.every_step.is_chosen = is_chosen.ravel()
        levels = find_levels(dataset, name, (*self.grid_dims, *self._time_dims, *select), conventions)
        self.levels, self.level_dims, self.level_attributes = levels or (None, (), {})
        others = [d for d in self.dims if d not in (*self.grid_dims, *self._time_dims, *self.level_dims)]
        # The old CDS splits final and preliminary data over `expver`, with one value between them.
        self._versions = tuple(dim for dim in others if dim == "expver" and dim not in select)
        self._fixed = {dim: self._pick(dataset, dim, select) for dim in others if dim not in self._versions}

    def as_json(self) -> dict[str, Any]:
        """Returns the attributes as JSON data, with a digest in place of the grid, which many files share."""
        digest = None
        if grid := self.grid:
            content = str(grid.file_shape).encode() + grid.file_lat.tobytes() + grid.file_lon.tobytes()
            digest = hashlib.sha256(content).hexdigest()
        return {key: _plain(value) for key, value in vars(self).items()} | {
            "path": None,
            "grid": digest,
            "periods": list(map(_compact, self.periods)),
            "is_chosen": _compact(self.is_chosen),
            "every_step": self.every_step and self.every_step.as_json(),
        }

    @classmethod
    def from_json(cls, values: Mapping[str, Any], path: Place, grid: Grid | None) -> Self:
        """Restores a variable from the result of `as_json`, without opening its file."""
        part = cls.__new__(cls)
        for key, value in values.items():
            restore = np.array if key in ("times", "levels") else tuple
            setattr(part, key, restore(value) if isinstance(value, list) else value)
        part.path, part.grid = path, grid
        method, basis, *lists = values["periods"]
        part.is_chosen, *arrays = (
            None if each is None else np.broadcast_to(each, np.shape(part.times))
            for each in (values["is_chosen"], *lists)
        )
        part.periods = Periods(method, basis, *arrays)
        part.every_step = values["every_step"] and cls.from_json(values["every_step"], path, grid)
        return part

    @property
    def level_units(self) -> str:
        """The units of the levels: `hPa` for pressures only, and empty if there are no levels."""
        return self.level_attributes.get("units", "")

    def __str__(self) -> str:
        return f"'{self.name}' in {self.path}"

    def read(self, files: Files, index: int, levels: list[int] | None = None, **picked: int) -> np.ndarray:
        """Returns (levels or 1, H, W) at time number `index`, or (1, 1, 1) for a series of single numbers.

        `picked` replaces the places that `select` chose.
        """
        where: dict[str, Any] = self._fixed | picked
        if levels is not None and levels != list(range(np.size(self.levels))):
            where |= dict.fromkeys(self.level_dims, levels)
        try:
            part = files[self.path][self.group].variables[self.name]
            if len(self._time_dims) == 1:
                part = files.scratch.at_time(part, str(self), self._time_dims[0], index)
            elif self._time_dims:
                where |= zip(self._time_dims, np.unravel_index(index, self._time_shape), strict=True)
            part = part.isel(where) if where else part
            values = part.values
        except (OSError, RuntimeError, ValueError) as error:
            raise InputError(f"{self} cannot be read at time index {index}: {error}") from error
        values = values.transpose(part.get_axis_num((*self._versions, *self.level_dims, *self.grid_dims)))
        values = values.astype(np.result_type(values.dtype, np.float32), copy=False)
        values = np.where(np.abs(values) < SMALLEST_FILL_VALUE, values, np.nan)
        mask_outside(values, self.valid_range)
        if self._versions:
            values = np.take_along_axis(values, np.isnan(values).argmin(0)[None], 0)
        if self.grid is None:
            return values.reshape(-1, 1, 1) * self.factor
        return self.grid.pack(values.reshape(-1, *self.grid.file_shape)) * self.factor

    def _find_grid(
        self, dataset: Any, stations: bool, conventions: bool
    ) -> tuple[Grid | None, tuple[str, ...]]:
        try:
            lat, lon = find_places(dataset, self.name, conventions)
        except InputError as error:
            raise InputError(f"{self}: {error}") from None
        if lat is None or lon is None or not (lat.ndim and lon.ndim):
            if len(self.dims) == 1:
                return None, ()
            raise NoPlacesError(
                f"{self} has the axes {self.dims}, and no latitude and longitude on them. Name those "
                "coordinates `latitude` and `longitude`, or give them the units degrees_north and "
                "degrees_east. A rotated or projected grid needs its CF grid_mapping. For ICON, add the "
                "grid file to data.path."
            )
        is_regular = lat.ndim == lon.ndim == 1 and lat.dims != lon.dims
        if not is_regular and set(lat.dims) != set(lon.dims):
            raise InputError(f"{self}: latitude has the axes {lat.dims}, but longitude has {lon.dims}.")
        if stations and is_regular:
            raise InputError(f"{self} lies on a regular grid. Read it with data=grid.")
        if not stations and not is_regular and lat.ndim == 1:
            raise InputError(f"{self} lies on a list of points. Read it with data=stations.")
        try:
            grid = Grid(lat.values, (lon if is_regular else lon.transpose(*lat.dims)).values, stations)
        except InputError as error:
            raise InputError(f"{self}: {error}") from None
        return grid, lat.dims + lon.dims if is_regular else lat.dims

    def _decode_times(self, time: Any) -> tuple[np.ndarray, str]:
        if not holds_dates(time):
            units, calendar = attribute(time, "units"), attribute(time, "calendar") or "standard"
            raise InputError(
                f"{self}: the time axis holds no dates that can be decoded with the units '{units}' and the "
                f"calendar '{calendar}'. Replace what is wrong, as in 'data.time_units=hours since "
                "1900-01-01' or data.calendar=noleap."
            )
        dates = np.ravel(time.values)
        if dates.dtype.kind == "M" and np.isnat(dates).any():
            raise InputError(f"{self}: the time axis has missing entries. Remove those times from the file.")
        return to_seconds(dates)

    def _pick(self, dataset: Any, dim: str, select: Mapping[str, Any]) -> int:
        """Returns the index to read along `dim`, which `select` must choose if there are several."""
        choices = dataset[dim].values.tolist()
        if dim not in select and len(choices) == 1:
            return 0
        if dim in select and select[dim] in choices:
            return choices.index(select[dim])
        shown = ", ".join(map(str, choices[:12])) + (", …" if len(choices) > 12 else "")
        advice = f"Choose one with +data.select.{dim}=VALUE."
        if find_time(dataset, self.name) is None:
            advice += f" {NAME_THE_TIME}"
        raise InputError(f"{self} has the axis '{dim}' with the values {shown}. {advice}")


Parts = Sequence[StoredVariable]
"""The stored variables, in any number of files, that serve one listed variable."""


def mask_outside(values: np.ndarray, bounds: Sequence[float]) -> None:
    """Sets the values outside [lowest, highest] to NaN, in place. Empty `bounds` allow any value."""
    if bounds:
        values[(values < bounds[0]) | (values > bounds[1])] = np.nan


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) else value


def _compact(value: Any) -> Any:
    """Returns JSON data, with one number for an array that has the same for every time."""
    return value[0].item() if isinstance(value, np.ndarray) and (value == value[0]).all() else _plain(value)

"""One variable in one file. Its axes are found by name or CF attribute, and never by position."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from runner.base.netcdf import valid_range
from runner.contracts import InputError
from runner.domains.weather.clock import to_seconds
from runner.domains.weather.data.files import Files, Place
from runner.domains.weather.grid import Grid

AXES = {
    "lat": (("latitude", "lat", "lat_grid", "nav_lat"), "latitude", ("degrees_north", "degree_north")),
    "lon": (("longitude", "lon", "lon_grid", "nav_lon"), "longitude", ("degrees_east", "degree_east")),
    "time": (("valid_time", "time"), "time", ()),
    "level": (("level", "pressure_level", "plev", "isobaricinhpa", "lev"), "air_pressure", ()),
}
"""For each axis: its usual names, best first, its CF standard name, and the units that only it has."""
PER_HECTOPASCAL = {"pa": 100, "hpa": 1, "hectopascals": 1, "mb": 1, "mbar": 1, "millibar": 1, "millibars": 1}
NAME_THE_TIME = "A time that is not CF's needs data.time_axis and data.time_units."
MOST_CELLS = 100_000_000
SMALLEST_FILL_VALUE = 1e19
"""CMIP's 1e20 and NetCDF's 9.97e36 mean missing, also where the file does not declare them."""


def find_axis(dataset: Any, name: str, axis: str) -> Any:
    """Returns the coordinate of the variable `name` for one of `AXES`, or None."""
    usual, standard_name, units = AXES[axis]
    dims = set(dataset.variables[name].dims)
    candidates = {
        key: variable
        for key, variable in dataset.variables.items()
        if key != name and set(variable.dims) <= dims and variable.ndim <= (1 if axis == "level" else 2)
    }
    found = [v for wanted in usual for key, v in candidates.items() if str(key).lower() == wanted]
    found += [
        variable
        for key, variable in candidates.items()
        if (units or key in dataset.coords)
        and (variable.attrs.get("standard_name") == standard_name or variable.attrs.get("units") in units)
    ]
    if axis == "time":
        found += [v for key, v in candidates.items() if key in dims and v.attrs.get("axis") == "T"]
    return next((variable for variable in found if variable.ndim), found[0] if found else None)


class StoredVariable:
    """Reads one variable as (levels, H, W) in the model's order, one time at a time.

    `dataset` is number `group` of the file's Datasets. `select` chooses a value on each further axis, and
    `factor` converts the units.
    """

    times: Any
    """The times in seconds, or None."""
    calendar: str | None
    levels: Any
    """The pressure levels in hPa, or None."""

    def __init__(
        self,
        dataset: Any,
        path: Place,
        name: str,
        select: Mapping[str, Any],
        stations: bool = False,
        factor: float = 1.0,
        group: int = 0,
    ) -> None:
        self.path, self.name, self.factor, self.group = path, name, factor, group
        variable = dataset.variables[name]
        self.units = str(variable.attrs.get("units", ""))
        self.valid_range = valid_range(variable)
        measure = re.search(r"area:\s*(\S+)", str(variable.attrs.get("cell_measures", "")))
        self.area_name = measure[1] if measure else None
        self.dims: tuple[str, ...] = variable.dims
        lat, lon, time, level = (find_axis(dataset, name, axis) for axis in AXES)
        self.grid, self.grid_dims = self._find_grid(lat, lon, stations)
        if time is not None:
            time = time.isel({dim: self._pick(dataset, dim, select) for dim in time.dims if dim in select})
        self.times, self.calendar = (None, None) if time is None else self._decode_times(time)
        self._time_dims: tuple[str, ...] = () if time is None else time.dims
        self._time_shape: tuple[int, ...] = () if time is None else time.shape
        self.levels = None if level is None or set(level.dims) & set(select) else hectopascals(level)
        self.level_dims = () if self.levels is None else level.dims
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
        arrays = {key: value.tolist() for key, value in vars(self).items() if isinstance(value, np.ndarray)}
        return vars(self) | arrays | {"path": None, "grid": digest}

    @classmethod
    def from_json(cls, values: Mapping[str, Any], path: Place, grid: Grid | None) -> Self:
        """Restores a variable from the result of `as_json`, without opening its file."""
        part = cls.__new__(cls)
        for key, value in values.items():
            restore = np.array if key in ("times", "levels") else tuple
            setattr(part, key, restore(value) if isinstance(value, list) else value)
        part.path, part.grid = path, grid
        return part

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
        if self.valid_range:
            values[(values < self.valid_range[0]) | (values > self.valid_range[1])] = np.nan
        if self._versions:
            values = np.take_along_axis(values, np.isnan(values).argmin(0)[None], 0)
        if self.grid is None:
            return values.reshape(-1, 1, 1) * self.factor
        return self.grid.pack(values.reshape(-1, *self.grid.file_shape)) * self.factor

    def _find_grid(self, lat: Any, lon: Any, stations: bool) -> tuple[Grid | None, tuple[str, ...]]:
        if lat is None or lon is None or not (lat.ndim and lon.ndim):
            if len(self.dims) == 1:
                return None, ()
            raise InputError(
                f"{self} has the axes {self.dims}, and no latitude and longitude on them. Name those "
                "coordinates so, or give them the units degrees_north and degrees_east."
            )
        is_regular = lat.ndim == lon.ndim == 1 and lat.dims != lon.dims
        if not is_regular and set(lat.dims) != set(lon.dims):
            raise InputError(f"{self}: latitude has the axes {lat.dims}, but longitude has {lon.dims}.")
        if stations and is_regular:
            raise InputError(f"{self} lies on a regular grid. Read it with data=grid.")
        if not stations and not is_regular and lat.ndim == 1:
            raise InputError(f"{self} lies on a list of points. Read it with data=stations.")
        if (cells := lat.size * lon.size if is_regular else lat.size) > MOST_CELLS:
            raise InputError(f"{self} has {cells} cells, beyond {MOST_CELLS}. Crop or coarsen it.")
        try:
            grid = Grid(lat.values, (lon if is_regular else lon.transpose(*lat.dims)).values, stations)
        except InputError as error:
            raise InputError(f"{self}: {error}") from None
        return grid, lat.dims + lon.dims if is_regular else lat.dims

    def _decode_times(self, time: Any) -> tuple[np.ndarray, str]:
        dates = np.ravel(time.values)
        if not dates.size or not (dates.dtype.kind == "M" or hasattr(dates[0], "calendar")):
            raise InputError(
                f"{self}: the time axis holds no dates. It needs units like 'hours since 1900-1-1'. "
                + NAME_THE_TIME
            )
        if dates.dtype.kind == "M" and np.isnat(dates).any():
            raise InputError(f"{self}: the time axis has missing entries.")
        return to_seconds(dates)

    def _pick(self, dataset: Any, dim: str, select: Mapping[str, Any]) -> int:
        """Returns the index to read along `dim`, which `select` must choose if there are several."""
        choices = dataset[dim].values.tolist()
        if dim not in select and len(choices) == 1:
            return 0
        if dim in select and select[dim] in choices:
            return choices.index(select[dim])
        shown = ", ".join(map(str, choices[:12])) + (", …" if len(choices) > 12 else "")
        cure = f"Choose one with +data.select.{dim}=VALUE."
        if find_axis(dataset, self.name, "time") is None:
            cure += f" {NAME_THE_TIME}"
        raise InputError(f"{self} has the axis '{dim}' with the values {shown}. {cure}")


def hectopascals(level: Any) -> np.ndarray | None:
    """Returns a level coordinate in hPa, or None for levels that are not pressures, such as model levels."""
    values, units = np.atleast_1d(level.values), str(level.attrs.get("units", "")).lower()
    if values.dtype.kind not in "iuf" or "model" in str(level.attrs.get("long_name", "")).lower():
        return None
    # WeatherBench2 gives no unit. The air never reaches 2000 hPa.
    units = units or ("pa" if values.max() > 2000 else "hpa")
    divisor = PER_HECTOPASCAL.get(units)
    return None if divisor is None else (values.astype(np.float64) / divisor).round(4)

"""Finds the latitude and longitude of a variable's cells, in degrees."""

import json
from functools import lru_cache
from typing import Any

import numpy as np

from runner.base.errors import import_extra
from runner.contracts import InputError
from runner.domains.weather.data.axes import attribute, beside, best_of, cf_criteria, matching
from runner.domains.weather.grid import TOLERANCE_DEGREES

MOST_CELLS = 100_000_000
_MODELS_NAMES = {
    "latitude": ("xlat", "xlat_m", "clat", "latcell"),
    "longitude": ("xlong", "xlong_m", "clon", "loncell"),
}
"""The names in WRF, ICON and MPAS, whose attributes do not always follow CF."""
_MAP_AXES = {
    "x": ("grid_longitude", "projection_x_coordinate", "projection_x_angular_coordinate", "rlon"),
    "y": ("grid_latitude", "projection_y_coordinate", "projection_y_angular_coordinate", "rlat"),
}
"""The standard names and names of axes that are no true latitude or longitude."""
_METRES = {"km": 1000.0} | dict.fromkeys(("kilometer", "kilometers", "kilometre", "kilometres"), 1000.0)
_METRES |= dict.fromkeys(("m", "meter", "meters", "metre", "metres"), 1.0)
_CELL_AXES = ("ncells", "cell", "cells", "values")


class NoPlacesError(InputError):
    """A variable's own file does not say where its cells lie."""


def find_places(dataset: Any, name: str, conventions: bool = True) -> tuple[Any, Any]:
    """Returns the latitude and the longitude of the variable `name` as xarray Variables. Either may be None.

    Without `conventions`, coordinates that the file has are taken as the numbers that it stores.
    """
    lat, lon = (_find(dataset, name, kind, conventions) for kind in ("latitude", "longitude"))
    if lat is None or lon is None or not (lat.ndim and lon.ndim):
        return _from_grid_mapping(dataset, name) or (lat, lon)
    _check_size(lat, lon)
    lat, lon = _at_rest(lat), _at_rest(lon)
    if not conventions:
        return lat, lon
    _refuse_perhaps_rotated(dataset, name, lat, lon)
    lat, lon = _in_degrees(lat), _in_degrees(lon)
    return lat, _with_exact_repeats(lon) if lon.ndim == 1 and lon.dims != lat.dims else lon


def _find(dataset: Any, name: str, kind: str, conventions: bool) -> Any:
    variable, candidates = dataset.variables[name], beside(dataset, name, 3)
    if conventions:
        rotated = [_map_axis(dataset, name, axis, by_direction=False) for axis in "xy"]
        candidates = {key: value for key, value in candidates.items() if key not in rotated}
    found = matching(dataset, candidates, kind)
    found += [key for usual in _MODELS_NAMES[kind] for key in candidates if key.lower() == usual]
    # Ocean and ice models have several grids of one shape, and `coordinates` says which is meant.
    named = str(variable.encoding.get("coordinates", "")).split() if conventions else []
    own = (*variable.dims, *named) if named else ()
    return best_of(dataset, sorted(found, key=lambda key: (candidates[key].ndim > 2, key not in own)))


def _refuse_perhaps_rotated(dataset: Any, name: str, lat: Any, lon: Any) -> None:
    """Refuses axes beside a rotated pole that only their names mark as true latitudes and longitudes.

    A file that was regridded often keeps its old grid mapping, so the mapping does not settle this.
    """
    mapping = dataset.variables.get(attribute(dataset.variables[name], "grid_mapping"))
    is_rotated = mapping is not None and "rotated" in attribute(mapping, "grid_mapping_name")
    is_true = any(attribute(lat, key) in cf_criteria("latitude")[key] for key in ("standard_name", "units"))
    if is_rotated and lat.dims != lon.dims and not is_true:
        raise InputError(
            f"It has a rotated pole, and '{lat.dims[0]}' and '{lon.dims[0]}' do not say if they are rotated. "
            "Give them the standard_name grid_latitude and grid_longitude, or else latitude and longitude."
        )


def _check_size(lat: Any, lon: Any) -> None:
    cells = lat.size * lon.size if lat.ndim == 1 and lat.dims != lon.dims else np.prod(lat.shape[-2:])
    if cells > MOST_CELLS:
        raise InputError(f"It has {cells} cells, but at most {MOST_CELLS} can be read. Crop or coarsen it.")


def _at_rest(degrees: Any) -> Any:
    """Returns (H, W) of a coordinate that is repeated for each time, as WRF's are."""
    if degrees.ndim < 3:
        return degrees
    if np.ptp(degrees[:, 0, 0].values) > TOLERANCE_DEGREES:
        raise InputError(
            f"Its coordinates change along '{degrees.dims[0]}', as those of a moving nest do. Use the parent "
            "domain, or regrid it to fixed cells."
        )
    return degrees[0]


def _is_in_radians(variable: Any) -> bool:
    return attribute(variable, "units").lower() in ("rad", "radian", "radians")


def _in_degrees(angle: Any) -> Any:
    if not _is_in_radians(angle):
        return angle
    return angle.to_base_variable().copy(data=np.rad2deg(angle.values.astype(np.float64)))


def _with_exact_repeats(lon: Any) -> Any:
    """Puts a column that lies a full circle from another, up to rounding, at exactly that distance."""
    values = lon.values.astype(np.float64)
    for column in np.flatnonzero(values > values.min() + 360 - TOLERANCE_DEGREES):
        twin = values[np.abs(values + 360 - values[column]).argmin()] + 360
        if abs(twin - values[column]) < TOLERANCE_DEGREES:
            values[column] = twin
    return lon.to_base_variable().copy(data=values)


def _map_axis(dataset: Any, name: str, axis: str, by_direction: bool) -> str | None:
    """Returns the variable's axis along `x` or `y` of a map. `by_direction` also takes a plain X or Y."""
    for dim in dataset.variables[name].dims:
        if (variable := dataset.variables.get(dim)) is None:
            continue
        if {dim, attribute(variable, "standard_name")} & set(_MAP_AXES[axis]):
            return dim
        if by_direction and axis in (dim.lower(), attribute(variable, "axis").lower()):
            return dim
    return None


def _from_grid_mapping(dataset: Any, name: str) -> tuple[Any, Any] | None:
    """Computes the places on a rotated pole or a map projection. It returns None if there is neither."""
    mappings = [key for key, variable in dataset.variables.items() if "grid_mapping_name" in variable.attrs]
    stated = attribute(dataset.variables[name], "grid_mapping").partition(":")[0].strip()
    key = stated or (mappings[0] if len(mappings) == 1 else None)
    dims = [_map_axis(dataset, name, axis, by_direction=True) for axis in "yx"]
    if key not in dataset.variables or None in dims:
        return None
    y, x = (dataset.variables[dim] for dim in dims)
    _check_size(y, x)
    mapping = {key: np.asarray(value).tolist() for key, value in dataset.variables[key].attrs.items()}
    try:
        if "latitude_longitude" in mapping.get("grid_mapping_name", ""):
            y, x = _in_degrees(y), _in_degrees(x)
            scale = 1.0
        else:
            scale = _metres_per_unit(x, mapping)
            # CF gives these in the units of the axes, and PROJ takes metres.
            mapping |= {k: mapping[k] * scale for k in ("false_easting", "false_northing") if k in mapping}
        transformer = _transformer(json.dumps(mapping, sort_keys=True, default=str))
    except (KeyError, RuntimeError, ValueError) as error:
        raise InputError(
            f"Its grid mapping '{key}' cannot be used ({type(error).__name__}: {error}). Complete it, or add "
            "the latitude and longitude of the cells to the file."
        ) from None
    lon, lat = transformer.transform(*np.meshgrid(*(scale * v.values.astype(np.float64) for v in (x, y))))
    # PROJ's last bits may differ between machines, and the places are part of the data's fingerprint.
    lat, lon = (import_extra("xarray", "weather").Variable(dims, values.round(6)) for values in (lat, lon))
    return lat, lon


def _metres_per_unit(axis: Any, mapping: dict[str, Any]) -> float:
    if _is_in_radians(axis):  # These are the scanning angles of a geostationary satellite.
        return mapping["perspective_point_height"]
    if (units := attribute(axis, "units")).lower() not in _METRES:
        raise ValueError(f"its axes are in '{units}', and not in m or km")
    return _METRES[units.lower()]


@lru_cache(8)
def _transformer(mapping: str) -> Any:
    """Returns the transformation to longitude and latitude, given a CF grid mapping as JSON."""
    pyproj = import_extra("pyproj", "weather")
    # Without a stated meridian, pyproj searches its database for one, which takes a third of a second.
    crs = pyproj.CRS.from_cf({"longitude_of_prime_meridian": 0.0} | json.loads(mapping))
    crs = crs.source_crs if crs.is_bound else crs
    return pyproj.Transformer.from_crs(crs, crs.source_crs or crs, always_xy=True)


def is_grid_file(dataset: Any) -> bool:
    """Tells whether a dataset has the centres of ICON's cells."""
    return {"clat", "clon"} <= dataset.variables.keys()


def borrow_places(dataset: Any, grid: Any, grid_path: Any) -> None:
    """Gives ICON's output the centres of its cells from the dataset `grid`, unless it has them."""
    size = grid.variables["clat"].size
    dim = next((dim for dim in _CELL_AXES if dataset.sizes.get(dim) == size), None)
    if dim is None or is_grid_file(dataset):
        return
    ours, theirs = (attribute(each, "uuidOfHGrid") for each in (dataset, grid))
    if ours and theirs and ours != theirs:
        raise InputError(
            f"{grid_path} has the grid {theirs}, but the data lies on {ours}. Add the data's own grid file "
            "to data.path."
        )
    for name in ("clat", "clon"):
        dataset.coords[name] = dim, grid.variables[name].values, grid.variables[name].attrs

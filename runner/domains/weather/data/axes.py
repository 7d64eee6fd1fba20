"""Finds a variable's time, level, latitude and longitude by name or CF attribute, never by position."""

from typing import Any

import numpy as np

from runner.base.errors import import_extra

USUAL_NAMES = {
    "latitude": ("latitude", "lat", "lat_grid", "nav_lat"),
    "longitude": ("longitude", "lon", "lon_grid", "nav_lon"),
    "time": ("valid_time", "time"),
    "air_pressure": ("level", "pressure_level", "plev", "isobaricinhpa", "lev"),
}
"""For each CF standard name, the names that such a coordinate usually has, best first."""


def attribute(variable: Any, name: str) -> str:
    """Returns an attribute as text, which is empty if the variable lacks it."""
    return str(variable.attrs.get(name, ""))


def cf_criteria(kind: str) -> dict[str, tuple[str, ...]]:
    """Returns the attribute values by which cf_xarray recognises a kind of coordinate."""
    return import_extra("cf_xarray.criteria", "weather").coordinate_criteria[kind]


def beside(dataset: Any, name: str, most_dims: int) -> dict[str, Any]:
    """Returns the other variables that lie on at most `most_dims` of the axes of the variable `name`."""
    dims = set(dataset.variables[name].dims)
    return {
        str(key): variable
        for key, variable in dataset.variables.items()
        if key != name and set(variable.dims) <= dims and variable.ndim <= most_dims
    }


def matching(dataset: Any, candidates: dict[str, Any], standard_name: str) -> list[str]:
    """Returns the names of the `candidates` that are the coordinate `standard_name`, best first."""
    units = cf_criteria(standard_name)["units"] if standard_name in ("latitude", "longitude") else ()
    found = [key for usual in USUAL_NAMES[standard_name] for key in candidates if key.lower() == usual]
    return found + [
        key
        for key, variable in candidates.items()
        if (units or key in dataset.coords)
        and (attribute(variable, "standard_name") == standard_name or attribute(variable, "units") in units)
    ]


def best_of(dataset: Any, names: list[str]) -> Any:
    """Returns the first of the named variables that has an axis, or else the first scalar, or None."""
    variables = [dataset.variables[name] for name in names]
    return max(variables, key=lambda variable: variable.ndim > 0, default=None)


def find_time(dataset: Any, name: str) -> Any:
    """Returns the time coordinate of the variable `name`, or None."""
    candidates, dims = beside(dataset, name, 2), dataset.variables[name].dims
    found = matching(dataset, candidates, "time")
    found += [key for key, v in candidates.items() if key in dims and attribute(v, "axis") == "T"]
    if (time := best_of(dataset, found)) is not None and holds_dates(time):
        return time
    # In CF, its units alone make an axis a time. WRF and MPAS have their dates in variables of their own.
    others = (
        variable
        for key, variable in candidates.items()
        if key in (*dims, "Times", "XTIME", "xtime")
        and holds_dates(variable)
        and attribute(variable, "standard_name") != "forecast_reference_time"
    )
    return next(others, time)


def holds_dates(variable: Any) -> bool:
    """Tells whether a variable holds NumPy or cftime dates."""
    if not variable.size or variable.dtype.kind not in "MO":
        return False
    return variable.dtype.kind == "M" or hasattr(np.ravel(variable.values)[0], "calendar")

"""Finds a variable's vertical axis, and tells pressures from depths, heights and model levels."""

import re
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np

from runner.domains.weather.data.axes import attribute, beside, best_of, cf_criteria, matching

PRESSURE = {"standard_name": "air_pressure", "units": "hPa", "positive": "down"}
_PER_HECTOPASCAL = {"pa": 100, "hpa": 1, "hectopascals": 1, "mb": 1, "mbar": 1, "millibar": 1, "millibars": 1}
_VERTICAL_AXES = re.compile(
    r"bottom_top(_stag)?|soil_layers_stag|nvertlevels|model_level|hybrid|i?lev|level|depth|height", re.I
)
"""The axes that are vertical by their name alone. Some of them have no coordinate."""


class Levels(NamedTuple):
    """The levels of a variable."""

    values: np.ndarray
    dims: tuple[str, ...]
    """The axis along which they lie. It is empty for a single level at which a surface field may lie."""
    attributes: dict[str, str]
    """Their CF attributes. `units` is `hPa` for pressures only, and `1` for levels without a unit."""


def find_levels(
    dataset: Any, name: str, taken: Collection[str], conventions: bool = True, numbered: bool = True
) -> Levels | None:
    """Returns the levels of the variable `name`, or None. They lie along none of the axes `taken`.

    Without `conventions`, every level in hPa is a pressure, and a single level of another kind is ignored.
    With `numbered`, a vertical axis that has no coordinate counts from 0.
    """
    variable = dataset.variables[name]
    candidates = {
        key: each
        for key, each in beside(dataset, name, 1).items()
        if each.dtype.kind in "iuf" and not set(each.dims) & set(taken)
    }
    found = []
    if (usual := best_of(dataset, matching(dataset, candidates, "air_pressure"))) is not None:
        found.append(levels_of(usual, conventions))
    others = [
        levels_of(each, conventions, is_usual=False)
        for key, each in candidates.items()
        if key in dataset.coords and _is_vertical(key, each, variable)
    ]
    others += [
        Levels(np.arange(size, dtype=np.float64), (dim,), {"long_name": dim, "units": "1"})
        for dim, size in variable.sizes.items()
        if numbered and dim not in (*dataset.variables, *taken) and _VERTICAL_AXES.fullmatch(dim)
    ]
    pressures = [levels for levels in found if levels.attributes == PRESSURE]
    several = [levels for levels in found + others if len(levels.values) > 1]
    single = [levels._replace(dims=()) for levels in found + others if conventions]
    return next(iter(several + pressures + single), None)


def _is_vertical(name: str, coordinate: Any, variable: Any) -> bool:
    return (
        any(
            attribute(coordinate, key) in values
            for kind in ("Z", "vertical")
            for key, values in cf_criteria(kind).items()
        )
        or attribute(coordinate, "positive").lower() in ("up", "down")
        or name == attribute(variable, "GRIB_typeOfLevel")
        or bool(_VERTICAL_AXES.fullmatch(name))
        or (name in variable.dims and attribute(coordinate, "units").lower() in _PER_HECTOPASCAL)
    )


def levels_of(coordinate: Any, conventions: bool = True, is_usual: bool = True) -> Levels:
    """Returns the levels of a vertical coordinate, with pressures in hPa.

    `is_usual` says that it has a name that pressures usually have, so that they need no units.
    """
    values, units = np.atleast_1d(coordinate.values).astype(np.float64), attribute(coordinate, "units")
    # WeatherBench2 gives no unit. The air never reaches 2000 hPa.
    assumed = "" if not is_usual else "pa" if values.max() > 2000 else "hpa"
    divisor = _PER_HECTOPASCAL.get(units.lower() or assumed)
    is_model = "model" in attribute(coordinate, "long_name").lower()
    if divisor and not is_model and not (conventions and _is_no_pressure(coordinate, values)):
        return Levels((values / divisor).round(4), coordinate.dims, PRESSURE)
    stated = {key: attribute(coordinate, key) for key in ("standard_name", "long_name", "positive")}
    # CAM gives its hybrid levels in hPa, but they follow the terrain.
    units = "1" if divisor or units in ("", "level") else re.sub(r"(?i)^met(er|re)s?$", "m", units)
    attributes = {key: value for key, value in stated.items() if value} | {"units": units}
    # A field's name shows six digits of its level, and a config must be able to repeat them.
    return Levels(np.array([float(f"{value:g}") for value in values]), coordinate.dims, attributes)


def _is_no_pressure(coordinate: Any, values: np.ndarray) -> bool:
    others = {*cf_criteria("Z")["standard_name"], *cf_criteria("vertical")["standard_name"]} - {
        "air_pressure"
    }
    if "formula_terms" in coordinate.attrs or attribute(coordinate, "standard_name") in others:
        return True
    if re.search("hybrid|sigma|ref (full|half)", attribute(coordinate, "long_name").lower()):
        return True
    if "units" in coordinate.attrs or attribute(coordinate, "standard_name") == "air_pressure":
        return False
    is_counted = len(values) > 1 and (np.abs(np.diff(values)) == 1).all()
    return bool(
        is_counted or values.min() <= 0 or values.max() <= 1 or attribute(coordinate, "positive") == "up"
    )


def describe_levels(values: Iterable[float], units: str) -> str:
    """Returns levels as text for messages, such as `500, 850 hPa`."""
    return ", ".join(f"{value:g}" for value in values) + ("" if units == "1" else f" {units}")


def describe_kind(units: str) -> str:
    """Returns the kind of levels that have these units, for messages."""
    return {"hPa": "pressure levels", "1": "model levels"}.get(units, f"levels in {units}")

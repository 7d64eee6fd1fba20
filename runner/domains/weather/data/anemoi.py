"""Presents an Anemoi store, which has all fields in one array, as lazy xarray Datasets."""

import re
from collections import defaultdict
from functools import lru_cache
from typing import Any

import numpy as np

from runner.base.errors import import_extra
from runner.domains.weather.data.lazy import Key, lazy_variable
from runner.domains.weather.data.periods import SUMMED_SECONDS

_ON_A_LEVEL = re.compile(r"(.+)_(\d+)")
_LEVEL_TYPES = {
    "pl": {"units": "hPa"},
    "ml": {"standard_name": "model_level_number", "units": "1", "positive": "down"},
    "hl": {"standard_name": "height", "units": "m", "positive": "up"},
    "pt": {"standard_name": "air_potential_temperature", "units": "K", "positive": "up"},
    "sol": {"long_name": "soil level", "units": "1", "positive": "down"},
}
"""The CF attributes for each of MARS's `levtype`s."""


def is_anemoi(group: Any) -> bool:
    """Tells whether a Zarr group has Anemoi's layout."""
    has_names = "variables" in group.attrs or "name_to_index" in group.attrs
    return has_names and all(name in group for name in ("data", "dates", "latitudes", "longitudes"))


def datasets(group: Any, conventions: bool) -> list[Any]:
    """Returns a Dataset with every field under its own name, and one for each variable that has levels.

    The field `z_500` is the variable `z` at 500 hPa. With `conventions`, the store's `variables_metadata`
    gives the units, the kind of levels and the period of a sum.
    """
    xarray, data, dates = import_extra("xarray", "weather"), group["data"], group["dates"][:].astype("M8[s]")
    rows = group.attrs.get("name_to_index") or {
        name: row for row, name in enumerate(group.attrs["variables"])
    }
    present = np.flatnonzero(~np.isin(dates, np.array(group.attrs.get("missing_dates", []), "M8[s]")))
    shape = tuple(group.attrs.get("field_shape") or data.shape[3:])
    dims, coordinates = _places(*(group[name][:].reshape(shape) for name in ("latitudes", "longitudes")))
    coordinates |= {"time": dates[present], "number": np.arange(data.shape[2])}
    chunk = lru_cache(1)(lambda index: data[index])  # It holds all variables, which are asked for in turn.

    metadata = (group.attrs.get("variables_metadata") or {}) if conventions else {}

    def variable(names: list[str], has_levels: bool) -> Any:
        chosen = [rows[name] for name in names] if has_levels else rows[names[0]]
        sizes = {"time": len(present)} | ({"level": len(names)} if has_levels else {})
        sizes |= {"number": data.shape[2]} | dict(zip(dims, shape, strict=True))

        def read(key: Key) -> np.ndarray:
            indices = present[key[0]]
            values = np.array([chunk(int(index))[chosen] for index in np.ravel(indices)])
            return values.reshape(*indices.shape, *list(sizes.values())[1:])[(..., *key[1:])]

        return lazy_variable(sizes, data.dtype, read, _attributes(metadata.get(names[0], {})))

    on_levels: dict[str, dict[int, str]] = defaultdict(dict)
    for match in filter(None, map(_ON_A_LEVEL.fullmatch, rows)):
        on_levels[match[1]][int(match[2])] = match[0]
    found = [xarray.Dataset({name: variable([name], False) for name in rows}, coordinates)]
    for name, fields in on_levels.items():
        names = list(fields.values())
        kind = metadata.get(names[0], {}).get("mars", {}).get("levtype")
        level = {"level": ("level", list(fields), _LEVEL_TYPES.get(kind, {}))}
        found.append(xarray.Dataset({name: variable(names, True)}, coordinates | level))
    return found


def _attributes(stated: dict[str, Any]) -> dict[str, Any]:
    """Returns a field's attributes, given its entry in `variables_metadata`."""
    attributes = {"units": stated.get("units") or stated.get("parameter", {}).get("units") or ""}
    if stated.get("process") == "accumulation":
        attributes["cell_methods"] = "time: sum"
        if len(period := stated.get("period") or []) == 2:
            attributes[SUMMED_SECONDS] = _seconds(period[1]) - _seconds(period[0])
    return attributes


def _seconds(span: float | str) -> int:
    """Converts a number of hours, or a text such as `6h` or `1d`, to seconds."""
    text = f"{span}h" if str(span).replace(".", "").isdigit() else re.sub("d$", "D", str(span))
    return round(import_extra("pandas", "weather").Timedelta(text).total_seconds())


def _places(lat: np.ndarray, lon: np.ndarray) -> tuple[tuple[str, ...], dict[str, Any]]:
    if lat.ndim == 2 and (lat == lat[:, :1]).all() and (lon == lon[:1]).all():
        return ("latitude", "longitude"), {"latitude": lat[:, 0], "longitude": lon[0]}
    dims = ("y", "x") if lat.ndim == 2 else ("cell",)
    return dims, {"latitude": (dims, lat), "longitude": (dims, lon)}

"""Presents an Anemoi store, which has all fields in one array, as lazy xarray Datasets."""

import re
from collections import defaultdict
from functools import lru_cache
from typing import Any

import numpy as np

from runner.base.errors import import_extra

_ON_A_LEVEL = re.compile(r"(.+)_(\d+)")


def is_anemoi(group: Any) -> bool:
    """Tells whether a Zarr group has Anemoi's layout."""
    has_names = "variables" in group.attrs or "name_to_index" in group.attrs
    return has_names and all(name in group for name in ("data", "dates", "latitudes", "longitudes"))


def datasets(group: Any) -> list[Any]:
    """Returns a Dataset with every field under its own name, and one for each variable that has levels.

    The field `z_500` is the variable `z` at 500 hPa.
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

    class Fields(xarray.backends.BackendArray):  # type: ignore[name-defined]
        def __init__(self, chosen: int | list[int]) -> None:
            self.chosen, self.dtype = chosen, data.dtype
            self.shape = (len(present), *np.shape(chosen), data.shape[2], *shape)

        def __getitem__(self, key: Any) -> np.ndarray:
            indexing = xarray.core.indexing
            return indexing.explicit_indexing_adapter(
                key, self.shape, indexing.IndexingSupport.BASIC, self._read
            )

        def _read(self, key: tuple[Any, ...]) -> np.ndarray:
            indices = present[key[0]]
            values = np.array([chunk(int(index))[self.chosen] for index in np.ravel(indices)])
            return values.reshape(*indices.shape, *self.shape[1:])[(..., *key[1:])]

    def variable(chosen: int | list[int]) -> Any:
        axes = ("time", "level", "number", *dims) if isinstance(chosen, list) else ("time", "number", *dims)
        return xarray.Variable(axes, xarray.core.indexing.LazilyIndexedArray(Fields(chosen)))

    levels: dict[str, dict[int, int]] = defaultdict(dict)
    for match in filter(None, map(_ON_A_LEVEL.fullmatch, rows)):
        levels[match[1]][int(match[2])] = rows[match[0]]
    return [xarray.Dataset({name: variable(row) for name, row in rows.items()}, coordinates)] + [
        xarray.Dataset({name: variable(list(chosen.values()))}, coordinates | {"level": list(chosen)})
        for name, chosen in levels.items()
    ]


def _places(lat: np.ndarray, lon: np.ndarray) -> tuple[tuple[str, ...], dict[str, Any]]:
    if lat.ndim == 2 and (lat == lat[:, :1]).all() and (lon == lon[:1]).all():
        return ("latitude", "longitude"), {"latitude": lat[:, 0], "longitude": lon[0]}
    dims = ("y", "x") if lat.ndim == 2 else ("cell",)
    return dims, {"latitude": (dims, lat), "longitude": (dims, lon)}

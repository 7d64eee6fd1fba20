"""Presents WRF's output with all fields at the cells' centres, and with whole sums in place of buckets."""

from typing import Any

import numpy as np

from runner.domains.weather.data.axes import attribute
from runner.domains.weather.data.lazy import Key, lazy_variable

_STAGGERED = {f"{dim}_stag": dim for dim in ("west_east", "south_north", "bottom_top")}
_BUCKETS = {
    "BUCKET_MM": ("RAINC", "RAINNC"),
    "BUCKET_J": tuple(
        f"AC{band}{way}{place}{sky}"
        for band in ("SW", "LW")
        for way in ("UP", "DN")
        for place in "TB"
        for sky in ("", "C")
    ),
}
"""For each attribute with the size of a bucket, the sums that WRF empties into such buckets."""


def adapt(dataset: Any) -> None:
    """Replaces staggered and bucketed variables in place. Other models' datasets have none."""
    variables, changed = dataset.variables, {}
    for name, variable in variables.items():
        staggered = [dim for dim in variable.dims if dim in _STAGGERED]
        if len(staggered) == 1 and variable.ndim > 2 and not name.startswith(("XLAT", "XLONG")):
            dim = staggered[0]
            if dataset.sizes.get(_STAGGERED[dim]) == variable.sizes[dim] - 1:
                changed[name] = _centred(variable, dim)
    for key, names in _BUCKETS.items():
        if (size := float(attribute(dataset, key) or 0)) > 0:
            for name in variables.keys() & names:
                changed[name] = _with_buckets(variables[name], variables.get(f"I_{name}"), size, name)
    if changed:
        dataset.update(changed)


def _centred(variable: Any, dim: str) -> Any:
    """Returns the mean of the values on the two faces of each cell along `dim`."""
    before, after = variable.isel({dim: slice(-1)}), variable.isel({dim: slice(1, None)})
    sizes = {_STAGGERED.get(each, each): size for each, size in before.sizes.items()}

    def read(key: Key) -> np.ndarray:
        return (before[key].values + after[key].values) / 2

    return lazy_variable(sizes, np.result_type(variable.dtype, np.float32), read, variable.attrs)


def _with_buckets(rest: Any, count: Any, size: float, name: str) -> Any:
    """Returns the whole sum in double precision: what is left, and `count` full buckets."""

    def read(key: Key) -> np.ndarray:
        if count is None:
            raise ValueError(
                f"WRF has emptied it into buckets of {size:g}, but their count I_{name} is not in the file. "
                "Keep that variable too."
            )
        return rest[key].values + size * count[key].values.astype(np.float64)

    return lazy_variable(rest.sizes, np.float64, read, rest.attrs)

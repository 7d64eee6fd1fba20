"""Makes an xarray Variable whose values are computed only when they are read."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np

from runner.base.errors import import_extra

Key = tuple[Any, ...]
"""An integer or a slice for each axis."""


def lazy_variable(
    sizes: Mapping[str, int], dtype: Any, read: Callable[[Key], np.ndarray], attributes: Mapping[str, Any]
) -> Any:
    """Returns a Variable on the axes `sizes`, of which `read` gives any part."""
    xarray = import_extra("xarray", "weather")
    array = _array_class()(tuple(sizes.values()), np.dtype(dtype), read)
    return xarray.Variable(tuple(sizes), xarray.core.indexing.LazilyIndexedArray(array), attributes)


@cache
def _array_class() -> type:
    """Defines the class late, because its base belongs to an optional package."""
    xarray = import_extra("xarray", "weather")
    indexing = xarray.core.indexing

    class Computed(xarray.backends.BackendArray):  # type: ignore[name-defined]
        def __init__(
            self, shape: tuple[int, ...], dtype: np.dtype, read: Callable[[Key], np.ndarray]
        ) -> None:
            self.shape, self.dtype, self._read = shape, dtype, read

        def __getitem__(self, key: Any) -> np.ndarray:
            return indexing.explicit_indexing_adapter(
                key, self.shape, indexing.IndexingSupport.BASIC, self._read
            )

    return Computed

"""Opens NetCDF files with xarray, so that values are in physical units and missing ones are NaN."""

import functools
import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from runner.base.errors import import_extra
from runner.base.handles import close_earlier, track, unshared_lock
from runner.base.hdf5 import MAX_COMPRESSION_RATIO, UNCHECKED_BYTES, refuse_unlockable
from runner.base.netcdf import check_length, valid_range
from runner.base.stamps import Stamp, stamp
from runner.contracts import InputError
from runner.domains.pde.arrays import ArrayFile, LazyArray, Openers

SUFFIXES = (".nc", ".nc4", ".cdf")
_FILL_ATTRIBUTES = {"_FillValue", "missing_value"}
_UNDECODED = dict.fromkeys(("mask_and_scale", "decode_times", "decode_timedelta", "decode_coords"), False)
_CODING_ATTRIBUTES = {"scale_factor", "add_offset", *_FILL_ATTRIBUTES}


def needs_decoding(file: ArrayFile) -> bool:
    """Tells whether an HDF5 file is NetCDF, or has an array that is packed or masked as in NetCDF."""
    is_coded = any(file.attributes.get(name, {}).keys() & _CODING_ATTRIBUTES for name in file.names)
    return is_coded or "_NCProperties" in file.attributes.get("", {})


@functools.lru_cache(maxsize=128)
def _groups(path: Path, _: Stamp | None, process: int) -> dict[str, Any]:
    """Returns the lazy dataset of each group, by the prefix of its names. A worker opens the file again."""
    xarray, library = (import_extra(name, "netcdf") for name in ("xarray", "netCDF4"))
    close_earlier(path)
    try:
        groups = xarray.open_groups(path, engine="netcdf4", cache=False, lock=unshared_lock(), **_UNDECODED)
    except OSError:
        refuse_unlockable(path)
        raise
    check_length(path, groups["/"])
    for variable in (each for group in groups.values() for each in group.variables.values()):
        has_reals = variable.dtype.kind == "f" or (
            "scale_factor" in variable.attrs and variable.dtype.itemsize > 1
        )
        if has_reals and not variable.attrs.keys() & _FILL_ATTRIBUTES:
            # The library puts this number wherever nothing was written, and xarray does not know it.
            variable.attrs["_FillValue"] = variable.dtype.type(
                library.default_fillvals[variable.dtype.str[1:]]
            )
    decode = partial(xarray.decode_cf, decode_times=False, decode_timedelta=False, decode_coords="all")
    return {f"{name}/".lstrip("/"): track(path, decode(group)) for name, group in groups.items()}


def open_netcdf(path: Path) -> ArrayFile:
    """Returns the variables of a NetCDF file, which stay on disk, and its numeric global attributes."""
    version, most_bytes = stamp(path), MAX_COMPRESSION_RATIO * path.stat().st_size + UNCHECKED_BYTES

    def lazy(prefix: str, name: str) -> LazyArray:
        def variable() -> Any:
            return _groups(path, version, os.getpid())[prefix].variables[name]

        def read(index: tuple[Any, ...]) -> np.ndarray:
            values = variable()[index].values
            return np.where((values < limits[0]) | (values > limits[1]), np.nan, values) if limits else values

        stored, limits = variable(), valid_range(variable())
        if stored.size * stored.encoding.get("dtype", stored.dtype).itemsize > most_bytes:
            raise InputError(f"{path}: '{name}' claims more values than the file holds. Export it again.")
        return LazyArray(
            stored.shape, np.result_type(stored.dtype, np.float32) if limits else stored.dtype, read
        )

    groups = _groups(path, version, os.getpid())
    numbers = {name: each for name, each in groups[""].attrs.items() if np.asarray(each).dtype.kind in "iuf"}
    openers: Openers = {name: partial(np.asarray, value) for name, value in numbers.items()}
    attributes, dimensions, auxiliary = {}, {}, list(numbers)
    for prefix, group in groups.items():
        attributes[prefix.rstrip("/")] = group.attrs
        auxiliary += [prefix + name for name in group.coords]
        auxiliary += [prefix + name for name, each in group.variables.items() if each.dtype.kind in "OSU"]
        for name, variable in group.variables.items():
            openers[prefix + name], attributes[prefix + name] = partial(lazy, prefix, name), variable.attrs
            # The library makes up such names for plain HDF5, one for each length.
            is_named = not any(dimension.startswith("phony_dim") for dimension in variable.dims)
            dimensions[prefix + name] = variable.dims if is_named else ()
    return ArrayFile(path, openers, attributes=attributes, dimensions=dimensions, auxiliary=auxiliary)

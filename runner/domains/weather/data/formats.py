"""Opens a NetCDF or GRIB file or a Zarr store as lazy xarray Datasets."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

from runner.base.errors import import_extra
from runner.base.handles import close_earlier, track, unshared_lock
from runner.base.hdf5 import refuse_unlockable
from runner.base.netcdf import check_length
from runner.contracts import InputError
from runner.domains.weather.data import anemoi, wrf
from runner.domains.weather.data.periods import STEP_RANGES, read_step_ranges
from runner.domains.weather.data.times import Decoding, decode_times

Place = Path | str
"""A local path, or a URL, which stays text."""

GRIB_SUFFIXES = (".grib", ".grib1", ".grib2", ".grb", ".grb2")
ARRAY_SUFFIXES = (".nc", ".nc4", ".cdf", ".netcdf", ".zarr", ".zip", *GRIB_SUFFIXES)
LONGEST_AXIS = 20_000_000
CHUNK_CACHE_BYTES = 1 << 20
"""The NetCDF cache of each open variable. The library's default would fill up with a long series."""

_ZARR_MARKERS = (".zgroup", ".zmetadata", "zarr.json")
_SIGNATURES = {
    "netcdf": rb"CDF[\x01\x02\x05]|\x89HDF",
    "zip": rb"PK",
    "packed": rb"\x1f\x8b|BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd|.{257}ustar",
    # A bulletin's header may come before the first message.
    "grib": rb".{0,256}GRIB...[\x01\x02]",
}
_UNPACK = "Unpack it, and then remove it or name only the unpacked files in data.path."


def is_zarr(path: Path) -> bool:
    """Tells whether a folder is a Zarr store."""
    return any((path / marker).exists() for marker in _ZARR_MARKERS)


def format_of(path: Path) -> str | None:
    """Returns `netcdf`, `grib`, `zip` or `packed` (gzip, tar and the like) by a file's start, or None."""
    if not path.is_file():
        return None
    try:
        with path.open("rb") as file:
            start = file.read(512)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    return next((kind for kind, pattern in _SIGNATURES.items() if re.match(pattern, start, re.S)), None)


def open_datasets(path: Place, how: Decoding) -> list[Any]:
    """Opens a file lazily, with packed integers, fill values and times decoded."""
    try:
        with _small_chunk_cache(), warnings.catch_warnings():
            # Harmless ones about distant years, unconsolidated stores and NaN as an integer's fill value.
            warnings.simplefilter("ignore", RuntimeWarning)
            warnings.simplefilter("ignore", FutureWarning)
            datasets = _datasets(path, how.conventions)
            for dataset in datasets:
                _load_axes(path, dataset)
                decode_times(dataset, how)
                if how.conventions:
                    wrf.adapt(dataset)
            return datasets
    except InputError:
        raise
    except Exception as error:  # ecCodes, zip files and each protocol have errors of their own.
        raise InputError(f"{path} cannot be read as NetCDF, Zarr or GRIB: {error}") from error


def _datasets(path: Place, conventions: bool) -> list[Any]:
    """Chooses the library by the file's format, and returns the file's xarray Datasets."""
    xarray = import_extra("xarray", "weather")
    settings = dict.fromkeys(("cache", "decode_times", "decode_timedelta", "create_default_indexes"), False)
    if isinstance(path, str) and not re.search(r"\.(zarr|zip)\b", path):
        return [xarray.open_dataset(path.removeprefix("file://"), engine="netcdf4", **settings)]
    if isinstance(path, str):
        return _zarr_datasets(path, None, settings, conventions)
    if path.is_dir():  # As text, a path with `::` in it would be read as a chain of URLs.
        store = import_extra("zarr.storage", "weather").LocalStore(path, read_only=True)
        return _zarr_datasets(store, None, settings, conventions)
    kind = format_of(path)
    if kind == "grib" or path.suffix.lower() in GRIB_SUFFIXES:
        # The index would lie beside the data, and a message that is cut short would be skipped.
        strict = {"indexpath": "", "errors": "raise"}
        found = import_extra("cfgrib", "grib").open_datasets(
            path, strict, cache=False, decode_timedelta=False
        )
        ranges = cache(partial(read_step_ranges, path))
        for dataset in found:
            dataset.encoding[STEP_RANGES] = ranges
        return found
    if kind == "packed":
        raise InputError(f"{path} is a compressed file or an archive. {_UNPACK}")
    if kind == "zip":
        with zipfile.ZipFile(path) as packed:
            roots = [name for name in packed.namelist() if name.rpartition("/")[2] in _ZARR_MARKERS]
        if not roots:
            raise InputError(f"{path} holds no Zarr store. {_UNPACK}")
        store = import_extra("zarr.storage", "weather").ZipStore(path, mode="r")
        root = min(roots, key=lambda name: name.count("/")).rpartition("/")[0]
        return _zarr_datasets(store, root or None, settings, conventions)
    close_earlier(path)
    try:
        dataset = xarray.open_dataset(path, engine="netcdf4", lock=unshared_lock(), **settings)
    except OSError:
        # HDF5 still takes locks if the user asks for them, or has imported netCDF4 before this package.
        refuse_unlockable(path)
        raise
    check_length(path, dataset)
    return [track(path, dataset)]


def _zarr_datasets(store: Any, root: str | None, settings: dict[str, Any], conventions: bool) -> list[Any]:
    group = import_extra("zarr", "weather").open_group(store, mode="r", path=root)
    if anemoi.is_anemoi(group):
        return anemoi.datasets(group, conventions)
    nested = {"group": root, "consolidated": False} if root else {}
    return [import_extra("xarray", "weather").open_dataset(store, engine="zarr", **nested, **settings)]


def _load_axes(path: Place, dataset: Any) -> None:
    for axis, length in dataset.sizes.items():
        if length > LONGEST_AXIS:
            dataset.close()
            raise InputError(
                f"{path}: the axis {axis} has {length} entries, but at most {LONGEST_AXIS} can be read. "
                "Split the file."
            )
    for axis in dataset.sizes.keys() & dataset.variables.keys():
        dataset.variables[axis].load()


@contextmanager
def _small_chunk_cache() -> Iterator[None]:
    netcdf = import_extra("netCDF4", "weather")
    before = netcdf.get_chunk_cache()
    netcdf.set_chunk_cache(CHUNK_CACHE_BYTES)
    try:
        yield
    finally:
        netcdf.set_chunk_cache(*before)

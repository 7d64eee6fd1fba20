"""Finds NetCDF and GRIB files and Zarr stores, and keeps a few of them open in each process."""

import logging
import os
import re
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from runner.base.errors import import_extra
from runner.base.hdf5 import refuse_unlockable
from runner.base.netcdf import check_length
from runner.base.paths import find_paths, in_order
from runner.contracts import InputError
from runner.domains.weather.data import anemoi
from runner.domains.weather.data.scratch import Scratch
from runner.domains.weather.data.times import add_valid_times

log = logging.getLogger(__name__)

Place = Path | str
"""A local path, or a URL, which stays text."""

GRIB_SUFFIXES = (".grib", ".grib1", ".grib2", ".grb", ".grb2")
ARRAY_SUFFIXES = (".nc", ".nc4", ".cdf", ".netcdf", ".zarr", ".zip", *GRIB_SUFFIXES)
LONGEST_AXIS = 20_000_000
CHUNK_CACHE_BYTES = 1 << 20
"""The NetCDF cache of each open variable. The library's default would fill up with a long series."""


_ZARR_MARKERS = (".zgroup", ".zmetadata", "zarr.json")


def is_zarr(path: Path) -> bool:
    """Tells whether a folder is a Zarr store."""
    return any((path / marker).exists() for marker in _ZARR_MARKERS)


def holds_arrays(place: Place) -> bool:
    """Tells whether a place is read as arrays, and not as a table."""
    return isinstance(place, str) or place.is_dir() or place.suffix.lower() in ARRAY_SUFFIXES


def find_files(
    patterns: str | Sequence[str], suffixes: Sequence[str], key: str = "data.path", numeric_order: bool = True
) -> list[Place]:
    """Returns the files that paths, folders and glob patterns name. A folder gives those with `suffixes`."""
    found: list[Place] = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if "://" in pattern:
            found.append(pattern)
            continue
        path = Path(pattern).expanduser()
        if path.is_dir() and not is_zarr(path):
            matches = [file for file in path.iterdir() if file.name.lower().endswith(tuple(suffixes))]
            matches = [file for file in matches if not file.name.startswith(".")]
            matches = _without_packed_copies(matches)
        else:
            matches = find_paths(path, recursive=False)
        if not matches:
            problem = f"holds no {', '.join(suffixes)} file" if path.is_dir() else "does not exist"
            raise InputError(f"{key}: {path} {problem}.")
        found += in_order(matches, numeric_order)
    if not found:
        raise InputError("data.path is empty. Name at least one file.")
    return list(dict.fromkeys(found))


def _without_packed_copies(files: list[Path]) -> list[Path]:
    """Leaves out a folder's GRIB and zip files if it has others.

    A download often lies beside what was made of it.
    """
    later = [file for file in files if file.suffix.lower() in (".zip", *GRIB_SUFFIXES)]
    if later and (first := [file for file in files if file not in later]):
        log.warning(
            "data.path: %s and %d more are not read. To add them, list them.", later[0], len(later) - 1
        )
        return first
    return files


class Files:
    """A cache of open datasets, by path. A handle is used only in the process that opened it."""

    def __init__(
        self,
        max_open: int,
        scratch_gb: float,
        in_memory: dict[Place, Any] | None = None,
        time_axis: str | None = None,
        time_units: str | None = None,
    ) -> None:
        self._max_open, self._in_memory, self._time = max_open, in_memory or {}, (time_axis, time_units)
        self._open: OrderedDict[Place, list[Any]] = OrderedDict()
        self._pid = os.getpid()
        self.scratch = Scratch(scratch_gb * 1e9)

    def __getitem__(self, path: Place) -> list[Any]:
        """Returns a file's xarray Datasets. There are several if its variables do not fit one, as in GRIB."""
        if path in self._in_memory:
            return [self._in_memory[path]]
        if self._pid != os.getpid():
            self.close()
            self._pid = os.getpid()
        if path not in self._open:
            self.close(self._max_open - 1)
            self._open[path] = _open(path, *self._time)
        self._open.move_to_end(path)
        return self._open[path]

    def close(self, keep: int = 0) -> None:
        """Closes all files but the `keep` that were used last."""
        while len(self._open) > keep:
            for dataset in self._open.popitem(last=False)[1]:
                dataset.close()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_open": OrderedDict()}


def _open(path: Place, time_axis: str | None, time_units: str | None) -> list[Any]:
    """Opens a file lazily, with packed integers, fill values and times decoded."""
    try:
        with _small_chunk_cache(), warnings.catch_warnings():
            # Harmless ones about distant years, unconsolidated stores and NaN as an integer's fill value.
            warnings.simplefilter("ignore", RuntimeWarning)
            warnings.simplefilter("ignore", FutureWarning)
            datasets = _datasets(path)
            for dataset in datasets:
                _load_axes(path, dataset)
                add_valid_times(dataset, time_axis, time_units)
            return datasets
    except InputError:
        raise
    except Exception as error:  # ecCodes, zip files and each protocol have errors of their own.
        raise InputError(f"{path} cannot be read as NetCDF, Zarr or GRIB: {error}") from error


def _datasets(path: Place) -> list[Any]:
    """Chooses the library by the file's format, and returns the file's xarray Datasets."""
    xarray = import_extra("xarray", "weather")
    settings = {"cache": False, "decode_timedelta": False, "create_default_indexes": False}
    if isinstance(path, str) and not re.search(r"\.(zarr|zip)\b", path):
        return [xarray.open_dataset(path.removeprefix("file://"), engine="netcdf4", **settings)]
    if isinstance(path, str):
        return _zarr_datasets(path, None, settings)
    if path.is_dir():  # As text, a path with `::` in it would be read as a chain of URLs.
        store = import_extra("zarr.storage", "weather").LocalStore(path, read_only=True)
        return _zarr_datasets(store, None, settings)
    with path.open("rb") as file:
        start = file.read(4)
    if start == b"GRIB" or path.suffix.lower() in GRIB_SUFFIXES:
        # The index would lie beside the data, and a message that is cut short would be skipped.
        strict = {"indexpath": "", "errors": "raise"}
        return import_extra("cfgrib", "grib").open_datasets(path, strict, cache=False, decode_timedelta=False)
    if start.startswith(b"PK"):
        with zipfile.ZipFile(path) as packed:
            roots = [name for name in packed.namelist() if name.rpartition("/")[2] in _ZARR_MARKERS]
        if not roots:
            raise InputError(f"{path} holds no Zarr store. Unpack it.")
        store = import_extra("zarr.storage", "weather").ZipStore(path, mode="r")
        return _zarr_datasets(
            store, min(roots, key=lambda name: name.count("/")).rpartition("/")[0] or None, settings
        )
    try:
        dataset = xarray.open_dataset(path, engine="netcdf4", **settings)
    except OSError:
        # HDF5 still takes locks if the user asks for them, or has imported netCDF4 before this package.
        refuse_unlockable(path)
        raise
    check_length(path, dataset)
    return [dataset]


def _zarr_datasets(store: Any, root: str | None, settings: dict[str, Any]) -> list[Any]:
    group = import_extra("zarr", "weather").open_group(store, mode="r", path=root)
    if anemoi.is_anemoi(group):
        return anemoi.datasets(group)
    nested = {"group": root, "consolidated": False} if root else {}
    return [import_extra("xarray", "weather").open_dataset(store, engine="zarr", **nested, **settings)]


def _load_axes(path: Place, dataset: Any) -> None:
    for axis, length in dataset.sizes.items():
        if length > LONGEST_AXIS:
            dataset.close()
            raise InputError(
                f"{path}: the axis {axis} has {length} entries, beyond {LONGEST_AXIS}. Split it."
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

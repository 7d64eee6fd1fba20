"""Finds NetCDF files and Zarr stores, and keeps a few of them open in each process."""

import glob
import os
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from runner.base.errors import import_extra
from runner.contracts import InputError
from runner.domains.weather.data.scratch import Scratch

ARRAY_SUFFIXES = (".nc", ".nc4", ".cdf", ".netcdf", ".zarr")
LONGEST_AXIS = 20_000_000
CHUNK_CACHE_BYTES = 1 << 20
"""For each open variable. The library's default would fill up with a long series."""


def is_zarr(path: Path) -> bool:
    return any((path / marker).exists() for marker in (".zgroup", ".zmetadata", "zarr.json"))


def find_files(patterns: str | Sequence[str], suffixes: Sequence[str]) -> list[Path]:
    """The files that paths, folders and glob patterns name. A folder gives those with one of `suffixes`."""
    found: list[Path] = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        path = Path(pattern).expanduser()
        if path.is_dir() and not is_zarr(path):
            matches = [file for file in path.iterdir() if file.name.lower().endswith(tuple(suffixes))]
            matches = [file for file in matches if not file.name.startswith(".")]
        else:
            matches = [path] if path.exists() else [Path(match) for match in glob.glob(str(path))]  # noqa: PTH207
        if not matches:
            problem = f"holds no {', '.join(suffixes)} file" if path.is_dir() else "does not exist"
            raise InputError(f"data.path: {path} {problem}.")
        found += sorted(matches)
    if not found:
        raise InputError("data.path is empty. Name at least one file.")
    return list(dict.fromkeys(found))


class Files:
    """Open datasets by path. A handle is never used in another process than the one that opened it."""

    def __init__(self, max_open: int, scratch_gb: float, in_memory: dict[Path, Any] | None = None) -> None:
        self._max_open, self._in_memory = max_open, in_memory or {}
        self._open: OrderedDict[Path, Any] = OrderedDict()
        self._pid = os.getpid()
        self.scratch = Scratch(scratch_gb * 1e9)

    def __getitem__(self, path: Path) -> Any:
        if path in self._in_memory:
            return self._in_memory[path]
        if self._pid != os.getpid():
            self.close()
            self._pid = os.getpid()
        if path not in self._open:
            if len(self._open) >= self._max_open:
                self._open.popitem(last=False)[1].close()
            self._open[path] = _open(path)
        self._open.move_to_end(path)
        return self._open[path]

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_open": OrderedDict()}


def _open(path: Path) -> Any:
    """Lazily, with packed integers, fill values and times decoded."""
    xarray = import_extra("xarray", "weather")
    engine = "zarr" if path.is_dir() else "netcdf4"
    if path.is_dir():
        import_extra("zarr", "weather")
    try:
        with _small_chunk_cache(), warnings.catch_warnings():
            # Harmless ones about distant years, unconsolidated stores and NaN as an integer's fill value.
            warnings.simplefilter("ignore", RuntimeWarning)
            dataset = xarray.open_dataset(
                path, engine=engine, cache=False, decode_timedelta=False, create_default_indexes=False
            )
            _load_axes(path, dataset)
    except (OSError, ValueError, KeyError, OverflowError, RuntimeError) as error:
        raise InputError(f"{path} cannot be read as NetCDF or Zarr: {error}") from error
    if engine == "netcdf4":
        _check_length(path, dataset)
    return dataset


def _load_axes(path: Path, dataset: Any) -> None:
    for axis, length in dataset.sizes.items():
        if length > LONGEST_AXIS:
            dataset.close()
            raise InputError(
                f"{path}: the axis {axis} has {length} entries, beyond {LONGEST_AXIS}. Split it."
            )
    for axis in dataset.sizes.keys() & dataset.variables.keys():
        dataset.variables[axis].load()


def _check_length(path: Path, dataset: Any) -> None:
    """The library reads the lost end of a classic NetCDF file as zeros."""
    with path.open("rb") as file:
        if file.read(3) != b"CDF":
            return
    variables = dataset.variables.values()
    needed = sum(
        variable.size * variable.encoding.get("dtype", variable.dtype).itemsize for variable in variables
    )
    if (size := path.stat().st_size) < needed:
        dataset.close()
        raise InputError(f"{path} is cut short: it has {size} bytes for {needed} of values. Fetch it again.")


@contextmanager
def _small_chunk_cache() -> Iterator[None]:
    netcdf = import_extra("netCDF4", "weather")
    before = netcdf.get_chunk_cache()
    netcdf.set_chunk_cache(CHUNK_CACHE_BYTES)
    try:
        yield
    finally:
        netcdf.set_chunk_cache(*before)

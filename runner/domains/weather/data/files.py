"""Finds NetCDF and GRIB files and Zarr stores, and keeps a few of them open in each process."""

import logging
import os
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from runner.base.paths import find_paths, in_order
from runner.contracts import InputError
from runner.domains.weather.data.formats import (
    ARRAY_SUFFIXES,
    GRIB_SUFFIXES,
    Place,
    format_of,
    is_zarr,
    open_datasets,
)
from runner.domains.weather.data.places import borrow_places
from runner.domains.weather.data.scratch import Scratch
from runner.domains.weather.data.times import Decoding

log = logging.getLogger(__name__)


def holds_arrays(place: Place) -> bool:
    """Tells whether a place is read as arrays, and not as a table."""
    if isinstance(place, str) or place.is_dir() or place.suffix.lower() in ARRAY_SUFFIXES:
        return True
    if (kind := format_of(place)) == "packed":
        return bool({suffix.lower() for suffix in place.suffixes} & {*ARRAY_SUFFIXES, ".tar", ".tgz"})
    return kind in ("netcdf", "grib")


def find_files(
    patterns: str | Sequence[str],
    suffixes: Sequence[str],
    key: str = "data.path",
    numeric_order: bool = True,
    conventions: bool = False,
) -> list[Place]:
    """Returns the files that paths, folders and glob patterns name.

    A folder gives its files with `suffixes`. With `conventions`, it also gives those of its subfolders and
    every file that holds arrays, whatever its name, and `**` stands for any number of folders.
    """
    found: list[Place] = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if "://" in pattern:
            found.append(pattern)
            continue
        path = Path(pattern).expanduser()
        if conventions:
            matches = [file for match in find_paths(path) for file in _all_files(match, tuple(suffixes))]
        elif _is_folder(path):
            matches = _top_files(path, tuple(suffixes))
        else:
            matches = find_paths(path, recursive=False)
        if not matches:
            problem = f"holds no {', '.join(suffixes)} file" if path.is_dir() else "does not exist"
            raise InputError(f"{key}: {path} {problem}.")
        found += in_order(matches, numeric_order)
    if not found:
        raise InputError(f"{key} is empty. Name at least one file.")
    return list(dict.fromkeys(found))


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not is_zarr(path)


def _all_files(path: Path, suffixes: tuple[str, ...], above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yields a file or a store itself, or the data in a folder and below it."""
    if not _is_folder(path):
        yield path
    elif (place := path.resolve()) not in above:
        for entry in path.iterdir():
            # A run directory holds this program's own results.
            if entry.name.startswith(".") or os.path.exists(entry / "provenance.json"):  # noqa: PTH110
                continue
            if entry.name.lower().endswith(suffixes) or holds_arrays(entry):
                yield from _all_files(entry, suffixes, above | {place})


def _top_files(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """Returns a folder's own files with `suffixes`, but its GRIB and zip files only if it has no others."""
    files = [
        file for file in folder.iterdir() if file.name.lower().endswith(suffixes) and file.name[0] != "."
    ]
    later = [file for file in files if file.suffix.lower() in (".zip", *GRIB_SUFFIXES)]
    if later and (first := [file for file in files if file not in later]):
        log.warning(
            "data.path: %s and %d more GRIB or zip files are not read, because the folder has files of "
            "another format. To read them, list them too.",
            later[0],
            len(later) - 1,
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
        decoding: Decoding | None = None,
    ) -> None:
        self._max_open, self._in_memory, self.decoding = max_open, in_memory or {}, decoding or Decoding()
        self._grid: tuple[Any, Place] | None = None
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
            self._open[path] = open_datasets(path, self.decoding)
            if self._grid:
                for dataset in self._open[path]:
                    borrow_places(dataset, *self._grid)
        self._open.move_to_end(path)
        return self._open[path]

    def use_grid_file(self, path: Place) -> None:
        """Takes the centres of ICON's cells from this file, for all files that lack them."""
        self._grid = self[path][0][["clat", "clon"]].compute(), path
        self.close()

    def close(self, keep: int = 0) -> None:
        """Closes all files but the `keep` that were used last."""
        while len(self._open) > keep:
            for dataset in self._open.popitem(last=False)[1]:
                dataset.close()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_open": OrderedDict()}

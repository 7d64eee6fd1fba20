"""Opens the array files that a data set's options name, as one series."""

from collections.abc import Sequence
from typing import Any

from runner.domains.weather.data.archive import Archive
from runner.domains.weather.data.files import ARRAY_SUFFIXES, Files, Place, find_files
from runner.domains.weather.data.times import Decoding
from runner.domains.weather.options.files import FileOptions

READER_KEYS = (
    "valid_ranges",
    "cf_valid_range",
    "variable_name_mapping",
    "select",
    "time_axis",
    "time_units",
    "calendar",
    "accumulations",
    "conventions",
)
"""The options that a model file keeps, so that it reads further files as it read its training files."""


def open_grid(options: FileOptions, key: str = "data.path") -> Archive:
    """Opens the gridded files of `options.path`. Errors call that option `key`."""
    paths = find_files(options.path, ARRAY_SUFFIXES, key, options.numeric_order, options.conventions)
    return open_archive(paths, options, stations=False)


def open_archive(
    paths: Sequence[Place], options: FileOptions, stations: bool, in_memory: dict[Place, Any] | None = None
) -> Archive:
    """Opens `paths` as one series. `in_memory` has the xarray Datasets of paths that are already read."""
    o = options
    decoding = Decoding(o.time_axis, o.time_units, o.calendar, o.conventions)
    files = Files(o.max_open_files, o.scratch_gb, in_memory, decoding)
    return Archive(paths, files, o, stations=stations, is_strict=o.needs_windows)

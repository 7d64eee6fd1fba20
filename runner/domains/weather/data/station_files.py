"""Opens the tables or array files of `data=stations`, as one series."""

from pathlib import Path

from runner.contracts import OptionError
from runner.domains.weather.data.archive import Archive
from runner.domains.weather.data.files import ARRAY_SUFFIXES, Place, find_files, holds_arrays
from runner.domains.weather.data.names import requests_of
from runner.domains.weather.data.opening import open_archive
from runner.domains.weather.data.reports import read_tables
from runner.domains.weather.data.table import TABLE_SUFFIXES
from runner.domains.weather.options.files import FileOptions
from runner.domains.weather.options.stations import StationDataOptions

_OWN_KEYS = sorted(StationDataOptions.declared().keys() - FileOptions.declared().keys())
TABLE_KEYS = [key for key in _OWN_KEYS if not StationDataOptions.declared()[key][1].machine]
"""The options that say how a table is read. A model file keeps them, but no path of this machine."""


def open_stations(options: StationDataOptions) -> Archive:
    """Opens the files of `options.path`."""
    o = options
    paths = find_files(o.path, TABLE_SUFFIXES + ARRAY_SUFFIXES, "data.path", o.numeric_order, o.conventions)
    stations_file = Path(o.stations_file).expanduser() if o.stations_file else None
    if stations_file and stations_file.is_file():
        paths = [path for path in paths if not _is_same_file(path, stations_file)]
        if not paths:
            raise OptionError(
                "data.path", o.path, "it names only data.stations_file. Name the tables with the reports."
            )
    tables = [Path(path) for path in paths if not holds_arrays(path)]
    if not tables:
        for key in _OWN_KEYS:
            if o.needs_windows and getattr(o, key) != o.defaults()[key]:
                problem = "this key applies only to tables, and data.path names none. Leave it out."
                raise OptionError(f"data.{key}", getattr(o, key), problem)
        return open_archive(paths, o, stations=True)
    if len(tables) < len(paths):
        problem = "it names both tables and NetCDF or Zarr files. Make them two sources of data=mix."
        raise OptionError("data.path", o.path, problem)
    if o.atmos_vars:
        raise OptionError("data.atmos_vars", o.atmos_vars, "a station table has no levels. Use surf_vars.")
    if stations_file and not stations_file.is_file():
        raise OptionError("data.stations_file", o.stations_file, "there is no such file.")
    reports = read_tables(tables, stations_file, requests_of(o), o)
    series = open_archive(tables[:1], o, stations=True, in_memory={tables[0]: reports})
    series.paths = [*tables, stations_file] if stations_file else tables
    return series


def _is_same_file(place: Place, file: Path) -> bool:
    return isinstance(place, Path) and place.is_file() and place.samefile(file)

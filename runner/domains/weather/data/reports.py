"""Joins tables of station reports, and the table of their places, into arrays of (time, station)."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from runner.base.errors import import_extra
from runner.contracts import InputError
from runner.domains.weather.data.names import Request, units_differ
from runner.domains.weather.data.report_table import ReportTable
from runner.domains.weather.data.rounding import nearest_reports, refuse_irregular, rounded
from runner.domains.weather.data.station_places import AXES, StationList, check_spellings, places_in_reports
from runner.domains.weather.options import StationDataOptions


def read_tables(
    paths: Sequence[Path],
    stations_file: Path | None,
    requests: Sequence[Request],
    options: StationDataOptions,
) -> Any:
    """Returns an xarray Dataset of (time, station), with stations sorted by name and NaN for no report."""
    pandas, xarray = import_extra("pandas", "weather"), import_extra("xarray", "weather")
    codes: dict[str, int] = {}
    tables = [ReportTable(path, requests, options, codes) for path in paths]
    reports = pandas.concat(
        [part.assign(file=number) for number, table in enumerate(tables) for part in table.parts],
        ignore_index=True,
    )
    names = np.array(sorted(codes))
    reports["station"] = names.searchsorted(list(codes))[reports.station]
    reports = _without_repeats(reports, names, tables)

    static = [number for number, request in enumerate(requests) if request.group == "static"]
    lists = [StationList(stations_file, names, requests, options)] if stations_file else []
    places = (
        lists[0].places(reports, static, paths)
        if lists
        else places_in_reports(reports, names, static, paths[0])
    )
    check_spellings(names, places, paths[0])

    if options.round_minutes is None and options.conventions:
        refuse_irregular(reports, options)
    reports["step"] = rounded(reports.time, options.round_minutes)
    dates = np.unique(reports.step.to_numpy())
    if (size := 8e-9 * len(names) * len(dates) * len(requests)) > options.max_memory_gb:
        raise InputError(
            f"{paths[0]}: {len(names)} stations at {len(dates)} different times need {size:.1f} GB. Take "
            "fewer times with data.round_minutes, store the reports as NetCDF, or raise data.max_memory_gb."
        )
    variables: dict[str, Any] = {}
    for number, request in enumerate(requests):
        units = {"units": _units([*tables, *lists], number)}
        if number in static:
            variables[request.label] = ("station",), places[number].to_numpy(), units
            continue
        bounds = options.valid_ranges.get(request.listed) if options.round_minutes else None
        values = _by_time_and_station(reports, number, bounds, dates, len(names))
        variables[request.label] = ("time", "station"), values, units
    coordinates = {axis: (("station",), places[axis].to_numpy()) for axis in AXES}
    return xarray.Dataset(variables, {"time": dates, "station": names, **coordinates})


def _by_time_and_station(
    reports: Any, column: int, bounds: Sequence[float] | None, dates: np.ndarray, num_stations: int
) -> np.ndarray:
    """Returns one column of the reports as (dates, stations), with the valid report nearest to each date."""
    # A report without a valid value must not displace one that is a little further from the step.
    is_valid = reports[column].between(*bounds) if bounds else reports[column].notna()
    chosen = nearest_reports(reports.loc[is_valid, ["station", "time", "step", column]])
    values = np.full((len(dates), num_stations), np.nan)
    values[dates.searchsorted(chosen.step.to_numpy()), chosen.station] = chosen[column]
    return values


def _without_repeats(reports: Any, names: np.ndarray, tables: Sequence[ReportTable]) -> Any:
    """Drops the rows that repeat another, and refuses different reports for one station and time.

    ISD is exempt, since it has several kinds of report for one time, such as SYNOP and METAR.
    """
    clashes = reports[reports.duplicated(["station", "time"], keep=False)]
    repeats = clashes.duplicated([column for column in reports if column not in ("file", "line")])
    reports, clashes = reports.drop(clashes.index[repeats]), clashes[~repeats]
    is_isd = np.array([table.is_isd for table in tables])[clashes.file]
    clashes = clashes[~(is_isd & clashes.duplicated(["station", "time", "file"]))]
    clashes = clashes[clashes.duplicated(["station", "time"], keep=False)].sort_values(["station", "time"])
    if len(clashes):
        first, second = clashes.iloc[0], clashes.iloc[1]
        lines = " and ".join(f"{tables[report.file].path}, line {report.line}" for report in (first, second))
        raise InputError(
            f"{lines} give different reports for {names[first.station]} at {first.time}. Keep one."
        )
    return reports


def _units(tables: Sequence[ReportTable | StationList], number: int) -> str:
    """Returns the units of request `number`, and refuses tables that disagree about them."""
    stated = [table for table in tables if table.units.get(number)]
    for one, other in itertools.pairwise(stated):
        if units_differ(one.units[number], other.units[number]):
            raise InputError(
                f"A column is in {one.units[number]} in {one.path}, but in {other.units[number]} in "
                f"{other.path}. Convert one."
            )
    return stated[0].units[number] if stated else ""

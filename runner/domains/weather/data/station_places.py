"""Finds each station's place and static variables, in the reports or in `data.stations_file`."""

import logging
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from runner.base.errors import import_extra
from runner.contracts import InputError
from runner.domains.weather.data import isd
from runner.domains.weather.data.names import Request
from runner.domains.weather.data.table import Column, open_table
from runner.domains.weather.options import StationDataOptions

log = logging.getLogger(__name__)

MAX_DRIFT_DEGREES = 0.1
AXES = ("lat", "lon")


def place_columns(options: StationDataOptions | None) -> dict[str, Column]:
    """Returns the columns of the latitude and the longitude, under their usual names without `options`."""
    lat, lon = (options.lat_column, options.lon_column) if options else (None, None)
    return {
        "lat": Column("lat_column", [lat] if lat else ["lat", "latitude"]),
        "lon": Column("lon_column", [lon] if lon else ["lon", "longitude"]),
    }


def variable_column(request: Request) -> Column:
    """Returns the column of a listed variable."""
    unconverted = [name for name, factor in request.spellings.items() if factor == 1]
    return Column(f"{request.group}_vars", unconverted or [request.label])


def places_in_reports(reports: Any, names: np.ndarray, static: Sequence[int], path: Path) -> Any:
    """Returns a DataFrame with a row for each station: its median lat, lon and `static` columns.

    It refuses a station that moves, or has no place.
    """
    by_station = reports.groupby("station")
    for axis in AXES:
        for name, drift in zip(names, by_station[axis].max() - by_station[axis].min(), strict=True):
            if not drift <= MAX_DRIFT_DEGREES:
                problem = "is never given" if np.isnan(drift) else f"varies by {drift:g}°"
                raise InputError(
                    f"{path}: the {axis} of station {name} {problem}. Each station must have one fixed "
                    "position."
                )
    return by_station[[*AXES, *static]].median()


def check_spellings(names: np.ndarray, places: Any, path: Path) -> None:
    """Refuses two spellings of one station, which would become two stations with half the reports each."""
    seen: dict[tuple[object, ...], str] = {}
    for name, *place in zip(names.tolist(), places.lat, places.lon, strict=True):
        if (other := seen.setdefault((_letters(name), *place), name)) != name:
            raise InputError(
                f"{path}: the stations {other!a} and {name!a} share a place, and seem to be one station. "
                "Spell them alike."
            )


def _letters(name: str) -> str:
    return re.sub(r"\W", "", unicodedata.normalize("NFKC", name).casefold())


def _canonical(name: str) -> str:
    """Returns a number without its leading zeros, and any other name with its accents composed."""
    return name.lstrip("0") if name.isdecimal() else unicodedata.normalize("NFC", name)


class StationList:
    """The rows of `data.stations_file` for the stations `names`. The other rows are not parsed."""

    rows: Any
    """A DataFrame in the order of `names`: line, lat, lon, and a numbered column for each static request.

    A static variable that the file lacks has no column.
    """

    def __init__(
        self, path: Path, names: np.ndarray, requests: Sequence[Request], options: StationDataOptions
    ) -> None:
        self.path, self._names, self._requests = path, names, requests
        pandas = import_extra("pandas", "weather")
        parts = options.stations_file_column or options.station_column
        ids = {
            f"id {part}": Column("stations_file_column", [part])
            for part in ([parts] if isinstance(parts, str) else parts)
        }
        axes = place_columns(options)
        advice = "Name its columns in data.stations_file_column and data.lat_column."
        with open_table(path, options, [*ids.values(), axes["lat"]], advice) as table:
            places: dict[Any, int] = {key: table.find(column) for key, column in (ids | axes).items()}
            for number, request in enumerate(requests):
                column = variable_column(request)
                if "elevation" in map(str.casefold, column.names):
                    column = column._replace(names=[*column.names, isd.HISTORY_ELEVATION])
                if request.group == "static" and table.has(column):
                    places[number] = table.find(column)
            if not (chunks := list(table.read(places))):
                raise InputError(f"{path} has a header but no stations.")
        self.units, self._holds = table.units, table.holds()
        cells = pandas.concat(chunks)
        listed = cells[list(ids)].sum(axis=1)
        spellings = self._match(set(listed))
        cells = cells[listed.isin(spellings)]
        rows = pandas.DataFrame({"name": listed[cells.index]})
        for key, place in list(places.items())[len(ids) :]:
            rows[key] = table.numbers(cells[key], place)
            if table.header[place].upper() == isd.HISTORY_ELEVATION:
                rows[key] = isd.known_elevations(rows[key])
        advice = "A station with reports needs its place, in decimal degrees."
        table.refuse(~rows.lat.between(-90, 90), cells.lat, "a latitude from -90 to 90", advice)
        table.refuse(~rows.lon.between(-360, 360), cells.lon, "a longitude from -360 to 360", advice)
        rows = rows.drop_duplicates()
        if (is_twice := rows.name.duplicated()).any():
            name = rows.name[is_twice.idxmax()]
            first, second = rows.index[rows.name == name][:2]
            raise InputError(
                f"{path}: lines {first} and {second} give station {name} different places or static values. "
                "Keep one."
            )
        self.rows = rows.assign(line=rows.index).set_index("name").loc[spellings].reset_index(drop=True)
        if unused := listed.nunique() - len(names):
            log.info("%d stations of %s have no reports, and are left out.", unused, path)

    def _match(self, listed: set[str]) -> list[str]:
        """Returns the file's name for each station of the reports.

        A number may differ in its leading zeros, which spreadsheets and some services drop.
        """
        spellings: dict[str, list[str]] = {}
        for name in sorted(listed - {""}):
            spellings.setdefault(_canonical(name), []).append(name)
        found: dict[str, str] = {}
        absent = []
        for name in self._names.tolist():
            matches = [name] if name in listed else spellings.get(_canonical(name), [])
            if not matches:
                absent.append(name)
            elif len(matches) > 1:
                problem = f"station {name} of the reports could be {' or '.join(matches)}."
                raise InputError(f"{self.path}: {problem} Spell it alike in both tables.")
            elif (other := found.setdefault(matches[0], name)) != name:
                problem = f"the reports call its station {matches[0]} both {other!a} and {name!a}."
                raise InputError(f"{self.path}: {problem} Spell them alike.")
        if absent:
            example = next((each for each in listed if _letters(each) == _letters(absent[0])), max(listed))
            raise InputError(
                f"{self.path} lacks {len(absent)} of the {len(self._names)} stations that have reports, such "
                f"as {absent[0]!r}. It has names like {example!r}. Add the stations, spell them alike, or "
                "set data.stations_file_column to the column with the reports' names."
            )
        return list(found)

    def places(self, reports: Any, static: Sequence[int], paths: Sequence[Path]) -> Any:
        """Returns lat, lon and the `static` columns of each station, and refuses reports from elsewhere.

        A static value that this file lacks comes from the reports.
        """
        places = self.rows.copy()
        for axis in (axis for axis in AXES if axis in reports):
            # Longitudes run from -180 or from 0.
            distance = (reports[axis] - places[axis].to_numpy()[reports.station] + 180) % 360 - 180
            if (is_far := distance.abs() > MAX_DRIFT_DEGREES).any():
                report = reports.loc[is_far.idxmax()]
                raise InputError(
                    f"The {axis} of station {self._names[report.station]} is {report[axis]:g} in "
                    f"{paths[report.file]}, line {report.line}, but {places[axis][report.station]:g} in "
                    f"{self.path}, line {places.line[report.station]}. Correct one of them."
                )
        for number in static:
            label = self._requests[number].label
            if number not in places and number not in reports:
                problem = f"neither the reports nor data.stations_file have a column '{label}'."
                raise InputError(f"data.static_vars: {problem} {self._holds}")
            if number in reports:
                reported = reports.groupby("station")[number].median()
                places[number] = places.get(number, reported).fillna(reported)
                if (differs := (places[number] - reported).abs() > 0).any():
                    example = self._names[differs.idxmax()]
                    log.warning(
                        "The reports give %d stations, such as %s, another '%s' than %s does. That file's "
                        "values are used.",
                        *(differs.sum(), example, label, self.path),
                    )
        return places

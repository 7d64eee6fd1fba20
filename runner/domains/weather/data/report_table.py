"""Reads one long table of station reports, which has one row for each station and time."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from runner.contracts import InputError
from runner.domains.weather.data import isd
from runner.domains.weather.data.names import Request
from runner.domains.weather.data.station_places import place_columns, variable_column
from runner.domains.weather.data.table import Column, Table, open_table
from runner.domains.weather.options import StationDataOptions

_NO_HEADER = (
    "Set data.station_column and data.time_column. If the file lists the stations' places, name it in "
    "data.stations_file."
)
_NO_PLACES = "If a second table has the stations' places, name it in data.stations_file."


class ReportTable:
    """The reports in one file. `codes` numbers the stations of all files, and grows as this file is read."""

    parts: list[Any]
    """DataFrames with station, time, line, lat, lon, and a numbered column for each request.

    With `data.stations_file`, the places and the static variables may be absent.
    """
    units: dict[Any, str]
    """The units that the file states, by the number of the request."""

    def __init__(
        self, path: Path, requests: Sequence[Request], options: StationDataOptions, codes: dict[str, int]
    ) -> None:
        self.path, self._requests, self._options, self._codes = path, requests, options, codes
        self._elements: dict[Any, isd.Element | None] = {}
        keys = {
            "station": Column("station_column", [options.station_column]),
            "time": Column("time_column", [options.time_column]),
        }
        with open_table(path, options, list(keys.values()), _NO_HEADER) as table:
            if not any(request.group == "surf" for request in requests):
                raise InputError(f"Name the columns to forecast in data.surf_vars. {table.holds()}")
            places = {key: table.find(column) for key, column in keys.items()} | self._find_numbers(table)
            self.parts = [self._parse(table, cells, places) for cells in table.read(places)]
        if not self.parts:
            raise InputError(f"{path} has a header but no reports.")
        self.units = table.units | {key: each.units for key, each in self._elements.items() if each}

    @property
    def is_isd(self) -> bool:
        """Whether a column has the coded cells of NOAA's ISD."""
        return any(self._elements.values())

    def _find_numbers(self, table: Table) -> dict[Any, int]:
        """Returns the index in the header of the latitude, the longitude and each request."""
        places: dict[Any, int] = {}
        has_list = bool(self._options.stations_file)
        for axis, column in place_columns(self._options).items():
            if has_list:  # The options may then name the second table's columns only.
                column = column._replace(names=[*column.names, *place_columns(None)[axis].names])
            if not has_list or table.has(column):
                places[axis] = table.find(column, _NO_PLACES)
        for number, request in enumerate(self._requests):
            column = variable_column(request)
            if request.group == "surf":
                holders = [element.column for element in isd.elements_named(column.names)]
                places[number] = table.find(column._replace(names=[*column.names, *holders]))
            elif not has_list or table.has(column):
                places[number] = table.find(column, "If a second table has it, set data.stations_file.")
        return places

    def _parse(self, table: Table, cells: Any, places: Mapping[Any, int]) -> Any:
        table.refuse(cells.station == "", cells.station, "a station's name", "Fill it in on every row.")
        cells["station"] = [self._codes.setdefault(name, len(self._codes)) for name in cells.station.tolist()]
        cells["time"] = table.dates(cells.time)
        for key, place in list(places.items())[2:]:
            if isinstance(key, int) and self._requests[key].group == "surf":
                cells[key] = self._observations(table, cells[key], key, place)
                continue
            cells[key] = table.numbers(cells[key], place)
            if self.is_isd and table.header[place].upper() == "ELEVATION":
                cells[key] = isd.known_elevations(cells[key])
        return cells.assign(line=cells.index)

    def _observations(self, table: Table, cells: Any, number: int, place: int) -> Any:
        """Returns the values of a surface variable. Its first cells decide whether all are ISD's."""
        if number not in self._elements and len(given := cells[~table.is_missing(cells)]):
            self._elements[number] = self._element_of(table, given, number, table.header[place])
        if not (element := self._elements.get(number)):
            return table.numbers(cells, place)
        is_bad = ~cells.str.fullmatch(element.pattern) & ~table.is_missing(cells)
        advice = "Use the file as NOAA publishes it, since a spreadsheet changes such cells."
        table.refuse(is_bad, cells, f"an ISD cell like {element.example} for '{element.column}'", advice)
        return isd.decode(cells, element)

    def _element_of(self, table: Table, given: Any, number: int, name: str) -> isd.Element | None:
        """Returns the ISD quantity that the cells `given` of the column `name` hold, or None for numbers."""
        names = variable_column(self._requests[number]).names
        element = next((each for each in isd.elements_named(names) if each.column == name.upper()), None)
        if name.casefold() not in map(str.casefold, names):  # A part of WND was asked for.
            return element
        if self._options.decimal == ".":
            return element if element and given.str.fullmatch(element.pattern).any() else None
        # A spreadsheet with a decimal comma saves +0260,1 as 260,1, so only the header still shows ISD.
        is_suspect = isd.is_coded(given) or (element and table.has(Column("surf_vars", ["WND"])))
        if is_suspect and self._options.conventions:
            raise InputError(
                f"{self.path}, line {given.index[0]}: {given.iloc[0]!r} in '{name}' looks like a cell of "
                "NOAA's ISD, whose comma is no decimal mark. Use the file as NOAA publishes it, without "
                "data.decimal. If these are plain numbers, set data.conventions=false."
            )
        return None

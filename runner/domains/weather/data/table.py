"""Reads a long table of station reports: one row for each station and time."""

import bz2
import csv
import gzip
import itertools
import lzma
import re
import unicodedata
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from runner.base.errors import import_extra
from runner.contracts import InputError, beat
from runner.domains.weather.data.names import Request, plain_units
from runner.domains.weather.options import StationDataOptions

OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
TABLE_SUFFIXES = tuple(text + packed for text in (".csv", ".tsv", ".txt") for packed in ("", *OPENERS))
ROWS_AT_ONCE = 50_000
MAX_TITLE_LINES = 50
MAX_DRIFT_DEGREES = 0.1


def read_tables(paths: Sequence[Path], requests: Sequence[Request], options: StationDataOptions) -> Any:
    """Returns an xarray Dataset of (time, station), with stations sorted by name and NaN for no report."""
    pandas, xarray = import_extra("pandas", "weather"), import_extra("xarray", "weather")
    codes: dict[str, int] = {}
    tables = [_Table(path, options, codes) for path in paths]
    reports = pandas.concat(
        [part.assign(file=number) for number, table in enumerate(tables) for part in table.read(requests)],
        ignore_index=True,
    )
    names = np.array(sorted(codes))
    reports["station"] = names.searchsorted(list(codes))[reports.station]
    clashes = reports[reports.duplicated(["station", "time"], keep=False)]
    repeats = clashes.duplicated([column for column in reports if column not in ("file", "line")])
    reports, clashes = reports.drop(clashes.index[repeats]), clashes[~repeats]
    clashes = clashes[clashes.duplicated(["station", "time"], keep=False)].sort_values(["station", "time"])
    if len(clashes):
        first, second = clashes.iloc[0], clashes.iloc[1]
        lines = " and ".join(f"{paths[report.file]}, line {report.line}" for report in (first, second))
        raise InputError(
            f"{lines} give different reports for {names[first.station]} at {first.time}. Keep one."
        )

    stations = reports.station.to_numpy()
    dates, times = np.unique(reports.time.to_numpy(), return_inverse=True)
    if (size := 8e-9 * len(names) * len(dates) * len(requests)) > options.max_memory_gb:
        raise InputError(
            f"{paths[0]}: {len(names)} stations at {len(dates)} different times need {size:.1f} GB. Round "
            "the times to a common step, store the reports as NetCDF, or raise data.max_memory_gb."
        )
    variables: dict[str, Any] = {}
    for number, request in enumerate(requests):
        values = np.full((len(dates), len(names)), np.nan)
        values[times, stations] = reports[number]
        units = {"units": _units(tables, number)}
        if request.group == "static":
            variables[request.label] = (
                ("station",),
                reports.groupby("station")[number].median().to_numpy(),
                units,
            )
        else:
            variables[request.label] = ("time", "station"), values, units
    places = {axis: (("station",), _position(reports, axis, names, paths[0])) for axis in ("lat", "lon")}
    _check_spellings(names, places["lat"][1], places["lon"][1], paths[0])
    return xarray.Dataset(variables, {"time": dates, "station": names, **places})


def _units(tables: Sequence["_Table"], number: int) -> str:
    """Returns the units of request `number`, and refuses tables that disagree about them."""
    stated = [table for table in tables if table.units.get(number)]
    for one, other in itertools.pairwise(stated):
        if plain_units(one.units[number]) != plain_units(other.units[number]):
            raise InputError(
                f"A column is in {one.units[number]} in {one.path}, but in {other.units[number]} in "
                f"{other.path}. Convert one."
            )
    return stated[0].units[number] if stated else ""


def _check_spellings(names: np.ndarray, lat: np.ndarray, lon: np.ndarray, path: Path) -> None:
    """Refuses two spellings of one station, which would become two stations with half the reports each."""
    seen: dict[tuple[object, ...], str] = {}
    for name, *place in zip(names.tolist(), lat, lon, strict=True):
        letters = re.sub(r"\W", "", unicodedata.normalize("NFKC", name).casefold())
        if (other := seen.setdefault((letters, *place), name)) != name:
            raise InputError(f"{path}: the stations {other!a} and {name!a} share a place. Spell them alike.")


def _position(reports: Any, axis: str, names: np.ndarray, path: Path) -> np.ndarray:
    """Returns each station's latitude or longitude, and refuses a station that moves."""
    by_station = reports.groupby("station")[axis]
    for name, drift in zip(names, by_station.max() - by_station.min(), strict=True):
        if not drift <= MAX_DRIFT_DEGREES:
            problem = "is never given" if np.isnan(drift) else f"varies by {drift:g}°"
            raise InputError(f"{path}: the {axis} of station {name} {problem}. A station needs one place.")
    return by_station.median().to_numpy()


def _is_row_of_units(cells: list[str]) -> bool:
    """Tells whether a row gives units: its time and place have no digit, and no value is a number."""
    is_number = re.compile(r"[-+]?[\d.,]+([eE][-+]?\d+)?").fullmatch
    has_place = re.search(r"\d", "".join(cells[1:4]).replace("8601", ""))
    return not has_place and not any(is_number(cell) for cell in cells[4:] if cell != "1")


class _Table:
    """One table file. Its header is the first line that names the station and time columns.

    `codes` numbers the stations of all files, and grows as this file is read.
    """

    def __init__(self, path: Path, options: StationDataOptions, codes: dict[str, int]) -> None:
        self.path, self._options, self._codes = path, options, codes
        self.units: dict[Any, str] = {}
        self._pandas = import_extra("pandas", "weather")
        self._header: list[str] = []
        self._lines: list[int] = []

    def read(self, requests: Sequence[Request]) -> list[Any]:
        """Returns DataFrames with station, time, lat, lon, line, and a numbered column for each request."""
        options = self._options
        wanted: dict[Any, tuple[str, Sequence[str]]] = {
            "station": ("station_column", [options.station_column]),
            "time": ("time_column", [options.time_column]),
            "lat": ("lat_column", [options.lat_column] if options.lat_column else ["lat", "latitude"]),
            "lon": ("lon_column", [options.lon_column] if options.lon_column else ["lon", "longitude"]),
        }
        for number, request in enumerate(requests):
            unconverted = [name for name, factor in request.spellings.items() if factor == 1]
            wanted[number] = (f"{request.group}_vars", unconverted or [request.label])
        parts: list[Any] = []
        try:
            with OPENERS.get(self.path.suffix.lower(), open)(
                self.path, "rt", encoding=options.encoding, newline=""
            ) as file:
                rows = self._rows(file)
                if not any(request.group == "surf" for request in requests):
                    raise InputError(f"Name the columns to forecast in data.surf_vars. {self._holds()}")
                places = {key: self._find_column(*entry) for key, entry in wanted.items()}
                while cells := [
                    [row[place].strip() for place in places.values()]
                    for row in itertools.islice(rows, ROWS_AT_ONCE)
                ]:
                    if not parts and _is_row_of_units(cells[0]):
                        self.units = {
                            key: unit.strip("[]()") for key, unit in zip(places, cells.pop(0), strict=True)
                        }
                        del self._lines[0]
                    if cells:
                        parts.append(self._parse(cells, places))
        except UnicodeError:
            raise InputError(
                f"{self.path} is not {options.encoding.upper()} text. Name its encoding, as in "
                "data.encoding=cp1252 or data.encoding=utf-16."
            ) from None
        except (OSError, EOFError, csv.Error, lzma.LZMAError, zlib.error) as error:
            raise InputError(f"{self.path} cannot be read as a table: {error}") from error
        if not parts:
            raise InputError(f"{self.path} has a header but no reports.")
        return parts

    def _parse(self, cells: list[list[str]], places: dict[Any, int]) -> Any:
        beat()
        table = self._pandas.DataFrame(cells, columns=list(places))
        self._refuse(table.station == "", table.station, "a station's name", "Fill it in on every row.")
        table["station"] = [self._codes.setdefault(row[0], len(self._codes)) for row in cells]
        table["time"] = self._dates(table.time)
        for key, place in list(places.items())[2:]:
            table[key] = self._numbers(table[key], self._header[place])
        table["line"] = self._lines
        self._lines.clear()
        return table

    def _rows(self, file: TextIO) -> Iterator[list[str]]:
        """Reads up to the header at once, and returns a lazy iterator over the rows below it."""
        keys = {self._options.station_column.casefold(), self._options.time_column.casefold()}
        first = ""
        for number, line in enumerate(itertools.islice(file, MAX_TITLE_LINES), 1):
            line = line.removeprefix("\ufeff")
            first = first or line.strip()
            for delimiter in ",;\t|":
                self._header = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter), [])]
                if keys <= {cell.casefold() for cell in self._header}:
                    return self._reports(csv.reader(file, delimiter=delimiter, strict=True), number)
        raise InputError(
            f"{self.path}: no header names the columns '{self._options.station_column}' and "
            f"'{self._options.time_column}', with commas, semicolons or tabs between. The file begins with "
            f"{first[:200]!r}. Set data.station_column and data.time_column."
        )

    def _reports(self, reader: Any, header_line: int) -> Iterator[list[str]]:
        width = max(place for place, cell in enumerate(self._header, 1) if cell)
        for row in reader:
            if not "".join(row).strip() or [cell.strip() for cell in row] == self._header:
                continue
            self._lines.append(header_line + reader.line_num)
            if len(row) < width or "".join(row[width:]).strip():
                raise InputError(
                    f"{self.path}, line {self._lines[-1]}: {len(row)} cells for {width} columns. Complete "
                    "or remove the line, and quote any cell that holds the separator."
                )
            yield row

    def _holds(self) -> str:
        return f"{self.path} has the columns {', '.join(filter(None, self._header))}."

    def _find_column(self, key: str, names: Sequence[str]) -> int:
        for name in names:
            places = [place for place, cell in enumerate(self._header) if cell.casefold() == name.casefold()]
            places = [place for place in places if self._header[place] == name] or places
            if len(places) > 1:
                raise InputError(f"data.{key}: the column '{name}' comes twice. {self._holds()}")
            if places:
                return places[0]
        raise InputError(f"data.{key}: there is no column '{names[0]}'. {self._holds()}")

    def _dates(self, cells: Any) -> Any:
        pattern = self._options.time_format
        try:
            dates = self._pandas.to_datetime(cells, format=pattern or "ISO8601", utc=True, errors="coerce")
        except ValueError as error:
            raise InputError(f"data.time_format={pattern}: {error}") from None
        is_bad = dates.isna() if pattern else dates.isna() | ~cells.str.match(r"\d{4}\D?\d\d?\D?\d")
        expected = f"a time like {pattern or '2013-01-31T06:00'}"
        self._refuse(is_bad, cells, expected, "Give its form, such as data.time_format='\"%d/%m/%Y %H:%M\"'.")
        return dates.dt.tz_localize(None).astype("datetime64[ms]")

    def _numbers(self, cells: Any, column: str) -> Any:
        marks = self._options.missing_values
        is_missing = cells.str.casefold().isin(["", *(str(mark).casefold() for mark in marks)])
        # Swapped, so that the mark that is not the decimal one makes a cell unreadable.
        spelt = cells.str.translate(str.maketrans(".,", ",.")) if self._options.decimal == "," else cells
        numbers = self._pandas.to_numeric(spelt.mask(is_missing), errors="coerce").astype(float)
        cure = "Set data.decimal to the file's decimal mark, or list the text in data.missing_values."
        self._refuse(~np.isfinite(numbers) & ~is_missing, cells, f"a number for '{column}'", cure)
        return numbers.mask(numbers.isin(self._pandas.to_numeric(marks, errors="coerce")))

    def _refuse(self, is_bad: Any, cells: Any, expected: str, cure: str) -> None:
        if is_bad.any():
            row = np.flatnonzero(is_bad)[0]
            raise InputError(
                f"{self.path}, line {self._lines[row]}: {cells[row]!r} is not {expected}. {cure}"
            )

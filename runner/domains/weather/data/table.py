"""Reads a long table of station reports: one row for each station and time."""

import csv
import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from runner.base.errors import import_extra
from runner.contracts import InputError
from runner.domains.weather.data.names import Request
from runner.domains.weather.options import StationDataOptions

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
MAX_TITLE_LINES = 50
MAX_DRIFT_DEGREES = 0.1


def read_tables(paths: Sequence[Path], requests: Sequence[Request], options: StationDataOptions) -> Any:
    """An xarray Dataset of (time, station), with stations sorted by name and NaN where none reported."""
    pandas, xarray = import_extra("pandas", "weather"), import_extra("xarray", "weather")
    reports = pandas.concat([_Table(path, options).read(requests) for path in paths], ignore_index=True)
    reports = reports.drop_duplicates([column for column in reports if column != "where"])
    clashes = reports[reports.duplicated(["station", "time"], keep=False)].sort_values(["station", "time"])
    if len(clashes):
        first, second = clashes.iloc[0], clashes.iloc[1]
        lines = " and ".join(f"{path}, line {line}" for path, line in (first["where"], second["where"]))
        raise InputError(f"{lines} give different reports for {first.station} at {first.time}. Keep one.")

    names, stations = np.unique(reports.station.to_numpy(str), return_inverse=True)
    dates, times = np.unique(reports.time.to_numpy(), return_inverse=True)
    if (size := 8e-9 * len(names) * len(dates) * len(requests)) > options.max_memory_gb:
        raise InputError(
            f"{paths[0]}: {len(names)} stations at {len(dates)} different times need {size:.1f} GB. Round "
            "the times to a common step, store the reports as NetCDF, or raise data.max_memory_gb."
        )
    variables = {}
    for number, request in enumerate(requests):
        values = np.full((len(dates), len(names)), np.nan)
        values[times, stations] = reports[number]
        is_static = request.group == "static"
        column = reports.groupby("station")[number].median().loc[names].to_numpy()
        variables[request.label] = (("station",), column) if is_static else (("time", "station"), values)
    places = {axis: (("station",), _position(reports, axis, names, paths[0])) for axis in ("lat", "lon")}
    _check_spellings(names, places["lat"][1], places["lon"][1], paths[0])
    return xarray.Dataset(variables, {"time": dates, "station": names, **places})


def _check_spellings(names: np.ndarray, lat: np.ndarray, lon: np.ndarray, path: Path) -> None:
    """One station under two spellings would become two with half the reports each."""
    seen: dict[tuple[object, ...], str] = {}
    for name, *place in zip(names.tolist(), lat, lon, strict=True):
        letters = re.sub(r"\W", "", unicodedata.normalize("NFKC", name).casefold())
        if (other := seen.setdefault((letters, *place), name)) != name:
            raise InputError(f"{path}: the stations {other!a} and {name!a} share a place. Spell them alike.")


def _position(reports: Any, axis: str, names: np.ndarray, path: Path) -> np.ndarray:
    by_station = reports.groupby("station")[axis]
    for name, drift in (by_station.max() - by_station.min()).items():
        if not drift <= MAX_DRIFT_DEGREES:
            problem = "is never given" if np.isnan(drift) else f"varies by {drift:g}°"
            raise InputError(f"{path}: the {axis} of station {name} {problem}. A station needs one place.")
    return by_station.median().loc[names].to_numpy()


class _Table:
    """One file. Its header is the first line that names the station and time columns."""

    def __init__(self, path: Path, options: StationDataOptions) -> None:
        self._path, self._options = path, options
        self._pandas = import_extra("pandas", "weather")
        self._header: list[str] = []
        self._lines: list[int] = []

    def read(self, requests: Sequence[Request]) -> Any:
        """A DataFrame with station, time, lat, lon, where, and each request's values under its number."""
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
        try:
            with self._path.open(encoding="utf-8-sig", newline="") as file:
                rows = self._rows(file)
                if not any(request.group == "surf" for request in requests):
                    raise InputError(f"Name the columns to forecast in data.surf_vars. {self._holds()}")
                places = [self._find_column(*entry) for entry in wanted.values()]
                cells = [[row[place].strip() for place in places] for row in rows]
        except UnicodeDecodeError:
            raise InputError(f"{self._path} is not UTF-8 text. Save it as CSV in UTF-8.") from None
        except (OSError, csv.Error) as error:
            raise InputError(f"{self._path} cannot be read as a table: {error}") from error
        if not cells:
            raise InputError(f"{self._path} has a header but no reports.")
        table = self._pandas.DataFrame(cells, columns=list(wanted))
        self._refuse(table.station == "", table.station, "a station's name", "Fill it in on every row.")
        table["time"] = self._dates(table.time)
        for key, place in list(zip(wanted, places, strict=True))[2:]:
            table[key] = self._numbers(table[key], self._header[place])
        table["where"] = [(self._path, line) for line in self._lines]
        return table

    def _rows(self, file: TextIO) -> Iterator[list[str]]:
        """Reads up to the header at once, and the rest as it is asked for."""
        keys = {self._options.station_column.casefold(), self._options.time_column.casefold()}
        first = ""
        for number, line in enumerate(itertools.islice(file, MAX_TITLE_LINES), 1):
            first = first or line.strip()
            for delimiter in ",;\t|":
                self._header = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter), [])]
                if keys <= {cell.casefold() for cell in self._header}:
                    return self._reports(csv.reader(file, delimiter=delimiter, strict=True), number)
        raise InputError(
            f"{self._path}: no header names the columns '{self._options.station_column}' and "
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
                    f"{self._path}, line {self._lines[-1]}: {len(row)} cells for {width} columns. Complete "
                    "or remove the line, and quote any cell that holds the separator."
                )
            yield row

    def _holds(self) -> str:
        return f"{self._path} has the columns {', '.join(filter(None, self._header))}."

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
        for row in np.flatnonzero(is_bad)[:1]:
            raise InputError(
                f"{self._path}, line {self._lines[row]}: {cells[row]!r} is not {expected}. {cure}"
            )

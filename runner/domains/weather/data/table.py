"""Reads columns of a text table about stations, as people and weather services save them."""

import bz2
import csv
import gzip
import itertools
import lzma
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np

from runner.base.errors import import_extra
from runner.contracts import InputError, beat
from runner.domains.weather.data import isd
from runner.domains.weather.options import StationDataOptions

OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
TABLE_SUFFIXES = tuple(text + packed for text in (".csv", ".tsv", ".txt") for packed in ("", *OPENERS))
ROWS_AT_ONCE = 50_000
MAX_TITLE_LINES = 50

_PLACE_AND_TIME = ("time", "lat", "lon")


class Column(NamedTuple):
    """A column to look for in a header."""

    option: str
    """The key under `data` that names the column."""
    names: Sequence[str]
    """The names that the column may have, best first."""


@contextmanager
def open_table(
    path: Path, options: StationDataOptions, landmarks: Sequence[Column], advice: str
) -> Iterator["Table"]:
    """Opens a table, whose header is the first line that has all `landmarks`.

    `advice` ends the error message if there is no such line.
    """
    try:
        opener = OPENERS.get(path.suffix.lower(), open)
        with opener(path, "rt", encoding=options.encoding, newline="") as file:
            yield Table(path, file, options, landmarks, advice)
    except UnicodeError:
        raise InputError(
            f"{path} is not {options.encoding.upper()} text. Name its encoding, as in "
            "data.encoding=cp1252 or data.encoding=utf-16."
        ) from None
    except (OSError, EOFError, csv.Error, lzma.LZMAError, zlib.error) as error:
        raise InputError(f"{path} cannot be read as a table: {error}") from error


class Table:
    """One open table. Its cells come as pandas objects whose index is the line number."""

    def __init__(
        self, path: Path, file: TextIO, options: StationDataOptions, landmarks: Sequence[Column], advice: str
    ) -> None:
        self.path, self._options = path, options
        self.units: dict[Any, str] = {}
        """The units that a row under the header gives, keyed like the columns of `read`."""
        self._pandas = import_extra("pandas", "weather")
        first = ""
        for number, line in enumerate(itertools.islice(file, MAX_TITLE_LINES), 1):
            line = line.removeprefix("\ufeff")
            first = first or line.strip()
            for delimiter in ",;\t|":
                self.header = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter), [])]
                if all(map(self.has, landmarks)):
                    self._rows = self._below(csv.reader(file, delimiter=delimiter, strict=True), number)
                    return
        names = " and ".join(f"'{column.names[0]}'" for column in landmarks)
        raise InputError(
            f"{path}: no header names the columns {names}, with commas, semicolons or tabs between. The file "
            f"begins with {first[:200]!r}. {advice}"
        )

    def _below(self, reader: Any, header_line: int) -> Iterator[tuple[int, list[str]]]:
        """Yields the line number and the cells of each row below the header."""
        width = max(place for place, cell in enumerate(self.header, 1) if cell)
        for row in reader:
            if not "".join(row).strip() or [cell.strip() for cell in row] == self.header:
                continue
            line = header_line + reader.line_num
            if len(row) < width or "".join(row[width:]).strip():
                raise InputError(
                    f"{self.path}, line {line}: {len(row)} cells for {width} columns. Complete "
                    "or remove the line, and quote any cell that holds the separator."
                )
            yield line, row

    def holds(self) -> str:
        """Returns a sentence that lists the columns, for messages."""
        return f"{self.path} has the columns {', '.join(filter(None, self.header))}."

    def has(self, column: Column) -> bool:
        """Tells whether the header has one of the column's names, in any case."""
        return not {cell.casefold() for cell in self.header}.isdisjoint(map(str.casefold, column.names))

    def find(self, column: Column, advice: str = "") -> int:
        """Returns the column's index in the header. `advice` ends the error message if it is not there."""
        for name in column.names:
            places = [place for place, cell in enumerate(self.header) if cell.casefold() == name.casefold()]
            places = [place for place in places if self.header[place] == name] or places
            if len(places) > 1:
                raise InputError(f"data.{column.option}: the column '{name}' comes twice. {self.holds()}")
            if places:
                return places[0]
        problem = f"there is no column '{column.names[0]}'."
        raise InputError(f"data.{column.option}: {problem} {self.holds()} {advice}".strip())

    def read(self, places: Mapping[Any, int]) -> Iterator[Any]:
        """Yields DataFrames of text, with a column for each key of `places`, from that index in the header.

        The keys are "time", "lat", "lon", an integer for each variable, and any other text for names.
        """
        for start in itertools.count():
            # Fixed-width exports pad a cell with NUL.
            rows = {
                line: [row[place].rstrip("\0").strip() for place in places.values()]
                for line, row in itertools.islice(self._rows, ROWS_AT_ONCE)
            }
            if not rows:
                return
            beat()
            first = dict(zip(places, rows[min(rows)], strict=True))
            if not start and _is_row_of_units(first):
                self.units = {key: unit.strip("[]()") for key, unit in first.items()}
                del rows[min(rows)]
            if rows:
                yield self._pandas.DataFrame(list(rows.values()), index=list(rows), columns=list(places))

    def dates(self, cells: Any) -> Any:
        """Returns the cells as times in UTC."""
        pattern = self._options.time_format
        try:
            dates = self._pandas.to_datetime(cells, format=pattern or "ISO8601", utc=True, errors="coerce")
        except ValueError as error:
            raise InputError(f"data.time_format={pattern}: {error}") from None
        is_bad = dates.isna() if pattern else dates.isna() | ~cells.str.match(r"\d{4}\D?\d\d?\D?\d")
        expected = f"a time like {pattern or '2013-01-31T06:00'}"
        self.refuse(
            is_bad, cells, expected, "Give its format, such as data.time_format='\"%d/%m/%Y %H:%M\"'."
        )
        return dates.dt.tz_localize(None).astype("datetime64[ms]")

    def is_missing(self, cells: Any) -> Any:
        """Tells for each cell whether it is empty, or spelt like one of `data.missing_values`."""
        marks = self._options.missing_values
        return cells.str.casefold().isin(["", *(str(mark).casefold() for mark in marks)])

    def numbers(self, cells: Any, place: int) -> Any:
        """Returns the cells of the column at index `place` as numbers, with NaN for missing ones."""
        is_missing = self.is_missing(cells)
        # Swapped, so that the mark that is not the decimal one makes a cell unreadable.
        spelt = cells.str.translate(str.maketrans(".,", ",.")) if self._options.decimal == "," else cells
        numbers = self._pandas.to_numeric(spelt.mask(is_missing), errors="coerce").astype(float)
        if (is_bad := ~np.isfinite(numbers) & ~is_missing).any():
            advice = "Set data.decimal to the file's decimal mark, or list the text in data.missing_values."
            if isd.is_coded(cells[is_bad]):
                advice = isd.HOW_TO_READ
            self.refuse(is_bad, cells, f"a number for '{self.header[place]}'", advice)
        marks = self._pandas.to_numeric(self._options.missing_values, errors="coerce")
        return numbers.mask(numbers.isin(marks))

    def refuse(self, is_bad: Any, cells: Any, expected: str, advice: str) -> None:
        """Raises an `InputError` that names the first of `cells` that `is_bad`, if there is one."""
        if is_bad.any():
            line = is_bad.idxmax()
            raise InputError(f"{self.path}, line {line}: {cells.loc[line]!r} is not {expected}. {advice}")


def _is_row_of_units(cells: Mapping[Any, str]) -> bool:
    """Tells whether a row gives units: its time and place have no digit, and no value is a number."""
    is_number = re.compile(r"[-+]?[\d.,]+([eE][-+]?\d+)?").fullmatch
    has_place = re.search(r"\d", "".join(cells.get(key, "") for key in _PLACE_AND_TIME).replace("8601", ""))
    values = [cell for key, cell in cells.items() if isinstance(key, int) and cell != "1"]
    return not has_place and not any(map(is_number, values))

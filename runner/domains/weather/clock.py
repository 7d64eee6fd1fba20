"""Dates and calendars. A time is whole seconds since 1970-01-01 UTC, in the calendar of the data."""

import math
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.base.errors import import_extra

HOUR, DAY = 3600, 86400
MONTH_HOURS = 730.5
UNITS = "seconds since 1970-01-01 00:00:00"
GREGORIAN = "proleptic_gregorian"
YEAR_DAYS = {GREGORIAN: 365.2425, "julian": 365.25, "noleap": 365, "all_leap": 366, "360_day": 360}
ISO_DATE = re.compile(r"(\d{4})-(\d\d?)-(\d\d?)(?:[T ](\d\d?)(?::(\d\d)(?::(\d\d))?)?Z?)?")


def to_seconds(dates: np.ndarray) -> tuple[np.ndarray, str]:
    """Converts NumPy or cftime dates to int64 seconds, and returns them with the name of their calendar."""
    if dates.dtype.kind == "M":
        return (dates.astype("datetime64[ms]").astype(np.int64) + 500) // 1000, GREGORIAN
    calendar = dates.flat[0].calendar
    seconds = np.rint(import_extra("cftime", "weather").date2num(dates, UNITS, calendar))
    return seconds.astype(np.int64), calendar if calendar in YEAR_DAYS else GREGORIAN


def parse_span(text: str, calendar: str) -> tuple[int, int]:
    """Returns the first and last second of a date. For a date with a time of day, both are the same.

    It raises `ValueError` if the text is no date of this calendar.
    """
    if not (match := ISO_DATE.fullmatch(text.strip())):
        raise ValueError("write it as 2019-03-24 or 2019-03-24T18:00")
    cftime = import_extra("cftime", "weather")
    try:
        date = cftime.datetime(*(int(part or 0) for part in match.groups()), calendar=calendar)
    except ValueError:
        raise ValueError(f"the {calendar} calendar has no such date") from None
    start = int(cftime.date2num(date, UNITS, calendar))
    return start, start if match[4] else start + DAY - 1


def format_time(seconds: Any, calendar: str) -> str:
    """Returns a time as ISO text, without the seconds if they are zero."""
    if calendar == GREGORIAN:
        text = str(np.datetime64(int(seconds), "s"))
    else:
        text = import_extra("cftime", "weather").num2date(int(seconds), UNITS, calendar).isoformat()
    return text.removesuffix(":00")


def dates_of(seconds: Any, calendar: str) -> np.ndarray:
    """Returns the times as a flat array of cftime dates."""
    return import_extra("cftime", "weather").num2date(np.ravel(seconds), UNITS, calendar)


def mid_month(seconds: np.ndarray, calendar: str, later: Any = 0) -> np.ndarray:
    """Returns the 16th of each time's month, or of the month `later` months on. It stands for the month."""
    cftime = import_extra("cftime", "weather")
    months = np.reshape([12 * d.year + d.month - 1 for d in dates_of(seconds, calendar)], np.shape(seconds))
    months = (months + later).astype(np.int64)
    distinct, places = np.unique(months, return_inverse=True)
    dates = [cftime.datetime(m // 12, m % 12 + 1, 16, calendar=calendar) for m in distinct.tolist()]
    return np.array(cftime.date2num(dates, UNITS, calendar), np.int64)[places].reshape(months.shape)


def model_hours(seconds: np.ndarray, calendar: str) -> np.ndarray:
    """Returns float64 hours since 1970, of the Gregorian times with the same season and time of day."""
    days, rest = np.divmod(seconds, DAY)
    return np.rint(days * (YEAR_DAYS[GREGORIAN] / YEAR_DAYS[calendar])) * 24 + rest / HOUR


@dataclass(frozen=True)
class ClimatologySlots:
    """The times that a climatology tells apart. A slot is one part of the year at one time of day."""

    num_seasons: int
    first_hour: int
    every_hours: int
    """The length of a time of day, in hours. It divides 24."""
    harmonics: int = 0
    """If set, a table holds the coefficients of this many annual harmonics, in place of seasonal means."""

    def __len__(self) -> int:
        return self.num_seasons * self.times_of_day

    @property
    def times_of_day(self) -> int:
        """The number of slots in a day."""
        return 24 // self.every_hours

    @property
    def num_rows(self) -> int:
        """The number of rows in a climatology's table."""
        return (2 * self.harmonics + 1) * self.times_of_day if self.harmonics else len(self)

    def as_json(self) -> dict[str, int]:
        """Returns the slots as JSON data. It goes into digests, and an unset option stays out of a digest."""
        return {key: value for key, value in asdict(self).items() if value or key != "harmonics"}

    def of(self, hours: Tensor) -> Tensor:
        """Returns the slot of each time. `hours` comes from `model_hours`."""
        hour = (hours.floor().long() - self.first_hour) % 24
        season = (hours // 24 / YEAR_DAYS[GREGORIAN] * self.num_seasons).floor().long() % self.num_seasons
        return season * self.times_of_day + hour // self.every_hours

    def waves(self, hours: Tensor) -> Tensor:
        """Maps times (...) to (..., 2 · harmonics + 1): one, then each harmonic's cosine and sine."""
        terms = torch.arange(2 * self.harmonics + 1, device=hours.device)
        years = hours[..., None] / (24 * YEAR_DAYS[GREGORIAN])
        return torch.cos(
            2 * math.pi * (years * ((terms + 1) // 2) - (terms > 0) * (1 - terms % 2).to(years) / 4)
        )

    def look_up(self, tables: Sequence[Tensor], hours: Tensor) -> list[Tensor]:
        """Returns the climatology (..., *cells) at the times (...), from each table (rows, *cells)."""
        slots = self.of(hours)
        if not self.harmonics:
            return [table[slots] for table in tables]
        time_of_day = slots % self.times_of_day
        waves = self.waves(hours).to(tables[0].dtype).movedim(-1, 0)
        waves = waves.reshape(*waves.shape, *[1] * (tables[0].ndim - 1))
        by_term = (table.unflatten(0, (-1, self.times_of_day)) for table in tables)
        return [(terms[:, time_of_day] * waves).sum(0) for terms in by_term]

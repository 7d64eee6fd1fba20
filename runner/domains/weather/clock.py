"""Time as whole seconds since 1970-01-01 UTC, counted in the calendar of the data."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from runner.base.errors import import_extra

HOUR, DAY = 3600, 86400
UNITS = "seconds since 1970-01-01 00:00:00"
GREGORIAN = "proleptic_gregorian"
YEAR_DAYS = {GREGORIAN: 365.2425, "julian": 365.25, "noleap": 365, "all_leap": 366, "360_day": 360}
ISO_DATE = re.compile(r"(\d{4})-(\d\d?)-(\d\d?)(?:[T ](\d\d?)(?::(\d\d)(?::(\d\d))?)?Z?)?")


def to_seconds(dates: np.ndarray) -> tuple[np.ndarray, str]:
    """NumPy or cftime dates as int64 seconds, and the name of their calendar."""
    if dates.dtype.kind == "M":
        return (dates.astype("datetime64[ms]").astype(np.int64) + 500) // 1000, GREGORIAN
    calendar = dates.flat[0].calendar
    seconds = np.rint(import_extra("cftime", "weather").date2num(dates, UNITS, calendar))
    return seconds.astype(np.int64), calendar if calendar in YEAR_DAYS else GREGORIAN


def parse_span(text: str, calendar: str) -> tuple[int, int]:
    """The first and last second of a day, or twice the second of a time. Raises `ValueError`."""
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
    if calendar == GREGORIAN:
        text = str(np.datetime64(int(seconds), "s"))
    else:
        text = import_extra("cftime", "weather").num2date(int(seconds), UNITS, calendar).isoformat()
    return text.removesuffix(":00")


def model_hours(seconds: np.ndarray, calendar: str) -> np.ndarray:
    """float64 hours since 1970 of the Gregorian times with the same season and time of day."""
    days, rest = np.divmod(seconds, DAY)
    return np.rint(days * (YEAR_DAYS[GREGORIAN] / YEAR_DAYS[calendar])) * 24 + rest / HOUR


@dataclass(frozen=True)
class Slots:
    """The times that a climatology tells apart: parts of the year, and hours of the day."""

    num_seasons: int
    first_hour: int
    every_hours: int
    """Divides 24."""

    def __len__(self) -> int:
        return self.num_seasons * (24 // self.every_hours)

    def of(self, hours: Tensor) -> Tensor:
        """The slot of each time, given by `model_hours`."""
        hour = (hours.floor().long() - self.first_hour) % 24
        season = (hours // 24 / YEAR_DAYS[GREGORIAN] * self.num_seasons).floor().long() % self.num_seasons
        return season * (24 // self.every_hours) + hour // self.every_hours

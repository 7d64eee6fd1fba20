"""Decodes a dataset's times and their bounds, and gives it the times at which its fields are valid."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from runner.base.errors import import_extra
from runner.contracts import OptionError
from runner.domains.weather.clock import DAY, GREGORIAN, HOUR, UNITS, YEAR_DAYS, dates_of, to_seconds
from runner.domains.weather.data.axes import attribute, holds_dates, matching

LEADS = ("step", "prediction_timedelta", "lead_time")
GIVEN_KEYS = "given_keys"
"""The key in a dataset's `encoding` for the options that were applied to its times.

It maps `time_units` and `calendar` to the file's own value if that is valid and differs, or else to ''.
"""
_TIME_UNITS = re.compile(r"\s*(\w+)\s+(since|as)\s+(.+)", re.I)
_CALENDARS = {"360": "360_day", "365": "noleap", "366": "all_leap", "noleap": "noleap", "allleap": "all_leap"}
_CALENDARS |= dict.fromkeys(("proleptic", "prolepticgregorian", "gregorianproleptic"), GREGORIAN)
_ROUND_STEPS = (DAY, 6 * HOUR, 3 * HOUR, HOUR, 1800, 900, 600, 300, 60, 10)
_UNREADABLE = (ValueError, OverflowError, TypeError)


@dataclass(frozen=True)
class Decoding:
    """The options that say how a file is decoded. They are those of `FileOptions`."""

    time_axis: str | None = None
    time_units: str | None = None
    calendar: str | None = None
    conventions: bool = True


def calendar_name(spelling: str) -> str:
    """Returns CF's name for a calendar that is spelt in any way, such as `360` or `365_days`."""
    spelling = spelling.strip().lower() or "standard"
    return _CALENDARS.get(re.sub(r"[\s_-]|d(ays?)?$", "", spelling), spelling)


def series_calendar(spelling: str) -> str:
    """Returns the calendar that a series has if its files have this one."""
    return name if (name := calendar_name(spelling)) in YEAR_DAYS else GREGORIAN


def decode_times(dataset: Any, how: Decoding) -> None:
    """Replaces the numbers and texts that stand for times by dates, and adds `valid_time` where needed.

    A time that cannot be decoded stays as it is, since it may not belong to any variable that is read.
    """
    stored = dict(dataset.variables)
    dataset.encoding[GIVEN_KEYS] = {}
    bounds = {attribute(variable, "bounds") for variable in stored.values()}
    for name, variable in stored.items():
        is_time = name in dataset.coords or "time" in f"{name} {attribute(variable, 'standard_name')}".lower()
        is_coded = _TIME_UNITS.fullmatch(attribute(variable, "units")) or name in ("Times", "xtime")
        if is_time and is_coded and variable.ndim <= 2 and name not in bounds:
            with suppress(*_UNREADABLE):
                dataset.update(_with_bounds(stored, name, None, how))
            own = attribute(variable, "calendar")
            if how.calendar and own and series_calendar(own) != series_calendar(how.calendar):
                dataset.encoding[GIVEN_KEYS]["calendar"] = own
    if how.time_axis in stored or (how.time_units and not how.time_axis):
        _decode_named_axis(dataset, stored, how)
    _add_leads(dataset)


def _decode_named_axis(dataset: Any, stored: dict[str, Any], how: Decoding) -> None:
    usual = matching(dataset, stored, "time") + [k for k, v in stored.items() if attribute(v, "axis") == "T"]
    if (name := how.time_axis or next(iter(usual), None)) is None:
        return
    keeps_own = not (how.conventions and how.time_units and stored[name].dtype.kind in "iuf")
    own = attribute(stored[name], "units") if holds_dates(dataset.variables[name]) else ""
    if not (keeps_own and holds_dates(dataset.variables[name])):
        try:
            dataset.update(_with_bounds(stored, name, how.time_units, how))
        except _UNREADABLE:
            problem = (
                f"the times in '{name}' cannot be decoded. Give their units, as in 'data.time_units=hours "
                "since 1996-01-05'."
            )
            raise OptionError("data.time_units", how.time_units, problem) from None
        if stored[name].dtype.kind in "iuf":
            dataset.encoding[GIVEN_KEYS]["time_units"] = "" if own == how.time_units else own
    if how.time_axis:
        dataset.coords["valid_time"] = dataset.variables[name].to_base_variable()


def _with_bounds(stored: dict[str, Any], name: str, given: str | None, how: Decoding) -> dict[str, Any]:
    """Returns the variable `name` and its bounds as dates, by name. `given` replaces their units."""
    time = stored[name]
    calendar = calendar_name(how.calendar or attribute(time, "calendar"))
    units = given or attribute(time, "units")
    unit, _, origin = units.partition(" since ")
    if origin in stored:
        units = f"{unit} since {_parse(np.ravel(stored[origin].values.astype(str))[0], calendar)}"
    decoded = {name: _decoded(time, units, calendar, how.conventions)}
    if (key := attribute(time, "bounds")) in stored:
        own = attribute(stored[key], "units")
        with suppress(*_UNREADABLE):
            units = own if not given and _TIME_UNITS.fullmatch(own) else units
            decoded[key] = _decoded(stored[key], units, calendar, how.conventions)
    return decoded


def _decoded(variable: Any, units: str, calendar: str, rounds: bool) -> Any:
    """Returns a Variable of dates. With `rounds`, single precision is rounded to the step of the times."""
    xarray, values = import_extra("xarray", "weather"), variable.values
    if values.dtype.kind in "SUO":
        dates = np.reshape([_parse(text, calendar) for text in values.astype(str).flat], values.shape)
    else:
        dates = _dates(values, units, calendar)
    if rounds and values.dtype == np.float32 and " since " in units and np.isfinite(values).all():
        seconds, own = to_seconds(_dates(values.astype(np.float64), units, calendar).ravel())
        largest = values.flat[np.abs(values).argmax()]
        neighbours = np.array([largest, np.nextafter(largest, 0)], np.float64)
        seconds = _rounded(seconds, np.ptp(to_seconds(_dates(neighbours, units, calendar))[0]))
        dates = (seconds.astype("M8[s]") if own == GREGORIAN else dates_of(seconds, own)).reshape(
            values.shape
        )
    attributes = {key: value for key, value in variable.attrs.items() if key not in ("units", "calendar")}
    return xarray.Variable(variable.dims, dates, attributes)


def _rounded(seconds: np.ndarray, resolution: float) -> np.ndarray:
    """Rounds times to the longest step from whose multiples they differ only by their `resolution`."""
    for step in _ROUND_STEPS:
        rounded = (seconds + step // 2) // step * step
        if step > resolution and np.abs(rounded - seconds).max() <= resolution / 2 + 1:
            return rounded
    return seconds


def _dates(values: np.ndarray, units: str, calendar: str) -> np.ndarray:
    """Converts numbers to NumPy or cftime dates."""
    if not (match := _TIME_UNITS.fullmatch(units)):
        raise ValueError(units)
    unit, word, origin = match[1].lower().removesuffix("s"), match[2].lower(), match[3].strip()
    cftime = import_extra("cftime", "weather")
    if word == "as":
        seconds = [_from_digits(value, origin, calendar) for value in values.ravel().tolist()]
    elif unit in ("month", "year"):
        origin += "-01" if re.fullmatch(r"\d+-\d+", origin) else ""
        start = cftime.num2date(0, f"days since {origin}", calendar)
        counts, months = values.ravel().astype(np.float64), 12 if unit == "year" else 1
        halves = np.rint(counts * 24)
        if unit == "year" and np.allclose(counts * 24, halves, rtol=0, atol=0.03):
            counts, months = halves / 2, 1  # These are twelfths of a year, cut off after a few digits.
        seconds = [_after_months(start, count, months) for count in counts.tolist()]
    else:
        xarray = import_extra("xarray", "weather")
        coded = xarray.Variable("time", values.ravel(), {"units": units, "calendar": calendar})
        return xarray.coders.CFDatetimeCoder().decode(coded).values.reshape(values.shape)
    return np.reshape(cftime.num2date(np.rint(seconds).astype(np.int64), UNITS, calendar), values.shape)


def _seconds(date: Any) -> float:
    return import_extra("cftime", "weather").date2num(date, UNITS, date.calendar)


def _after_months(start: Any, count: float, months: int) -> float:
    """Returns the time `count` periods after `start`, in seconds. A period has `months` calendar months."""

    def after(periods: int) -> float:
        year, month = divmod(12 * start.year + start.month - 1 + periods * months, 12)
        first = start.replace(year=year, month=month + 1, day=1)
        return _seconds(first.replace(day=min(start.day, first.daysinmonth)))

    whole, share = divmod(count, 1)
    return after(int(whole)) * (1 - share) + after(int(whole) + 1) * share


def _from_digits(value: float, layout: str, calendar: str) -> float:
    """Returns the seconds of a time such as 20200101.25, whose digits are a date and a fraction."""
    date, (whole, share) = import_extra("cftime", "weather").datetime, divmod(value, 1)
    digits = int(whole)
    if layout == "%Y%m%d.%f":
        return (
            _seconds(date(digits // 10000, digits // 100 % 100, digits % 100, calendar=calendar))
            + share * DAY
        )
    if layout == "%Y%m.%f":
        return _after_months(date(digits // 100, digits % 100, 1, calendar=calendar), share, 1)
    if layout == "%Y.%f":
        return _after_months(date(digits, 1, 1, calendar=calendar), share, 12)
    raise ValueError(layout)


def _parse(text: str, calendar: str) -> Any:
    """Returns the cftime date of a text such as `2005-08-28_12:00:00`."""
    numbers = map(int, re.findall(r"\d+", text)[:6])
    return import_extra("cftime", "weather").datetime(*numbers, calendar=calendar)


def seconds_of_text(text: str, calendar: str) -> int | None:
    """Returns the time of a text such as `2005-08-28_12:00:00` in seconds, or None if it is no date."""
    with suppress(*_UNREADABLE):
        return round(_seconds(_parse(text, calendar)))
    return None


def _add_leads(dataset: Any) -> None:
    """Adds `valid_time` as a forecast's start plus its lead, with bounds if the lead has them."""
    variables = dataset.variables
    leads = [
        v for k, v in variables.items() if k in LEADS or attribute(v, "standard_name") == "forecast_period"
    ]
    start = variables.get("time")
    if "valid_time" in variables or start is None or not leads or start.attrs.get("standard_name") == "time":
        return
    if not holds_dates(start) or not (
        leads[0].ndim or start.attrs.get("standard_name") == "forecast_reference_time"
    ):
        return
    if set(leads[0].dims) & set(start.dims) or (valid := _after(start, leads[0], leads[0])) is None:
        return
    dataset.coords["valid_time"] = valid
    if (bounds := variables.get(attribute(leads[0], "bounds"))) is not None:
        dataset.coords["valid_time_bounds"] = _after(start, bounds, leads[0])
        dataset.variables["valid_time"].attrs["bounds"] = "valid_time_bounds"


def _after(start: Any, spans: Any, lead: Any) -> Any:
    """Returns the dates `spans` after `start`, or None if the units of `lead` are not those of a span."""
    xarray = import_extra("xarray", "weather")
    coded = xarray.Variable(spans.dims, spans.values, dict(lead.attrs))
    spans = xarray.coders.CFTimedeltaCoder(decode_via_units=True).decode(coded)
    if spans.dtype.kind != "m":
        return None
    if start.dtype.kind != "M":  # cftime dates add only Python's own time spans.
        spans = spans.copy(data=spans.values.astype("m8[us]").astype(object))
    dates = start.to_base_variable() + spans
    return xarray.Variable(dates.dims, dates.data)

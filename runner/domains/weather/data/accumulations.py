"""Decides over which period each stored value of an accumulated variable is summed.

The period comes from the file, from `data.accumulations`, or from values that allow only one reading.
"""

import logging
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from runner.contracts import InputError, OptionError
from runner.domains.weather.clock import DAY, HOUR, mid_month
from runner.domains.weather.data.files import Files
from runner.domains.weather.data.names import plain_units
from runner.domains.weather.data.periods import SHORTEST_MONTH, UNKNOWN, Periods, last_resets
from runner.domains.weather.data.stored import Parts, StoredVariable
from runner.domains.weather.options.files import ACCUMULATION, FileOptions

log = logging.getLogger(__name__)

_PAIRS_TO_READ, _FEWEST_PAIRS = 48, 8
_PRECIPITATION = re.compile(
    r"(a?cpcp|apcp|tp|cp|lsp|sf|pr)$|(.*_)?(rain|prec|snownc|snowfall|graupel|hail)", re.I
)
"""Matches the start of the names and the standard names of precipitation."""


class Sums(NamedTuple):
    """An accumulated variable."""

    parts: Parts
    """Its parts with all their steps, and with a period for each value."""
    rule: str | None = None
    """The rule of `data.accumulations` that was given, or that its values showed."""


class _Change(NamedTuple):
    """How a value differs from the one before it."""

    falls: bool
    is_negative: bool
    seconds: int
    """The length of its period, if it is a running total."""


class UnknownSumError(InputError):
    """The files do not give the sum of a variable over a lead step."""


def advice_on_sums(listed: str) -> str:
    """Returns the sentence that tells a user how to state the periods of the variable `listed`."""
    return (
        f"Say over which period it is summed, with +data.accumulations.{listed}=RULE. The rules are last_1h "
        "(ERA5), reset_24h (ERA5-Land), since_start (most forecasts) and as_stored. The first two take any "
        "number of hours."
    )


def find_sums(listed: str, parts: Parts, files: Files, options: FileOptions) -> Sums | None:
    """Returns the parts with a period for each value, or None if the variable is to be read as stored."""
    if not options.conventions:
        return None
    rule, whole = options.accumulations.get(listed), [part.every_step or part for part in parts]
    if rule and rule != "as_stored" and not parts[0].grid:
        raise OptionError(
            f"data.accumulations.{listed}",
            rule,
            f"{parts[0]} has no latitude and longitude, and only fields on the grid are summed. Leave this "
            "out.",
        )
    if rule == "as_stored" or not parts[0].grid:
        return None
    if any((part.periods.method, part.periods.basis) == ("mean", "lost") for part in whole):
        raise UnknownSumError(
            f"ICON averages {parts[0]} from the start of its run, which the file does not state. Give the "
            f"time bounds, use the GRIB output, or read it with +data.accumulations.{listed}=as_stored."
        )
    _drop_false_ranges(whole, files)
    stated = [part for part in whole if _states_periods(part)]
    unstated = [part for part in whole if not _states_periods(part)]
    if rule:
        _check_rule(rule, listed, stated, unstated, files, options.needs_windows)
        _apply(rule, unstated)
    elif not any(part.periods.method == "sum" for part in whole):
        if _may_be_running_total(parts[0]) and _is_running_total(whole, files):
            raise UnknownSumError(
                f"{parts[0]} grows like a running total, but the file does not mark it as accumulated. "
                f"{advice_on_sums(listed)}"
            )
        return Sums(whole) if _are_running_means(whole) else None
    elif unknown := [part for part in unstated if part.periods.basis != "model"]:
        if len(unknown) == len(whole) and _is_one_for_each_step(whole, files, options):
            return None
        if (rule := _infer(unknown, files)) is None:
            raise UnknownSumError(
                f"{unknown[0]} is accumulated, but the file does not say over which period. "
                f"{advice_on_sums(listed)}"
            )
        log.info("The values of '%s' fit only data.accumulations.%s=%s, which is used.", listed, listed, rule)
        _apply(rule, unknown)
    if all(part.periods.basis == "bounds" for part in whole):
        _close_bounds(whole, bool(options.lead_months))
    return Sums(whole, rule)


def is_never_negative(part: StoredVariable) -> bool:
    """Tells by its names whether a variable is an amount of water or radiation whose total cannot fall."""
    return bool(_PRECIPITATION.match(part.name) or _PRECIPITATION.match(part.standard_name)) or (
        part.name in ("ssrd", "strd", "tisr", "fdir")
    )


def packing_error(units: str, values: np.ndarray) -> float:
    """Returns the most by which packing is likely to have changed any of a sum's `values`.

    A dry region may be cut from a larger field, so that is at least a hundredth of a millimetre of water.
    """
    least = 1e-5 if plain_units(units) in ("m", "mofwaterequivalent") else 1e-2
    return max(least, 1e-3 * float(np.nan_to_num(np.abs(values)).max()))


def _starts(rule: str, part: StoredVariable) -> np.ndarray:
    match = ACCUMULATION.fullmatch(rule)
    assert match is not None
    if rule == "since_start":
        return part.periods.origins
    seconds = round(float(match["hours"]) * HOUR)
    return part.times - seconds if match["kind"] == "last" else last_resets(part.times, seconds)


def _apply(rule: str, parts: Parts) -> None:
    for part in parts:
        starts = _starts(rule, part)
        part.periods = part.periods._replace(method="sum", basis="model", starts=starts, ends=part.times)


def _states_periods(part: StoredVariable) -> bool:
    return part.periods.basis == "ranges" or (part.periods.basis, part.periods.method) == ("bounds", "sum")


def _check_rule(
    rule: str, listed: str, stated: Parts, unstated: Parts, files: Files, is_training: bool
) -> None:
    """Refuses a rule that the files contradict.

    A trained model brings its rule to other files. There it gives way to the periods that they state.
    """
    key = f"data.accumulations.{listed}"
    for part in stated if is_training else ():
        starts, ends = part.periods.starts, part.periods.ends
        wanted = _starts(rule, part)
        if ((starts != wanted) & (wanted != UNKNOWN) & (starts < ends)).any():
            what = "step ranges" if part.periods.basis == "ranges" else "time bounds"
            problem = f"the {what} of {part} say otherwise. Leave this out, or correct the file."
            raise OptionError(key, rule, problem)
    is_checked = not is_training and rule.startswith("last") and unstated and _is_water(unstated[0])
    if is_checked and _is_running_total(unstated, files):
        raise OptionError(key, rule, f"{unstated[0]} grows like a running total. {advice_on_sums(listed)}")


def _drop_false_ranges(parts: Parts, files: Files) -> None:
    """Corrects the periods of GRIB whose step ranges are not those of its sums.

    ERA5-Land sums from 00 UTC, but gives each value an empty range, or that of its last hour. Step 0 of a
    forecast may be marked as an instant, and its sum is empty.
    """
    ranged = [part for part in parts if part.periods.basis == "ranges" and part.periods.method == "sum"]
    if not ranged:
        return
    lengths = np.concatenate([part.periods.ends - part.periods.starts for part in ranged])
    is_daily = all((part.periods.origins == last_resets(part.times, DAY)).all() for part in ranged)
    if not lengths.any() or (is_daily and lengths.max() == HOUR and _grows_all_day(ranged, files)):
        for part in ranged:
            part.periods = Periods("sum", "lost", origins=part.periods.origins)
        return
    for part in parts:
        if part.periods.basis == "lost" and (part.times == part.periods.origins).all():
            part.periods = part.periods._replace(basis="ranges", starts=part.times, ends=part.times)


def _are_running_means(parts: Parts) -> bool:
    """Tells whether means grow longer with the step, as the radiation of ICON and GFS does."""
    if any(part.periods.method != "mean" or part.periods.starts is None for part in parts):
        return False
    starts, ends = np.concatenate([(part.periods.starts, part.periods.ends) for part in parts], 1)
    lengths = (ends - starts)[ends > starts]
    if all(part.periods.basis == "ranges" for part in parts):
        return len(np.unique(lengths)) > 1 and lengths.max() < SHORTEST_MONTH
    # Months differ in length too, so CF's bounds must also share a start.
    return len(np.unique(starts[ends > starts])) < len(np.unique(ends[ends > starts]))


def _close_bounds(parts: Parts, is_monthly: bool) -> None:
    """Widens bounds that end with the last hour of a day, or the last day of a month, as CDO's do."""
    lengths = np.concatenate([part.periods.ends - part.periods.starts for part in parts])
    is_running = len(np.unique(np.concatenate([part.periods.starts for part in parts]))) < len(lengths)
    for part in () if is_running else parts:
        periods, calendar = part.periods, str(part.calendar)
        if ((lengths >= 23 * HOUR) & (lengths < DAY)).all():
            part.periods = periods._replace(ends=periods.starts + DAY)
        elif is_monthly and ((lengths >= SHORTEST_MONTH) & (lengths <= 31 * DAY)).all():
            middle = (periods.starts + periods.ends) // 2
            starts, ends = (mid_month(middle, calendar, later) - 15 * DAY for later in (0, 1))
            part.periods = periods._replace(starts=starts, ends=ends)


def _spacing(parts: Parts) -> float:
    """Returns the shortest time between two values, in seconds."""
    gaps = np.diff(np.unique(np.concatenate([part.times for part in parts])))
    return gaps.min() if gaps.size else np.inf


def _is_one_for_each_step(parts: Parts, files: Files, options: FileOptions) -> bool:
    """Tells whether sums without bounds are those of a step: one in each step, and not growing for ever."""
    spacing = _spacing(parts)
    if SHORTEST_MONTH <= spacing < np.inf or options.lead_months:
        return True
    if any(part.periods.basis == "lost" for part in parts) or spacing < round(options.lead_hours * HOUR):
        return False
    return not _is_running_total(parts, files)


def _is_water(part: StoredVariable) -> bool:
    return plain_units(part.units) in ("m", "mm", "kgm2", "mofwaterequivalent")


def _may_be_running_total(part: StoredVariable) -> bool:
    return not part.periods.method and _is_water(part) and is_never_negative(part)


def _is_running_total(parts: Parts, files: Files) -> bool:
    return any(_growth(parts, rule, files) for rule in ("since_start", "reset_24h"))


def _grows_all_day(parts: Parts, files: Files) -> bool:
    return _growth(parts, "reset_24h", files) >= DAY


def _infer(parts: Parts, files: Files) -> str | None:
    """Returns the only rule that fits the values of sums that were converted from GRIB, or None.

    A running total of something positive never falls, while the amounts of single hours fall about as often
    as they rise. Sums that are further apart and do fall may each cover any period.
    """
    if any(part.periods.basis != "lost" for part in parts):
        return None
    origins, times = np.concatenate([(part.periods.origins, part.times) for part in parts], 1)
    has_starts, is_hourly = (origins != UNKNOWN).all(), _spacing(parts) == HOUR
    is_daily = not has_starts or (origins == last_resets(times, DAY)).all()
    rule = "reset_24h" if is_daily else "since_start"
    growth = _growth(parts, rule, files)
    # Sunshine rises for hours on end without being summed, so it must do so for a whole day.
    if growth and (_is_water(parts[0]) or (is_hourly and growth >= DAY)):
        # Without the starts, only a fall after 00 UTC tells days from one long run.
        is_sure = has_starts or any(change.falls for change in _changes(parts, "since_start", files))
        return rule if is_sure else None
    changes = list(_changes(parts, rule, files)) if is_hourly else []
    if len(changes) < _FEWEST_PAIRS or any(change.is_negative for change in changes):
        return None
    return "last_1h" if np.mean([change.falls for change in changes]) > 0.4 else None


def _growth(parts: Parts, rule: str, files: Files) -> int:
    """Returns the longest period by `rule`, in seconds, if enough values rise and none falls, or else 0."""
    lengths = []
    for change in _changes(parts, rule, files):
        if change.falls or change.is_negative:
            return 0
        lengths.append(change.seconds)
    return max(lengths) if len(lengths) >= _FEWEST_PAIRS else 0


def _changes(parts: Parts, rule: str, files: Files) -> Iterator[_Change]:
    """Compares some successive values that have the same start by `rule`, and yields those that differ."""
    columns = [
        np.stack(
            [np.arange(len(part.times)), np.full(len(part.times), number), part.times, _starts(rule, part)]
        )
        for number, part in enumerate(parts)
    ]
    table = np.concatenate(columns, 1)
    indices, numbers, ends, starts = table[:, np.lexsort(table)]
    pairs = np.flatnonzero((np.diff(starts) == 0) & (np.diff(ends) > 0))
    # Two stretches that are far apart are less likely to be dry, and each has every hour of the day.
    half = _PAIRS_TO_READ // 2
    pairs = np.union1d(pairs[:half], pairs[max(half, len(pairs) // 2) :][:half])
    for pair in pairs:
        before, after = (parts[numbers[n]].read(files, int(indices[n])) for n in (pair, pair + 1))
        noise = packing_error(parts[0].units, np.stack([before, after]))
        if (np.abs(after - before) > noise).any():
            seconds = int(ends[pair + 1] - starts[pair])
            yield _Change((after < before - noise).any(), (after < -noise).any(), seconds)

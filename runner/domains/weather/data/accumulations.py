"""Decides over which period each stored value of an accumulated variable is summed.

The period comes from the file, from `data.accumulations`, or from values that allow only one reading.
"""

import logging
import re
from collections.abc import Sequence

import numpy as np

from runner.contracts import InputError, OptionError
from runner.domains.weather.clock import DAY, HOUR, mid_month
from runner.domains.weather.data.files import Files
from runner.domains.weather.data.names import plain_units
from runner.domains.weather.data.periods import SHORTEST_MONTH, UNKNOWN, last_resets
from runner.domains.weather.data.stored import StoredVariable
from runner.domains.weather.options.files import ACCUMULATION, FileOptions

log = logging.getLogger(__name__)

Parts = Sequence[StoredVariable]
_PAIRS_TO_READ, _FEWEST_PAIRS = 48, 8


class UnknownSumError(InputError):
    """The files do not give the sum of a variable over a lead step."""


def cure(listed: str) -> str:
    """Returns the sentence that tells a user how to state the periods of the variable `listed`."""
    return (
        f"Say what each value holds with +data.accumulations.{listed}=RULE: last_1h (ERA5), reset_24h "
        "(ERA5-Land), since_start (most forecasts), the first two with any hours, or as_stored."
    )


def find_sums(listed: str, parts: Parts, files: Files, options: FileOptions) -> Parts | None:
    """Returns the parts with all their steps and a period for each value, or None to read them as stored."""
    rule, whole = options.accumulations.get(listed), [part.every_step or part for part in parts]
    if rule and rule != "as_stored" and not parts[0].grid:
        raise OptionError(f"data.accumulations.{listed}", rule, f"{parts[0]} does not lie on the grid.")
    if rule == "as_stored" or not parts[0].grid:
        return None
    if rule:
        _apply(rule, listed, whole, options.needs_windows)
        return whole
    if not any(part.periods.method == "sum" for part in whole):
        return whole if _are_running_means(whole) else None
    if unstated := [part for part in whole if part.periods.method != "sum" or part.periods.starts is None]:
        if len(unstated) == len(whole) and _is_one_for_each_step(whole, files, options):
            return None
        if (rule := _infer(unstated, files)) is None:
            raise UnknownSumError(
                f"{unstated[0]} is accumulated, but the file does not say over which period. {cure(listed)}"
            )
        log.info("The values of '%s' fit only data.accumulations.%s=%s, which is used.", listed, listed, rule)
        _apply(rule, listed, unstated, False)
    elif all(part.periods.basis == "bounds" for part in whole):
        _close_bounds(whole, bool(options.lead_months))
    return whole


def packing_error(part: StoredVariable, values: np.ndarray) -> float:
    """Returns the most by which packing is likely to have changed any of a sum's `values`.

    A dry region may be cut from a larger field, so that is at least a hundredth of a millimetre of water.
    """
    least = 1e-5 if plain_units(part.units) in ("m", "mofwaterequivalent") else 1e-2
    return max(least, 1e-3 * float(np.nan_to_num(np.abs(values)).max()))


def _starts(rule: str, part: StoredVariable) -> np.ndarray:
    match = ACCUMULATION.fullmatch(rule)
    assert match is not None
    if rule == "since_start":
        return part.periods.origins
    seconds = round(float(match["hours"]) * HOUR)
    return part.times - seconds if match["kind"] == "last" else last_resets(part.times, seconds)


def _apply(rule: str, listed: str, parts: Parts, is_strict: bool) -> None:
    """Gives the parts the periods of `rule`. GRIB keeps its own, since a model's rule is for other files."""
    for part in parts:
        periods, starts = part.periods, _starts(rule, part)
        if periods.basis != "ranges":
            part.periods = periods._replace(method="sum", basis="model", starts=starts, ends=part.times)
        elif is_strict and (periods.starts != starts)[periods.starts < periods.ends].any():
            problem = f"the step ranges of {part} say otherwise. Leave this out."
            raise OptionError(f"data.accumulations.{listed}", rule, problem)


def _are_running_means(parts: Parts) -> bool:
    """Tells whether GRIB's means grow longer with the step, as the radiation of ICON and GFS does."""
    if any(part.periods.basis != "ranges" for part in parts):
        return False
    lengths = np.concatenate([part.periods.ends - part.periods.starts for part in parts])
    return len(np.unique(lengths[lengths > 0])) > 1 and lengths.max() < SHORTEST_MONTH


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
    rules = ("since_start", "reset_24h")
    return not any(_only_grows(*_changes(parts, rule, files)[:2]) for rule in rules)


def _infer(parts: Parts, files: Files) -> str | None:
    """Returns the only rule that fits the values of sums that were converted from GRIB, or None.

    A running total of something positive never falls, while the amounts of single hours fall about as often
    as they rise. Sums that are further apart and do fall may each cover any period.
    """
    if any(part.periods.basis != "lost" for part in parts):
        return None
    has_starts = all((part.periods.origins != UNKNOWN).all() for part in parts)
    rule, is_hourly = "since_start" if has_starts else "reset_24h", _spacing(parts) == HOUR
    changing, falling, longest = _changes(parts, rule, files)
    # Sunshine rises for hours on end without being summed, so it must do so for a whole day.
    is_water = re.fullmatch("m|mm|kgm2|mofwaterequivalent", plain_units(parts[0].units))
    if _only_grows(changing, falling) and (is_water or (is_hourly and longest >= DAY)):
        # Without the starts, only a fall after 00 UTC tells days from one long run.
        return rule if has_starts or _changes(parts, "since_start", files)[1] else None
    return "last_1h" if is_hourly and changing >= _FEWEST_PAIRS and falling > 0.4 * changing else None


def _only_grows(changing: int, falling: int) -> bool:
    return changing >= _FEWEST_PAIRS and not falling


def _changes(parts: Parts, rule: str, files: Files) -> tuple[int, int, int]:
    """Compares some successive values that have the same start by `rule`.

    Returns how many pairs differ, how many fall somewhere, and the longest period among them in seconds. All
    are 0 for a variable with negative values, whose running total may fall.
    """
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
    changing = falling = longest = 0
    for pair in pairs:
        before, after = (parts[numbers[n]].read(files, int(indices[n])) for n in (pair, pair + 1))
        noise = packing_error(parts[0], np.stack([before, after]))
        if (after < -noise).any():
            return 0, 0, 0
        changing += bool((np.abs(after - before) > noise).any())
        falling += bool((after < before - noise).any())
        longest = max(longest, int(ends[pair + 1] - starts[pair]))
    return changing, falling, longest

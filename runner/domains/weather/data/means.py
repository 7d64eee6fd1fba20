"""Puts means in time, and other values with CF time bounds, at the times that they belong to."""

from collections.abc import Callable, Sequence

import numpy as np

from runner.domains.weather.clock import DAY
from runner.domains.weather.data.periods import SHORTEST_MONTH
from runner.domains.weather.data.series import Interval
from runner.domains.weather.data.stored import Parts, StoredVariable


def place_means(variables: Sequence[Parts], sums: Sequence[Parts]) -> None:
    """Changes the times of the parts of `variables`. `sums` are the variables that are summed over a step.

    A mean moves to the middle of its bounds. A stamp within a month already names that month, and stays.
    Beside instants, a mean goes where it meets them.
    """
    parts = [part for each in variables for part in each]
    for part in (*parts, *(part for each in sums for part in each)):
        if _has_bounds(part) and _is_late(part) and (_length(part) >= SHORTEST_MONTH or not part.grid):
            # The instants of a monthly file close its months, so they stay with the means.
            stamps = part.times
            for other in (part, *parts):
                if other.path == part.path and np.array_equal(other.times, stamps):
                    other.times = _middle(part)

    gridded = [each for each in variables if each[0].grid]
    means = [
        part for each in gridded for part in each if _has_bounds(part) and _length(part) < SHORTEST_MONTH
    ]
    if not means:
        return
    if any(not each[0].periods.method or each[0].periods.basis in ("ranges", "lost") for each in gridded):
        # A mean of some hours is known only once they are over, so it must not join an earlier state.
        choices = [_end, _stamp, _middle] if max(map(_length, means)) < DAY else [_stamp, _middle, _end]
    else:
        choices = [_middle] if any(map(_is_late, means)) else [_middle, _stamp]
    place = next((place for place in choices if _share_a_time(gridded, means, place)), choices[0])
    for part in means:
        part.times = place(part)


def interval_of(parts: Parts, is_monthly: bool) -> Interval | None:
    """Returns the usual period of a variable around its times, or None if its files give no bounds."""
    if not all(map(_has_bounds, parts)):
        return None
    part, length = parts[-1], _length(parts[-1])
    if is_monthly:
        return Interval(part.periods.method, 0, months=1) if SHORTEST_MONTH <= length <= 31 * DAY else None
    return Interval(part.periods.method, length, int(np.median(part.periods.ends - part.times)))


def _share_a_time(
    variables: Sequence[Parts], means: Parts, place: Callable[[StoredVariable], np.ndarray]
) -> bool:
    moved = set(means)
    times = [np.concatenate([place(p) if p in moved else p.times for p in parts]) for parts in variables]
    return bool(np.all([np.isin(times[0], other) for other in times], 0).any())


def _has_bounds(part: StoredVariable) -> bool:
    return part.periods.basis == "bounds"


def _length(part: StoredVariable) -> int:
    return int(np.median(part.periods.ends - part.periods.starts))


def _is_late(part: StoredVariable) -> bool:
    return bool(((part.times >= part.periods.ends) & (part.periods.ends > part.periods.starts)).any())


def _stamp(part: StoredVariable) -> np.ndarray:
    return part.times


def _middle(part: StoredVariable) -> np.ndarray:
    return (part.periods.starts + part.periods.ends) // 2


def _end(part: StoredVariable) -> np.ndarray:
    return part.periods.ends

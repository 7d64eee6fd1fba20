"""Turns the stored values of an accumulated variable into the sum over one lead step."""

from collections.abc import Sequence

import numpy as np

from runner.contracts import InputError
from runner.domains.weather.clock import DAY, HOUR, format_time, mid_month
from runner.domains.weather.data.accumulations import (
    UnknownSumError,
    advice_on_sums,
    is_never_negative,
    packing_error,
)
from runner.domains.weather.data.files import Files
from runner.domains.weather.data.joined import comes_twice, match_levels
from runner.domains.weather.data.periods import UNKNOWN
from runner.domains.weather.data.series import Interval
from runner.domains.weather.data.stored import StoredVariable, mask_outside


def step_interval(
    parts: Sequence[StoredVariable], lead_hours: float, lead_months: int, ahead: int
) -> Interval:
    """Returns the lead step over which a variable is summed.

    The step ends at a time of the series, or `ahead` seconds later, together with the means beside it.
    Without such means, sums of whole days that are stamped within their day keep their stamps.
    """
    periods = parts[-1].periods
    if lead_months:
        return Interval(periods.method, 0, months=lead_months)
    own = (
        int(np.median(periods.ends - parts[-1].times)) if (periods.ends - periods.starts).min() >= DAY else 0
    )
    return Interval(periods.method, round(lead_hours * HOUR), ahead or max(own, 0))


class Summed:
    """One variable as its sum, or its mean, over `interval`, and NaN outside `bounds` if there are any.

    Each stored value is a record with a start and an end. Records that follow each other are added. From one
    that starts too early, an earlier record with the same start is subtracted. `times` are those for which
    that covers the interval exactly.
    """

    def __init__(
        self,
        listed: str,
        parts: Sequence[StoredVariable],
        levels: Sequence[float | None],
        bounds: Sequence[float],
        interval: Interval,
    ) -> None:
        self._listed, self.levels, self._bounds, self.interval = listed, levels, bounds, interval
        self._parts = [part for part in parts if match_levels(part, levels)[0]]
        self._calendar, self._places = str(parts[0].calendar), [match_levels(p, levels) for p in self._parts]
        self.has_level = [any(row in rows for rows, _ in self._places) for row in range(len(levels))]
        columns = [
            (
                p.periods.starts,
                p.periods.ends,
                p.periods.origins,
                p.is_chosen,
                [n] * len(p.times),
                range(len(p.times)),
            )
            for n, p in enumerate(self._parts)
        ]
        table = np.concatenate([np.array(each, np.int64) for each in columns], 1)
        table = table[:, table[1] > table[0]]
        table = table[:, np.lexsort(table[1:3])]
        self._starts, self._ends, origins, is_chosen, self._numbers, self._indices = table
        chosen = np.flatnonzero(is_chosen)
        if not chosen.size:
            raise UnknownSumError(
                f"{parts[0]} is accumulated, but all its periods are empty. {advice_on_sums(listed)}"
            )
        self._chosen = chosen[self._ends[chosen].argsort(kind="stable")]
        self._chosen_ends = ends = self._ends[self._chosen]
        if (repeated := np.flatnonzero(np.diff(ends) == 0)).size:
            first, second = (self._parts[self._numbers[r]] for r in self._chosen[repeated[0] :][:2])
            raise comes_twice(ends[repeated[0]], first, second)
        # One rising number for each record, made of its forecast and its end, lets both be searched at once.
        self._every_end = np.unique(self._ends)
        self._runs = np.unique(origins, return_inverse=True)[1] * len(self._every_end)
        self._keys = self._runs + self._every_end.searchsorted(self._ends)
        self._stamps = (
            np.unique(mid_month(ends - 1, self._calendar)) if interval.months else ends - interval.ahead
        )
        self.times = self._stamps[self._terms(self._stamps)[2]]

    def require(self, count: int) -> None:
        """Refuses files that do not give the sums of `count` steps in a row."""
        earlier = np.arange(count)[:, None]
        if self.interval.months:
            needed = mid_month(self._stamps[None], self._calendar, -earlier * self.interval.months)
        else:
            needed = self._stamps - earlier * self.interval.seconds
        if (is_known := np.isin(needed, self.times)).all(0).any():
            return
        period = self._describe(*self.interval.around(needed[~is_known[:, -1], -1][0], self._calendar))
        last = self._chosen[-1]
        raise UnknownSumError(
            f"{self._parts[self._numbers[last]]} is accumulated, and its last value covers "
            f"{self._describe(self._starts[last], self._ends[last])}. The files do not give the "
            f"{self.interval.method} over {period}, which a sample needs. Add the missing times, or choose a "
            f"data.lead_hours that the periods add up to. {advice_on_sums(self._listed)}"
        )

    def read(self, files: Files, time: int) -> np.ndarray:
        """Returns the values at one time, (levels, H, W). It raises `KeyError` if they cannot be made."""
        added, (taken,), (is_covered,) = self._terms(np.array([time]))
        if not is_covered:
            raise KeyError(time)
        records = [self._record(files, record) for (record,) in added]
        total = np.sum(records, 0, np.float64)
        if taken >= 0:
            before = self._record(files, taken)
            total -= before
            if is_never_negative(self._parts[0]):
                self._refuse_reset(before, records[-1], taken)
                total = np.maximum(total, 0)  # Packing rounds each total in its own way.
        if self.interval.method == "mean":
            start, end = self.interval.around(np.array(time), self._calendar)
            total /= end - start
        values = total.astype(records[0].dtype)
        mask_outside(values, self._bounds)
        return values

    def _record(self, files: Files, record: int) -> np.ndarray:
        """Returns one record as a sum, (levels, H, W)."""
        rows, levels = self._places[self._numbers[record]]
        read = self._parts[self._numbers[record]].read(files, int(self._indices[record]), levels)
        values = np.full((len(self.levels), *read.shape[1:]), np.nan, read.dtype)
        values[rows] = read
        seconds = int(self._ends[record] - self._starts[record])
        return values * seconds if self.interval.method == "mean" else values

    def _refuse_reset(self, before: np.ndarray, after: np.ndarray, record: int) -> None:
        """Refuses a running total that falls, unless GRIB's step ranges vouch for it."""
        part = self._parts[self._numbers[record]]
        if part.periods.basis != "ranges" and (after < before - 10 * packing_error(part.units, before)).any():
            raise InputError(
                f"{part} is taken for a running total, but it falls after "
                f"{format_time(self._ends[record], self._calendar)}. {advice_on_sums(self._listed)}"
            )

    def _terms(self, times: np.ndarray) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
        """Returns the records to add, the record to subtract, and whether they cover the interval.

        Each array has an entry for each of `times`, and -1 stands for no record.
        """
        first, last = self.interval.around(times, self._calendar)
        added, taken, is_covered = [], np.full(len(times), -1), np.zeros(len(times), bool)
        record = self._ending_at(last)
        while (is_open := record >= 0).any():
            added.append(record)
            start = self._starts[record]
            earlier = self._in_same_forecast(record, np.maximum(start, first))
            is_cut = is_open & (start < first) & (earlier >= 0) & (self._starts[earlier] == start)
            taken[is_cut] = earlier[is_cut]
            is_covered |= is_cut | (is_open & (start == first))
            record = np.where(
                is_open & (start > first), np.where(earlier >= 0, earlier, self._ending_at(start)), -1
            )
        return added, taken, is_covered

    def _ending_at(self, times: np.ndarray) -> np.ndarray:
        places = _places_in(self._chosen_ends, times)
        return np.where(places >= 0, self._chosen[places], -1)

    def _in_same_forecast(self, records: np.ndarray, ends: np.ndarray) -> np.ndarray:
        places = _places_in(self._every_end, ends)
        return np.where(places >= 0, _places_in(self._keys, self._runs[records] + places), -1)

    def _describe(self, start: np.ndarray, end: np.ndarray) -> str:
        period = "the whole run" if start == UNKNOWN else f"the {(end - start) / HOUR:g} h"
        return f"{period} up to {format_time(end, self._calendar)}"


def _places_in(rising: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Returns the index of each wanted number in `rising`, or -1."""
    places = rising.searchsorted(wanted).clip(max=len(rising) - 1)
    return np.where(rising[places] == wanted, places, -1)

"""Cuts a series into splits and samples, by time stamp: a gap drops samples and never shifts them."""

import logging
import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from runner.contracts import OptionError, Quantity, Source, fingerprint
from runner.domains.weather.clock import DAY, HOUR, format_time, mid_month, parse_span
from runner.domains.weather.data.series import Series
from runner.domains.weather.form import Form

log = logging.getLogger(__name__)


class Sample(NamedTuple):
    """The states of a series at N times."""

    times: np.ndarray
    """The times in seconds, (N,)."""
    states: Sequence[np.ndarray]
    """An (F, H, W) array for each time. They are not copied, and may belong to a cache."""


class States(Source):
    """A source with one sample for each time of a split. Statistics are measured on it."""

    def __init__(self, series: Series, times: np.ndarray) -> None:
        self.series, self.times = series, times

    def __len__(self) -> int:
        return len(self.times)

    def read(self, ids: Sequence[int]) -> list[Sample]:
        return [Sample(self.times[[i]], [self.series.state(self.times[i])]) for i in ids]

    def sizes(self) -> np.ndarray:
        return np.full(len(self), math.prod(self.series.grid.shape))

    def fingerprint(self) -> str:
        return self._digest

    @cached_property
    def _digest(self) -> str:
        return self.series.fingerprint(self.times)


class Forecasts(Source):
    """The samples whose history and `steps` targets all lie in one split.

    With `start_hours`, it keeps only the samples whose latest input is at one of these hours. With a
    `driver`, which gives the boundary, it keeps only those whose targets lie at the driver's times.
    """

    def __init__(
        self,
        states: States,
        form: Form,
        steps: int,
        start_hours: Sequence[int] | None = None,
        driver: Series | None = None,
    ) -> None:
        self.states, self.series, self.steps = states, states.series, steps
        self._form, self._start_hours, self._driver = form, start_hours, driver
        times = states.times
        around = self._around(times)
        is_chosen = np.isin(around, times).all(1)
        if start_hours is not None:
            is_chosen &= np.isin(times % (24 * HOUR) / HOUR, start_hours)
        if driver:
            is_chosen &= np.isin(around[:, form.history :], driver.times).all(1)
        self.times = times[is_chosen]
        """The time of each sample's latest input."""

    def _around(self, times: np.ndarray) -> np.ndarray:
        return self._form.times_around(times, self.steps, self.series.calendar)

    def __len__(self) -> int:
        return len(self.times)

    def read(self, ids: Sequence[int]) -> list[Sample]:
        times = self._around(self.times[list(ids)])
        states = {time: self.series.state(time) for time in np.unique(times)}
        return [Sample(row, [states[time] for time in row]) for row in times]

    def sizes(self) -> np.ndarray:
        return np.full(len(self), math.prod(self.series.grid.shape))

    def fingerprint(self) -> str:
        offsets = np.arange(1 - self._form.history, self.steps + 1) * round(self._form.lead_hours * HOUR)
        parts = [self.states.fingerprint(), offsets.tolist(), *(self._start_hours or ())]
        if self._driver:
            parts.append(self._driver.fingerprint(np.intersect1d(self.states.times, self._driver.times)))
        return fingerprint(parts)

    def files(self) -> Sequence[Path]:
        return [*self.series.paths, *(self._driver.paths if self._driver else ())]

    def quantities(self, ids: Sequence[int]) -> list[Quantity]:
        """Returns each field's values. Each time counts once, with the last sample whose input reaches it."""
        series, every = self.series, self.states.times
        edges = np.r_[0, every.searchsorted(self.times[1:]), len(every)]
        times = {index: every[edges[index] : edges[index + 1]] for index in ids}
        states = {
            i: series.grid.unpack(np.stack(list(map(series.state, each)), 1)) for i, each in times.items()
        }
        static = series.grid.unpack(series.static()) if 0 in ids and series.static_names else None

        def place(index: int, entry: int) -> str:
            step, cell = divmod(entry, math.prod(series.grid.file_shape))
            return f"{series.describe_cell(cell)} on {format_time(times[index][step], series.calendar)}"

        def quantity(name: str, key: str, values: dict[int, np.ndarray]) -> Quantity:
            stored_as = [series.stored_as.get(key, "")]
            return Quantity(
                name=name, values=values, unit=series.units.get(key, ""), stored_as=stored_as, place=place
            )

        found = [
            quantity(series.variables.fields[row], key, {index: each[row] for index, each in states.items()})
            for key, span in series.variables.spans.items()
            for row in range(span.start, span.stop)
        ]
        for row, key in enumerate(f"static_{name}" for name in series.static_names):
            values = dict.fromkeys(ids, np.empty(0))
            if static is not None:
                values[0] = static[row]
            found.append(quantity(key, key, values))
        return found

    def describe(self) -> str:
        first, last = (format_time(time, self.series.calendar) for time in self.times[[0, -1]])
        content = f"{len(self.series.variables.fields)} field(s) on {self.series.grid.describe()}"
        if not self.steps:
            return f"the latest states, {content}"
        return f"{len(self)} forecasts from {first} to {last}, {content}"


def within(series: Series, key: str, window: Sequence[str]) -> np.ndarray:
    """Returns a boolean for each time of the series: whether it lies in the window of `data.<key>`.

    Both ends belong to the window, and a date means its whole day or month.
    """
    spans = []
    for text in window:
        try:
            spans.append(parse_span(text, series.calendar))
        except ValueError as error:
            raise OptionError(f"data.{key}", window, f"cannot read '{text}': {error}.") from None
    start, end = spans[0][0], spans[1][1]
    if start > end:
        raise OptionError(
            f"data.{key}", window, f"it ends before it starts. The data has {series.describe_times()}."
        )
    if series.lead_months:
        start, end = mid_month(np.array([start, end]), series.calendar)
    return (start <= series.times) & (series.times <= end)


def check_lead(series: Series, lead_hours: float) -> None:
    """Refuses a lead time that no two times have between them, and warns if few have it."""
    lead, times = round(lead_hours * HOUR), series.times
    advice = f"The data has {series.describe_times()}."
    if len(times) > 1 and 28 * DAY <= np.median(np.diff(times)) <= 31 * DAY:
        advice += " For months, give data.lead_months=1."
    has_next = np.isin(times + lead, times)
    if not lead or not has_next.any():
        raise OptionError(
            "data.lead_hours", lead_hours, f"no two times of the data are that far apart. {advice}"
        )
    if (share := has_next[times + lead <= times[-1]].mean()) < 2 / 3:
        log.warning(
            "Only %.0f%% of the data's times are followed by another time %g h later, so many samples are "
            "lost. %s",
            100 * share,
            lead_hours,
            advice,
        )

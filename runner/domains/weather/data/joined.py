"""Joins the parts that one variable has in several files into one series in time."""

import functools
from collections.abc import Sequence

import numpy as np

from runner.contracts import InputError
from runner.domains.weather.clock import format_time
from runner.domains.weather.data.files import Files
from runner.domains.weather.data.stored import StoredVariable, mask_outside
from runner.domains.weather.grid import Grid


class Joined:
    """One variable at the wanted levels, joined along time, and NaN outside `bounds` if there are any.

    `levels` is (None,) at the surface.
    """

    def __init__(
        self, parts: Sequence[StoredVariable], levels: Sequence[float | None], bounds: Sequence[float]
    ) -> None:
        self._parts, self.levels, self._bounds = parts, levels, bounds
        self._places = [match_levels(part, levels) for part in parts]
        self.has_level = [any(row in rows for rows, _ in self._places) for row in range(len(levels))]
        entries = [
            np.stack([part.times, np.full(len(part.times), number), np.arange(len(part.times))])
            for number, part in enumerate(parts)
            if self._places[number][0] and part.times is not None
        ]
        index = np.concatenate(entries, 1)
        self._times, self._numbers, self._indices = index[:, index[0].argsort(kind="stable")]
        self.times = functools.reduce(
            np.intersect1d, map(self._times_at, np.flatnonzero(self.has_level).tolist())
        )

    def _times_at(self, row: int) -> np.ndarray:
        """Returns the times at which level number `row` is stored, and refuses a time that comes twice."""
        has_row = np.array([row in rows for rows, _ in self._places])[self._numbers]
        times, numbers = self._times[has_row], self._numbers[has_row]
        if (repeated := np.flatnonzero(np.diff(times) == 0)).size:
            place = repeated[0]
            first, second = (self._parts[number] for number in numbers[place : place + 2])
            raise comes_twice(times[place], first, second)
        return times

    def read(self, files: Files, time: int) -> np.ndarray:
        """Returns the values at one time, (levels, H, W). It raises `KeyError` if no part has that time."""
        values = None
        for entry in range(*np.searchsorted(self._times, [time, time + 1])):
            part, (rows, levels) = self._parts[self._numbers[entry]], self._places[self._numbers[entry]]
            read = part.read(files, int(self._indices[entry]), levels)
            if values is None:
                values = np.full((len(self.levels), *read.shape[1:]), np.nan, read.dtype)
            values[rows] = read
        if values is None:
            raise KeyError(time)
        mask_outside(values, self._bounds)
        return values


def comes_twice(time: int, first: StoredVariable, second: StoredVariable) -> InputError:
    """Returns the error for a time that two parts of a variable have, or one part twice."""
    when = format_time(time, str(first.calendar))
    advice = (
        "Keep only one of them. If these are overlapping forecasts, choose one lead time with "
        "+data.select.step=VALUE."
    )
    return InputError(f"The time {when} comes twice: for {first} and in {second.path}. {advice}")


def match_levels(part: StoredVariable, wanted: Sequence[float | None]) -> tuple[list[int], list[int] | None]:
    """Returns the places of the levels that both have: among the wanted ones, and in the file."""
    if wanted[0] is None or part.levels is None:
        return [0], None
    in_file, rows = np.nonzero(np.isclose(part.levels[:, None], np.array(wanted, float), rtol=1e-5))
    return rows.tolist(), in_file.tolist()


class Interpolated:
    """A series of single numbers, such as yearly CO₂: linear in time and the same in every cell."""

    def __init__(self, joined: Joined, files: Files, grid: Grid) -> None:
        values = np.array([joined.read(files, time).item() for time in joined.times])
        is_valid = ~np.isnan(values)
        self._shape, self._times, self._values = (1, *grid.shape), joined.times[is_valid], values[is_valid]
        self._reach = np.diff(joined.times).max(initial=0)

    def read(self, files: Files, time: int) -> np.ndarray:
        """Returns the value at one time, (1, H, W).

        The first and the last valid value hold for one more interval. Beyond that, the variable is missing.
        """
        is_covered = (
            self._times.size and self._times[0] - self._reach <= time <= self._times[-1] + self._reach
        )
        return np.full(self._shape, np.interp(time, self._times, self._values) if is_covered else np.nan)

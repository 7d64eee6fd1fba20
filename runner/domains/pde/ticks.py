"""Reads the coordinates along the axes of a grid, and the times of a trajectory's frames."""

import contextlib
from typing import Any

import numpy as np

from runner.contracts import InputError
from runner.domains.pde import conventions
from runner.domains.pde.arrays import ArrayFile
from runner.domains.pde.layout import ArrayLayout
from runner.domains.pde.variables import ALL

_DEDALUS_TIMES = "scales/sim_time"
_UNITS = {
    1e-9: ("nanosecond", "ns"),
    1e-6: ("microsecond", "us"),
    1e-3: ("millisecond", "ms"),
    60: ("minute", "min"),
    3600: ("hour", "hr", "h"),
    86400: ("day", "d"),
}
_SECONDS = {name + end: seconds for seconds, names in _UNITS.items() for name in names for end in ("", "s")}


class Ticks:
    """The coordinates that a file states along one axis, if any. Each record may have its own."""

    def __init__(self, layout: ArrayLayout, axis: str) -> None:
        self._layout, self._size = layout, layout.sizes.get(axis, 0)
        self._array: Any = None
        self._name = ""
        self.is_shared = True
        """Whether all records have the same coordinates."""
        for name in _candidates(layout, axis) if self._size else ():
            with contextlib.suppress(InputError):  # It may be a date, or any other note.
                shape = (array := layout.file.open(name)).shape
                along = 0 if shape[1:] == (1,) else len(shape) - 1
                # The time axis may have one more coordinate than frames, as in PDEBench.
                if shape and 0 <= shape[along] - self._size <= (1 if axis == "t" else 0):
                    self._name, self._array, self._along = name, array, along
                    has_rows = axis == "t" and along > 0 and shape[0] == layout.sizes.get("n")
                    self.is_shared = not (has_rows and layout.options.own_times)

    def __bool__(self) -> bool:
        return self._array is not None

    def read(self, index: int = 0) -> np.ndarray:
        """Returns the coordinates of record `index`, in their stored type."""
        line: list[int | slice] = [0] * len(self._array.shape)
        line[0] = 0 if self.is_shared else index
        line[self._along] = ALL
        return np.asarray(self._array[tuple(line)])[: self._size]

    def step(self, index: int, frames: slice, tolerance: float | None) -> float | None:
        """Returns the time between these frames of a record, in seconds if the file states a unit.

        It refuses times that are uneven by more than `tolerance`. The result is None if the file gives no
        two different times.
        """
        if not self or not np.ptp(stored := self.read(index)[frames]):
            return None
        times = stored.astype(float)
        steps, rounding = np.diff(times), 2 * np.spacing(abs(stored).max()) if stored.dtype.kind == "f" else 0
        usual = np.median(steps)
        uneven = np.flatnonzero(~(abs(steps - usual) <= (tolerance or 0) * abs(usual) + rounding))
        if tolerance is not None and len(uneven):
            first, second = times[uneven[0] : uneven[0] + 2]
            raise InputError(
                f"{self._layout.path}: its frames are {usual:g} apart, but the time {first:g} is followed by "
                f"{second:g}. A model learns one step. Write frames at even times, or raise "
                "data.time_tolerance to treat them as even."
            )
        step = float(steps.mean()) * _SECONDS.get(_units(self._layout.file, self._name).partition(" ")[0], 1)
        return float(f"{step:.6g}") if np.isfinite(step) else None


def _units(file: ArrayFile, name: str) -> str:
    return str(file.attributes.get(name, {}).get("units", "")).lower()


def _candidates(layout: ArrayLayout, axis: str) -> list[str]:
    """Returns the names of the arrays that may hold the coordinates along an axis. The last to fit wins."""
    file, dimension = layout.file, layout.dimensions().get(axis)
    names = conventions.tick_names(file, axis)
    if axis == "t" and layout.evolves and layout.options.decode_netcdf and _DEDALUS_TIMES in file.names:
        names.append(_DEDALUS_TIMES)
    if dimension is None:
        return names
    # An array named t that lies on the grid is a temperature.
    space = {name for each, name in layout.dimensions().items() if each in layout.points and each != axis}
    names = [name for name in names if axis != "t" or space.isdisjoint(file.dimensions.get(name, ()))]
    along = [name for name in file.names if file.dimensions.get(name) == (dimension,)]
    dates = [name for name in along if axis == "t" and " since " in _units(file, name)]
    return [*dates[:1], *names, *(name for name in along if name.rpartition("/")[2] == dimension)]

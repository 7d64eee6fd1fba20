"""Reads the coordinates along the axes of a grid, and the times of a trajectory's frames."""

import contextlib
from typing import Any

import numpy as np

from runner.contracts import InputError
from runner.domains.pde import conventions
from runner.domains.pde.layout import ArrayLayout
from runner.domains.pde.variables import ALL

_SECONDS = {"millisecond": 1e-3, "minute": 60, "hour": 3600, "day": 86400, "min": 60, "h": 3600, "ms": 1e-3}


class Ticks:
    """The coordinates that a file states along one axis, if any. Each record may have its own."""

    def __init__(self, layout: ArrayLayout, axis: str) -> None:
        self._layout, self._size = layout, layout.sizes.get(axis, 0)
        self._array: Any = None
        self._name, file = "", layout.file
        self.is_shared = True
        """Whether all records have the same coordinates."""
        own = [name for each, name in layout.dimensions().items() if each == axis and name in file.names]
        for name in [*conventions.tick_names(file, axis), *own] if self._size else ():
            with contextlib.suppress(InputError):  # It may be a date, or any other note.
                shape = (array := file.open(name)).shape
                along = 0 if shape[1:] == (1,) else len(shape) - 1
                # The time axis may have one more coordinate than frames, as in PDEBench.
                if shape and 0 <= shape[along] - self._size <= (1 if axis == "t" else 0):
                    self._name, self._array, self._along = name, array, along
                    self.is_shared = axis != "t" or along == 0 or shape[0] != layout.sizes.get("n")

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
        unit = (
            str(self._layout.file.attributes.get(self._name, {}).get("units", "")).lower().partition(" ")[0]
        )
        step = float(steps.mean()) * _SECONDS.get(unit, _SECONDS.get(unit.removesuffix("s"), 1))
        return float(f"{step:.6g}") if np.isfinite(step) else None

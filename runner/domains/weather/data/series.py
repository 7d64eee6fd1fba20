"""A series of states in the model's order, whatever it is read from."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from runner.base.fingerprint import WHOLE_FILE_BYTES
from runner.contracts import beat, fingerprint
from runner.domains.weather.clock import DAY, HOUR, format_time, mid_month
from runner.domains.weather.data.levels import PRESSURE
from runner.domains.weather.form import Variables
from runner.domains.weather.grid import Grid


class Interval(NamedTuple):
    """The period that a variable's value at a time of the series covers."""

    method: str
    """CF's method, such as `sum` or `mean`."""
    seconds: int
    ahead: int = 0
    """The seconds by which the period ends after that time."""
    months: int = 0
    """If set, the period is this many calendar months, up to the end of the time's month."""

    def around(self, times: np.ndarray, calendar: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns the start and the end of the period for each time, in seconds."""
        if self.months:
            start, end = (mid_month(times, calendar, later) - 15 * DAY for later in (1 - self.months, 1))
            return start, end
        return times + self.ahead - self.seconds, times + self.ahead


class Series(ABC):
    """The states of one source over time, with F fields on H×W cells.

    Variables have the model's names, and are sorted, so that their order in a config changes nothing.
    """

    variables: Variables
    static_names: tuple[str, ...]
    labels: dict[str, str]
    """Each variable's name in metrics and forecasts. A static field is keyed `static_<name>`."""
    units: dict[str, str]
    """The units, keyed like `labels`. They are empty where unknown."""
    stored_as: Mapping[str, str] = {}
    """The names in the files, keyed like `labels`."""
    standard_names: Mapping[str, str] = {}
    """The CF standard names that the files give, keyed like `labels`."""
    name_attributes: Mapping[str, Mapping[str, str]] = {}
    """The attributes `long_name` and `standard_name` as the files state them, keyed like `labels`."""
    level_units: str = "hPa"
    """The units of the levels. Only pressures have `hPa`, and model levels have `1`."""
    level_attributes: Mapping[str, str] = PRESSURE
    """The CF attributes of the levels."""
    intervals: Mapping[str, Interval] = {}
    """The periods of the variables that are sums or means in time, keyed like `labels`."""
    accumulations: Mapping[str, str] = {}
    """The rules of `data.accumulations` by which sums are read, also those that only their values showed."""
    replaced: Mapping[str, str] = {}
    """The files' own time units and calendar that an option has replaced, keyed by that option's name."""
    paths: Sequence[Path] = ()
    absent: frozenset[str] = frozenset()
    """Fields at levels that the files do not have for their variable. They are all NaN."""
    grid: Grid
    axis_names: tuple[str, ...] = ("latitude", "longitude")
    """The file's names for the axes of `grid.file_shape`."""
    station_names: np.ndarray | None = None
    times: np.ndarray
    """Increasing int64 seconds in `calendar`."""
    calendar: str
    lead_months: int = 0
    """If set, each time is the 16th of its month."""
    areas: np.ndarray | None = None
    """The cells' areas, (H, W), if the files give them."""

    @abstractmethod
    def state(self, time: int) -> np.ndarray:
        """Returns (F, H, W) in physical units, NaN where missing. It must not be changed in place."""

    def fields(self, time: int, variables: Variables) -> np.ndarray:
        """Returns some fields of a state. They may be known at a time at which the others are not."""
        return self.state(time)[variables.places_in(self.variables)]

    @abstractmethod
    def static(self) -> np.ndarray:
        """Returns the static fields, (S, H, W), in physical units."""

    def fingerprint(self, times: np.ndarray) -> str:
        """Returns a digest of the values at `times`.

        Above 1 GiB, it covers that much of evenly spaced states.
        """
        state_bytes = 4 * len(self.variables.fields) * math.prod(self.grid.shape)
        count = min(len(times), max(2, WHOLE_FILE_BYTES // state_bytes))
        digest = hashlib.sha256(times.tobytes() + self.static().tobytes())
        for time in times[np.linspace(0, len(times) - 1, count).round().astype(int)]:
            digest.update(self.state(time).tobytes())
            beat()
        names = [self.variables.fields, self.static_names]
        return fingerprint([digest.hexdigest(), names, self.grid.digest, self.calendar])

    def describe_cell(self, cell: int) -> str:
        """Names a cell for messages, given its index in the file's own flattened order."""
        grid = self.grid
        if self.station_names is not None:
            return f"station {self.station_names[cell]}"
        row, column = divmod(cell, grid.file_lon.size) if grid.is_regular else (cell, cell)
        return f"{grid.file_lat.flat[row]:g}°N {grid.file_lon.flat[column]:g}°E"

    def describe_times(self) -> str:
        """Returns the number, range and usual step of the times, for messages."""
        first, last = (format_time(time, self.calendar) for time in self.times[[0, -1]])
        if len(self.times) == 1:
            return f"one time, {first}"
        steps, counts = np.unique(np.diff(self.times), return_counts=True)
        pace = f"{'mostly ' if len(steps) > 1 else ''}every {steps[counts.argmax()] / HOUR:g} h"
        return f"{len(self.times)} times from {first} to {last}, {pace}"


class SeriesView(Series):
    """A series that presents another in a different way. It starts with the other's public attributes."""

    def __init__(self, series: Series) -> None:
        vars(self).update({key: value for key, value in vars(series).items() if not key.startswith("_")})
        self._series = series

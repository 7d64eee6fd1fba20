"""Checks the coordinates and units of an xarray or pandas field that is passed to `forecast`.

A mistake would otherwise give a plausible forecast. Fields in another order are refused and not reordered,
because the forecast is a bare array, and the caller expects it in the order of the input.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from runner.base.errors import import_extra
from runner.contracts import InputError
from runner.domains.weather import clock
from runner.domains.weather.data.accumulations import packing_error
from runner.domains.weather.data.axes import attribute, find_time, holds_dates
from runner.domains.weather.data.levels import describe_kind, describe_levels, find_levels, levels_of
from runner.domains.weather.data.names import units_differ
from runner.domains.weather.data.periods import SHORTEST_MONTH, Periods, find_periods
from runner.domains.weather.data.places import find_places
from runner.domains.weather.form import Form
from runner.domains.weather.grid import TOLERANCE_DEGREES, Grid

_FEWEST_WET_CELLS = 12
"""In fewer cells than this, the sums of single steps may all rise by chance."""


class LabelledField:
    """One variable of an xarray Dataset, whose shape is already known to be right.

    `conventions` is `data.conventions` of the model's training.
    """

    def __init__(self, dataset: Any, label: str, conventions: bool = True) -> None:
        self._conventions = conventions
        self._dataset, self._label, self._variable = dataset, label, dataset.variables[label]

    @classmethod
    def of(cls, fields: Mapping[str, Any], label: str, conventions: bool = True) -> Self | None:
        """Returns the field `label` with its coordinates, or None if it is a bare array."""
        if hasattr(fields, "data_vars"):
            return cls(fields, label, conventions)
        field = fields[label]
        if hasattr(field, "iloc"):
            field = field.tz_convert(None) if getattr(field.index, "tz", None) else field
            field = import_extra("xarray", "weather").DataArray(field)
        return cls(field.to_dataset(name=label), label, conventions) if hasattr(field, "coords") else None

    def check_units(self, expected: str) -> None:
        """Refuses other units than the expected ones, if both are known."""
        units = str(self._variable.attrs.get("units", ""))
        if units_differ(units, expected):
            raise InputError(
                f"'{self._label}' is in {units}, but the model takes {expected}. Convert it, and set its "
                "`units`."
            )

    def check_times(self, expected: np.ndarray, calendar: str, form: Form) -> None:
        """Refuses another calendar, or other times than the `expected` seconds."""
        time = find_time(self._dataset, self._label)
        self._check_axis("time", () if time is None else time.dims, 0)
        if (axis := time if time is not None and time.ndim else self._along(0)) is None:
            return
        if not holds_dates(axis):
            raise InputError(
                f"The first axis of '{self._label}' holds no dates. Give it dates, or drop its coordinate."
            )
        seconds, own = clock.to_seconds(axis.values)
        if self._conventions and (periods := self._periods(axis)).basis == "bounds":
            middles = (periods.starts + periods.ends) // 2
            if form.lead_months and (periods.ends - periods.starts).min() >= SHORTEST_MONTH:
                seconds = np.where(seconds < periods.ends, seconds, middles)
            elif np.array_equal(middles, expected):
                seconds = middles
        if own != calendar:
            raise InputError(
                f"'{self._label}' has the {own} calendar, but `time` has the {calendar} calendar. Give the "
                "field's last date as `time`."
            )
        if not np.array_equal(clock.mid_month(seconds, own) if form.lead_months else seconds, expected):
            given, wanted = (
                ", ".join(clock.format_time(t, own) for t in each) for each in (seconds, expected)
            )
            raise InputError(
                f"'{self._label}' has the times {given}, but they must be {wanted}: oldest first, "
                f"{form.describe_lead()} apart, and the last input at `time`."
            )

    def check_sums(self, form: Form, rule: str | None) -> None:
        """Refuses an accumulated field that shows that it holds no sums over one step.

        `rule` is the model's entry in `data.accumulations`. Names and attributes outlive a subtraction, so
        only time bounds and values count as evidence.
        """
        time = find_time(self._dataset, self._label)
        if not self._conventions or rule == "as_stored" or form.lead_months:
            return
        periods = self._periods(time) if time is not None and time.ndim and holds_dates(time) else Periods()
        if periods.method != "sum" and not rule:
            return
        if periods.basis == "bounds":
            # CDO ends the bounds of a day with its last hour.
            hours = (periods.ends - periods.starts) / clock.HOUR
            is_wrong = (np.where(hours == 23, 24, hours) != form.lead_hours).any()
        else:
            values = self._variable.values
            noise, steps = packing_error(attribute(self._variable, "units"), values), np.diff(values, axis=0)
            is_growing = (steps > noise).any() and not (steps < -noise).any()
            is_wrong = is_growing and (values[0] > noise).sum() >= _FEWEST_WET_CELLS
        if is_wrong:
            raise InputError(
                f"'{self._label}' seems to be summed over another period, but the model takes the sum over "
                f"each step of {form.describe_lead()}. Compute that, or use `predict` on the files. If the "
                "values are right, give them as a bare array."
            )

    def check_levels(self, expected: Sequence[float], units: str) -> None:
        """Refuses another kind of levels than those in `units`, other levels, or another order."""
        # The last axis is left out, because the stations on it may have heights.
        levels = find_levels(self._dataset, self._label, self._variable.dims[-1:], self._conventions, False)
        if levels is None or not levels.dims:
            if (axis := self._along(1)) is None:
                return
            if axis.dtype.kind not in "iuf":
                raise InputError(
                    f"The levels of '{self._label}' are not numbers. Give it numbers, or drop that "
                    "coordinate."
                )
            levels = levels_of(axis, self._conventions, is_usual=units == "hPa")
        self._check_axis("level", levels.dims, 1)
        if (own := levels.attributes["units"]) != units:
            raise InputError(
                f"'{self._label}' lies on {describe_kind(own)}, but the model takes {describe_kind(units)}. "
                "Interpolate it, or set the `units` of its levels."
            )
        if not np.allclose(levels.values, expected, rtol=1e-5):
            given, wanted = describe_levels(levels.values, units), describe_levels(expected, "1")
            order = "by rising pressure" if units == "hPa" else "in rising order"
            raise InputError(
                f"'{self._label}' has the levels {given}, but the model takes {wanted}, {order}."
            )

    def check_stations(self, expected: Sequence[str]) -> None:
        """Refuses other station names than the expected ones, or another order."""
        if not expected or (axis := self._along(-1)) is None:
            return
        for given, wanted in zip(axis.values.astype(str).tolist(), expected, strict=True):
            if given != wanted:
                raise InputError(
                    f"'{self._label}' has the station '{given}' where the model has '{wanted}'. Select "
                    "model.station_names(), in that order."
                )

    def check_places(self, grid: Grid) -> None:
        """Refuses latitudes or longitudes that are not those of `grid`, in its file's order."""
        dims = self._variable.dims[-len(grid.file_shape) :]
        lat = grid.file_lat[:, None] if grid.is_regular else grid.file_lat
        found = find_places(self._dataset, self._label, self._conventions)
        for axis, word, place, expected in (
            (found[0], "latitude", -2, lat),
            (found[1], "longitude", -1, grid.file_lon),
        ):
            axis = axis if axis is not None and axis.ndim else None
            if axis is None and grid.is_regular:
                axis = self._along(place)
            if axis is None:
                continue
            # Axes of length 1 for the others, so that a coordinate on the wrong axis differs too.
            values = axis.set_dims(self._variable.dims).values
            is_misplaced = not set(axis.dims) & set(dims)
            if is_misplaced or (np.abs((values - expected + 180) % 360 - 180) > TOLERANCE_DEGREES).any():
                raise InputError(
                    f"The {word} of '{self._label}' is not the model's, which runs from {expected.flat[0]:g} "
                    f"to {expected.flat[-1]:g}. Reorder or transpose the field, or give lat= and lon=."
                )

    def _periods(self, time: Any) -> Periods:
        return find_periods(self._dataset, self._label, time, {})

    def _check_axis(self, kind: str, dims: tuple[str, ...], place: int) -> None:
        """Refuses a coordinate on the axes `dims` unless it is a scalar, or lies on axis `place`."""
        if dims and dims[0] != self._variable.dims[place]:
            raise InputError(
                f"'{self._label}' has its {kind} along '{dims[0]}', which must be axis {place} of "
                f"{self._variable.dims}. Transpose it."
            )

    def _along(self, place: int) -> Any:
        return self._dataset.variables.get(self._variable.dims[place])

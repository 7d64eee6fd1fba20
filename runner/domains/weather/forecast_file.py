"""Writes forecasts as CF NetCDF on the input's coordinates, one step at a time."""

import re
from typing import Any

import numpy as np
from torch import Tensor

from runner.contracts import InputError
from runner.domains.weather.clock import HOUR, UNITS
from runner.domains.weather.data.names import SYNONYMS
from runner.domains.weather.data.series import Interval, Series
from runner.domains.weather.form import Form


class ForecastFile:
    """Fills an open NetCDF dataset with forecasts.

    Variables have the axes (time, lead_time, [member,] [level,] latitude, longitude), where `time` is the
    start. `for_weatherbench` gives axes and variables the names of WeatherBench 2. Sums and means in time
    state their period with `cell_methods`, and with bounds on `lead_time` and `valid_time`.
    """

    def __init__(self, dataset: Any, series: Series, form: Form, for_weatherbench: bool) -> None:
        self._dataset, self._series, self._form, self._axes = dataset, series, form, series.axis_names
        self._lead, self._member, self._labels = "lead_time", "member", series.labels
        if for_weatherbench:
            self._lead, self._member = "prediction_timedelta", "number"
            self._axes = ("latitude", "longitude") if series.grid.is_regular else self._axes
            for group in ("surf", "atmos"):
                self._labels = self._labels | {
                    name: max(SYNONYMS[group][name], key=len)
                    for name in getattr(form.outputs, group)
                    if name in SYNONYMS[group]
                }
        self._variables: dict[str, Any] = {}

    def define(self, times: np.ndarray, steps: int, num_members: int) -> None:
        """Creates the axes and the variables, for forecasts that start at `times`."""
        series, form = self._series, self._form
        self._dataset.setncatts({"Conventions": "CF-1.8", "source": "runner"})
        leads = np.arange(1, steps + 1) * form.lead_hours
        clock = {"units": UNITS, "calendar": series.calendar}
        valid = form.times_around(times, steps, series.calendar)[:, form.history :]
        leading = ["time", self._lead]
        self._add("time", ("time",), times.astype(float), standard_name="forecast_reference_time", **clock)
        # xarray decodes a span only with this attribute.
        as_span = {"standard_name": "forecast_period", "units": "hours", "dtype": "timedelta64[ns]"}
        self._add(self._lead, (self._lead,), leads, **as_span)
        self._add("valid_time", tuple(leading), valid.astype(float), standard_name="time", **clock)
        methods = self._add_intervals(leads, valid)
        if num_members > 1:
            members = np.arange(num_members, dtype=np.int32)
            self._add(self._member, (self._member,), members, standard_name="realization")
            leading.append(self._member)
        if form.outputs.atmos:
            levels = np.array(form.outputs.levels)
            self._add("level", ("level",), levels, **{**series.level_attributes, "axis": "Z"})
        coordinates = " ".join(["valid_time", *self._add_places()])
        for name in form.outputs.spans:
            label = re.sub(r"^\W|[/\x00-\x1f]|\s$", "_", self._labels[name])
            if label in self._dataset.variables:
                raise InputError(
                    f"The variable '{label}' cannot be written, because an axis or another variable of the "
                    "forecast file has that name. Rename it in your files."
                )
            dims = [*leading, "level", *self._axes] if name in form.outputs.atmos else [*leading, *self._axes]
            chunks = [1] * (len(dims) - len(self._axes)) + list(series.grid.file_shape)
            variable = self._dataset.createVariable(label, "f4", dims, fill_value=np.nan, chunksizes=chunks)
            variable.setncatts({"coordinates": coordinates} | methods.get(name, {}))
            variable.setncatts(series.name_attributes.get(name, {}))
            if series.units[name]:
                variable.setncattr("units", series.units[name])
            self._variables[name] = variable

    def write(self, start: int, step: int, members: Tensor) -> None:
        """Writes one step, (B, E, F, H, W) in the model's order, for the starts from number `start` on."""
        values = self._series.grid.unpack(members.cpu().numpy())
        for name, span in self._form.outputs.spans.items():
            variable = self._variables[name]
            variable[start : start + len(values), step] = values[:, :, span].reshape(-1, *variable.shape[2:])

    def _add_intervals(self, leads: np.ndarray, valid: np.ndarray) -> dict[str, dict[str, str]]:
        """Adds the bounds of the `leads` (steps,) in hours and of the `valid` times (starts, steps).

        Returns each variable's attributes. A time has one pair of bounds, so they are those of the sums if
        there are any, and a variable with another period states it in words.
        """
        names = self._form.outputs.spans
        intervals = {name: each for name, each in self._series.intervals.items() if name in names}
        if not intervals:
            return {}
        shared = max(intervals.values(), key=lambda interval: interval.method == "sum")
        bounds = np.stack(shared.around(valid, self._series.calendar), -1)
        lead_bounds = leads[:, None] + (bounds - valid[..., None]).mean(0) / HOUR
        for name, values in (("valid_time", bounds.astype(float)), (self._lead, lead_bounds)):
            self._add(f"{name}_bounds", (*self._dataset[name].dimensions, "bounds"), values)
            self._dataset[name].setncattr("bounds", f"{name}_bounds")

        def attributes(interval: Interval) -> dict[str, str]:
            if interval._replace(method=shared.method) == shared:
                return {"cell_methods": f"{self._lead}: {interval.method}"}
            start, end = (f"{s / HOUR:+g} h" for s in (interval.ahead - interval.seconds, interval.ahead))
            period = "over the month" if interval.months else f"from {start} to {end}"
            return {"comment": f"The {interval.method} {period} of valid_time."}

        return {name: attributes(interval) for name, interval in intervals.items()}

    def _add_places(self) -> list[str]:
        """Adds the latitudes and longitudes, and returns the names of those that are not axes."""
        grid, dims = self._series.grid, self._axes
        names = dims if grid.is_regular else ("latitude", "longitude")
        lat_dims, lon_dims = (dims[:1], dims[1:]) if grid.is_regular else (dims, dims)
        self._add(names[0], lat_dims, grid.file_lat, standard_name="latitude", units="degrees_north")
        self._add(names[1], lon_dims, grid.file_lon, standard_name="longitude", units="degrees_east")
        if self._series.station_names is not None:
            self._dataset.createVariable(dims[0], str, dims)[:] = self._series.station_names.astype(object)
        return [] if grid.is_regular else list(names)

    def _add(self, name: str, dims: tuple[str, ...], values: np.ndarray, **attributes: str) -> None:
        for dim, length in zip(dims, values.shape, strict=True):
            if dim not in self._dataset.dimensions:
                self._dataset.createDimension(dim, length)
        variable = self._dataset.createVariable(name, values.dtype, dims)
        variable.setncatts(attributes)
        variable[:] = values

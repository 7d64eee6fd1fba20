"""Defines the argument of a forecast model, and builds it from the arrays that a user gives `forecast`."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from runner.contracts import InputError
from runner.domains.weather import clock
from runner.domains.weather.directions import to_components
from runner.domains.weather.form import Form, Variables
from runner.domains.weather.grid import Grid
from runner.domains.weather.model.labelled import LabelledField
from runner.domains.weather.model.noise import WhiteNoise
from runner.domains.weather.model.normaliser import Normaliser


class Inputs(NamedTuple):
    """The argument of a forecast model: B samples of one source."""

    source: str
    form: Form
    history: Tensor
    """The input states, (B, T, F, H, W), in physical units, oldest first and NaN where missing."""
    static: Tensor
    """The static fields, (S, H, W), in physical units."""
    hours: Tensor
    """The times of the history and then of the forecasts, (B, T + steps), from `clock.model_hours`."""
    rows: Tensor
    """Each member's number, (E,). For a fixed member, that is its row of the ensemble table."""
    forcing: Tensor | None = None
    """The form's forcings at the time of each forecast but the last, (B, steps − 1, F, H, W)."""
    noise: Tensor | WhiteNoise | None = None
    """For members from noise, the white noise of each step, (steps, B, E, values)."""
    boundary: Tensor | None = None
    """The form's driven fields at the time of each forecast, (B, steps, F, H, W), and NaN inside the ring."""


def check_roll_out(form: Form, steps: int) -> None:
    """Refuses a forecast of several steps if an input is neither predicted nor a forcing."""
    unpredicted = [
        field for field in form.inputs.fields if field not in form.outputs.fields + form.forcings.fields
    ]
    if steps > 1 and unpredicted:
        raise InputError(
            f"A forecast of {steps} steps feeds its output back as input, but the input "
            f"{', '.join(unpredicted)} is not predicted. Forecast one step, or change data.output_levels."
        )


def inputs_from_arrays(
    normaliser: Normaliser,
    source: str,
    fields: Mapping[str, Any],
    time: Any,
    steps: int,
    lat: Any,
    lon: Any,
    boundary: Mapping[str, Any] | None,
) -> tuple[Inputs, int]:
    """Returns a batch of one sample and its start in seconds, from the arguments of `forecast`."""
    form = normaliser.form
    _check_arguments(form, steps, lat, lon, boundary)
    if lat is not None:
        form = dataclasses.replace(form, grid=form.grid.with_coordinates(lat, lon))
    seconds, calendar = _times_around(time, form, steps)
    reader, given = _ArrayReader(normaliser, form, calendar), form.with_angles
    lengths = dict.fromkeys(given.inputs.spans, form.history)
    lengths |= dict.fromkeys(given.forcings.spans, form.history + steps - 1)
    series = {name: reader.series(fields, name, given.inputs, seconds[:n]) for name, n in lengths.items()}
    like = normaliser[form.fields[0]].scale

    def stacked(parts: list[np.ndarray], variables: Variables) -> Tensor:
        values = to_components(np.concatenate(parts, 1), variables, dict(form.directions))
        return torch.from_numpy(values[None]).to(like)

    history = stacked([values[: form.history] for values in series.values()], given.inputs)
    static = np.reshape([reader.read(fields, name) for name in form.static_fields], (-1, *form.grid.shape))
    hours = torch.from_numpy(clock.model_hours(seconds, calendar)[None]).to(like.device)
    inputs = Inputs(source, form, history, torch.from_numpy(static).to(like), hours, torch.arange(1))
    if steps > 1 and form.forcings.fields:
        later = [series[name][form.history :] for name in given.forcings.spans]
        inputs = inputs._replace(forcing=stacked(later, given.forcings))
    if boundary is not None:
        times = seconds[form.history :]
        rings = [reader.series(boundary, name, given.driven, times) for name in given.driven.spans]
        rings = [np.where(form.ring, ring, np.nan) for ring in rings]
        if np.isnan(np.concatenate(rings, 1)).all((1, 2, 3)).any():
            raise InputError(
                "boundary= has no value on the ring at one of its times. Give its values for each of the "
                "`steps` times to come."
            )
        inputs = inputs._replace(boundary=stacked(rings, given.driven))
    return inputs, int(seconds[form.history - 1])


def _check_arguments(form: Form, steps: int, lat: Any, lon: Any, boundary: Any) -> None:
    if steps < 1:
        raise InputError(f"steps={steps}: must be at least 1.")
    check_roll_out(form, steps)
    if (lat is None) != (lon is None):
        raise InputError("Give both lat and lon, or neither.")
    if form.boundary_cells and boundary is None:
        raise InputError("The model has a boundary. Give boundary=, with the fields at the times to come.")
    if boundary is not None and not form.boundary_cells:
        raise InputError("The model was trained without data.boundary_cells. Leave out boundary=.")


class _ArrayReader:
    """Checks a user's arrays against what the model takes, and puts their cells in the model's order."""

    def __init__(self, normaliser: Normaliser, form: Form, calendar: str) -> None:
        self._normaliser, self._form, self._calendar = normaliser, form, calendar
        self._stations = _stations_at(form.grid, normaliser)

    def series(
        self, fields: Mapping[str, Any], name: str, variables: Variables, times: np.ndarray
    ) -> np.ndarray:
        """Returns one of `variables` at these times, as (times, levels or 1, H, W)."""
        if name in variables.surf:
            return self.read(fields, name, times)[:, None]
        return self.read(fields, name, times, variables.levels)

    def read(self, fields: Mapping[str, Any], name: str, times: Any = (), levels: Any = ()) -> np.ndarray:
        """Returns ([times,] [levels,] H, W). A field without `times` is a static one."""
        form, labels = self._form, self._normaliser.labels
        label, shape = labels[name], (*filter(None, (len(times), len(levels))), *form.grid.file_shape)
        if not len(times) and label in (labels[other] for other in form.inputs.spans):
            label = name
        if label not in fields or tuple(np.shape(fields[label])) != shape:
            given = {key: tuple(np.shape(values)) for key, values in fields.items()}
            raise InputError(
                f"The forecast needs '{label}' with shape {shape}, but was given these shapes: {given}."
            )
        reading = self._normaliser.reader_options
        if field := LabelledField.of(fields, label, reading.get("conventions", True)):
            field.check_units(self._normaliser.units.get(name, ""))
            if len(times):
                field.check_times(times, self._calendar, form)
                field.check_sums(form, reading.get("accumulations", {}).get(label))
            if levels:
                field.check_levels(levels, form.level_units)
            field.check_stations(self._stations)
            field.check_places(form.grid)
        return form.grid.pack(np.ma.filled(np.ma.asarray(fields[label], np.float64), np.nan))


def _stations_at(grid: Grid, normaliser: Normaliser) -> list[str]:
    """Returns the stations' names in the order of `grid`, if it has the places that the model knows."""
    names, trained = normaliser.station_names, normaliser.form.grid
    if not names or grid.file_shape != trained.file_shape or not grid.is_close(trained):
        return []
    return [names[int(number)] for number in grid.unpack(trained.pack(np.arange(len(names), dtype=float)))]


def _times_around(time: Any, form: Form, steps: int) -> tuple[np.ndarray, str]:
    date = np.array([time if hasattr(time, "calendar") else np.datetime64(time)])
    seconds, calendar = clock.to_seconds(date)
    return form.times_around(seconds[0], steps, calendar), calendar


def split_fields(values: np.ndarray, form: Form, labels: Mapping[str, str]) -> dict[str, np.ndarray]:
    """Splits (steps, E, F, H, W) into (steps, E, [levels,] *file_shape) for each output variable."""
    values = form.grid.unpack(values)
    return {
        labels[name]: values[:, :, span.start if name in form.outputs.surf else span]
        for name, span in form.outputs.spans.items()
    }

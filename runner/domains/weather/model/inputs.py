"""What the model is called with, and how a user's arrays become that."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from runner.contracts import InputError
from runner.domains.weather import clock
from runner.domains.weather.form import Form
from runner.domains.weather.grid import Grid
from runner.domains.weather.model.labelled import LabelledField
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
    """Each member's row of the ensemble table, (E,)."""
    forcing: Tensor | None = None
    """The form's forcings at the time of each forecast but the last, (B, steps − 1, F, H, W)."""


def check_roll_out(form: Form, steps: int) -> None:
    """Refuses a forecast of several steps if an input is neither predicted nor a forcing."""
    unpredicted = [
        field for field in form.inputs.fields if field not in form.outputs.fields + form.forcings.fields
    ]
    if steps > 1 and unpredicted:
        raise InputError(
            f"A forecast of {steps} steps feeds on its own output, but the input {', '.join(unpredicted)} is "
            "not predicted. Forecast one step, or change data.output_levels."
        )


def inputs_from_arrays(
    normaliser: Normaliser,
    source: str,
    fields: Mapping[str, Any],
    time: Any,
    steps: int,
    rows: np.ndarray,
    lat: Any,
    lon: Any,
) -> Inputs:
    """Returns a batch of one sample, from the arguments of `ForecastModel.forecast`."""
    form, labels = normaliser.form, normaliser.labels
    if steps < 1:
        raise InputError(f"steps={steps}: must be at least 1.")
    check_roll_out(form, steps)
    if (lat is None) != (lon is None):
        raise InputError("Give both lat and lon, or neither.")
    if lat is not None:
        form = dataclasses.replace(form, grid=form.grid.with_coordinates(lat, lon))
    grid, variables = form.grid, form.inputs
    seconds, calendar = _times_around(time, form, steps)
    stations = _stations_at(grid, normaliser)

    def read(name: str, *leading: int) -> np.ndarray:
        label, shape = labels[name], (*leading, *grid.file_shape)
        if not leading and label in (labels[other] for other in variables.spans):
            label = name
        if label not in fields or tuple(np.shape(fields[label])) != shape:
            given = {key: tuple(np.shape(values)) for key, values in fields.items()}
            raise InputError(f"The forecast needs '{label}' with shape {shape}, and was given {given}.")
        if field := LabelledField.of(fields, label):
            field.check_units(normaliser.units.get(name, ""))
            if leading:
                field.check_times(seconds[: leading[0]], calendar, form)
            if name in variables.atmos:
                field.check_levels(variables.levels, form.level_units)
            field.check_stations(stations)
            field.check_places(grid)
        return grid.pack(np.ma.filled(np.ma.asarray(fields[label], np.float64), np.nan))

    lengths = dict.fromkeys(variables.spans, form.history)
    lengths |= dict.fromkeys(form.forcings.spans, form.history + steps - 1)
    given = {name: read(name, lengths[name])[:, None] for name in variables.surf}
    given |= {name: read(name, lengths[name], len(variables.levels)) for name in variables.atmos}
    history = [values[: form.history] for values in given.values()]
    forcing = [given[name][form.history :] for name in form.forcings.spans if steps > 1]
    static = np.reshape([read(field) for field in form.static_fields], (-1, *grid.shape))
    like = normaliser[form.fields[0]].scale
    return Inputs(
        source,
        form,
        torch.from_numpy(np.concatenate(history, 1)[None]).to(like),
        torch.from_numpy(static).to(like),
        torch.from_numpy(clock.model_hours(seconds, calendar)[None]).to(like.device),
        torch.from_numpy(rows).to(like.device),
        torch.from_numpy(np.concatenate(forcing, 1)[None]).to(like) if forcing else None,
    )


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

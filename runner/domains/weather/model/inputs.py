"""What the model is called with, and how a user's arrays become that."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from runner.base.errors import InputError
from runner.domains.weather import clock
from runner.domains.weather.data.names import plain_units
from runner.domains.weather.form import Form
from runner.domains.weather.grid import TOLERANCE_DEGREES, Grid
from runner.domains.weather.model.normaliser import Normaliser


class Inputs(NamedTuple):
    source: str
    form: Form
    history: Tensor
    """(B, T, F, H, W) in physical units, oldest first, NaN where missing."""
    static: Tensor
    """(S, H, W) in physical units."""
    hours: Tensor
    """(B, T + steps) float64, by `clock.model_hours`: the times of the history, then of the forecasts."""
    rows: Tensor
    """(E,): each member's row of the ensemble table."""


def check_roll_out(form: Form, steps: int) -> None:
    unpredicted = [field for field in form.inputs.fields if field not in form.outputs.fields]
    if steps > 1 and unpredicted:
        raise InputError(
            f"A forecast of {steps} steps feeds on its own output, but the input {', '.join(unpredicted)} is "
            "not predicted. Forecast one step, or change data.input_only and data.output_levels."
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
    """A batch of one; see `ESFM.forecast`."""
    form, labels = normaliser.form, normaliser.labels
    if steps < 1:
        raise InputError(f"steps={steps}: must be at least 1.")
    check_roll_out(form, steps)
    if (lat is None) != (lon is None):
        raise InputError("Give both lat and lon, or neither.")
    if lat is not None:
        form = dataclasses.replace(form, grid=Grid(lat, lon, form.grid.is_stations))
    grid, variables = form.grid, form.inputs

    def read(name: str, *leading: int) -> np.ndarray:
        label, shape = labels[name], (*leading, *grid.file_shape)
        if not leading and label in (labels[other] for other in variables.spans):
            label = name
        if label not in fields or tuple(np.shape(fields[label])) != shape:
            given = {key: tuple(np.shape(values)) for key, values in fields.items()}
            raise InputError(f"The forecast needs '{label}' with shape {shape}, and was given {given}.")
        _check_units(label, fields[label], normaliser.units.get(name, ""))
        _check_coordinates(label, fields[label], grid, has_levels=len(leading) == 2)
        return grid.pack(np.ma.filled(np.ma.asarray(fields[label], np.float64), np.nan))

    history = [read(name, form.history)[:, None] for name in variables.surf]
    history += [read(name, form.history, len(variables.levels)) for name in variables.atmos]
    static = np.reshape([read(field) for field in form.static_fields], (-1, *grid.shape))
    like = normaliser[form.fields[0]].scale
    return Inputs(
        source,
        form,
        torch.from_numpy(np.concatenate(history, 1)[None]).to(like),
        torch.from_numpy(static).to(like),
        torch.from_numpy(_hours_around(time, form, steps)[None]).to(like.device),
        torch.from_numpy(rows).to(like.device),
    )


def _check_units(label: str, field: Any, expected: str) -> None:
    units = str(getattr(field, "attrs", {}).get("units", ""))
    if units and expected and plain_units(units) != plain_units(expected):
        raise InputError(
            f"'{label}' is in {units}, but the model takes {expected}. Convert it, and set its `units`."
        )


def _check_coordinates(label: str, field: Any, grid: Grid, has_levels: bool) -> None:
    """An xarray field tells its own order, in which a mistake would otherwise give a plausible forecast."""
    dims = getattr(field, "dims", ())
    axes = [np.asarray(field.coords[dim]) if dim in field.coords else None for dim in dims]
    for axis, name in enumerate(dims):
        if (values := axes[axis]) is None:
            continue
        if axis < len(dims) - len(grid.file_shape):
            if np.any(values[1:] <= values[:-1]):
                order = "by rising pressure" if has_levels and axis else "oldest first"
                raise InputError(f"'{label}' must be sorted {order}, along its axis '{name}'.")
        elif grid.is_regular:
            expected = (grid.file_lat, grid.file_lon)[axis - len(dims)]
            if np.abs((values - expected + 180) % 360 - 180).max() > TOLERANCE_DEGREES:
                raise InputError(
                    f"The axis '{name}' of '{label}' is not the model's, which runs from {expected[0]:g} to "
                    f"{expected[-1]:g}. Reorder the field, or give lat= and lon=."
                )


def _hours_around(time: Any, form: Form, steps: int) -> np.ndarray:
    date = np.array([time if hasattr(time, "calendar") else np.datetime64(time)])
    seconds, calendar = clock.to_seconds(date)
    offsets = np.arange(1 - form.history, steps + 1) * round(form.lead_hours * clock.HOUR)
    return clock.model_hours(seconds + offsets, calendar)


def split_fields(values: np.ndarray, form: Form, labels: Mapping[str, str]) -> dict[str, np.ndarray]:
    """(steps, E, F, H, W) as (steps, E, [levels,] *file_shape) for each output variable."""
    values = form.grid.unpack(values)
    return {
        labels[name]: values[:, :, span.start if name in form.outputs.surf else span]
        for name, span in form.outputs.spans.items()
    }

"""Forecasts from a user's files with a trained model."""

import itertools
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import nn

from runner.base.errors import import_extra
from runner.contracts import Batch, Forward, InputError, OptionError
from runner.domains.weather.clock import format_time, model_hours
from runner.domains.weather.data.names import plain_units
from runner.domains.weather.data.stations import AtStations
from runner.domains.weather.forecast_file import ForecastFile
from runner.domains.weather.model.forecasting import ForecastModel
from runner.domains.weather.model.inputs import Inputs, check_roll_out
from runner.domains.weather.model.normaliser import Normaliser

if TYPE_CHECKING:
    from runner.domains.weather.datasets import WeatherData

log = logging.getLogger(__name__)


def adopt_model(model: nn.Module, data: "WeatherData") -> Normaliser:
    """Refuses data that the model was not trained for. Its outputs need not be in the files."""
    if not isinstance(model, ForecastModel):
        raise InputError("The saved model is for another kind of data. Leave out data=.")
    normaliser, series, ours = model.normaliser(""), data.series, data.form
    saved = normaliser.form
    for what, given, trained in (
        ("inputs", ours.inputs.fields + ours.static_fields, saved.inputs.fields + saved.static_fields),
        ("steps", [ours.describe_lead()], [saved.describe_lead()]),
    ):
        if given != trained:
            cure = "Leave the data's keys as they were, or choose levels with data.atmos_levels."
            raise InputError(
                f"data: its {what} are {', '.join(given)}, but the model's {', '.join(trained)}. {cure}"
            )
    for name, units in series.units.items():
        if units and (expected := normaliser.units.get(name)) and plain_units(units) != plain_units(expected):
            raise InputError(
                f"data.path: '{series.labels[name]}' is in {units}, but the model takes {expected}. "
                "Convert it."
            )
    if data.options.bounds and data.options.bounds != {
        normaliser.labels[n]: b for n, b in normaliser.bounds.items()
    }:
        raise OptionError("data.bounds", data.options.bounds, "a saved model keeps its own. Leave this out.")
    if normaliser.is_tied_to_grid and normaliser.station_names and series.station_names is not None:
        data.series = series = AtStations(series, normaliser.station_names, saved.grid)
        data.form = replace(ours, grid=saved.grid)
        data.weigh_cells()
        for split in filter(None, (data.val, data.test)):
            split.series = split.states.series = series
    if data.val is not None and not data.val.steps:
        is_empty = np.array(
            [np.isnan(series.fields(time, saved.inputs)).all((1, 2)) for time in data.val.states.times]
        )
        if empty := ", ".join(itertools.compress(saved.inputs.fields, np.ravel(is_empty.any(0)))):
            log.warning("One of the latest states has no value of %s. The forecast does without it.", empty)
        data.form = replace(data.form, outputs=saved.outputs)
        series.labels, series.units = normaliser.labels | series.labels, normaliser.units | series.units
    normaliser.check(data.form)
    return normaliser


def write_forecasts(
    model: Forward,
    to_device: Callable[[Batch], Batch],
    source: str,
    data: "WeatherData",
    num_members: int,
    steps: int,
    path: Path,
) -> None:
    if data.val is None:
        raise InputError("There is nothing to forecast from. Set data.val_window.")
    series, form, starts = data.series, data.form, data.val.times
    check_roll_out(form, steps)
    static, rows = torch.from_numpy(series.static()), torch.arange(num_members)
    times = form.times_around(starts, steps, series.calendar)
    lacks = [_lacking_forcing(data, own[form.history : -1]) for own in times]
    if all(lacks):
        raise InputError(f"{lacks[0]} Add it to data.path, or forecast fewer steps.")
    if any(lacks):
        log.warning("%d starts are left out. %s", sum(map(bool, lacks)), next(filter(None, lacks)))
        times = times[[not each for each in lacks]]
    with import_extra("netCDF4", "weather").Dataset(path, "w") as dataset:
        file = ForecastFile(dataset, series, form, data.options.forecast_layout == "weatherbench2")
        file.define(times[:, form.history - 1], steps, num_members)
        for number, own in enumerate(times):
            history = np.stack([series.fields(time, form.inputs) for time in own[: form.history]])
            forcing = [
                series.fields(time, form.forcings) for time in own[form.history : -1] if form.forcings.fields
            ]
            hours = torch.from_numpy(model_hours(own[None], series.calendar))
            later = torch.from_numpy(np.stack(forcing)[None]) if forcing else None
            inputs = Inputs(source, form, torch.from_numpy(history[None]), static, hours, rows, later)
            model(to_device(inputs), partial(file.write, number))


def _lacking_forcing(data: "WeatherData", times: np.ndarray) -> str:
    series, forcings = data.series, data.form.forcings
    for time in times if forcings.fields else ():
        values = series.fields(time, forcings)
        for name, span in forcings.spans.items():
            if np.isnan(values[span]).all():
                when = format_time(time, series.calendar)
                return f"The input '{series.labels[name]}' is not predicted, and has no value at {when}."
    return ""

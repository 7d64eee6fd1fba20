"""Forecasts from a user's files with a trained model."""

import itertools
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.base.errors import import_extra
from runner.contracts import Batch, Forward, InputError, OptionError
from runner.domains.weather.clock import format_time, model_hours
from runner.domains.weather.data.names import plain_units
from runner.domains.weather.data.stations import AtStations
from runner.domains.weather.description import WeatherDescription
from runner.domains.weather.forecast_file import ForecastFile
from runner.domains.weather.form import Variables
from runner.domains.weather.model.inputs import Inputs, check_roll_out
from runner.domains.weather.model.noise import WhiteNoise, forecast_seed
from runner.domains.weather.model.normaliser import Normaliser
from runner.domains.weather.options import ESFMOptions

log = logging.getLogger(__name__)


def fit_to_model(data: WeatherDescription, normaliser: Normaliser) -> WeatherDescription:
    """Returns the description of `data` as a trained model sees it, and refuses data that does not fit.

    A model that is tied to its stations gets the reports at those, which changes the splits in place. The
    latest states need not hold the model's outputs.
    """
    saved = normaliser.form
    _check_inputs(data, normaliser)
    _check_times(data, normaliser)
    refuse_other_bounds(data, normaliser.bounds, normaliser.labels)
    if normaliser.is_tied_to_grid and normaliser.station_names and data.series.station_names is not None:
        moved = AtStations(data.series, normaliser.station_names, saved.grid)
        data = replace(data, series=moved, form=replace(data.form, grid=saved.grid))
        for split in filter(None, (data.val, data.test)):
            split.series = split.states.series = moved
    if data.val is not None and not data.val.steps:
        series = data.series
        is_empty = np.array(
            [np.isnan(series.fields(time, saved.inputs)).all((1, 2)) for time in data.val.states.times]
        )
        if empty := ", ".join(itertools.compress(saved.inputs.fields, np.ravel(is_empty.any(0)))):
            log.warning("One of the latest states has no value of %s. The forecast does without it.", empty)
        data = replace(data, form=replace(data.form, outputs=saved.outputs, directions=saved.directions))
        series.labels = normaliser.labels | series.labels
        series.units = normaliser.units | series.units
    normaliser.check(data.form)
    return data


def refuse_other_bounds(
    data: WeatherDescription, bounds: Mapping[str, Any], labels: Mapping[str, str]
) -> None:
    """Refuses `data.bounds` unless they are the `bounds` of the trained model, which has these `labels`."""
    if data.options.bounds and data.options.bounds != {labels[name]: pair for name, pair in bounds.items()}:
        raise OptionError("data.bounds", data.options.bounds, "a saved model keeps its own. Leave this out.")


def _check_inputs(data: WeatherDescription, normaliser: Normaliser) -> None:
    """Refuses other input fields, another lead time or other units than the model was trained with."""
    series, form, saved = data.series, data.form, normaliser.form
    for what, given, trained in (
        ("inputs", form.inputs.fields + form.static_fields, saved.inputs.fields + saved.static_fields),
        ("steps", [form.describe_lead()], [saved.describe_lead()]),
    ):
        if given != trained:
            cure = "Leave the data's keys as they were, or choose levels with data.atmos_levels."
            raise InputError(
                f"data: its {what} are {', '.join(given)}, but the model's {', '.join(trained)}. {cure}"
            )
    for key, own, saved_value in (
        ("boundary_cells", form.boundary_cells, saved.boundary_cells),
        ("computed_forcings", form.computed, saved.computed),
    ):
        if own != saved_value:
            raise OptionError(f"data.{key}", getattr(data.options, key), "a saved model keeps its own.")
    if form.inputs.atmos and form.level_units != saved.level_units:
        raise InputError(
            f"data.path: its levels are in {form.level_units}, but the model's in {saved.level_units}."
        )
    for name, turn in form.directions:
        if (trained_turn := dict(saved.directions).get(name, turn)) != turn:
            units = "degrees" if trained_turn == 360 else "radians"
            raise InputError(
                f"data.path: the model takes '{series.labels[name]}' in {units}, but the file does not have "
                "those units. Convert it, and set its attribute `units`."
            )
    for name, units in series.units.items():
        expected = normaliser.units.get(name)
        if units and expected and plain_units(units) != plain_units(expected):
            raise InputError(
                f"data.path: '{series.labels[name]}' is in {units}, but the model takes {expected}. "
                "Convert it."
            )


def _check_times(data: WeatherDescription, normaliser: Normaliser) -> None:
    """Refuses the model's own correction of times, if these files state others than its training files."""
    for key, own in data.series.replaced.items():
        value = getattr(data.options, key)
        if value == normaliser.reader_options.get(key) and own != normaliser.replaced.get(key):
            problem = f"this corrected the training files, but these files state '{own}'."
            raise OptionError(f"data.{key}", value, f"{problem} Give null to take that, or correct them.")


def write_forecasts(
    model: Forward,
    to_device: Callable[[Batch], Batch],
    source: str,
    data: WeatherDescription,
    options: ESFMOptions,
    seed: int,
    steps: int,
    path: Path,
) -> None:
    """Forecasts `steps` ahead from each validation sample, and writes the forecasts to a NetCDF file.

    A start for which the files lack a forcing or the boundary is left out, with a warning.
    """
    if data.val is None:
        raise InputError("There is nothing to forecast from. Set data.val_window.")
    series, form, count = data.series, data.form, options.num_ensemble
    check_roll_out(form, steps)
    times = form.times_around(data.val.times, steps, series.calendar)
    problems = [next(_missing_inputs(data, window[form.history :]), "") for window in times]
    if all(problems):
        raise InputError(f"{problems[0]}, or forecast fewer steps.")
    if any(problems):
        log.warning("%d starts are left out. %s.", sum(map(bool, problems)), next(filter(None, problems)))
        times = times[[not each for each in problems]]
    static = torch.from_numpy(series.static())

    def stacked(read: Callable[[int], np.ndarray], some: np.ndarray) -> Tensor:
        return torch.from_numpy(np.stack(list(map(read, some)))[None])

    with import_extra("netCDF4", "weather").Dataset(path, "w") as dataset:
        file = ForecastFile(
            dataset, series, form.with_angles, data.options.forecast_layout == "weatherbench2"
        )
        file.define(times[:, form.history - 1], steps, count)
        for number, window in enumerate(times):
            before, after = np.split(window, [form.history])
            history = stacked(partial(series.fields, variables=form.inputs), before)
            hours = torch.from_numpy(model_hours(window[None], series.calendar))
            inputs = Inputs(source, form, history, static, hours, torch.arange(count))
            if form.forcings.fields and steps > 1:
                forcing = stacked(partial(series.fields, variables=form.forcings), after[:-1])
                inputs = inputs._replace(forcing=forcing)
            if data.boundary:
                inputs = inputs._replace(boundary=stacked(data.boundary.at, after))
            if options.has_noise:
                noise = WhiteNoise([forecast_seed(seed, before[-1])], range(count), form.grid)
                inputs = inputs._replace(noise=noise)
            model(to_device(inputs), partial(file.write, number))


def _missing_inputs(data: WeatherDescription, times: np.ndarray) -> Iterator[str]:
    """Yields a message for each forcing or boundary that a forecast for `times` needs, but lacks."""
    series, form = data.series, data.form

    def empty(read: Callable[[int], np.ndarray], variables: Variables, some: np.ndarray) -> Iterator[Any]:
        for time in some if variables.fields else ():
            values = read(time)
            for name, span in variables.spans.items():
                if np.isnan(values[span]).all():
                    yield series.labels[name], format_time(time, series.calendar)

    for label, when in empty(partial(series.fields, variables=form.forcings), form.forcings, times[:-1]):
        yield f"The input '{label}' is not predicted, and has no value at {when}. Add it to data.path"
    if data.boundary:
        for label, when in empty(data.boundary.at, form.driven, times):
            yield f"The boundary of '{label}' has no value at {when}. Give it in data.boundary_path"

"""Checks that data has the fields, units and times that a trained model was trained on."""

import itertools
import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from runner.contracts import InputError, OptionError
from runner.domains.weather.clock import format_time
from runner.domains.weather.data.names import units_differ
from runner.domains.weather.data.stations import AtStations
from runner.domains.weather.description import WeatherDescription
from runner.domains.weather.form import Form
from runner.domains.weather.model.normaliser import Normaliser

log = logging.getLogger(__name__)

_CHECKED_STATES = 4
"""The number of states whose values are compared with the statistics of training."""


def fit_to_model(data: WeatherDescription, normaliser: Normaliser) -> WeatherDescription:
    """Returns the description of `data` as a trained model sees it, and refuses data that does not fit.

    A model that is tied to its stations gets the reports at those, which changes the splits in place. The
    latest states need not hold the model's outputs.
    """
    saved = normaliser.form
    refuse_other_step(data.form, saved)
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
        if not np.isin(data.val.states.times, series.times).all():
            raise InputError(
                f"data.path: a forecast from {format_time(data.val.times[0], series.calendar)} needs "
                f"{data.form.history} states {saved.describe_lead()} apart. The data has "
                f"{series.describe_times()}."
            )
        is_empty = np.array(
            [np.isnan(series.fields(time, saved.inputs)).all((1, 2)) for time in data.val.states.times]
        )
        if empty := ", ".join(itertools.compress(saved.inputs.fields, np.ravel(is_empty.any(0)))):
            log.warning(
                "One of the latest states has no value of %s. The forecast treats that input as missing.",
                empty,
            )
        data = replace(data, form=replace(data.form, outputs=saved.outputs, directions=saved.directions))
        series.labels = normaliser.labels | series.labels
        series.units = normaliser.units | series.units
    normaliser.check(data.form)
    if used := data.val or data.test:
        times = used.states.times[:: math.ceil(len(used.states) / _CHECKED_STATES)]
        normaliser.warn_of_unusual_inputs(data.series.fields(time, saved.inputs) for time in times)
    return data


def refuse_other_step(form: Form, saved: Form) -> None:
    """Refuses another time step than that of the trained model, whose form is `saved`."""
    if form.describe_lead() == saved.describe_lead():
        return
    key = "lead_months" if form.lead_months else "lead_hours"
    problem = f"the model steps {saved.describe_lead()} at a time. Leave this out."
    steps = math.ceil(form.lead_hours / saved.lead_hours)
    if steps > 1:
        problem += (
            f" To forecast {saved.describe_lead(steps)} ahead, give steps={steps} to `predict`, or "
            f"data.val_rollout_steps={steps} to `evaluate`."
        )
    raise OptionError(f"data.{key}", getattr(form, key), problem)


def refuse_other_bounds(
    data: WeatherDescription, bounds: Mapping[str, Any], labels: Mapping[str, str]
) -> None:
    """Refuses `data.bounds` unless they are the `bounds` of the trained model, which has these `labels`."""
    if data.options.bounds and data.options.bounds != {labels[name]: pair for name, pair in bounds.items()}:
        raise OptionError(
            "data.bounds", data.options.bounds, "a saved model keeps its own bounds. Leave this out."
        )


def _check_inputs(data: WeatherDescription, normaliser: Normaliser) -> None:
    """Refuses other input fields or other units than the model was trained with."""
    series, form, saved = data.series, data.form, normaliser.form
    given, trained = (each.inputs.fields + each.static_fields for each in (form, saved))
    if given != trained:
        raise InputError(
            f"data: its inputs are {', '.join(given)}, but the model's are {', '.join(trained)}. Use the "
            "data options that the model was trained with, or choose its levels with data.atmos_levels."
        )
    for key, own, saved_value in (
        ("boundary_cells", form.boundary_cells, saved.boundary_cells),
        ("computed_forcings", form.computed, saved.computed),
    ):
        if own != saved_value:
            raise OptionError(
                f"data.{key}",
                getattr(data.options, key),
                "a saved model keeps its own value of this key. Leave this out.",
            )
    if form.inputs.atmos and form.level_units != saved.level_units:
        raise InputError(
            f"data.path: its levels are in {form.level_units}, but the model's are in {saved.level_units}. "
            "Give files with the model's kind of levels."
        )
    for name, turn in form.directions:
        if (trained_turn := dict(saved.directions).get(name, turn)) != turn:
            units = "degrees" if trained_turn == 360 else "radians"
            raise InputError(
                f"data.path: the model takes '{series.labels[name]}' in {units}, but the file does not have "
                "those units. Convert it, and set its attribute `units`."
            )
    for name, units in series.units.items():
        expected = normaliser.units.get(name, "")
        if units_differ(units, expected):
            raise InputError(
                f"data.path: '{series.labels[name]}' is in {units}, but the model takes {expected}. "
                "Convert it."
            )


def _check_times(data: WeatherDescription, normaliser: Normaliser) -> None:
    """Refuses the model's own correction of times, if these files state others than its training files."""
    for key, own in data.series.replaced.items():
        value = getattr(data.options, key)
        if value == normaliser.reader_options.get(key) and own != normaliser.replaced.get(key):
            problem = (
                "the model was trained with this correction of its files' times, but these files state "
                f"'{own}'."
            )
            raise OptionError(
                f"data.{key}", value, f"{problem} Give null to use what they state, or correct the files."
            )

"""Makes the forecasts of the command `predict`, one start at a time."""

import logging
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from runner.base.errors import import_extra
from runner.contracts import Batch, Forward, InputError
from runner.domains.weather.clock import format_time, model_hours
from runner.domains.weather.description import WeatherDescription
from runner.domains.weather.forecast_file import ForecastFile
from runner.domains.weather.form import Variables
from runner.domains.weather.model.inputs import Inputs, check_roll_out
from runner.domains.weather.model.noise import WhiteNoise, forecast_seed
from runner.domains.weather.options import ESFMOptions

log = logging.getLogger(__name__)

_NAMED_STATIONS = 20
"""A warning names at most this many stations."""

ReadFields = Callable[[int], np.ndarray]
"""Returns some fields, (F, H, W), at a time in seconds."""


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
    # The check of the inputs reads the same times as the forecast, and so does the next start.
    forcing = lru_cache(steps)(partial(series.fields, variables=form.forcings))
    boundary = lru_cache(steps)(data.boundary.at) if data.boundary else None
    times = form.times_around(data.val.times, steps, series.calendar)
    times = _complete_windows(data, times, forcing, boundary)
    _log_starts(data, times[:, form.history - 1], steps)
    # A forcing, such as CO₂, may be known at a station that sent no report.
    reported = (form.driven if form.driven.fields else form.inputs).places_in(form.inputs)
    unreported = np.zeros((len(times), *form.grid.shape), bool) if series.station_names is not None else None
    static = torch.from_numpy(series.static())
    with import_extra("netCDF4", "weather").Dataset(path, "w") as dataset:
        for_weatherbench = data.options.forecast_layout == "weatherbench2"
        file = ForecastFile(dataset, series, form.with_angles, for_weatherbench)
        file.define(times[:, form.history - 1], steps, count)
        for number, window in enumerate(times):
            before, after = np.split(window, [form.history])
            history = _as_batch(partial(series.fields, variables=form.inputs), before)
            if unreported is not None:
                unreported[number] = history[0, :, reported].isnan().flatten(0, 1).all(0).numpy()
            hours = torch.from_numpy(model_hours(window[None], series.calendar))
            inputs = Inputs(source, form, history, static, hours, torch.arange(count))
            if form.forcings.fields and steps > 1:
                inputs = inputs._replace(forcing=_as_batch(forcing, after[:-1]))
            if boundary:
                inputs = inputs._replace(boundary=_as_batch(boundary, after))
            if options.has_noise:
                noise = WhiteNoise([forecast_seed(seed, before[-1])], range(count), form.grid)
                inputs = inputs._replace(noise=noise)
            model(to_device(inputs), partial(file.write, number))
    if unreported is not None:
        _warn_of_stations(data, form.grid.unpack(unreported))


def _log_starts(data: WeatherDescription, starts: np.ndarray, steps: int) -> None:
    first, last = (format_time(time, data.series.calendar).replace("T", " ") for time in starts[[0, -1]])
    when = first if len(starts) == 1 else f"{len(starts)} start times between {first} and {last}"
    leads = " to ".join(f"+{data.form.describe_lead(step)}" for step in sorted({1, steps}))
    log.info("Forecasting from %s UTC, %s.", when, leads)


def _warn_of_stations(data: WeatherDescription, unreported: np.ndarray) -> None:
    """Names the stations that have no input at some start. `unreported` is (starts, stations)."""
    names = np.asarray(data.series.station_names)[unreported.any(0)].tolist()
    if not names:
        return
    more = f" and {len(names) - _NAMED_STATIONS} more" if len(names) > _NAMED_STATIONS else ""
    log.warning(
        "These stations have no report at any input time%s, so the model forecasts them without their own "
        "observations: %s.",
        f" in {unreported.any(1).sum()} of {len(unreported)} forecasts" if len(unreported) > 1 else "",
        ", ".join(names[:_NAMED_STATIONS]) + more,
    )


def _as_batch(read: ReadFields, times: np.ndarray) -> Tensor:
    """Returns the fields at `times` as a batch of one sample, (1, times, F, H, W)."""
    return torch.from_numpy(np.stack(list(map(read, times)))[None])


def _complete_windows(
    data: WeatherDescription, windows: np.ndarray, forcing: ReadFields, boundary: ReadFields | None
) -> np.ndarray:
    """Returns the rows of `windows`, (starts, history + steps), for which the files have all inputs."""
    targets = windows[:, data.form.history :]
    problems = [next(_missing_inputs(data, times, forcing, boundary), "") for times in targets]
    if all(problems):
        raise InputError(f"{problems[0]}, or forecast fewer steps.")
    if any(problems):
        log.warning("%d starts are left out. %s.", sum(map(bool, problems)), next(filter(None, problems)))
    return windows[[not each for each in problems]]


def _missing_inputs(
    data: WeatherDescription, times: np.ndarray, forcing: ReadFields, boundary: ReadFields | None
) -> Iterator[str]:
    """Yields a message for each forcing or boundary that a forecast for `times` needs, but lacks."""
    series, form = data.series, data.form

    def empty(read: ReadFields, variables: Variables, some: np.ndarray) -> Iterator[tuple[str, str]]:
        for time in some if variables.fields else ():
            values = read(time)
            for name, span in variables.spans.items():
                if np.isnan(values[span]).all():
                    yield series.labels[name], format_time(time, series.calendar)

    for label, when in empty(forcing, form.forcings, times[:-1]):
        yield f"The input '{label}' is not predicted, and has no value at {when}. Add it to data.path"
    if boundary:
        for label, when in empty(boundary, form.driven, times):
            yield f"The boundary of '{label}' has no value at {when}. Give it in data.boundary_path"

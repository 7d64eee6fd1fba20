"""Trains one forecast model on any number of weather sources."""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from runner.base.errors import import_extra
from runner.base.recipes import arguments_of
from runner.contracts import (
    Arrays,
    Batch,
    Draw,
    Forward,
    InputError,
    OptionError,
    Progress,
    Recipe,
    Statistics,
    Task,
    derive_key,
)
from runner.domains.weather import fine_tuning
from runner.domains.weather.clock import HOUR, format_time, model_hours
from runner.domains.weather.data import statistics as measured
from runner.domains.weather.data.masking import draw_mask
from runner.domains.weather.forecast_file import ForecastFile
from runner.domains.weather.form import field_name
from runner.domains.weather.loss import ForecastLoss
from runner.domains.weather.model import aurora
from runner.domains.weather.model.forecaster import wrapped
from runner.domains.weather.model.inputs import Inputs, check_roll_out
from runner.domains.weather.model.vocabulary import patch_size_on
from runner.domains.weather.options import ESFMOptions
from runner.domains.weather.scores import OBJECTIVE, finish_scores, sum_scores

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from runner.domains.weather.datasets import WeatherData

MODEL_TARGET = "runner.domains.weather.ESFM"
PRETRAINED_KEYS = ("aurora_file", "aurora_hub")


class ForecastBatch(NamedTuple):
    inputs: Inputs
    target: Tensor
    """(B, steps, F, H, W) in physical units, NaN where missing."""
    num_labels: np.ndarray
    """(B, F): its values that are not missing."""
    area: Tensor
    """Broadcasts to (H, W)."""
    times: np.ndarray
    """(B,) seconds of the latest input."""
    baselines: tuple[Tensor, ...]
    """In validation: persistence and climatology, which broadcast to the target."""


class ForecastTask(Task):
    objective = OBJECTIVE
    num_examples = 1

    def __init__(self, loss: Any, datasets: Mapping[str, "WeatherData"]) -> None:
        if not isinstance(loss, ForecastLoss):
            raise InputError(f"Weather data needs loss=forecast, not {type(loss).__name__}.")
        self._loss, self._datasets = loss, dict(sorted(datasets.items()))
        self._climates: dict[str, measured.Climate] = {}

    def continue_from(self, model: Recipe, origin: Recipe, keep_architecture: bool) -> Recipe:
        for key in PRETRAINED_KEYS:
            if model.get(key):
                raise OptionError(f"model.{key}", model[key], "give either this or init_from.")
        if origin["_target_"] != MODEL_TARGET or not (keep_architecture or model["_target_"] == MODEL_TARGET):
            return super().continue_from(model, origin.get("network", origin), keep_architecture)
        if keep_architecture:
            ensemble = fine_tuning.ensemble_options(_options_of(model), _options_of(origin))
            model = (
                super().continue_from(model, origin, True) | ensemble | {"sources": model.get("sources", {})}
            )
        delta = _options_of(model).grid_deg_delta or fine_tuning.position_delta(_options_of(origin))
        return model | {"grid_deg_delta": delta}

    def adapt_weights(self, weights: dict[str, Tensor], origin: Recipe, model: Any) -> dict[str, Tensor]:
        given = [name for name, data in self._datasets.items() if data.normalisation_file]
        if origin["_target_"] != self._recipe["_target_"]:
            return weights
        if origin["_target_"] == MODEL_TARGET:
            return fine_tuning.adapt(weights, arguments_of(origin), model, given)
        return fine_tuning.adapt_own(weights, origin, model, self._recipe["sources"], given)

    def prepare(self, model: Recipe, statistics: Statistics) -> Recipe:
        self._model = _options_of(model)
        if self._model.sources:
            raise OptionError("model.sources", list(self._model.sources), "the data fills this in. Unset it.")
        self._loss.check_fit(
            [data.form.outputs for data in self._datasets.values()], self._model.num_ensemble
        )
        sources = {}
        for name, data in self._datasets.items():
            slots = measured.choose_slots(data.train.states, data.options, name)
            moments, sums = statistics(measured.requests(data.train.states, slots))
            climate = measured.Climate(data.series, slots, moments, sums, data.normalisation_file)
            self._climates[name] = climate
            has_gaps = map(np.any, climate.unobserved)
            sources[name] = {
                "form": data.form.to_json(),
                "slots": dict(vars(slots)),
                "labels": data.series.labels,
                "units": data.series.units,
                "fields_with_gaps": list(itertools.compress(data.series.variables.fields, has_gaps)),
            }
            if data.series.station_names is not None:
                sources[name]["station_names"] = data.series.station_names.tolist()
        architecture = {key: value for key, value in model.items() if key not in PRETRAINED_KEYS}
        is_own = model["_target_"] != MODEL_TARGET
        self._recipe = wrapped(model, sources) if is_own else architecture | {"sources": sources}
        return self._recipe

    def initialise(self, model: nn.Module) -> None:
        for name, data in self._datasets.items():
            climate, normaliser = self._climates[name], model.normaliser(name)  # type: ignore[operator]
            for field in data.form.fields + data.form.static_fields:
                location, scale, buffers = climate.locations[field], climate.scales[field], normaliser[field]
                buffers.location.fill_(location)
                buffers.scale.fill_(scale)
                if field in data.form.fields:
                    place = data.series.variables.fields.index(field)
                    if hasattr(buffers, "climatology"):
                        buffers.climatology.copy_(torch.from_numpy(climate.means[:, place]))
                    if hasattr(buffers, "unobserved"):
                        buffers.unobserved.copy_(torch.from_numpy(climate.unobserved[place]))

    def load_pretrained(self, model: nn.Module) -> None:
        if file := self._model.aurora_file or (
            self._model.aurora_hub and aurora.download(self._model.aurora_hub)
        ):
            aurora.load_aurora(model, aurora.read_state_dict(Path(file)))

    def collate(self, samples: list[Any], draw: Draw) -> Batch:
        data = self._datasets[draw.source]
        form, series = data.form, data.series
        times, outputs = (
            np.stack([sample.times for sample in samples]),
            form.outputs.places_in(series.variables),
        )
        before, after = (
            [s.parts[span] for s in samples] for span in (np.s_[: form.history], np.s_[form.history :])
        )
        history = _stack(before, form.inputs.places_in(series.variables), draw.dtype)
        target = _stack(after, outputs, draw.dtype)
        masking = data.options.masking
        if draw.training and (masking.spatial or masking.vertical or masking.variable):
            patch_size = patch_size_on(form.grid, self._model)
            for fields, key in zip(history.numpy(), draw.sample_keys, strict=True):
                fields[
                    :,
                    draw_mask(derive_key(key, "mask"), masking, form.inputs, form.grid.shape, patch_size),
                ] = np.nan
        hours = torch.from_numpy(model_hours(times, series.calendar))
        baselines = () if draw.training else self._baselines(draw.source, np.array(before), hours)
        static = torch.from_numpy(series.static()).to(draw.dtype)
        return ForecastBatch(
            Inputs(draw.source, form, history, static, hours, self._rows(draw)),
            target,
            np.count_nonzero(~np.isnan(target.numpy()), (1, 3, 4)),
            torch.from_numpy(form.grid.area_weights()),
            times[:, form.history - 1],
            tuple(torch.from_numpy(values.take(outputs, 2)) for values in baselines),
        )

    def _rows(self, draw: Draw) -> Tensor:
        size = self._model.num_ensemble
        if not draw.training or size == 1:
            return torch.arange(size)
        generator = np.random.default_rng(derive_key(draw.update_key, "members"))
        return torch.from_numpy(np.sort(generator.choice(self._model.ensemble_rows, size, replace=False)))

    def _baselines(self, source: str, history: np.ndarray, hours: Tensor) -> tuple[np.ndarray, ...]:
        """Persistence is each cell's latest input, or else its climatology, so it covers all cells."""
        climate = self._climates[source]
        persistence = climatology = climate.means[climate.slots.of(hours[:, history.shape[1] :]).numpy()]
        for state in history.swapaxes(0, 1):
            persistence = np.where(np.isnan(state[:, None]), persistence, state[:, None])
        return persistence, climatology

    def _by_label(self, source: str, values: Mapping[str, Any]) -> dict[str, Any]:
        return {self._datasets[source].series.labels[name]: value for name, value in values.items()}

    def counts(self, batch: Batch) -> dict[str, float]:
        by_field = batch.num_labels.sum(0)
        spans = batch.inputs.form.outputs.spans
        return self._by_label(
            batch.inputs.source, {name: float(by_field[spans[name]].sum()) for name in spans}
        )

    def loss_weights(self, progress: Progress) -> dict[str, float]:
        outputs = self._datasets[progress.source].form.outputs
        return self._by_label(progress.source, self._loss.variable_weights(outputs))

    def inputs(self, batch: Batch) -> Inputs:
        return batch.inputs

    def loss_from(self, output: Any, batch: Batch) -> dict[str, Tensor]:
        members, location, scale = output
        target, area = (batch.target - location) / scale, batch.area.to(members.dtype)
        sums = self._loss.sums(members.flatten(0, 1), target.flatten(0, 1), area, batch.inputs.form.outputs)
        return self._by_label(batch.inputs.source, sums)

    def residuals(self, model: Forward, batch: Batch) -> list[Tensor]:
        members, location, scale = model(batch.inputs)
        errors = (batch.target - location) / scale - members.mean(2)
        # A boolean index would wait for the device, to learn how many there are.
        counts = batch.num_labels.sum(1).tolist()
        places = torch.nonzero_static(~batch.target.isnan().flatten(), size=sum(counts))[:, 0]
        return list(errors.flatten().index_select(0, places).split(counts))

    def score_sums(self, model: Forward, batch: Batch) -> dict[str, Tensor]:
        persistence, climatology = batch.baselines
        return sum_scores(
            _physical(model, batch), batch.target.double(), persistence, climatology, batch.area
        )

    def scores(self, sums: Arrays, source: str) -> dict[str, float]:
        data = self._datasets[source]
        outputs = data.form.outputs
        names = [field_name(data.series.labels[name], level) for name, level in outputs.members]
        scales = [self._climates[source].scales[field] for field in outputs.fields]
        if not sums["count"].any():
            raise InputError(
                f"data.val_window or test_window holds no value of {', '.join(names)} to score. Move it."
            )
        return finish_scores(sums, names, scales, data.form.lead_hours, self._model.num_ensemble)

    def examples(self, model: Forward, batch: Batch) -> list[Any]:
        forecasts = _physical(model, batch)[:, -1].mean(1).cpu().numpy()
        steps = itertools.repeat(batch.target.shape[1])
        return list(zip(batch.times, steps, batch.target[:, -1].cpu().numpy(), forecasts, strict=False))

    def figures(self, examples: list[Any], source: str) -> "dict[str, Figure]":
        from runner.domains.weather.plots import draw_maps

        series, form = self._datasets[source].series, self._datasets[source].form
        levels, figures = form.outputs.levels, {}
        shown = self._datasets[source].options.plot_levels or levels[len(levels) // 2 :][:1]
        for time, steps, truth, forecast in examples[:1]:
            when = f"{steps * form.lead_hours:g} h after {format_time(time, series.calendar)} UTC"
            for place, (name, level) in enumerate(form.outputs.members):
                if level is None or level in shown:
                    label = field_name(series.labels[name], level)
                    maps = draw_maps(
                        truth[place], forecast[place], form.grid, f"{label}, {when}", series.units[name]
                    )
                    figures["map_" + re.sub(r"[^\w-]", "_", label)] = maps
        return figures

    def write_predictions(
        self, model: Forward, to_device: Callable[[Batch], Batch], source: str, stem: Path, steps: int
    ) -> Path:
        data = self._datasets[source]
        if data.val is None:
            raise InputError("There is nothing to forecast from. Set data.val_window.")
        check_roll_out(data.form, steps)
        series, form, path = data.series, data.form, stem.with_name(f"{stem.name}.nc")
        offsets = np.arange(1 - form.history, steps + 1) * round(form.lead_hours * HOUR)
        places, rows = form.inputs.places_in(series.variables), torch.arange(self._model.num_ensemble)
        static = torch.from_numpy(series.static())
        with import_extra("netCDF4", "weather").Dataset(path, "w") as dataset:
            file = ForecastFile(dataset, series, form)
            file.define(data.val.times, steps, len(rows))
            for number, times in enumerate(data.val.times[:, None] + offsets):
                history = np.stack([series.state(time)[places] for time in times[: form.history]])
                hours = torch.from_numpy(model_hours(times[None], series.calendar))
                inputs = Inputs(source, form, torch.from_numpy(history[None]), static, hours, rows)
                model(to_device(inputs), partial(file.write, number))
        return path


def _stack(samples: Sequence[Sequence[np.ndarray]], places: Sequence[int], dtype: torch.dtype) -> Tensor:
    """(B, T, F, H, W) from each sample's states, in one copy, which a worker makes in shared memory."""
    states = [torch.from_numpy(state) for sample in samples for state in sample]
    fields = default_collate([state[place].to(dtype) for state in states for place in places])
    return fields.unflatten(0, (len(samples), -1, len(places)))


def _options_of(model: Recipe) -> ESFMOptions:
    """To the task, a user's network is like an ESFM of one member whose patches are single cells."""
    return ESFMOptions.parse(arguments_of(model) if model["_target_"] == MODEL_TARGET else {"patch_size": 1})


def _physical(model: Forward, batch: ForecastBatch) -> Tensor:
    """(B, steps, E, F, H, W) in float64."""
    members, location, scale = model(batch.inputs)
    return members.double() * scale.double() + location.double()

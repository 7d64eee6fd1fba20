"""Fits a forecast model to its sources: their forms and statistics, and weights to start from."""

import itertools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from runner.config.recipes import arguments_of
from runner.contracts import (
    InputError,
    OptionError,
    Recipe,
    Statistics,
    Task,
)
from runner.domains.weather import fine_tuning
from runner.domains.weather.clock import Slots
from runner.domains.weather.data import statistics as measured
from runner.domains.weather.data.samples import States
from runner.domains.weather.forecasts import adopt_model
from runner.domains.weather.loss import ForecastLoss, OwnLoss
from runner.domains.weather.model import aurora
from runner.domains.weather.model.forecaster import wrapped
from runner.domains.weather.options import ESFMOptions

if TYPE_CHECKING:
    from runner.domains.weather.datasets import WeatherData

log = logging.getLogger(__name__)

MODEL_TARGET = "runner.domains.weather.ESFM"
PRETRAINED_KEYS = ("aurora_file", "aurora_hub")


class ForecastSetup(Task):
    """The part of the task that comes before the first batch."""

    def __init__(self, loss: Any, datasets: Mapping[str, "WeatherData"]) -> None:
        if not callable(loss) and not isinstance(loss, ForecastLoss):
            raise InputError(f"Weather data needs loss=forecast or a function, not {type(loss).__name__}.")
        self._loss = loss if isinstance(loss, ForecastLoss) else OwnLoss(loss)
        self._datasets = dict(sorted(datasets.items()))
        self._climates: dict[str, measured.Climate] = {}
        self._saved: Mapping[str, Any] | None = None
        self._lacks_climatology = False

    def pin_sizes(self, model: Recipe, saved: Recipe) -> Recipe:
        """Other files may be read in another way, and the model stays the same."""
        self._saved = saved.get("sources", {})
        return model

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
            climate = self._measure(
                name,
                states := data.train.states,
                measured.choose_slots(states, data.options, name),
                statistics,
            )
            has_gaps = map(np.any, climate.unobserved)
            sources[name] = {
                "form": data.form.to_json(),
                "slots": climate.slots.as_json(),
                "labels": data.series.labels,
                "units": data.series.units,
                "fields_with_gaps": list(itertools.compress(data.series.variables.fields, has_gaps)),
            }
            if reading := data.reading() if self._saved is None else self._saved.get(name, {}).get("reading"):
                sources[name]["reading"] = reading
            if bounds := data.bounds():
                sources[name]["bounds"] = bounds
            if data.series.station_names is not None:
                sources[name]["station_names"] = data.series.station_names.tolist()
        architecture = {key: value for key, value in model.items() if key not in PRETRAINED_KEYS}
        is_own = model["_target_"] != MODEL_TARGET
        self._recipe = wrapped(model, sources) if is_own else architecture | {"sources": sources}
        return self._recipe

    def _measure(self, name: str, states: States, slots: Slots, statistics: Statistics) -> measured.Climate:
        data = self._datasets[name]
        moments, sums = statistics(measured.requests(states, slots))
        self._climates[name] = measured.Climate(states, slots, moments, sums, data.normalisation_file)
        return self._climates[name]

    def adopt(self, model: Any, statistics: Statistics | None) -> None:
        ((name, data),) = self._datasets.items()
        normaliser = adopt_model(model, data)
        self._model = getattr(model, "options", _options_of({"_target_": ""}))
        if not statistics:
            return
        if (scored := next((own for own in (data.val, data.test) if own and own.steps), None)) is None:
            raise OptionError(
                "data.val_window", None, "give days to score, which the files hold from the first on."
            )
        climate = self._measure(name, scored.states, Slots(1, 0, 24), statistics)
        climate.scales |= {field: normaliser[field].scale.item() for field in data.form.outputs.fields}
        # One that is fitted to the scored days would know their weather, and not their season.
        self._lacks_climatology = not (model.anomalies or data.climatology_file)
        if model.anomalies:
            tables = [normaliser[field].climatology for field in data.series.variables.fields]
            climate.slots, climate.means = normaliser.slots, torch.stack(tables, 1).double().cpu().numpy()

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
            for name, data in self._datasets.items():
                aurora.use_statistics(model.normaliser(name), bool(data.normalisation_file))  # type: ignore[operator]
            for key in ("anomalies", "residual"):
                if getattr(self._model, key):
                    log.warning(
                        "Aurora was trained without model.%s, so its weights forecast something else.", key
                    )


def _options_of(model: Recipe) -> ESFMOptions:
    """To the task, a user's network is like an ESFM of one member whose patches are single cells."""
    return ESFMOptions.parse(arguments_of(model) if model["_target_"] == MODEL_TARGET else {"patch_size": 1})

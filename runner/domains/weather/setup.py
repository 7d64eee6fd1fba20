"""Fits a forecast model to its sources: their forms and statistics, and the weights to start from."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from runner.config.recipes import arguments_of
from runner.contracts import InputError, OptionError, Recipe, Statistics, Task
from runner.domains.weather import fine_tuning
from runner.domains.weather.clock import ClimatologySlots
from runner.domains.weather.data import seasons
from runner.domains.weather.data import statistics as measured
from runner.domains.weather.data.samples import States
from runner.domains.weather.description import WeatherDescription
from runner.domains.weather.form import Form
from runner.domains.weather.loss import CustomLoss, ForecastLoss
from runner.domains.weather.matching import fit_to_model, refuse_other_bounds, refuse_other_step
from runner.domains.weather.model import aurora
from runner.domains.weather.model.forecaster import wrapped
from runner.domains.weather.model.forecasting import ForecastModel
from runner.domains.weather.options import ESFMOptions

log = logging.getLogger(__name__)

MODEL_TARGET = "runner.domains.weather.ESFM"
PRETRAINED_KEYS = ("aurora_file", "aurora_hub")
_CUSTOM_MODEL_OPTIONS = ESFMOptions(patch_size=1)
"""The task treats a custom network as an ESFM with one member, whose patches are single cells."""


class ForecastSetup(Task):
    """The part of the forecast task that comes before the first batch. `datasets` is keyed by source name."""

    def __init__(self, loss: Any, datasets: Mapping[str, WeatherDescription]) -> None:
        if not callable(loss) and not isinstance(loss, ForecastLoss):
            raise InputError(
                "Weather data needs loss=forecast or a custom loss function, but the loss is a "
                f"{type(loss).__name__}."
            )
        self._loss = loss if isinstance(loss, ForecastLoss) else CustomLoss(loss)
        self._datasets = dict(sorted(datasets.items()))
        self._climates: dict[str, measured.Climate] = {}
        self._saved: Recipe = {}
        self._left_out: dict[str, str] = {}
        """For each source, a regular expression for the metrics that would mislead and are not reported."""

    def pin_sizes(self, model: Recipe, saved: Recipe) -> Recipe:
        """Notes how a trained model was built, so that `prepare` keeps what its data and weights decided."""
        self._saved = saved
        return model

    def continue_from(self, model: Recipe, origin: Recipe, keep_architecture: bool) -> Recipe:
        for key in PRETRAINED_KEYS:
            if model.get(key):
                raise OptionError(f"model.{key}", model[key], "give either this or init_from.")
        if origin["_target_"] != MODEL_TARGET or not (keep_architecture or model["_target_"] == MODEL_TARGET):
            return super().continue_from(model, origin.get("network", origin), keep_architecture)
        if keep_architecture:
            ensemble = fine_tuning.ensemble_options(_options_of(model), _options_of(origin))
            sources = {"sources": model.get("sources", {})}
            model = super().continue_from(model, origin, True) | ensemble | sources
        delta = _options_of(model).grid_deg_delta or fine_tuning.position_delta(_options_of(origin))
        return model | {"grid_deg_delta": delta}

    def adapt_weights(self, weights: dict[str, Tensor], origin: Recipe, model: Any) -> dict[str, Tensor]:
        given = [name for name, data in self._datasets.items() if data.normalisation_file]
        if origin["_target_"] != self._recipe["_target_"]:
            return weights
        if origin["_target_"] == MODEL_TARGET:
            return fine_tuning.adapt(weights, arguments_of(origin), model, given)
        return fine_tuning.adapt_custom(weights, origin, model, self._recipe["sources"], given)

    def prepare(self, model: Recipe, statistics: Statistics) -> Recipe:
        if any(map(model.get, PRETRAINED_KEYS)) and model["_target_"] == MODEL_TARGET:
            model = self._with_options_of_weights(model)
        self._model = _options_of(model)
        if self._model.sources:
            raise OptionError("model.sources", list(self._model.sources), "the data fills this in. Unset it.")
        self._loss.fit([data.form for data in self._datasets.values()], self._model)
        # A command may use only some of a trained model's sources.
        sources = dict(self._saved.get("sources", {}))
        for name, data in self._datasets.items():
            assert data.train is not None
            if name in sources and data.purpose != "training":  # A fork may learn another step.
                refuse_other_step(data.form, Form.from_json(sources[name]["form"]))
            slots = measured.choose_slots(data.train.states, data.options, name)
            entry = _source_entry(data, self._measure(name, data.train.states, slots, statistics))
            entry["parts_of_year"] = seasons.parts_of_year(data.train.states, slots)
            self._check_seasons(name, slots, entry["parts_of_year"])
            sources[name] = _as_saved(entry, sources[name], data) if name in sources else entry
        if model["_target_"] == MODEL_TARGET:
            architecture = {key: value for key, value in model.items() if not key.startswith("aurora_")}
            self._recipe = architecture | {"sources": sources}
        else:
            self._recipe = wrapped(model, sources)
        return self._recipe

    def _with_options_of_weights(self, model: Recipe) -> Recipe:
        """Returns `model` with the options that its Aurora-format weights were trained with."""
        given = _options_of(model)
        if not given.aurora_options:
            return model
        for name, data in self._datasets.items():
            if data.form.level_units != "hPa":
                problem = (
                    f"Aurora's weights are for pressure levels, which {name or 'the data'} does not have."
                )
                raise OptionError(
                    "model.aurora_options",
                    True,
                    f"{problem} Give false to use the weights only as a start for training.",
                )
        if self._saved:  # The file is read at the first start only.
            return model | {key: getattr(_options_of(self._saved), key) for key in aurora.TRAINED_OPTIONS}
        names = aurora.read_state_dict(aurora.find_file(given), names_only=True)
        trained = aurora.trained_options(names, given)
        if changed := [f"model.{k}={value}" for k, value in trained.items() if value != getattr(given, k)]:
            log.info(
                "Aurora's weights were trained with %s, so the model uses that. To keep your options, give "
                "model.aurora_options=false.",
                ", ".join(changed),
            )
        return model | trained

    def _check_seasons(self, name: str, slots: ClimatologySlots, trained: Sequence[int]) -> None:
        """Leaves out the metrics that a climatology would flatter if it lacks the scored days' season."""
        data = self._datasets[name]
        scored = [split.states for split in (data.val, data.test) if split and split.steps]
        if data.climatology_file or data.options.seasonless_acc:
            return
        if not all(seasons.knows_season(slots, trained, states) for states in scored):
            self._left_out[name] = r"\w*acc|skill_vs_climatology"
            log.info(
                "The climatology%s lacks the seasons, so the ACC and the skill against the climatology are "
                "not reported. To get them, train on most of a year, or give data.climatology_file.",
                f" of {name}" if name else "",
            )

    def _measure(
        self, name: str, states: States, slots: ClimatologySlots, statistics: Statistics
    ) -> measured.Climate:
        moments, sums = statistics(measured.requests(states, slots))
        data = self._datasets[name]
        self._climates[name] = measured.Climate(
            states, slots, moments, sums, data.normalisation_file, data.options.climatology_weighs_months
        )
        return self._climates[name]

    def adopt(self, model: nn.Module, statistics: Statistics | None) -> None:
        if not isinstance(model, ForecastModel):
            raise InputError("The saved model is for another kind of data. Leave out data=.")
        self._model = getattr(model, "options", _CUSTOM_MODEL_OPTIONS)
        for name, data in self._datasets.items():
            self._datasets[name] = fit_to_model(data, model.normaliser(name))
        if statistics:
            self._loss.fit([data.form for data in self._datasets.values()], self._model)
            for name in self._datasets:
                self._adopt_climate(name, model, statistics)

    def _adopt_climate(self, name: str, model: ForecastModel, statistics: Statistics) -> None:
        """Takes what the metrics need from the model, or else from the scored data."""
        data, normaliser = self._datasets[name], model.normaliser(name)
        scored = data.val or data.test
        assert scored is not None
        climate = self._measure(name, scored.states, ClimatologySlots(1, 0, 24), statistics)
        climate.locations |= {field: normaliser[field].location.item() for field in data.form.outputs.fields}
        climate.scales |= {field: normaliser[field].scale.item() for field in data.form.outputs.fields}
        if model.anomalies:
            tables = [normaliser[field].climatology for field in data.series.variables.fields]
            climate.slots = normaliser.slots
            climate.means = torch.stack(tables, 1).double().cpu().numpy()
            if normaliser.parts_of_year:
                self._check_seasons(name, normaliser.slots, normaliser.parts_of_year)
        elif not data.climatology_file:
            # A climatology that is fitted to the scored days would know their weather, and not their season.
            self._left_out[name] = r"\w*(acc|climatology)"

    def initialise(self, model: nn.Module) -> None:
        for name, data in self._datasets.items():
            climate, normaliser = self._climates[name], model.normaliser(name)  # type: ignore[operator]
            for field in data.form.fields + data.form.static_fields:
                buffers = normaliser[field]
                buffers.location.fill_(climate.locations[field])
                buffers.scale.fill_(climate.scales[field])
                if field in data.form.fields:
                    place = data.series.variables.fields.index(field)
                    if hasattr(buffers, "climatology"):
                        buffers.climatology.copy_(torch.from_numpy(climate.means[:, place]))
                    if hasattr(buffers, "unobserved"):
                        buffers.unobserved.copy_(torch.from_numpy(climate.unobserved[place]))

    def load_pretrained(self, model: nn.Module) -> None:
        if not (self._model.aurora_file or self._model.aurora_hub):
            return
        weights = aurora.read_state_dict(aurora.find_file(self._model))
        aurora.load_aurora(model, weights, needs_all=self._model.aurora_options)
        for name, data in self._datasets.items():
            aurora.use_statistics(model.normaliser(name), bool(data.normalisation_file))  # type: ignore[operator]


def _options_of(model: Recipe) -> ESFMOptions:
    if model["_target_"] == MODEL_TARGET:
        return ESFMOptions.parse(arguments_of(model))
    return _CUSTOM_MODEL_OPTIONS


def _source_entry(data: WeatherDescription, climate: measured.Climate) -> dict[str, Any]:
    """Returns one entry of a model's `sources`, from which its `Normaliser` is built."""
    series = data.series
    has_gaps = map(np.any, climate.unobserved)
    entry: dict[str, Any] = {
        "form": data.form.to_json(),
        "slots": climate.slots.as_json(),
        "labels": series.labels,
        "units": series.units,
        "fields_with_gaps": list(itertools.compress(series.variables.fields, has_gaps)),
    }
    if data.reader_options:
        entry["reading"] = data.reader_options
    if series.replaced:
        entry["replaced"] = dict(series.replaced)
    if bounds := data.bounds():
        entry["bounds"] = bounds
        if data.options.inward_gradient:
            entry["inward_gradient"] = True
    if series.station_names is not None:
        entry["station_names"] = series.station_names.tolist()
    return entry


def _as_saved(entry: dict[str, Any], saved: dict[str, Any], data: WeatherDescription) -> dict[str, Any]:
    """Returns the entry of a trained model's source, with exactly the keys that it was saved with.

    Their values come from the present data, so that the engine refuses data that describes another model.
    Only `reading`, `replaced` and `parts_of_year` are not compared, since other files may differ in those.
    """
    refuse_other_bounds(data, saved.get("bounds", {}), saved["labels"])
    compared = entry.keys() & saved.keys() - {"reading", "replaced", "parts_of_year"}
    return saved | {key: entry[key] for key in compared}

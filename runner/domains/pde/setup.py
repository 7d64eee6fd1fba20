"""Fits an operator to its data: sizes, statistics, and the normaliser around it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import nn

from runner.config.recipes import locate
from runner.contracts import (
    Arrays,
    InputError,
    OptionError,
    Recipe,
    Statistic,
    Statistics,
    Task,
    deviation,
    merge_moments,
    moments_of,
)
from runner.domains.pde.components import refuse_noise, scale_zero_components
from runner.domains.pde.description import FieldDescription
from runner.domains.pde.gaps import SMALLEST_FILL_VALUE, Gaps
from runner.domains.pde.normalised import Normalised, accepted_arguments
from runner.domains.pde.options import SteppingOptions
from runner.domains.pde.sizing import with_sizes
from runner.domains.pde.source import CHANNEL_NAMES, FieldSource, Sample

_COORDINATE_KEYS = ("coordinates", "scales_time")
_KNOWN_OF_DATA = (*CHANNEL_NAMES.values(), "axis_names", "time_step", "location", "cell_dimension")
"""The attributes of `Form` that a model keeps of its training data."""


def channel_moments(fields: list[Any]) -> np.ndarray:
    """Returns the moments of each channel, over all points of all `fields`."""
    return moments_of(np.concatenate([f.reshape(np.prod(f.shape[:-1]), f.shape[-1]) for f in fields]))


def scale_of(moments: np.ndarray) -> np.ndarray:
    """Returns the standard deviation of each channel, or 1 for a constant channel.

    Dividing a constant channel by its deviation would blow up its rounding noise.
    """
    spread = deviation(moments, ddof=1)
    return np.where(spread > 1e-12 * np.abs(moments[1]), spread, 1.0)


class OperatorSetup(Task):
    """The part of a field task that comes before the first batch. `datasets` is keyed by source name."""

    def __init__(self, datasets: Mapping[str, FieldDescription]) -> None:
        self._datasets = datasets
        self._first = next(iter(datasets.values()))
        self._form = self._first.form
        """The form of the data, with the channels in the model's order."""
        self._pretrained: Recipe | None = None
        self._saved: Recipe | None = None
        self._mask_rule, self._time_step = "", self._form.time_step
        self._measured: dict[str, Arrays] = {}

    def continue_from(self, model: Recipe, origin: Recipe, keep_architecture: bool) -> Recipe:
        if keep_architecture and "network" not in origin:
            raise InputError(f"init_from holds a {origin['_target_']}, which is not a model of field data.")
        self._pretrained = origin
        return super().continue_from(model, origin.get("network", origin), keep_architecture)

    def pin_sizes(self, model: Recipe, saved: Recipe) -> Recipe:
        self._saved = saved
        return model

    def _match_model(self, known: Mapping[str, Any], is_binding: bool) -> None:
        """Puts the channels into a model's order. `known` is what the model keeps of its training data.

        With `is_binding`, data with other fields or another time step is refused.
        """
        known = {key: known[key] for key in _KNOWN_OF_DATA if known.get(key)}
        expected = replace(replace(self._form, time_step=None, cell_dimension=0), **known)
        is_strict = all(data.matcher.checks_names for data in self._datasets.values())
        matcher = replace(self._first.matcher, checks_names=is_strict)
        for data in self._datasets.values() if is_binding else ():
            for split in data.splits:
                matcher.check("the model", expected, "The data", split.form)
                ours, theirs = known.get("location"), split.form.location
                if ours and theirs and ours != theirs and not data.location:
                    problem = f"the model was trained at the {ours}, but the data is read at the {theirs}."
                    raise OptionError("data.location", None, f"{problem} Give data.location={ours}.")
        reordered = [CHANNEL_NAMES[key] for key in expected.orders_in(self._form)]
        if not self._form.output_names and "output_names" in known:
            reordered.append("output_names")  # Data that is opened for predicting may have no solution.
        self._form = replace(self._form, **{key: known[key] for key in reordered})

    def _known_of_data(self) -> dict[str, Any]:
        """Returns what the model keeps of its training data. A trained model keeps what it has."""
        if self._pretrained and not self._saved:
            self._match_model(self._pretrained, is_binding=False)
        values = self._saved or {key: getattr(self._form, key) for key in _KNOWN_OF_DATA}
        # A first start makes the same checks as a resume, which must not be the first to refuse.
        self._match_model(values, is_binding=True)
        known = {key: values[key] for key in _KNOWN_OF_DATA if values.get(key)}
        return {key: list(value) if isinstance(value, tuple) else value for key, value in known.items()}

    def _choose_mask_rule(self) -> str:
        """Returns the `mask_rule` of `Normalised` that the missing cells of the training data call for."""
        gaps = Gaps(*self._moments["gaps"][1] > 0) if "gaps" in self._moments else Gaps()
        if self._first.mask_input is False:
            if gaps.in_input:
                raise OptionError("data.mask_input", "false", "the inputs have missing cells. Leave it out.")
            return ""
        if rule := (self._saved or {}).get("mask_rule"):
            return str(rule)
        if gaps.in_solution:
            return "solution" if gaps.differ else "shared"
        # Pretrained weights need the mask's channel, whatever this data has.
        is_wanted = self._first.mask_input or (self._pretrained or {}).get("mask_rule")
        return "input" if gaps.in_input else "shared" if is_wanted else ""

    def _refuse_lack_of_mask(self, model: Recipe, channels: int) -> None:
        """Refuses a pretrained architecture that has these input `channels`, and so none for the mask."""
        if self._pretrained and channels in (model.get("functional_dim"), model.get("in_channels")):
            raise InputError(
                "init_from: the pretrained model has no input channel for the mask of this data's missing "
                "cells. Set the model's options yourself in place of init.architecture=true, and give "
                "init.strict=false to train a new first layer."
            )

    def _gaps(self, sample: Sample) -> Gaps:
        """Tells where a sample has missing cells."""
        given, wanted = np.isnan(sample.x).any(-1, keepdims=True), np.isnan(sample.y)
        return Gaps(given.any(), wanted.any(), (given != wanted).any())

    def _wrapper_arguments(self, model: Recipe) -> dict[str, Any]:
        """Returns the arguments of `Normalised` besides the sizes, without those that are off."""
        form, normalises = self._form, self._first.normalises_coordinates
        arguments: dict[str, Any] = {
            "coordinates": form.coordinates if normalises and form.has_positions else 0,
            "scales_time": normalises and form.has_time,
            "appends_positions": form.is_curved
            and "pos" not in accepted_arguments(locate(model["_target_"])),
            "channels_first": self._first.channels_first,
        }
        if self._pretrained:  # Its weights expect the coordinates as it was given them.
            arguments |= {key: self._pretrained.get(key) for key in _COORDINATE_KEYS}
        return {key: value for key, value in arguments.items() if value}

    def _measure(self, samples: list[Sample]) -> Arrays:
        samples = [sample.in_order_of(self._form) for sample in samples]
        moments = self._measure_channels(samples)
        if gaps := [self._gaps(sample) for sample in samples if sample.has_gaps]:
            moments["gaps"] = moments_of(np.array(gaps))
        return moments

    def _measure_channels(self, samples: list[Sample]) -> Arrays:
        moments = {
            "input": channel_moments([s.x for s in samples]),
            "output": channel_moments([s.y for s in samples]),
        }
        if self._form.grid:
            moments["field"] = moments_of(np.stack([s.y for s in samples]))
        return moments

    def _statistic(self, source: FieldSource) -> Statistic:
        settings = self._form.orders_in(source.form)
        return Statistic(name="fields", source=source.whole, settings=settings, measure=self._measure)

    def _measure_coordinates(self, samples: list[Sample]) -> Arrays:
        moments = {}
        if self._form.has_time:
            moments["time"] = moments_of(np.array([[s.time] for s in samples]))
        if self._form.has_positions:
            moments["position"] = channel_moments([s.pos for s in samples])
        return moments

    def _measure_training_data(self, statistics: Statistics, with_coordinates: bool) -> None:
        """Sets the moments of each source, and those of all sources together."""
        requests = []
        for data in self._datasets.values():
            assert data.train is not None
            requests.append(self._statistic(data.train))
        if with_coordinates:
            requests += [
                replace(request, name="coordinates", settings={}, measure=self._measure_coordinates)
                for request in requests
            ]
        measured = statistics(requests)
        for number, data in enumerate(self._datasets.values()):
            if _may_have_other_fill_values(measured[number], data.fill_values):
                settings = {**requests[number].settings, "fill_values": data.fill_values}
                (measured[number],) = statistics([replace(requests[number], settings=settings)])
        self._measured = dict(zip(self._datasets, measured, strict=False))
        keys = {key for each in measured for key in each} - {"field"}
        self._moments = {key: reduce(merge_moments, (m[key] for m in measured if key in m)) for key in keys}

    def prepare(self, model: Recipe, statistics: Statistics) -> Recipe:
        known = self._known_of_data()
        form, wrapping = self._form, self._wrapper_arguments(model)
        if wrapping.get("channels_first") and model["_target_"].startswith("runner."):
            raise OptionError(
                "data.channels_first", "true", "the built-in models take channels last. Unset it."
            )
        if model.get("unified_pos") and form.is_curved:
            raise OptionError(
                "model.unified_pos", "true", "it would hide the curved grid's positions. Unset it."
            )
        self._measure_training_data(statistics, with_coordinates=bool(wrapping.keys() & _COORDINATE_KEYS))
        if known.get("location"):
            if self._first.matcher.checks_names and not (self._saved or self._pretrained):
                refuse_noise(self._moments["output"], form.output_names, self._first.splits[0].stored_as())
            self._moments = scale_zero_components(
                self._moments, form.output_names, wrapping.get("history", 0)
            )
        self._is_in_unit_box = bool(model.get("unified_pos"))
        width = self._moments["input"].shape[1]
        appended = form.coordinates if "appends_positions" in wrapping else 0
        if rule := self._choose_mask_rule():
            self._refuse_lack_of_mask(model, width + appended)
            self._mask_rule = wrapping["mask_rule"] = rule
            appended += 1
        return {
            "_target_": "runner.domains.pde.Normalised",
            "network": with_sizes(model, form, width + appended),
            "input_channels": width,
            "output_channels": form.output_channels,
            **wrapping,
            **known,
        }

    def adopt(self, model: Any, statistics: Statistics | None) -> None:
        if not isinstance(model, Normalised) or bool(model.history) != bool(self._first.stepping):
            raise InputError("The saved model is for another kind of data. Leave out data=.")
        if self._first.stepping:
            _check_stepping(model, self._first.stepping, self._first.splits[0])
        for data in self._datasets.values():
            for split in data.splits:
                # Without a solution, only the model says whether to predict at the points or at the cells.
                if model.location and not (data.location or split.form.output_channels):
                    split.move_to(model.location)
        self._form = self._first.form
        self._check_form(model)
        self._match_model({key: getattr(model, key) for key in _KNOWN_OF_DATA}, is_binding=True)
        numbered = [f"y_{number}" for number in range(len(model.output_mean))]
        self._form = replace(self._form, output_names=self._form.output_names or numbered)
        self._mask_rule, self._time_step, self._moments = model.mask_rule, model.time_step, {}
        if statistics:
            self._moments = statistics([self._statistic(self._first.splits[0])])[0]
            self._measured = {"": self._moments}
            if model.location and self._moments["output"].size:
                self._moments = scale_zero_components(self._moments, self._form.output_names, model.history)

    def _check_form(self, model: Normalised) -> None:
        """Refuses data with another geometry or other channels than a trained model has."""
        form, sizes = self._form, getattr(model.network, "options", None)
        geometry = {
            "grid_axes": len(form.grid),
            "embedding_dim": form.coordinates,
            "time_input": form.has_time,
        }
        for key, size in geometry.items():
            if getattr(sizes, key, None) not in (None, size):
                advice = (
                    "Give data.axes. If only the solution shows the grid or the times, add it to the file."
                )
                raise InputError(
                    f"data: it has {form}, but the model has {key}={getattr(sizes, key)}. {advice}"
                )
        if form.is_curved and not model.coordinates and self._first.normalises_coordinates:
            raise InputError("data: the model was trained without positions. Give 'data.position_key=[]'.")
        outputs = len(model.output_mean)
        forcing = len(model.forcing_names)
        inputs = len(model.input_mean) - model.history * outputs - (model.history + 1) * forcing
        # Data that is opened for predicting may have no solution, and so no output channel.
        has_inputs = (form.input_channels, form.forcing_channels) == (inputs, forcing)
        if not has_inputs or form.output_channels not in (0, outputs):
            takes = f"{inputs} -> {outputs}"
            if model.output_names:
                given = [*model.input_names, *(f"{name} in time" for name in model.forcing_names)]
                takes += f" ({', '.join(given) or 'nothing'} -> {', '.join(model.output_names)})"
            advice = "Say which arrays to read with data.input_key, data.target_key and data.axes."
            raise InputError(f"data: it has {form}, but the model maps {takes}. {advice}")
        if model.coordinates and not form.has_positions:
            raise OptionError("data.position_key", None, "the model was trained with positions. Name them.")

    def initialise(self, model: nn.Module) -> None:
        assert isinstance(model, Normalised)
        accepted = accepted_arguments(model.network)
        is_padded = any(np.ptp(s.sizes()) for data in self._datasets.values() for s in data.splits)
        for name, is_needed in (("time", self._form.has_time), ("mask", is_padded)):
            if is_needed and name not in accepted:
                raise InputError(
                    f"model: this data needs a forward() that takes '{name}', as Transolver's does."
                )
        values = {f"{side}_mean": moments[1] for side, moments in self._moments.items()}
        values |= {f"{side}_std": scale_of(moments) for side, moments in self._moments.items()}
        if model.predict_change:
            values |= {f"output_{name}": values[f"change_{name}"] for name in ("mean", "std")}
        if model.coordinates:
            variance = np.square(deviation(self._moments["position"])).mean(keepdims=True)
            # A uniform cloud in the unit box deviates by 1/√12, around 1/2.
            spread = np.sqrt(variance * 12 if self._is_in_unit_box else variance)
            values["position_std"] = np.where(spread > 0, spread, 1.0)
            if self._is_in_unit_box:
                values["position_mean"] = values["position_mean"] - values["position_std"] / 2
        for name, buffer in model.named_buffers(recurse=False):
            buffer.copy_(torch.from_numpy(values[name]))


def _may_have_other_fill_values(moments: Arrays, fill_values: Sequence[float] | None) -> bool:
    """Tells whether cached moments may come from a run that took huge values otherwise than this one.

    `data.fill_values=null` takes them for missing cells, and `[]` for data. Both have the same fingerprint.
    """
    if fill_values is not None:
        return not fill_values and "gaps" in moments
    count, mean, squares = np.hstack([moments["input"], moments["output"]])
    return bool((count * mean**2 + squares > SMALLEST_FILL_VALUE**2 / 2).any())


def _check_stepping(model: Normalised, stepping: SteppingOptions, source: FieldSource) -> None:
    """Refuses data whose steps a trained model cannot take."""
    for key in ("history", "predict_change"):
        if getattr(stepping, key) != getattr(model, key):
            problem = f"the model was trained with {getattr(model, key)}."
            raise OptionError(f"data.{key}", getattr(stepping, key), problem)
    # Where both sides state their times, those are compared. A single frame has no step.
    is_settled = (model.time_step and source.form.time_step) or getattr(source, "length", 0) == 1
    if (
        stepping.time_subsample != model.time_subsample
        and stepping.time_tolerance is not None
        and not is_settled
    ):
        problem = (
            f"the model was trained with {model.time_subsample}, and no times show that the steps agree. If "
            "they do, give data.time_tolerance=null."
        )
        raise OptionError("data.time_subsample", stepping.time_subsample, problem)

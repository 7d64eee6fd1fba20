"""Fits an operator to its data: sizes, statistics, and the normaliser around it."""

import logging
from collections.abc import Mapping
from functools import reduce
from typing import TYPE_CHECKING, Any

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
from runner.domains.pde.normalised import Normalised, accepted_arguments
from runner.domains.pde.sizing import with_sizes

if TYPE_CHECKING:
    from runner.domains.pde.source import FieldData, FieldSource, Sample

log = logging.getLogger(__name__)

_OF_COORDINATES = ("coordinates", "scales_time")


def pooled(fields: list[Any]) -> np.ndarray:
    """The moments of each channel."""
    return moments_of(np.concatenate([f.reshape(np.prod(f.shape[:-1]), f.shape[-1]) for f in fields]))


def scale_of(moments: np.ndarray) -> np.ndarray:
    """A constant channel keeps its units: dividing by its rounding noise would blow that up."""
    spread = deviation(moments, ddof=1)
    return np.where(spread > 1e-12 * np.abs(moments[1]), spread, 1.0)


class OperatorSetup(Task):
    """The part of a task that comes before the first batch."""

    def __init__(self, datasets: Mapping[str, "FieldData"]) -> None:
        self._datasets, self._data = datasets, next(iter(datasets.values()))
        self._form, self._names = self._data.form, self._data.form.output_names
        self._origin: Recipe | None = None
        self._measured: dict[str, Arrays] = {}

    def continue_from(self, model: Recipe, origin: Recipe, keep_architecture: bool) -> Recipe:
        if keep_architecture and "network" not in origin:
            raise InputError(f"init_from holds a {origin['_target_']}, which is no model of fields.")
        self._origin = origin
        return super().continue_from(model, origin.get("network", origin), keep_architecture)

    def _wrapping(self, model: Recipe) -> dict[str, Any]:
        """`Normalised`'s arguments besides the sizes. Saved weights keep the coordinates that they know."""
        form, options = self._form, self._data.options
        normalises = getattr(options, "normalise_coordinates", False)
        wrapping = {
            "coordinates": form.coordinates * (normalises and form.has_positions),
            "scales_time": normalises and form.has_time,
            "appends_positions": form.is_curved
            and "pos" not in accepted_arguments(locate(model["_target_"])),
            "channels_first": options.channels_first,
        }
        wrapping |= {key: self._origin.get(key) for key in _OF_COORDINATES} if self._origin else {}
        return {key: value for key, value in wrapping.items() if value}

    def _measure(self, samples: list["Sample"]) -> Arrays:
        moments = {"input": pooled([s.x for s in samples]), "output": pooled([s.y for s in samples])}
        return moments | ({"field": moments_of(np.stack([s.y for s in samples]))} if self._form.grid else {})

    def _statistic(self, source: "FieldSource") -> Statistic:
        return Statistic(name="fields", source=source, settings={}, measure=self._measure)

    def _measure_coordinates(self, samples: list["Sample"]) -> Arrays:
        times = {"time": moments_of(np.array([[s.time] for s in samples]))} if self._form.has_time else {}
        return times | ({"position": pooled([s.pos for s in samples])} if self._form.has_positions else {})

    def prepare(self, model: Recipe, statistics: Statistics) -> Recipe:
        form, wrapping = self._form, self._wrapping(model)
        if wrapping.get("channels_first") and model["_target_"].startswith("runner."):
            raise OptionError(
                "data.channels_first", "true", "the built-in models take channels last. Unset it."
            )
        if model.get("unified_pos") and form.is_curved:
            raise OptionError(
                "model.unified_pos", "true", "it would hide the curved grid's positions. Unset it."
            )
        requests = [self._statistic(data.train) for data in self._datasets.values()]
        for fields in requests[:] if wrapping.keys() & _OF_COORDINATES else ():
            own = {"source": fields.source, "ids": fields.ids, "measure": self._measure_coordinates}
            requests.append(Statistic(name="coordinates", settings={}, **own))  # type: ignore[arg-type]
        measured = statistics(requests)
        self._measured = dict(zip(self._datasets, measured, strict=False))
        keys = {key for each in measured for key in each} - {"field"}
        self._moments = {key: reduce(merge_moments, (m[key] for m in measured if key in m)) for key in keys}
        self._is_in_unit_box = bool(model.get("unified_pos"))
        width = self._moments["input"].shape[1]
        return {
            "_target_": "runner.domains.pde.Normalised",
            "network": with_sizes(model, form, width + form.coordinates * ("appends_positions" in wrapping)),
            "input_channels": width,
            "output_channels": form.output_channels,
            **wrapping,
        }

    def adopt(self, model: Any, statistics: Statistics | None) -> None:
        form, given = self._form, self._data.for_model
        if not isinstance(model, Normalised) or bool(model.history) != bool(given["history"]):
            raise InputError("The saved model is for another kind of data. Leave out data=.")
        for key in ("history", "predict_change") if model.history else ():
            if given[key] != getattr(model, key):
                raise OptionError(
                    f"data.{key}", given[key], f"the model was trained with {getattr(model, key)}."
                )
        if model.history and given["time_subsample"] != model.time_subsample:
            log.warning(
                "The model was trained with data.time_subsample=%d, not %d. Its step must be the same time.",
                *(model.time_subsample, given["time_subsample"]),
            )
        sizes, options = getattr(model.network, "options", None), self._data.options
        geometry = {
            "grid_axes": len(form.grid),
            "embedding_dim": form.coordinates,
            "time_input": form.has_time,
        }
        for key, size in geometry.items():
            if getattr(sizes, key, None) not in (None, size):
                cure = "Give data.axes, and the solution too if only that shows the grid or the times."
                raise InputError(f"data: it has {form}, but the model {key}={getattr(sizes, key)}. {cure}")
        if form.is_curved and not model.coordinates and getattr(options, "normalise_coordinates", False):
            raise InputError("data: the model was trained without positions. Give 'data.position_key=[]'.")
        outputs = len(model.output_mean)
        inputs = len(model.input_mean) - model.history * outputs
        if form.input_channels != inputs or form.output_channels not in (
            outputs,
            *[0] * (statistics is None),
        ):
            cure = "Say which arrays to read with data.input_key, data.target_key and data.axes."
            raise InputError(f"data: it has {form}, but the model {inputs} -> {outputs}. {cure}")
        if model.coordinates and not form.has_positions:
            raise OptionError("data.position_key", None, "the model was trained with positions. Name them.")
        self._names, self._moments = self._names or [f"y_{number}" for number in range(outputs)], {}
        if statistics and (not model.history or len(self._data.sources[0].read([0])[0].y) > model.history):
            self._moments = statistics([self._statistic(self._data.sources[0])])[0]
            self._measured = {"": self._moments}

    def initialise(self, model: nn.Module) -> None:
        assert isinstance(model, Normalised)
        accepted = accepted_arguments(model.network)
        is_padded = any(np.ptp(s.sizes()) for data in self._datasets.values() for s in data.sources)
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
            # A uniform cloud in the unit box deviates by 1/√12.
            spread = np.sqrt(
                np.square(deviation(self._moments["position"])).mean(keepdims=True) * 12**self._is_in_unit_box
            )
            values["position_std"] = spread = np.where(spread > 0, spread, 1.0)
            values["position_mean"] = values["position_mean"] - spread / 2 * self._is_in_unit_box
        for name, buffer in model.named_buffers(recurse=False):
            buffer.copy_(torch.from_numpy(values[name]))

"""Learning the map from an input field to its solution."""

import inspect
from collections.abc import Callable, Mapping
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from runner.base.recipes import locate
from runner.contracts import (
    Arrays,
    Batch,
    Draw,
    Forward,
    InputError,
    OptionError,
    Progress,
    Recipe,
    Statistic,
    Statistics,
    Task,
    deviation,
    merge_moments,
    moments_of,
    sample_losses,
)
from runner.domains.pde.losses import MSE, RelativeL2
from runner.domains.pde.normalised import Normalised, accepted_arguments
from runner.domains.pde.predictions import write_fields
from runner.domains.pde.scores import error_sums, scores_of
from runner.domains.pde.sizing import with_sizes
from runner.domains.pde.symmetries import Symmetries

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from runner.domains.pde.source import FieldData, FieldSource, Sample

_OF_COORDINATES = ("coordinates", "scales_time")


def pooled(fields: list[Any]) -> np.ndarray:
    """The moments of each channel."""
    return moments_of(np.concatenate([f.reshape(np.prod(f.shape[:-1]), f.shape[-1]) for f in fields]))


def _scale(moments: np.ndarray) -> np.ndarray:
    """A constant channel keeps its units: dividing by its rounding noise would blow that up."""
    spread = deviation(moments, ddof=1)
    return np.where(spread > 1e-12 * np.abs(moments[1]), spread, 1.0)


class FieldTask(Task):
    objective = "rel_l2"
    num_examples = 3
    weighs_tokens = True

    def __init__(self, loss: Any, datasets: Mapping[str, "FieldData"]) -> None:
        self._loss, self._datasets, self._data = loss, datasets, next(iter(datasets.values()))
        self._form = form = self._data.form
        self._names = form.output_names
        self._symmetries = {name: Symmetries(data.options, data.form) for name, data in datasets.items()}
        self._origin: Recipe | None = None
        self._measured: dict[str, Arrays] = {}
        if isinstance(loss, RelativeL2) and loss.options.gradient_weight and not form.grid:
            raise OptionError(
                "loss.gradient_weight", loss.options.gradient_weight, "needs a grid, not a mesh."
            )
        self._evens_channels = (
            isinstance(loss, RelativeL2) and loss.options.equal_channels and form.output_channels > 1
        )
        self.objective = "nrmse" if self._evens_channels else "rel_l2"
        self._loss_takes = _further_arguments(loss)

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
        values |= {f"{side}_std": _scale(moments) for side, moments in self._moments.items()}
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

    def _split(self, sample: "Sample") -> tuple[np.ndarray, np.ndarray]:
        """The model's (*points, channels) input, and the (*points, frames, channels) to predict."""
        return sample.x, sample.y[..., None, :]

    def collate(self, samples: list["Sample"], draw: Draw) -> Batch:
        """`y` is (B, frames, *points, channels), with one frame unless the model rolls out."""

        def joined(fields: Any) -> Tensor:
            if not lengths:
                return torch.from_numpy(np.stack(fields)).to(draw.dtype)
            return nn.utils.rnn.pad_sequence(
                [torch.tensor(f, dtype=draw.dtype) for f in fields], batch_first=True
            )

        if draw.training:
            samples = list(map(self._symmetries[draw.source], samples, draw.sample_keys))
        given, wanted = zip(*map(self._split, samples), strict=True)
        lengths = [len(sample.x) for sample in samples]
        lengths = lengths if min(lengths) < max(lengths) else []
        inputs: dict[str, Any] = {"x": joined(given)}
        if self._form.has_positions:
            inputs["pos"] = joined([sample.pos for sample in samples])
        if self._form.has_time:
            inputs["time"] = torch.tensor([sample.time for sample in samples], dtype=draw.dtype)
        if lengths:
            inputs["mask"] = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        batch: Batch = {"inputs": inputs, "y": joined(wanted).movedim(-2, 1).contiguous(), "lengths": lengths}
        batch["weights"] = torch.tensor(draw.sample_weights or [1] * len(samples), dtype=draw.dtype)
        if "output" in self._moments:
            batch["scale"] = torch.as_tensor(_scale(self._moments["output"]), dtype=draw.dtype)
            batch["mean"] = torch.as_tensor(self._moments["output"][1], dtype=draw.dtype)
        if "pos" in self._loss_takes:
            batch["pos"] = inputs["pos"] if "pos" in inputs else joined(list(map(_grid_positions, samples)))
        if "time" in self._loss_takes:
            batch["time"] = torch.tensor(
                np.array([self._times(sample) for sample in samples]), dtype=draw.dtype
            )
        if draw.training:
            inputs["noise"] = list(draw.sample_keys)
            self._refuse_zero_solutions(samples, batch["y"])
        elif moments := self._measured.get(draw.source):
            same_grid = "field" in moments and moments["field"][1].shape == samples[0].y.shape
            batch["baseline"] = torch.from_numpy(moments["field" if same_grid else "output"][1])
        return batch

    def _times(self, sample: "Sample") -> np.ndarray:
        if sample.time is None:
            raise OptionError("data.time_key", None, "the loss takes `time`, and the data has none.")
        return np.array([sample.time])

    def _refuse_zero_solutions(self, samples: list["Sample"], targets: Tensor) -> None:
        if isinstance(self._loss, RelativeL2) and not self._evens_channels:
            for index in (~targets.flatten(2).any(2).all(1)).nonzero():
                raise InputError(
                    f"{samples[index].origin}: a zero solution has no relative error. Use loss=mse."
                )

    def counts(self, batch: Batch) -> dict[str, float]:
        return {"field": float(batch["weights"].sum())}

    def loss_weights(self, progress: Progress) -> dict[str, float]:
        return {"field": 1.0}

    def inputs(self, batch: Batch) -> Any:
        return batch["inputs"]

    def loss_from(self, output: Tensor, batch: Batch) -> dict[str, Tensor]:
        return {"field": self._frame_loss(checked(output, batch), batch["inputs"]["x"], batch, 0)}

    def _frame_loss(self, prediction: Tensor, given: Tensor, batch: Batch, frame: int) -> Tensor:
        fields = {"prediction": prediction, "target": batch["y"][:, frame]}
        if self._evens_channels and not self._loss.options.zero_boundary:
            fields = {name: field - batch["mean"] for name, field in fields.items()}
        if self._evens_channels or isinstance(self._loss, MSE):
            fields = {name: field / batch["scale"] for name, field in fields.items()}
        fields |= {
            name: own
            for name, own in (("input", given), ("pos", batch.get("pos")))
            if name in self._loss_takes
        }
        losses = []
        for row, length in enumerate(batch["lengths"]) if batch["lengths"] else [(None, None)]:
            rows = slice(None) if row is None else slice(row, row + 1)
            own = {name: field if row is None else field[rows, :length] for name, field in fields.items()}
            if self._data.options.channels_first and not isinstance(self._loss, RelativeL2):
                own = {name: field.movedim(-1, 1) for name, field in own.items()}
            losses.append(
                self._call_loss(**own, **({"time": batch["time"][rows, frame]} if "time" in batch else {}))
            )
        return torch.cat(losses) @ batch["weights"]

    def _call_loss(self, prediction: Tensor, target: Tensor, **extras: Tensor) -> Tensor:
        if not extras:
            return sample_losses(self._loss, prediction, target, len(target))
        return sample_losses(
            lambda ours, own: self._loss(ours, own[0], **own[1]), prediction, (target, extras), len(target)
        )

    def _predict(self, model: Forward, batch: Batch) -> Tensor:
        """Shaped like `y`."""
        return checked(model(**batch["inputs"]), batch)[:, None]

    def _baseline(self, batch: Batch) -> Tensor:
        return batch["baseline"]

    def _loss_and_prediction(self, model: Forward, batch: Batch) -> tuple[Tensor, Tensor]:
        output = self.call(model, batch)
        return self.loss_from(output, batch)["field"], output[:, None]

    def score_sums(self, model: Forward, batch: Batch) -> dict[str, Tensor]:
        target, mask = batch["y"], batch["inputs"].get("mask")
        if not target.numel() or not self._measured:
            self._predict(model, batch)  # An export traces this call.
            return {}
        loss, prediction = self._loss_and_prediction(model, batch)
        sides = {"model": prediction, "baseline": self._baseline(batch).expand(target.shape)}
        return {"loss": torch.stack([loss.double(), batch["weights"].sum().double()])} | {
            f"{side}/{k}": v for side, own in sides.items() for k, v in error_sums(own, target, mask).items()
        }

    def scores(self, sums: Arrays, source: str) -> dict[str, float]:
        """The baseline is the mean training field; on a mesh or another grid, each channel's mean."""
        (ours, parts), (trivial, others) = (
            scores_of(sums, side, self._names) for side in ("model/", "baseline/")
        )
        scores: dict[str, float] = {}
        for keys in (("nrmse",) if parts else (), ("rel_l2", "rmse"), ("vrmse",) if parts else ()):
            scores |= {key: ours[key] for key in keys} | {f"baseline/{key}": trivial[key] for key in keys}
        return scores | parts | {f"baseline/{key}": value for key, value in others.items()} | mean_loss(sums)

    def residuals(self, model: Forward, batch: Batch) -> list[Tensor]:
        residuals = (batch["y"] - self._predict(model, batch)) / batch["scale"]
        return [own[:, :length].flatten() for own, length in zip(residuals, _lengths(batch), strict=True)]

    def examples(self, model: Forward, batch: Batch) -> list[Any]:
        """Truth and prediction, (frames, *points, channels), and the positions."""
        pos = batch["inputs"].get("pos")
        fields = [each.cpu().numpy() for each in (batch["y"], self._predict(model, batch))]
        return [
            (
                *(field[row, :, :length] for field in fields),
                None if pos is None else pos[row, :length].cpu().numpy(),
            )
            for row, length in enumerate(_lengths(batch))
        ]

    def figures(self, examples: list[Any], source: str) -> "dict[str, Figure]":
        from runner.domains.pde.plots import comparison

        return {"fields": comparison(examples, self._names)}

    def write_predictions(
        self, model: Forward, to_device: Callable[[Batch], Batch], source: str, stem: Path, steps: int
    ) -> Path:
        draw = Draw(
            source=source, training=False, dtype=torch.get_default_dtype(), update_key=0, sample_keys=[0]
        )

        def predict(sample: "Sample") -> dict[str, np.ndarray]:
            return self._arrays(model, to_device(self.collate([sample], draw)), sample, steps)

        samples = self._datasets[source].val
        assert samples is not None
        return write_fields(samples, predict, stem, self._names)

    def _arrays(self, model: Forward, batch: Batch, sample: "Sample", steps: int) -> dict[str, np.ndarray]:
        if steps != 1:
            raise OptionError("steps", steps, "this model does not roll out. Leave it out.")
        arrays = {"x": sample.x, "prediction": self._predict(model, batch)[0, 0].cpu().numpy()}
        return arrays | ({"y": sample.y} if sample.y.size else {})


def mean_loss(sums: Arrays) -> dict[str, float]:
    """Left out where a solution is zero, and so has no relative error."""
    total, count = sums["loss"]
    return {} if np.isinf(total) else {"loss": float(total / count)}


def checked(prediction: Tensor, batch: Batch) -> Tensor:
    wanted = (len(batch["y"]), *batch["y"].shape[2:])
    if prediction.shape != wanted and wanted[-1]:
        cure = "If it takes channels first, give data.channels_first=true."
        raise InputError(f"model: its output is {tuple(prediction.shape)}, the solution {wanted}. {cure}")
    return prediction


def _lengths(batch: Batch) -> list[int | None]:
    return batch["lengths"] or [None] * len(batch["y"])


def _grid_positions(sample: "Sample") -> np.ndarray:
    """(*grid, axes): the file's coordinates, or else those of the unit box."""
    ticks = [
        sample.ticks.get(axis, np.linspace(0, 1, n))
        for axis, n in zip("xyz", sample.x.shape[:-1], strict=False)
    ]
    return np.stack(np.meshgrid(*ticks, indexing="ij"), -1)


def _further_arguments(loss: Any) -> list[str]:
    """Beyond the first two, of which torch calls one `input`."""
    try:
        return list(inspect.signature(getattr(loss, "forward", loss)).parameters)[2:]
    except (TypeError, ValueError):  # Compiled code need not have a signature.
        return []

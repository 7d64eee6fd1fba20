"""The task of learning the map from an input field to its solution."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from runner.contracts import (
    Arrays,
    Batch,
    Draw,
    Forward,
    InputError,
    OptionError,
    Progress,
    sample_losses,
)
from runner.domains.pde.description import FieldDescription
from runner.domains.pde.losses import MSE, RelativeL2
from runner.domains.pde.predictions import write_fields
from runner.domains.pde.scores import error_sums, scores_of
from runner.domains.pde.setup import OperatorSetup, scale_of
from runner.domains.pde.source import Sample
from runner.domains.pde.symmetries import Symmetries

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class FieldTask(OperatorSetup):
    """Trains and scores an operator that predicts a whole solution in one call."""

    objective = "rel_l2"
    num_examples = 3
    weighs_tokens = True

    def __init__(self, loss: Any, datasets: Mapping[str, FieldDescription]) -> None:
        super().__init__(datasets)
        self._loss, form = loss, self._form
        self._symmetries = {
            name: Symmetries(data.symmetries, data.vectors, data.form)
            for name, data in datasets.items()
            if data.train is not None
        }
        if isinstance(loss, RelativeL2) and loss.options.gradient_weight and not form.grid:
            raise OptionError(
                "loss.gradient_weight", loss.options.gradient_weight, "needs a grid, not a mesh."
            )
        self._standardises_channels = (
            isinstance(loss, RelativeL2) and loss.options.equal_channels and form.output_channels > 1
        )
        self.objective = "nrmse" if self._standardises_channels else "rel_l2"
        self._loss_takes = _further_arguments(loss)

    def _input_and_target(self, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
        """Returns the input, shaped (*points, channels), and the target, (*points, frames, channels)."""
        return sample.x, sample.y[..., None, :]

    def collate(self, samples: list[Sample], draw: Draw) -> Batch:
        """Joins samples into a batch, and pads meshes of different sizes.

        `y` is (B, frames, *points, channels), with one frame unless the model rolls out. `lengths` holds each
        mesh's number of points, and is empty if nothing is padded.
        """

        def joined(fields: Any) -> Tensor:
            if not lengths:
                return torch.from_numpy(np.stack(fields)).to(draw.dtype)
            return nn.utils.rnn.pad_sequence(
                [torch.tensor(f, dtype=draw.dtype) for f in fields], batch_first=True
            )

        if draw.training:
            samples = list(map(self._symmetries[draw.source], samples, draw.sample_keys))
        given, wanted = zip(*map(self._input_and_target, samples), strict=True)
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
            batch["scale"] = torch.as_tensor(scale_of(self._moments["output"]), dtype=draw.dtype)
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

    def _times(self, sample: Sample) -> np.ndarray:
        """Returns the time of each target frame, for a loss that takes `time`."""
        if sample.time is None:
            raise OptionError("data.time_key", None, "the loss takes `time`, and the data has none.")
        return np.array([sample.time])

    def _refuse_zero_solutions(self, samples: list[Sample], targets: Tensor) -> None:
        if isinstance(self._loss, RelativeL2) and not self._standardises_channels:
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
        return {"field": self._frame_loss(with_checked_shape(output, batch), batch["inputs"]["x"], batch, 0)}

    def _frame_loss(self, prediction: Tensor, given: Tensor, batch: Batch, frame: int) -> Tensor:
        """Returns the weighted sum of the samples' losses for one frame. `given` is the model's input."""
        fields = {"prediction": prediction, "target": batch["y"][:, frame]}
        if self._standardises_channels and not self._loss.options.zero_boundary:
            fields = {name: field - batch["mean"] for name, field in fields.items()}
        if self._standardises_channels or isinstance(self._loss, MSE):
            fields = {name: field / batch["scale"] for name, field in fields.items()}
        if "input" in self._loss_takes:
            fields["input"] = given
        if "pos" in self._loss_takes:
            fields["pos"] = batch["pos"]

        def losses_of(parts: dict[str, Tensor], rows: slice) -> Tensor:
            if self._first.channels_first and not isinstance(self._loss, RelativeL2):
                parts = {name: field.movedim(-1, 1) for name, field in parts.items()}
            if "time" in batch:
                parts["time"] = batch["time"][rows, frame]
            return self._call_loss(**parts)

        if not batch["lengths"]:
            return losses_of(fields, slice(None)) @ batch["weights"]
        losses = []
        for row, length in enumerate(batch["lengths"]):  # The loss must not see the padding.
            rows = slice(row, row + 1)
            losses.append(losses_of({name: field[rows, :length] for name, field in fields.items()}, rows))
        return torch.cat(losses) @ batch["weights"]

    def _call_loss(self, prediction: Tensor, target: Tensor, **extras: Tensor) -> Tensor:
        if not extras:
            return sample_losses(self._loss, prediction, target, len(target))
        return sample_losses(
            lambda ours, rest: self._loss(ours, rest[0], **rest[1]), prediction, (target, extras), len(target)
        )

    def _predict(self, model: Forward, batch: Batch) -> Tensor:
        """Returns the prediction, shaped like the batch's `y`."""
        return with_checked_shape(model(**batch["inputs"]), batch)[:, None]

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
        sums = {"loss": torch.stack([loss.double(), batch["weights"].sum().double()])}
        for side, values in sides.items():
            sums |= {f"{side}/{name}": each for name, each in error_sums(values, target, mask).items()}
        return sums

    def scores(self, sums: Arrays, source: str) -> dict[str, float]:
        """Returns the metrics of the model, beside those of the baseline.

        The baseline is the mean training field. On a mesh or another grid, it is each channel's mean.
        """
        overall, by_channel = scores_of(sums, "model/", self._names)
        baseline, baseline_by_channel = scores_of(sums, "baseline/", self._names)
        groups = [["nrmse"], ["rel_l2", "rmse"], ["vrmse"]] if by_channel else [["rel_l2", "rmse"]]
        scores: dict[str, float] = {}
        for keys in groups:
            scores |= {key: overall[key] for key in keys} | {f"baseline/{key}": baseline[key] for key in keys}
        scores |= by_channel | {f"baseline/{key}": value for key, value in baseline_by_channel.items()}
        return scores | mean_loss(sums)

    def metric_direction(self, metric: str) -> Literal["min", "max"] | None:
        """Returns `min`, since every metric is an error."""
        return "min"

    def residuals(self, model: Forward, batch: Batch) -> list[Tensor]:
        residuals = (batch["y"] - self._predict(model, batch)) / batch["scale"]
        return [row[:, :length].flatten() for row, length in zip(residuals, _lengths(batch), strict=True)]

    def examples(self, model: Forward, batch: Batch) -> list[Any]:
        """Returns each sample's truth and prediction, shaped (frames, *points, channels), and positions."""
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

        def predict(sample: Sample) -> dict[str, np.ndarray]:
            return self._arrays(model, to_device(self.collate([sample], draw)), sample, steps)

        samples = self._datasets[source].val
        assert samples is not None
        return write_fields(samples, predict, stem, self._names)

    def _arrays(self, model: Forward, batch: Batch, sample: Sample, steps: int) -> dict[str, np.ndarray]:
        """Returns the arrays that `predict` writes for one sample."""
        if steps != 1:
            raise OptionError("steps", steps, "this model does not roll out. Leave it out.")
        arrays = {"x": sample.x, "prediction": self._predict(model, batch)[0, 0].cpu().numpy()}
        return arrays | ({"y": sample.y} if sample.y.size else {})


def mean_loss(sums: Arrays) -> dict[str, float]:
    """Returns the metric `loss`. It is left out if it is infinite, as a zero solution's relative error is."""
    total, count = sums["loss"]
    return {} if np.isinf(total) else {"loss": float(total / count)}


def with_checked_shape(prediction: Tensor, batch: Batch) -> Tensor:
    """Returns `prediction`, after checking that it is shaped like one frame of the solution, if any."""
    wanted = (len(batch["y"]), *batch["y"].shape[2:])
    if prediction.shape != wanted and wanted[-1]:
        cure = "If it takes channels first, give data.channels_first=true."
        raise InputError(f"model: its output is {tuple(prediction.shape)}, the solution {wanted}. {cure}")
    return prediction


def _lengths(batch: Batch) -> list[int | None]:
    return batch["lengths"] or [None] * len(batch["y"])


def _grid_positions(sample: Sample) -> np.ndarray:
    """Returns the positions, shaped (*grid, axes): the file's coordinates, or else those of the unit box."""
    ticks = [
        sample.ticks.get(axis, np.linspace(0, 1, n))
        for axis, n in zip("xyz", sample.x.shape[:-1], strict=False)
    ]
    return np.stack(np.meshgrid(*ticks, indexing="ij"), -1)


def _further_arguments(loss: Any) -> list[str]:
    """Returns the names of a loss's parameters after the first two, of which torch calls one `input`."""
    try:
        return list(inspect.signature(getattr(loss, "forward", loss)).parameters)[2:]
    except (TypeError, ValueError):  # Compiled code need not have a signature.
        return []

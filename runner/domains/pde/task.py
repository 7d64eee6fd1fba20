"""The task of learning the map from an input field to its solution."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from runner.contracts import Arrays, Batch, Draw, Forward, InputError, OptionError, Progress
from runner.domains.pde.description import FieldDescription
from runner.domains.pde.field_loss import FieldLoss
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
        self._loss = FieldLoss(loss, self._form, self._first.channels_first)
        self._symmetries = {
            name: Symmetries(data.symmetries, data.vectors, data.form)
            for name, data in datasets.items()
            if data.train is not None
        }
        self.objective = "nrmse" if self._loss.standardises_channels else "rel_l2"

    def _input_and_target(self, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
        """Returns the input, shaped (*points, channels), and the target, (*points, frames, channels)."""
        return sample.x, sample.y[..., None, :]

    def collate(self, samples: list[Sample], draw: Draw) -> Batch:
        """Joins samples into a batch, and pads meshes of different sizes.

        `y` is (B, frames, *points, channels), with one frame unless the model rolls out. `lengths` holds each
        mesh's number of points, and is empty if nothing is padded. If cells are missing, `y` is zero there,
        and `known` is shaped like it. On surfaces, `areas` is (B, *points, 1).
        """
        if draw.training:
            samples = list(map(self._symmetries[draw.source], samples, draw.sample_keys))
        samples = [sample.in_order_of(self._form) for sample in samples]
        lengths = [len(sample.x) for sample in samples]
        lengths = lengths if min(lengths) < max(lengths) else []
        batch = self._fields(samples, partial(_joined, dtype=draw.dtype, pads=bool(lengths)))
        inputs, batch["lengths"] = batch["inputs"], lengths
        if self._form.has_time:
            inputs["time"] = torch.tensor([sample.time for sample in samples], dtype=draw.dtype)
        if lengths:
            inputs["mask"] = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        self._add_gaps(batch, samples)
        batch["weights"] = torch.tensor(draw.sample_weights or [1] * len(samples), dtype=draw.dtype)
        if "output" in self._moments:
            batch["scale"] = torch.as_tensor(scale_of(self._moments["output"]), dtype=draw.dtype)
            batch["mean"] = torch.as_tensor(self._moments["output"][1], dtype=draw.dtype)
        if "time" in self._loss.takes:
            batch["time"] = torch.tensor(
                np.array([self._times(sample) for sample in samples]), dtype=draw.dtype
            )
        if draw.training:
            inputs["noise"] = list(draw.sample_keys)
            self._refuse_zero_solutions(samples, batch["y"])
        elif moments := self._measured.get(draw.source):
            mean = moments["output"][1]
            if "field" in moments and moments["field"][1].shape == samples[0].y.shape:
                mean = np.where(moments["field"][0] > 0, moments["field"][1], mean)
            batch["baseline"] = torch.from_numpy(mean)
        return batch

    def _fields(self, samples: list[Sample], joined: Callable[[Any], Tensor]) -> Batch:
        """Returns the entries of a batch that have a value at each point. `joined` stacks their arrays."""
        given, wanted = zip(*map(self._input_and_target, samples), strict=True)
        inputs = {"x": joined(given)}
        batch: Batch = {"inputs": inputs, "y": joined(wanted).movedim(-2, 1).contiguous()}
        if self._form.has_positions:
            inputs["pos"] = joined([sample.pos for sample in samples])
        if "pos" in self._loss.takes:
            batch["pos"] = inputs["pos"] if "pos" in inputs else joined(list(map(_grid_positions, samples)))
        if any(sample.areas is not None for sample in samples):
            batch["areas"] = joined(
                [np.ones((*s.x.shape[:-1], 1)) if s.areas is None else s.areas for s in samples]
            )
        return batch

    def _add_gaps(self, batch: Batch, samples: list[Sample]) -> None:
        """Adds `known` to a batch with missing cells, and `missing` to the inputs if the model needs it."""
        rule, inputs, target = self._mask_rule, batch["inputs"], batch["y"]
        with_gaps = [sample for sample in samples if sample.has_gaps]
        gaps = list(map(self._gaps, with_gaps))
        for sample, own in zip(with_gaps, gaps, strict=True):
            if own.in_input and not rule:
                raise InputError(
                    f"{sample.origin}: its input has missing cells, but the model takes no mask. Repair the "
                    "sample, or train with data.mask_input=true."
                )
        # All batches of a run with missing cells have the same entries, as compiled code expects.
        if "gaps" in self._moments or rule or gaps:
            batch["known"], batch["y"] = ~target.isnan(), target.nan_to_num(0)
        if target.numel() and (rule == "solution" or (rule == "shared" and any(own.differ for own in gaps))):
            inputs["missing"] = ~batch["known"][:, 0]
        elif rule == "solution":
            if not (self._form.has_mask and self._form.input_channels and not self._first.stepping):
                raise InputError(
                    f"{samples[0].origin}: the model must be told which cells are missing. In training the "
                    "solution showed that, but this file has none. Add a solution with NaN in those cells, "
                    "or name a mask in data.mask_key."
                )
            inputs["missing"] = inputs["x"].isnan().all(-1, keepdim=True)

    def _times(self, sample: Sample) -> np.ndarray:
        """Returns the time of each target frame, for a loss that takes `time`."""
        if sample.time is None:
            raise OptionError("data.time_key", None, "the loss takes `time`, and the data has none.")
        return np.array([sample.time])

    def _refuse_zero_solutions(self, samples: list[Sample], targets: Tensor) -> None:
        if self._loss.needs_nonzero_target:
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
        return {"field": self._loss(with_checked_shape(output, batch), batch["inputs"]["x"], batch, 0)}

    def _predict(self, model: Forward, batch: Batch) -> Tensor:
        """Returns the prediction, shaped like the batch's `y`."""
        return with_checked_shape(model(**batch["inputs"]), batch)[:, None]

    def _baseline(self, batch: Batch) -> Tensor:
        return batch["baseline"]

    def _loss_and_prediction(self, model: Forward, batch: Batch) -> tuple[Tensor, Tensor]:
        output = self.call(model, batch)
        return self.loss_from(output, batch)["field"], output[:, None]

    def score_sums(self, model: Forward, batch: Batch) -> dict[str, Tensor]:
        target, known = batch["y"], batch.get("known")
        if not target.numel() or not self._measured:
            self._predict(model, batch)  # An export traces this call.
            return {}
        loss, prediction = self._loss_and_prediction(model, batch)
        sides = {"model": prediction, "baseline": self._baseline(batch).expand(target.shape)}
        sums = {"loss": torch.stack([loss.double(), batch["weights"].sum().double()])}
        if (mask := batch["inputs"].get("mask")) is not None:
            known = mask[:, None, :, None] if known is None else known & mask[:, None, :, None]
        for side, values in sides.items():
            errors = error_sums(values, target, known, batch.get("areas"))
            sums |= {f"{side}/{name}": each for name, each in errors.items()}
        return sums

    def scores(self, sums: Arrays, source: str) -> dict[str, float]:
        """Returns the metrics of the model, beside those of the baseline.

        The baseline is the mean training field. On a mesh or another grid, it is each channel's mean.
        """
        overall, by_channel = self._scores_of(sums, "model/", source)
        baseline, baseline_by_channel = self._scores_of(sums, "baseline/", source)
        errors: list[str] = [key for key in ("rel_l2", "rmse", "area_rmse") if key in overall]
        groups: list[list[str]] = [["nrmse"], errors, ["vrmse"]] if by_channel else [errors]
        scores: dict[str, float] = {}
        for keys in groups:
            scores |= {key: overall[key] for key in keys} | {f"baseline/{key}": baseline[key] for key in keys}
        scores |= by_channel | {f"baseline/{key}": value for key, value in baseline_by_channel.items()}
        return scores | mean_loss(sums)

    def _scores_of(self, sums: Arrays, prefix: str, source: str) -> tuple[dict[str, float], dict[str, float]]:
        return scores_of(sums, prefix, self._form.output_names, self._datasets[source].form.has_areas)

    def metric_direction(self, metric: str) -> Literal["min", "max"] | None:
        """Returns `min`, since every metric is an error."""
        return "min"

    def residuals(self, model: Forward, batch: Batch) -> list[Tensor]:
        residuals = (batch["y"] - self._predict(model, batch)) / batch["scale"]
        rows = [residuals[row, :, :length] for row, length in enumerate(_lengths(batch))]
        if "known" not in batch:
            return [row.flatten() for row in rows]
        return [row[known[:, : row.shape[1]]] for row, known in zip(rows, batch["known"], strict=True)]

    def examples(self, model: Forward, batch: Batch) -> list[Any]:
        """Returns each sample's truth and prediction, shaped (frames, *points, channels), and positions."""
        pos = batch["inputs"].get("pos")
        sides = [batch["y"], self._predict(model, batch)]
        if "known" in batch:
            sides = [each.masked_fill(~batch["known"], torch.nan) for each in sides]
        fields = [each.cpu().numpy() for each in sides]
        return [
            (
                *(field[row, :, :length] for field in fields),
                None if pos is None else pos[row, :length].cpu().numpy(),
            )
            for row, length in enumerate(_lengths(batch))
        ]

    def figures(self, examples: list[Any], source: str) -> "dict[str, Figure]":
        from runner.domains.pde.plots import comparison

        return {"fields": comparison(examples, self._form.output_names)}

    def write_predictions(
        self, model: Forward, to_device: Callable[[Batch], Batch], source: str, stem: Path, steps: int
    ) -> Path:
        draw = Draw(
            source=source, training=False, dtype=torch.get_default_dtype(), update_key=0, sample_keys=[0]
        )

        def predict(sample: Sample) -> dict[str, np.ndarray]:
            sample = sample.in_order_of(self._form)
            return self._arrays(model, to_device(self.collate([sample], draw)), sample, steps)

        samples = self._datasets[source].val
        assert samples is not None
        return write_fields(samples, predict, stem, self._form.output_names)

    def _arrays(self, model: Forward, batch: Batch, sample: Sample, steps: int) -> dict[str, np.ndarray]:
        """Returns the arrays that `predict` writes for one sample."""
        if steps != 1:
            raise OptionError("steps", steps, "this model does not roll out. Leave it out.")
        arrays = {"x": sample.x, "prediction": self._predict(model, batch)[0, 0].cpu().numpy()}
        if sample.time is not None:
            arrays["time"] = np.array(sample.time)
        return arrays | ({"y": sample.y} if sample.y.size else {})


def mean_loss(sums: Arrays) -> dict[str, float]:
    """Returns the metric `loss`. It is left out if it is infinite, as a zero solution's relative error is."""
    total, count = sums["loss"]
    return {} if np.isinf(total) else {"loss": float(total / count)}


def with_checked_shape(prediction: Tensor, batch: Batch) -> Tensor:
    """Returns `prediction`, after checking that it is shaped like one frame of the solution, if any."""
    wanted = (len(batch["y"]), *batch["y"].shape[2:])
    if prediction.shape != wanted and wanted[-1]:
        advice = "If it takes channels first, give data.channels_first=true."
        raise InputError(
            f"model: its output has the shape {tuple(prediction.shape)}, but the solution has {wanted}. "
            f"{advice}"
        )
    return prediction


def _joined(fields: Sequence[Any], dtype: torch.dtype, pads: bool) -> Tensor:
    if not pads:
        return torch.from_numpy(np.stack(fields)).to(dtype)
    return nn.utils.rnn.pad_sequence([torch.tensor(field, dtype=dtype) for field in fields], batch_first=True)


def _lengths(batch: Batch) -> list[int | None]:
    return batch["lengths"] or [None] * len(batch["y"])


def _grid_positions(sample: Sample) -> np.ndarray:
    """Returns the positions, shaped (*grid, axes): the file's coordinates, or else those of the unit box."""
    ticks = [
        sample.ticks.get(axis, np.linspace(0, 1, n))
        for axis, n in zip("xyz", sample.x.shape[:-1], strict=False)
    ]
    return np.stack(np.meshgrid(*ticks, indexing="ij"), -1)

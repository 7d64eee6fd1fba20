"""The task for supervised learning with any model, dataset and loss function."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from runner.base.errors import InputError
from runner.contracts import Arrays, Batch, Draw, Forward, Progress, Task, sample_losses
from runner.contracts.losses import ignored_class
from runner.data.options import DatasetsOptions
from runner.data.samples import collate_samples, count_labels, cut_samples, has_class_labels, picked_output


class Supervised(Task):
    """Minimises the mean of `loss(model(input), target)` over the samples.

    A sample is a pair or a dict. An input that is a tuple or a dict is spread over the model's arguments.
    `sources` holds the options of each source, by name.
    """

    objective = "loss"
    weighs_tokens = weighs_labels = True

    def __init__(self, loss: Any, sources: Mapping[str, DatasetsOptions]) -> None:
        self._loss = loss
        self._sources = sources
        self.auxiliary = list(dict.fromkeys(name for s in sources.values() for name in s.auxiliary_losses))
        """The names of the model's further losses."""

    def collate(self, samples: list[Any], draw: Draw) -> Batch:
        """Returns the `inputs`, the `target`, and the samples' `weights` in the main and other losses."""
        options = self._sources[draw.source]
        inputs, target = collate_samples(samples, options, draw, hides_target=True)
        other = torch.ones(len(samples), dtype=draw.dtype)
        if draw.sample_weights:
            other = torch.tensor(draw.sample_weights, dtype=draw.dtype)
        main, form = other, self.sample_coupling.loss
        if draw.weighs_labels or form == "label_mean":
            main = count_labels(target, ignored_class(self._loss)).to(draw.dtype)
        batch = {
            "inputs": inputs,
            "target": target,
            "weights": {"main": main, "other": main if draw.weighs_labels else other},
            "output": options.output,
            "has_unlabelled": not main.all(),
        }
        batch["is_one_call"] = form == "label_mean"
        if form in ("mean", "sum"):
            # A mean over the samples that have labels would depend on which samples share a micro-batch.
            batch["is_one_call"] = not (has_class_labels(target) and ignored_class(self._loss) in target)
        return batch

    def cut_batch(self, batch: Batch, positions: list[int], num_samples: int) -> Batch:
        return cut_samples(batch, positions, num_samples)

    def counts(self, batch: Batch) -> dict[str, float]:
        weights = batch["weights"]
        return {"main": float(weights["main"].sum())} | {
            name: float(weights["other"].sum()) for name in self.auxiliary
        }

    def loss_weights(self, progress: Progress) -> dict[str, float]:
        weights = self._sources[progress.source].auxiliary_losses
        return {"main": 1.0} | {name: weights.get(name, 0.0) for name in self.auxiliary}

    def inputs(self, batch: Batch) -> Any:
        return tuple(batch["inputs"]) if isinstance(batch["inputs"], tuple | list) else batch["inputs"]

    def loss_from(self, output: Any, batch: Batch) -> dict[str, Tensor]:
        prediction, auxiliary = self._split_output(output, batch)
        weights = batch["weights"]
        sums = {"main": (self._main_losses(prediction, batch) * weights["main"]).sum()}
        return sums | {name: (values * weights["other"]).sum() for name, values in auxiliary.items()}

    def _main_losses(self, prediction: Any, batch: Batch) -> Tensor:
        """Returns (samples,) values, whose sum with the `main` weights is that of the samples' losses."""
        weights = batch["weights"]["main"]
        if batch["is_one_call"]:
            total = self._loss(prediction, batch["target"])
            losses = (total / len(weights) if self.sample_coupling.loss == "sum" else total).expand(
                len(weights)
            )
        else:
            losses = sample_losses(self._loss, prediction, batch["target"], len(weights))
        # The mean of a sample without labels may be NaN.
        return losses.where(weights > 0, 0) if batch["has_unlabelled"] else losses

    def score_sums(self, model: Forward, batch: Batch) -> dict[str, Tensor]:
        """Returns the weighted sum of each loss, and the sum of its weights, as (2,)."""
        prediction, auxiliary = self._split_output(self.call(model, batch), batch)
        zeros, weights = tree_map_only(Tensor, torch.zeros_like, prediction), batch["weights"]
        losses = {
            "loss": (self._main_losses(prediction, batch), weights["main"]),
            "baseline/loss": (self._main_losses(zeros, batch), weights["main"]),
            **{f"loss/{name}": (values, weights["other"]) for name, values in auxiliary.items()},
        }
        return {
            name: torch.stack([(values.double() * weight).sum(), weight.double().sum()])
            for name, (values, weight) in losses.items()
        }

    def scores(self, sums: Arrays, source: str) -> dict[str, float]:
        """Returns the mean of each loss. `baseline/loss` is the loss of a model that outputs zeros."""
        return {name: float(total / count) for name, (total, count) in sums.items()}

    def output_and_target(self, output: Any, batch: Batch) -> tuple[Any, Any]:
        return self._split_output(output, batch)[0], batch["target"]

    def residuals(self, model: Forward, batch: Batch) -> list[Tensor]:
        if self.auxiliary:
            raise InputError("optimizer=lkf cannot train data.auxiliary_losses. Use another optimizer.")
        prediction, _ = self._split_output(self.call(model, batch), batch)
        target = batch["target"]
        if not (
            isinstance(target, Tensor) and target.is_floating_point() and target.shape == prediction.shape
        ):
            raise InputError(
                "optimizer=lkf needs floating-point targets of the output's shape. Use another optimizer."
            )
        return list((target - prediction).reshape(len(target), -1))

    def _split_output(self, output: Any, batch: Batch) -> tuple[Any, Mapping[str, Tensor]]:
        """Separates the model's output into the prediction and the auxiliary losses of each sample."""
        if not self.auxiliary:
            return picked_output(output, batch["output"]), {}
        losses = output[1] if isinstance(output, tuple) and isinstance(output[-1], Mapping) else {}
        shapes = {name: tuple(values.shape) for name, values in losses.items()}
        expected = dict.fromkeys(self.auxiliary, (len(batch["weights"]["main"]),))
        if shapes != expected:
            raise InputError(
                f"data.auxiliary_losses needs the model to return (output, {expected}), not {shapes}."
            )
        return picked_output(output[0], batch["output"]), picked_output(losses, None)

"""The task for supervised learning with any model, dataset and loss function."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from runner.base.errors import InputError
from runner.contracts import Arrays, Batch, Draw, Forward, Progress, Task, sample_losses
from runner.contracts.task import ignored_class
from runner.data.options import DatasetsOptions
from runner.data.samples import collate_samples, count_labels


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
        self._auxiliary = list(dict.fromkeys(name for s in sources.values() for name in s.auxiliary_losses))

    def collate(self, samples: list[Any], draw: Draw) -> Batch:
        """Returns the `inputs`, the `target`, and the `weights` that the samples have in the loss."""
        inputs, target = collate_samples(samples, self._sources[draw.source], draw.dtype, hides_target=True)
        weights = torch.tensor(draw.sample_weights or [1] * len(samples), dtype=draw.dtype)
        if draw.weighs_labels:
            weights = count_labels(target, ignored_class(self._loss)).to(draw.dtype)
        batch = {"inputs": inputs, "target": target, "weights": weights}
        if draw.weighs_labels and not weights.all():
            batch["has_unlabelled"] = True
        return batch

    def counts(self, batch: Batch) -> dict[str, float]:
        return dict.fromkeys(["main", *self._auxiliary], float(batch["weights"].sum()))

    def loss_weights(self, progress: Progress) -> dict[str, float]:
        weights = self._sources[progress.source].auxiliary_losses
        return {"main": 1.0} | {name: weights.get(name, 0.0) for name in self._auxiliary}

    def inputs(self, batch: Batch) -> Any:
        return tuple(batch["inputs"]) if isinstance(batch["inputs"], tuple | list) else batch["inputs"]

    def loss_from(self, output: Any, batch: Batch) -> dict[str, Tensor]:
        prediction, auxiliary = self._split_output(output, batch)
        losses = {"main": self._main_losses(prediction, batch), **auxiliary}
        return {name: (values * batch["weights"]).sum() for name, values in losses.items()}

    def _main_losses(self, prediction: Any, batch: Batch) -> Tensor:
        """Returns the main loss of each sample, as (samples,)."""
        losses = sample_losses(self._loss, prediction, batch["target"], len(batch["weights"]))
        # The mean of a sample without labels may be NaN.
        return losses.where(batch["weights"] > 0, 0) if "has_unlabelled" in batch else losses

    def score_sums(self, model: Forward, batch: Batch) -> dict[str, Tensor]:
        prediction, auxiliary = self._split_output(self.call(model, batch), batch)
        losses = {
            "loss": self._main_losses(prediction, batch),
            "baseline/loss": self._main_losses(tree_map_only(Tensor, torch.zeros_like, prediction), batch),
            **{f"loss/{name}": values for name, values in auxiliary.items()},
            "count": torch.ones_like(batch["weights"]),
        }
        return {name: (values.double() * batch["weights"]).sum() for name, values in losses.items()}

    def scores(self, sums: Arrays, source: str) -> dict[str, float]:
        """Returns the mean of each loss. `baseline/loss` is the loss of a model that outputs zeros."""
        return {name: float(total / sums["count"]) for name, total in sums.items() if name != "count"}

    def residuals(self, model: Forward, batch: Batch) -> list[Tensor]:
        if self._auxiliary:
            raise InputError("optimizer=lkf cannot follow data.auxiliary_losses. Use another optimizer.")
        prediction, _ = self._split_output(self.call(model, batch), batch)
        target = batch["target"]
        if not (
            isinstance(target, Tensor) and target.is_floating_point() and target.shape == prediction.shape
        ):
            raise InputError(
                "optimizer=lkf needs real targets shaped like the output. Use another optimizer."
            )
        return list((target - prediction).reshape(len(target), -1))

    def _split_output(self, output: Any, batch: Batch) -> tuple[Any, Mapping[str, Tensor]]:
        """Separates the model's output into the prediction and the auxiliary losses of each sample."""
        # The loss is computed outside autocast, in full precision.
        output = tree_map_only(
            Tensor, lambda x: x.float() if x.dtype in (torch.half, torch.bfloat16) else x, output
        )
        if not self._auxiliary:
            return output, {}
        losses = output[1] if isinstance(output, tuple) and isinstance(output[-1], Mapping) else {}
        shapes = {name: tuple(values.shape) for name, values in losses.items()}
        expected = dict.fromkeys(self._auxiliary, (len(batch["weights"]),))
        if shapes != expected:
            raise InputError(
                f"data.auxiliary_losses needs the model to return (output, {expected}), not {shapes}."
            )
        return output[0], losses

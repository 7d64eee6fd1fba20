"""The task for a model that computes its own loss."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from runner.base.errors import InputError
from runner.contracts import Arrays, Batch, Draw, Forward, Progress, Task
from runner.data.options import DatasetsOptions
from runner.data.samples import count_labels, has_classes, join

_IGNORED = -100


class OwnLoss(Task):
    """That loss is a mean. Times the count of what it averages, it adds over micro-batches and ranks."""

    objective = "loss"
    weighs_tokens = weighs_labels = True
    may_not_add = True

    def __init__(self, options: Mapping[str, DatasetsOptions]) -> None:
        if any(each.auxiliary_losses for each in options.values()):
            raise InputError("data.auxiliary_losses needs a loss. With loss=null, add them in the model.")
        self._options, self._is_causal = options, False

    def initialise(self, model: nn.Module) -> None:
        generators: list[Any] = [m for m in model.modules() if getattr(m, "can_generate", bool)()]
        self._is_causal = any(not each.config.is_encoder_decoder for each in generators)

    def collate(self, samples: list[Any], draw: Draw) -> Batch:
        options = self._options[draw.source]
        inputs, target = join(samples, options, draw.dtype)
        if draw.sample_weights:
            return {"inputs": inputs, "count": float(sum(draw.sample_weights))}
        if not (has_classes(target) or draw.weighs_labels):
            return {"inputs": inputs, "count": float(len(samples))}
        shift = int(self._is_causal) if options.label_shift is None else options.label_shift
        counted = target[..., shift:] if has_classes(target) and target.ndim > 1 else target
        return {"inputs": inputs, "count": float(count_labels(counted, _IGNORED).sum())}

    def counts(self, batch: Batch) -> dict[str, float]:
        return {"main": batch["count"]}

    def loss_weights(self, progress: Progress) -> dict[str, float]:
        return {"main": 1.0}

    def inputs(self, batch: Batch) -> Any:
        return batch["inputs"]

    def loss_from(self, output: Any, batch: Batch) -> dict[str, Tensor]:
        mean = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
        mean = mean[0] if isinstance(mean, tuple | list) else mean
        if not isinstance(mean, Tensor) or mean.ndim:
            raise InputError(
                "loss=null: the model must return its mean loss, as a scalar: alone, first in a tuple, or "
                "under the name `loss`. Give the samples their labels, or choose a loss."
            )
        # The mean of no labels is NaN.
        return {"main": mean.double() * batch["count"] if batch["count"] else mean.nan_to_num() * 0}

    def score_sums(self, model: Forward, batch: Batch) -> dict[str, Tensor]:
        total = self.loss_sums(model, batch)["main"]
        return {"loss": total, "count": torch.full_like(total, batch["count"])}

    def scores(self, sums: Arrays, source: str) -> dict[str, float]:
        return {"loss": float(sums["loss"] / sums["count"])} if sums["count"] else {}

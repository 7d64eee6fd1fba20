"""The task for a model that computes its own loss, which `loss=null` selects."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from runner.base.errors import InputError
from runner.contracts import Arrays, Batch, Draw, Forward, Progress, Task
from runner.data.options import DatasetsOptions
from runner.data.samples import collate_samples, count_labels, cut_samples, has_class_labels, picked_output

_IGNORE_INDEX = -100
"""The class label that torch and transformers leave out of a loss."""


class OwnLoss(Task):
    """Trains a model that takes a whole sample and returns its mean loss, as the models of transformers do.

    Means do not add up over micro-batches and ranks. This task therefore multiplies each mean by the number
    of labels, tokens or samples that it averages. `options` holds the options of each source, by name.
    """

    objective = "loss"
    weighs_tokens = weighs_labels = True

    def __init__(self, options: Mapping[str, DatasetsOptions]) -> None:
        if any(each.auxiliary_losses for each in options.values()):
            raise InputError("data.auxiliary_losses needs a loss. With loss=null, add them in the model.")
        self._options = options
        self._is_causal = False

    def initialise(self, model: nn.Module) -> None:
        """Finds out whether the model holds a causal language model, whose loss skips the first label."""
        self._is_causal = any(map(_is_causal_language_model, model.modules()))

    def collate(self, samples: list[Any], draw: Draw) -> Batch:
        """Returns the model's `inputs`, the `target`, and each sample's count of what the loss averages."""
        options = self._options[draw.source]
        inputs, target = collate_samples(samples, options, draw)
        if draw.sample_weights:
            counts = torch.tensor(draw.sample_weights)
        elif has_class_labels(target) or draw.weighs_labels:
            shift = int(self._is_causal) if options.label_shift is None else options.label_shift
            is_sequence = has_class_labels(target) and target.ndim > 1
            counts = count_labels(target[..., shift:] if is_sequence else target, _IGNORE_INDEX)
        else:
            counts = torch.ones(len(samples))
        batch = {"inputs": inputs, "target": target, "counts": counts, "output": options.output}
        return batch | {"count": float(counts.sum())}

    def cut_batch(self, batch: Batch, positions: list[int], num_samples: int) -> Batch:
        part = cut_samples(batch, positions, num_samples)
        return part | {"count": float(part["counts"].sum())}

    def counts(self, batch: Batch) -> dict[str, float]:
        return {"main": batch["count"]}

    def loss_weights(self, progress: Progress) -> dict[str, float]:
        return {"main": 1.0}

    def inputs(self, batch: Batch) -> Any:
        return batch["inputs"]

    def loss_from(self, output: Any, batch: Batch) -> dict[str, Tensor]:
        """Finds the mean loss in the model's output, and turns it into a sum."""
        mean = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
        if isinstance(mean, tuple | list):
            mean = mean[0]
        if not isinstance(mean, Tensor) or mean.ndim:
            raise InputError(
                "loss=null: the model must return its mean loss, as a scalar: alone, first in a tuple, or "
                "under the name `loss`. Give the samples their labels, or choose a loss."
            )
        if not batch["count"]:  # The mean over no labels is NaN.
            return {"main": mean.nan_to_num() * 0}
        return {"main": mean.double() * batch["count"]}

    def score_sums(self, model: Forward, batch: Batch) -> dict[str, Tensor]:
        total = self.loss_sums(model, batch)["main"]
        return {"loss": total, "count": torch.full_like(total, batch["count"])}

    def scores(self, sums: Arrays, source: str) -> dict[str, float]:
        return {"loss": float(sums["loss"] / sums["count"])} if sums["count"] else {}

    def output_and_target(self, output: Any, batch: Batch) -> tuple[Any, Any]:
        return picked_output(output, batch["output"]), batch["target"]


def _is_causal_language_model(module: Any) -> bool:
    """Recognises a decoder-only model of transformers by its attributes, without importing that library."""
    return hasattr(module, "can_generate") and module.can_generate() and not module.config.is_encoder_decoder

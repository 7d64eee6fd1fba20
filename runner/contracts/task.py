"""The task: how a model learns from, and is scored on, one kind of sample."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from runner.base.errors import InputError
from runner.contracts.data import Draw, Statistics
from runner.contracts.fine_tuning import FineTuning
from runner.contracts.hooks import TaskHooks
from runner.contracts.values import Arrays, Batch, Forward, Progress, Recipe

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Task(FineTuning, TaskHooks, ABC):
    """Everything is a sum over samples, so that cutting a batch into micro-batches changes nothing.

    A task keeps no state that changes in training. On a batch it calls the model equally often on all ranks.
    """

    objective: str
    """The score that a sweep minimises."""

    num_examples = 0
    """How many validation samples `figures` wants."""

    weighs_tokens = False
    """Whether it can honour `Draw.sample_weights`."""

    weighs_labels = False
    """Whether it can honour `Draw.weighs_labels`."""

    may_not_add = False
    """Whether the loss might not be a sum over samples. The engine then tests that before it trains."""

    def prepare(self, model: Recipe, statistics: Statistics) -> Recipe:
        """Obtains the statistics and returns the whole model's recipe: sizes filled in, normaliser around."""
        return model

    def initialise(self, model: nn.Module) -> None:
        """Writes the statistics into the buffers of a new model. Saved weights are loaded after this."""

    @abstractmethod
    def collate(self, samples: list[Any], draw: Draw) -> Batch:
        """Joins samples on the host, perhaps in a loader worker."""

    @abstractmethod
    def counts(self, batch: Batch) -> dict[str, float]:
        """The divisor of each loss term, from the labels of a batch on the host. Absent means 0."""

    @abstractmethod
    def loss_weights(self, progress: Progress) -> dict[str, float]:
        """Every term's weight. The loss is Σ weight · sum / count, over the whole update."""

    def inputs(self, batch: Batch) -> Any:
        """What the model is called with. A dict, list or plain tuple is spread over its arguments."""
        return batch

    def loss_from(self, output: Any, batch: Batch) -> dict[str, Tensor]:
        """The terms as scalar sums, with no wait for the device."""
        raise InputError(f"{type(self).__name__} needs a method loss_from, or else loss_sums.")

    def loss_sums(self, model: Forward, batch: Batch) -> dict[str, Tensor]:
        """Override this in place of those two to call the model several times, equally often on all ranks."""
        return self.loss_from(self.call(model, batch), batch)

    def call(self, model: Forward, batch: Batch) -> Any:
        """The model's output for `inputs`."""
        inputs = self.inputs(batch)
        if isinstance(inputs, Mapping):
            return model(**inputs)
        return model(*inputs) if type(inputs) in (tuple, list) else model(inputs)

    @abstractmethod
    def score_sums(self, model: Forward, batch: Batch) -> dict[str, Tensor]:
        """float64 tensors that add over batches. Called in evaluation mode, with autograd off."""

    @abstractmethod
    def scores(self, sums: Arrays, source: str) -> dict[str, float]:
        """Scores in physical units, beside those of a trivial baseline."""

    def examples(self, model: Forward, batch: Batch) -> list[Any]:
        """For each sample, what `figures` shows of it, as NumPy data."""
        return []

    def figures(self, examples: list[Any], source: str) -> "dict[str, Figure]":
        """Pictures for `plots/` and TensorBoard, by name."""
        return {}

    def write_predictions(
        self, model: Forward, to_device: Callable[[Batch], Batch], source: str, stem: Path, steps: int
    ) -> Path | None:
        """Predicts the validation split, `steps` ahead, into `stem` plus the format's suffix.

        None leaves it to the engine, which writes what `call` returns for each sample.
        """
        return None


def sample_losses(
    loss: Callable[[Any, Any], Tensor], prediction: Any, target: Any, count: int | None = None
) -> Tensor:
    """(samples,) from any `loss(prediction, target)`. Another length than `count` is refused.

    A loss that keeps the sample axis is averaged over its other axes, without the class labels that it
    ignores. One that returns a single number is called for each sample in turn, since nothing says how it
    joined them.
    """
    values = loss(prediction, target)
    if not values.ndim:
        if any(isinstance(leaf, Tensor) and not leaf.ndim for leaf in tree_leaves(prediction)):
            raise InputError(
                "loss: it gives one number, and the model's output holds one that belongs to no sample. "
                "Give one value for each sample, or use loss=null for the model's own mean loss."
            )
        rows = (itemgetter(slice(index, index + 1)) for index in range(len(tree_leaves(target)[0])))
        values = torch.stack([loss(*tree_map_only(Tensor, row, (prediction, target))) for row in rows])
    if count is not None and len(values) != count:
        raise InputError(
            f"loss: it gives {len(values)} values for {count} samples. The first axis of the output and of "
            "the target must be the samples. For packed samples, write a Task that counts them itself."
        )
    if (
        count
        and isinstance(prediction, Tensor)
        and isinstance(target, Tensor)
        and _is_outer(values, prediction, target)
    ):
        shapes = f"an output of {tuple(prediction.shape)} against a target of {tuple(target.shape)}"
        raise InputError(f"loss: it broadcasts {shapes}, which compares unrelated entries. Reshape one.")
    has_classes = isinstance(target, Tensor) and target.dtype == torch.long and target.shape == values.shape
    if has_classes and values.ndim > 1:
        # How much padding a sample has depends on the others in its micro-batch.
        return values.flatten(1).sum(1) / (target != ignored_class(loss)).flatten(1).sum(1).clamp_min(1)
    return values.reshape(len(values), -1).mean(1)


def ignored_class(loss: object) -> int:
    return getattr(loss, "ignore_index", getattr(loss, "keywords", {}).get("ignore_index", -100))


def _is_outer(values: Tensor, prediction: Tensor, target: Tensor) -> bool:
    """Such as (B, B) from (B, 1) and (B,), where one side's samples meet another axis of the other."""
    lower, higher = sorted((prediction, target), key=Tensor.dim)
    is_repeated = 0 < lower.ndim < higher.ndim and values.shape[-lower.ndim :] == lower.shape
    return is_repeated and values.numel() > max(lower.numel(), higher.numel())

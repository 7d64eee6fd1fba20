"""Defines the task, which says how a model is trained and evaluated on one kind of sample."""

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
    """Base class for the training logic of a domain: batches, the loss, metrics and predictions.

    A subclass sets `objective`, and implements `collate`, `counts`, `loss_weights`, `loss_from`, `score_sums`
    and `scores`. The base classes `FineTuning` and `TaskHooks` describe further, optional methods.

    The engine splits each batch over ranks and micro-batches. For that to change nothing, follow these rules:

    - Return losses and metrics as *sums* over the samples, never as means. The engine adds the sums of all
      micro-batches, and divides the loss terms by the total `counts`.
    - Keep no state that changes during training, and take random numbers only from the seeds in `Draw`.
    - For each batch, call the model the same number of times on every rank.

    Where a method gets `source`, that is the name of a source in `data=mix`, or else the empty string.
    `runner.testing.check` tests a task against these rules.
    """

    objective: str
    """The name of the main metric, which is a key of `scores`. Sweeps minimise it."""

    num_examples = 0
    """The number of validation samples that `figures` should get."""

    weighs_tokens = False
    """Whether the task supports `training.weighting=token`, by applying `Draw.sample_weights`."""

    weighs_labels = False
    """Whether the task supports `training.weighting=label`, by following `Draw.weighs_labels`."""

    may_not_add = False
    """Whether the loss might not be a sum over samples. If so, the engine tests that before it trains."""

    def prepare(self, model: Recipe, statistics: Statistics) -> Recipe:
        """Returns the recipe of the whole model. It is called at every start, before the model is built.

        Override it to measure the training data, to fill in the sizes that depend on the data, and to wrap
        the network, for example in a normaliser. A wrapper holds the network under the key `network`.

        Args:
            model: The `model` config.
            statistics: Returns the values of a list of `Statistic`, measured or from the cache.
        """
        return model

    def initialise(self, model: nn.Module) -> None:
        """Writes the statistics into the buffers of a newly built model, before saved weights are loaded."""

    @abstractmethod
    def collate(self, samples: list[Any], draw: Draw) -> Batch:
        """Joins samples from `Source.read` into a micro-batch on the host. The engine moves it to the device.

        It may run in a loader worker, so it must not change the task.
        """

    @abstractmethod
    def counts(self, batch: Batch) -> dict[str, float]:
        """Returns the divisor of each loss term for this batch, such as its number of labelled entries.

        It gets the batch on the host, in training only, and without the model. A missing term counts as 0.
        """

    @abstractmethod
    def loss_weights(self, progress: Progress) -> dict[str, float]:
        """Returns the weight of every loss term at this step.

        The loss is the sum over the terms of weight × sum / count, where each term's sum and count are added
        over all ranks and micro-batches.
        """

    def inputs(self, batch: Batch) -> Any:
        """Returns the model's arguments. The default is the batch itself.

        A dict is passed as keyword arguments, and a list or a plain tuple as positional arguments. Anything
        else, including a named tuple, is passed as one argument.
        """
        return batch

    def loss_from(self, output: Any, batch: Batch) -> dict[str, Tensor]:
        """Returns each loss term, summed over the batch, as a scalar tensor. `output` is the model's output.

        Avoid anything that waits for the device, such as `.item()`.
        """
        raise InputError(f"{type(self).__name__} needs a method loss_from, or else loss_sums.")

    def loss_sums(self, model: Forward, batch: Batch) -> dict[str, Tensor]:
        """Calls the model and returns the sum of each loss term, using `inputs` and `loss_from`.

        To call the model several times, override this method instead of those two. All ranks must make the
        same number of calls.
        """
        return self.loss_from(self.call(model, batch), batch)

    def call(self, model: Forward, batch: Batch) -> Any:
        """Calls the model with `inputs(batch)`, and returns its output."""
        inputs = self.inputs(batch)
        if isinstance(inputs, Mapping):
            return model(**inputs)
        return model(*inputs) if type(inputs) in (tuple, list) else model(inputs)

    @abstractmethod
    def score_sums(self, model: Forward, batch: Batch) -> dict[str, Tensor]:
        """Returns the sums from which `scores` computes the metrics, as float64 tensors of fixed shapes.

        The engine adds them over all batches of a split. It runs in evaluation mode, with autograd off.
        """

    @abstractmethod
    def scores(self, sums: Arrays, source: str) -> dict[str, float]:
        """Returns the metrics by name, given the totals of `score_sums` over a whole split.

        Give them in physical units, and include those of a trivial baseline for comparison.
        """

    def examples(self, model: Forward, batch: Batch) -> list[Any]:
        """Returns one entry for each sample of the batch, with the NumPy data that `figures` plots."""
        return []

    def figures(self, examples: list[Any], source: str) -> "dict[str, Figure]":
        """Returns figures of the entries from `examples`, by name, for `plots/` and TensorBoard."""
        return {}

    def write_predictions(
        self, model: Forward, to_device: Callable[[Batch], Batch], source: str, stem: Path, steps: int
    ) -> Path | None:
        """Writes the `predict` command's output for the validation split, and returns the file's path.

        If it returns None, the default, the engine writes the output of `call` for each sample instead.

        Args:
            model: The trained model. Autograd is off.
            to_device: Moves a batch from the host to the model's device.
            source: The source in `data=mix` to predict, or else the empty string.
            stem: The path to write to, without a suffix. Add the suffix of your format.
            steps: The number of time steps to predict ahead, where that applies.
        """
        return None


def sample_losses(
    loss: Callable[[Any, Any], Tensor], prediction: Any, target: Any, count: int | None = None
) -> Tensor:
    """Returns the loss of each sample, of shape (samples,), from any function `loss(prediction, target)`.

    If `loss` keeps the sample axis, as with `reduction="none"`, its other axes are averaged. Class labels
    that it ignores (`ignore_index`) are left out of that average. If `loss` returns a single number, it is
    called again for each sample, because nothing tells whether that number is a mean or a sum.

    Args:
        loss: The loss function.
        prediction: The model's output: tensors, possibly nested, whose first axis is the samples.
        target: The labels, in the same form.
        count: The number of samples. If it is given, a loss of another length raises an `InputError`, and
            so does a loss that broadcasts the samples against each other.
    """
    values = loss(prediction, target)
    if not values.ndim:
        values = _one_sample_at_a_time(loss, prediction, target)
    if count is not None and len(values) != count:
        raise InputError(
            f"loss: it gives {len(values)} values for {count} samples. The first axis of the output and of "
            "the target must be the samples. For packed samples, write a Task that counts them itself."
        )
    are_tensors = isinstance(prediction, Tensor) and isinstance(target, Tensor)
    if count and are_tensors and _is_outer_broadcast(values, prediction, target):
        shapes = f"an output of {tuple(prediction.shape)} against a target of {tuple(target.shape)}"
        raise InputError(f"loss: it broadcasts {shapes}, which compares unrelated entries. Reshape one.")
    has_classes = isinstance(target, Tensor) and target.dtype == torch.long and target.shape == values.shape
    if has_classes and values.ndim > 1:
        # Padding must not count, because its amount depends on the other samples in the micro-batch.
        return values.flatten(1).sum(1) / (target != ignored_class(loss)).flatten(1).sum(1).clamp_min(1)
    return values.reshape(len(values), -1).mean(1)


def ignored_class(loss: object) -> int:
    """Returns the class label that `loss` ignores: its `ignore_index`, or torch's default of -100."""
    return getattr(loss, "ignore_index", getattr(loss, "keywords", {}).get("ignore_index", -100))


def _one_sample_at_a_time(loss: Callable[[Any, Any], Tensor], prediction: Any, target: Any) -> Tensor:
    """Calls a loss that returns a single number on each sample, as a batch of one, and stacks the results."""
    if any(isinstance(leaf, Tensor) and not leaf.ndim for leaf in tree_leaves(prediction)):
        raise InputError(
            "loss: it gives one number, and the model's output holds one that belongs to no sample. "
            "Give one value for each sample, or use loss=null for the model's own mean loss."
        )
    getters = (itemgetter(slice(index, index + 1)) for index in range(len(tree_leaves(target)[0])))
    return torch.stack([loss(*tree_map_only(Tensor, get, (prediction, target))) for get in getters])


def _is_outer_broadcast(values: Tensor, prediction: Tensor, target: Tensor) -> bool:
    """Returns whether the loss `values` came from broadcasting one side's sample axis against another axis.

    The typical case is a loss of shape (B, B), from a prediction (B, 1) and a target (B,).
    """
    lower, higher = sorted((prediction, target), key=Tensor.dim)
    is_repeated = 0 < lower.ndim < higher.ndim and values.shape[-lower.ndim :] == lower.shape
    return is_repeated and values.numel() > max(lower.numel(), higher.numel())

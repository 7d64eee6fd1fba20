"""Gives a loss one value for each sample, and sums over the whole update, however the batch is split."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from runner.base.errors import InputError
from runner.base.variables import holding

LossForm = Literal["each", "mean", "sum", "label_mean", "batch"]


@dataclass(frozen=True, kw_only=True)
class Coupling:
    """Says how the samples of a batch depend on each other in a task. By default they do not."""

    loss: LossForm = "each"
    """How the loss function relates to the losses of single samples.

    With `each`, it gives one value for each sample, or is called for each. With `mean`, `sum` and
    `label_mean` it gives their mean, their sum, or their mean weighted by the number of class labels. With
    `batch` it is none of these, and must see the whole batch.
    """
    shared: Sequence[str] = ()
    """The paths of the loss's arguments that belong to no sample, such as a learnt temperature."""
    collate: bool = False
    """Whether all samples of a batch must be collated together, and only then be cut into micro-batches."""
    is_indivisible: bool = False
    """Whether the model or the task itself must get all samples of a batch in one call."""


class LossCall(NamedTuple):
    """The arguments of one call of `sample_losses`."""

    loss: Callable[[Any, Any], Tensor]
    prediction: Any
    target: Any
    num_samples: int | None

    @property
    def rows(self) -> int:
        """The number of samples."""
        return self.num_samples or len(tree_leaves(self.target)[0])


_interceptor: ContextVar[Callable[[LossCall], Tensor] | None] = ContextVar("interceptor", default=None)


def intercepting_losses(interceptor: Callable[[LossCall], Tensor]) -> AbstractContextManager[None]:
    """Lets `interceptor` answer each call of `sample_losses` within the context.

    In this way the engine reaches a user's loss inside any task: to test it, and to show it the whole batch.
    """
    return holding(_interceptor, interceptor)


_adder: ContextVar[Callable[[Tensor], Tensor] | None] = ContextVar("adder", default=None)


def answering_update_sums(adder: Callable[[Tensor], Tensor]) -> AbstractContextManager[None]:
    """Lets `adder` answer each call of `sum_over_update` within the context."""
    return holding(_adder, adder)


def sum_over_update(values: Tensor) -> Tensor:
    """Returns the sum of `values` over all ranks and micro-batches of the update, without gradient.

    Use it in a task's loss for a factor that depends on the whole batch, such as how often each class is
    predicted. The task must set `uses_update_sum`, and call this exactly once for each micro-batch.

    Args:
        values: Sums over the micro-batch's samples, always of the same shape. The result is in float64.
    """
    own = values.detach().to(torch.float64, copy=True)
    return adder(own) if (adder := _adder.get()) else own


def sample_losses(
    loss: Callable[[Any, Any], Tensor], prediction: Any, target: Any, count: int | None = None
) -> Tensor:
    """Returns the loss of each sample, of shape (samples,), from any function `loss(prediction, target)`.

    If `loss` keeps the sample axis, as with `reduction="none"`, its other axes are averaged. Class labels
    that it ignores (`ignore_index`) are left out of that average. If `loss` returns a single number, it is
    called again for each sample. If the engine has found that `loss` compares samples with each other, the
    values come from one call on the whole batch.

    Args:
        loss: The loss function.
        prediction: The model's output: tensors, possibly nested, whose first axis is the samples.
        target: The labels, in the same form.
        count: The number of samples. If it is given, a loss of another length raises an `InputError`, and
            so does a loss that broadcasts the samples against each other.
    """
    call = LossCall(loss, prediction, target, count)
    if interceptor := _interceptor.get():
        return interceptor(call)
    values = loss(prediction, target)
    return mean_of_each_sample(values if values.ndim else _one_sample_at_a_time(call), call)


def batch_losses(call: LossCall) -> Tensor:
    """Calls the loss once, and returns (samples,) values. A single number is repeated for each sample."""
    values = call.loss(call.prediction, call.target)
    return mean_of_each_sample(values, call) if values.ndim else values.expand(call.rows)


def mean_of_each_sample(values: Tensor, call: LossCall) -> Tensor:
    """Checks the `values` that the loss of `call` gave, and averages all axes but that of the samples."""
    loss, prediction, target, count = call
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


def _one_sample_at_a_time(call: LossCall) -> Tensor:
    """Calls a loss that returns a single number on each sample, as a batch of one, and stacks the results."""
    loss, prediction, target, _ = call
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

"""Shows the whole batch to a loss that compares samples, however the batch is split.

The loss's arguments are gathered from all ranks and micro-batches. Each rank evaluates the loss on them, and
differentiates it by the predictions. A micro-batch then propagates its own rows of that gradient through the
model. With several micro-batches, the arguments come from a first pass without gradients. This is exact,
because both passes have the same seeds.

A loss that needs only one sum over the batch gets it from `sum_over_update`, by the same first pass.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import accumulate, count
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_leaves, tree_map_only, tree_unflatten

from runner.base.errors import InputError
from runner.base.seeds import derive_key
from runner.contracts import Batch, MicroBatch, Task
from runner.contracts.losses import (
    Coupling,
    LossCall,
    answering_update_sums,
    batch_losses,
    intercepting_losses,
)
from runner.engine.seeding import seed_everything
from runner.parallel.model import ShardedModel
from runner.parallel.world import World, raised_by_all

T = TypeVar("T")
Pass = Callable[[int, Batch], T]
"""Runs a task's method on the micro-batch of this index, which is given on the device."""


def over_whole_batch(
    run: Pass[T],
    model: ShardedModel,
    coupling: Coupling,
    micro_batches: Sequence[MicroBatch],
    seed: int,
    world: World | None = None,
) -> Pass[T]:
    """Returns `run`, changed so that a loss which couples samples gives the values of the whole batch.

    All ranks must call this, and then the result for each micro-batch in order. `world` has the ranks that
    share the batch, by default those of the model.
    """
    if coupling.loss != "batch":
        return run
    whole = _WholeBatch(world or model.world, coupling, micro_batches, seed)
    if len(micro_batches) > 1:

        def record(index: int, batch: Batch) -> None:
            with intercepting_losses(whole.recorder()):
                run(index, batch)

        _first_pass(record, model, micro_batches)

    def run_on_whole(index: int, batch: Batch) -> T:
        numbers = count()
        with intercepting_losses(lambda call: whole.losses(call, index, next(numbers))):
            return run(index, batch)

    return run_on_whole


def with_update_sum(
    run: Pass[T],
    model: ShardedModel,
    task: Task,
    micro_batches: Sequence[MicroBatch],
    world: World | None = None,
) -> Pass[T]:
    """Returns `run`, changed so that `sum_over_update` covers all ranks and micro-batches.

    It is called in the same way as `over_whole_batch`.
    """
    world = world or model.world

    def answered(adder: Callable[[int, Tensor], Tensor], index: int, batch: Batch) -> T:
        calls = count()

        def answer(values: Tensor) -> Tensor:
            # The argument of a second call might depend on the first one's result, which a first pass lacks.
            if next(calls) or not task.uses_update_sum:
                raise InputError(_NOT_ONCE)
            return adder(index, values)

        with answering_update_sums(answer):
            result = run(index, batch)
        if task.uses_update_sum and not next(calls):
            raise InputError(_NOT_ONCE)
        return result

    def counted(index: int, values: Tensor) -> Tensor:
        is_counted = world.mesh.counts_its_samples and not micro_batches[index].is_dummy
        return values if is_counted else torch.zeros_like(values)

    if not task.uses_update_sum or (len(micro_batches) == 1 and world.mesh.data == 1):
        return partial(answered, lambda _, values: values)
    # In a pipeline's training pass, only the last stage reaches the loss, so the ranks cannot meet there.
    if len(micro_batches) == 1 and world.mesh.pipeline == 1:
        return partial(answered, lambda index, values: world.sum(counted(index, values)))
    parts = []

    def record(index: int, values: Tensor) -> Tensor:
        parts.append(counted(index, values))
        return values.clone()

    _first_pass(partial(answered, record), model, micro_batches)
    total = world.sum(torch.stack(parts).sum(0))
    return partial(answered, lambda *_: total.clone())


_NOT_ONCE = (
    "A task whose loss calls sum_over_update must set uses_update_sum = True, and then call it exactly once "
    "for each micro-batch. Join several sums into one tensor."
)


def _first_pass(run: Pass[Any], model: ShardedModel, micro_batches: Sequence[MicroBatch]) -> None:
    """Calls `run` for each micro-batch without gradients, and leaves no trace in the model."""
    # The second pass updates the batch statistics, and must find them as the first pass did.
    buffers = {name: buffer.clone() for name, buffer in model.running_buffers().items()}
    # In training it must also be compiled alike, since compiled dropout draws other masks than eager.
    like_second_pass = model.training_pass if torch.is_grad_enabled() else nullcontext
    model.refresh_copies()
    with torch.no_grad():
        for index, micro_batch in enumerate(micro_batches):
            with like_second_pass():
                run(index, model.to_device(micro_batch.batch))
        for name, buffer in model.running_buffers().items():
            buffer.copy_(buffers[name])


class _Solution(NamedTuple):
    """The result of one call of the loss on the whole batch."""

    losses: Tensor
    """(samples,) each sample's loss."""
    gradients: dict[int, Tensor]
    """The gradient of their sum by each argument that may need one, by its index among the leaves."""
    is_shared: list[bool]
    """For each leaf of the arguments, whether it belongs to no sample."""
    starts: list[int]
    """The first row of each of this rank's micro-batches."""


class _WithGradients(torch.autograd.Function):
    """Returns `losses`, and makes the gradients of their sum by some tensors the given `gradients`."""

    @staticmethod
    def forward(ctx: Any, losses: Tensor, gradients: list[Tensor], *tensors: Tensor) -> Tensor:
        ctx.gradients = gradients
        return losses.clone()

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        # All samples have the same weight, since any other weighting is refused.
        return None, None, *(gradient * weights.mean().to(gradient.dtype) for gradient in ctx.gradients)


class _WholeBatch:
    """Answers the calls of `sample_losses` for one batch. A task may make several for each micro-batch."""

    def __init__(
        self, world: World, coupling: Coupling, micro_batches: Sequence[MicroBatch], seed: int
    ) -> None:
        self._world, self._shared, self._seed = world, coupling.shared, seed
        self._is_dummy = [micro_batch.is_dummy for micro_batch in micro_batches]
        self._recorded: list[list[LossCall]] = []
        self._solutions: dict[int, _Solution] = {}

    def recorder(self) -> Callable[[LossCall], Tensor]:
        """Returns an interceptor that keeps the calls of the next micro-batch, and answers with zeros."""
        calls: list[LossCall] = []
        self._recorded.append(calls)

        def record(call: LossCall) -> Tensor:
            prediction = tree_map_only(Tensor, Tensor.clone, call.prediction)
            calls.append(call._replace(prediction=prediction))
            return torch.zeros(call.rows, device=self._world.device)

        return record

    def losses(self, call: LossCall, index: int, number: int) -> Tensor:
        """Returns the (samples,) losses for the `number`-th call of the micro-batch `index`."""
        if self._world.mesh.data == 1 and not self._recorded:
            return self._evaluate(call, number)
        if len({len(calls) for calls in self._recorded}) > 1:
            raise InputError(_UNEVEN)
        if number not in self._solutions:
            parts = [calls[number] for calls in self._recorded] or [call]
            self._solutions[number] = self._solve(parts, number)
        losses, gradients, is_shared, starts = self._solutions[number]
        # A dummy batch has the weight zero, so any rows will do for it.
        start = 0 if self._is_dummy[index] else starts[index]
        rows, leaves = slice(start, start + call.rows), tree_leaves((call.prediction, call.target))
        own = [
            gradient * call.rows / len(losses) if is_shared[leaf] else gradient[rows]
            for leaf, gradient in gradients.items()
        ]
        return _WithGradients.apply(losses[rows], own, *(leaves[leaf] for leaf in gradients))

    def _evaluate(self, call: LossCall, number: int) -> Tensor:
        seed_everything(self._world.device, derive_key(self._seed, "loss", number))
        return batch_losses(call)

    def _solve(self, parts: list[LossCall], number: int) -> _Solution:
        """Gathers the arguments of one call from all micro-batches and ranks, and evaluates the loss."""
        paths, structure = tree_flatten_with_path((parts[0].prediction, parts[0].target))
        is_shared = [
            not isinstance(leaf, Tensor) or not leaf.ndim or keystr(path) in self._shared
            for path, leaf in paths
        ]
        columns = [tree_leaves((part.prediction, part.target)) for part in parts]
        sizes = [0 if is_dummy else part.rows for part, is_dummy in zip(parts, self._is_dummy, strict=True)]
        starts, total = self._places(sizes, set(map(partial(_form, is_shared), parts)))
        joined = [
            tensors[0] if shared else self._join(tensors, starts, sizes, total)
            for shared, tensors in zip(is_shared, zip(*columns, strict=True), strict=True)
        ]
        variables = {}
        if torch.is_grad_enabled():
            for leaf, value in enumerate(joined[: len(tree_leaves(parts[0].prediction))]):
                if isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex()):
                    joined[leaf] = variables[leaf] = value.detach().requires_grad_()
        prediction, target = tree_unflatten(joined, structure)
        losses = self._evaluate(LossCall(parts[0].loss, prediction, target, total), number)
        gradients = {}
        if losses.requires_grad:
            found = torch.autograd.grad(losses.sum(), list(variables.values()), allow_unused=True)
            gradients = {leaf: each for leaf, each in zip(variables, found, strict=True) if each is not None}
        return _Solution(losses.detach(), gradients, is_shared, starts)

    def _places(self, sizes: list[int], forms: set[str | None]) -> tuple[list[int], int]:
        """Returns the first row of each of this rank's micro-batches in the whole batch, and its length."""
        world = self._world
        of_ranks = world.host.gather((world.mesh.index("data"), sum(sizes), list(forms)))
        forms = {form for _, _, each in of_ranks for form in each}
        if len(forms) > 1 or None in forms:
            raise raised_by_all(InputError(_UNEVEN))
        rows = {rank: size for rank, size, _ in of_ranks}
        first = sum(size for rank, size in rows.items() if rank < world.mesh.index("data"))
        return list(accumulate(sizes[:-1], initial=first)), sum(rows.values())

    def _join(self, tensors: Sequence[Tensor], starts: list[int], sizes: list[int], total: int) -> Tensor:
        """Concatenates one argument over all micro-batches and ranks."""
        joined = tensors[0].new_zeros(total, *tensors[0].shape[1:])
        if self._world.mesh.counts_its_samples:
            for tensor, start, size in zip(tensors, starts, sizes, strict=True):
                joined[start : start + size] = tensor.detach()[:size]
        # Only one rank has anything but zeros in a row, so a sum of the bytes is an all-gather of any dtype.
        self._world.sum(joined.view(-1).view(torch.uint8))
        return joined


_UNEVEN = (
    "loss: it compares the samples of a batch, but the outputs or targets of the micro-batches and ranks "
    "cannot be joined. Give them one row for each sample and pad them to one size, or train in one process "
    "without micro-batches."
)


def _form(is_shared: list[bool], call: LossCall) -> str | None:
    """Describes what all micro-batches must agree in to be joined. It is None if rows are not samples."""
    leaves = tree_leaves((call.prediction, call.target))
    shapes = [leaf.shape for leaf, shared in zip(leaves, is_shared, strict=False) if not shared]
    has_rows = all(shape[:1] == (call.rows,) for shape in shapes)
    return f"{len(leaves)} {[shape[1:] for shape in shapes]}" if has_rows else None

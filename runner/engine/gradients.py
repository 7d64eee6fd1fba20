"""Computes the gradient of one update's loss, over all ranks and micro-batches."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from runner.contracts import Batch, MicroBatch, Progress, Task
from runner.engine.objective import Objective, seed_forward_pass
from runner.parallel.model import ShardedModel


def accumulate_gradients(
    model: ShardedModel,
    task: Task,
    micro_batches: Sequence[MicroBatch],
    progress: Progress,
    scale: float,
    timing: Callable[[str], AbstractContextManager[Any]],
) -> Objective:
    """Leaves the gradient of the loss times `scale` in the parameters, and returns the loss terms."""
    objective = Objective(task, micro_batches, progress, model.world)

    def loss(index: int, batch: Batch) -> Tensor:
        seed_forward_pass(model.world, progress, index)
        return objective.add(index, task.loss_sums(model, batch), scale)

    model.forward_backward(micro_batches, loss, timing)
    return objective

"""Computes the gradient of one update's loss, over all ranks and micro-batches."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from runner.contracts import Batch, MicroBatch, Progress, Task
from runner.engine.objective import Objective
from runner.engine.seeding import seed_forward_pass
from runner.engine.whole_batch import over_whole_batch, with_update_sum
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

    def loss_sums(index: int, batch: Batch) -> dict[str, Tensor]:
        seed_forward_pass(model.world, progress, index)
        return task.loss_sums(model, batch)

    with timing("forward"):
        encoded = model.with_images_encoded(loss_sums, micro_batches, progress.update_key)
    summed = with_update_sum(encoded, model, task, micro_batches)
    sums = over_whole_batch(summed, model, task.sample_coupling, micro_batches, progress.update_key)
    model.forward_backward(
        micro_batches, lambda index, batch: objective.add(index, sums(index, batch), scale), timing
    )
    return objective

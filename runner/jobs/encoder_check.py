"""Finds samples with images, so that `training.encoder_parallel` refuses a model before its training."""

import copy
import logging
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor

from runner.contracts import Batch, MicroBatch, Task
from runner.data.loader import Loader, RankBatch
from runner.data.task_data import TaskData
from runner.jobs.context import Context
from runner.jobs.probing import few_ids, request_for, restoring_state
from runner.jobs.workload import Workload
from runner.parallel.model import ShardedModel

log = logging.getLogger(__name__)

_MAX_SAMPLES = 256
_MAX_COSTS = 1_000_000


def check_encoder(
    context: Context, workload: Workload, model: ShardedModel, makes_passes: bool
) -> dict[str, list[int]]:
    """Returns, for each data set, the id of a training sample that has images, or is likeliest to have some.

    If it `makes_passes`, it also tries each sample out, and leaves the model as it was. All ranks must call
    it.
    """
    loader, chosen, has_images = workload.loader(context), {}, False
    for data in loader.data_with("train"):
        split, load = data.splits["train"], partial(_micro_batch, context, loader, data)
        stride = len(split.source) // _MAX_COSTS + 1
        beyond_tokens = split.costs[::stride] - split.sizes[::stride]  # Such a cost hints at images.
        ids = [stride * int(beyond_tokens.argmax()), *few_ids(split.source, _MAX_SAMPLES)]
        run = partial(data.task.loss_sums, model)
        found = next(([index] for index in ids if model.calls_encoder(run, load(index))), None)
        chosen[data.name], has_images = found or ids[:1], has_images or bool(found)
        if makes_passes:
            _try_out(model, data.task, load(*chosen[data.name]))
    if not has_images:
        log.warning(
            "training.encoder_parallel may have no effect: none of up to %d samples reaches the encoder "
            "before another layer with weights.",
            _MAX_SAMPLES,
        )
    return chosen


def _micro_batch(context: Context, loader: Loader, data: TaskData, index: int) -> MicroBatch:
    """Returns this rank's part of a batch of one sample. All ranks must call it."""
    request = request_for(data, [index])
    num_slices = loader.splitter.num_slices(data.splits["train"].sizes[[index]])
    with context.world.no_timeout.failing_together():
        return RankBatch(request, data, loader[request], num_slices).micro_batches[0]


def _try_out(model: ShardedModel, task: Task, micro_batch: MicroBatch) -> None:
    """Makes a plain pass, in which the model explains bad inputs, and then a pass of training."""

    def loss(index: int, batch: Batch) -> Tensor:
        return torch.stack([total.double().sum() for total in task.loss_sums(model, batch).values()]).sum()

    with restoring_state(model.module):
        with model.evaluating():
            loss(0, model.to_device(copy.deepcopy(micro_batch.batch)))
        encoded = model.with_images_encoded(loss, [micro_batch], 0)
        model.forward_backward([micro_batch], encoded, lambda _: nullcontext())
        model.finish_gradients([model.to_device(torch.zeros((), dtype=torch.float64))])
        model.clear_gradients()

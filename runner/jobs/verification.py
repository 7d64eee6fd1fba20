"""Checks that a saved model, loaded as a user would load it, computes what the live one does."""

from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from runner.base.errors import InputError, RunError
from runner.config.training import Training
from runner.contracts.losses import intercepting_losses
from runner.data.loader import Loader
from runner.data.splitter import BatchSplitter
from runner.engine.evaluation import recording
from runner.jobs.context import Context
from runner.jobs.probing import few_ids, probing, rounding_tolerance
from runner.parallel.devices import seed_generators
from runner.parallel.host_generators import seed_host_generators
from runner.parallel.model import ShardedModel
from runner.parallel.world import World, raised_by_all
from runner.store.model_file import SavedModel, load_weights, read_model

MAX_WHOLE_BYTES = 1 << 30
"""The size of the largest model of which rank 0 builds a second, whole copy."""

_CURE = (
    "Keep all that the model's output depends on in parameters and persistent buffers (register_buffer), "
    "not in plain attributes."
)

Results = dict[str, list[Tensor]]
"""For each data set, the tensors that a model gives for a few of its samples."""


def refuse_unloadable(context: Context, model: ShardedModel, loader: Loader, header: SavedModel) -> None:
    """Refuses a new model that its recipe and weights do not rebuild. All ranks must call it."""
    training = context.settings.training
    live = _results(model, loader, training)
    if not live or not _can_be_built_whole(model, loader, training, live):
        return

    def compare(weights: Mapping[str, Tensor]) -> None:
        if problem := _difference_of_whole(context, loader, replace(header, weights=weights), live):
            raise InputError(f"model: loaded from its file it would be another model, as {problem}. {_CURE}")

    model.call_with_full_weights(compare)


def verify_model_file(context: Context, model: ShardedModel, loader: Loader, path: Path) -> None:
    """Raises a `RunError` unless the file `path` holds the live model. All ranks must call it.

    If no second copy fits beside the live model, the file is loaded into that, in the run's layout.
    """
    training, channel = context.settings.training, context.world.no_timeout
    if not (live := _results(model, loader, training)):
        return
    if _can_be_built_whole(model, loader, training, live):
        problem = channel.on_main(lambda: _difference_of_whole(context, loader, read_model(path), live))
    else:
        load_in_place(context, model, path)
        of_ranks = channel.gather(_difference(_results(model, loader, training), live, training))
        problem = next(filter(None, of_ranks), None)
    if problem:
        message = f"{path} is not the model that was validated: {problem}. {_CURE} The checkpoints are kept."
        raise raised_by_all(RunError(message))


def load_in_place(context: Context, model: ShardedModel, path: Path) -> None:
    """Gives the live model the weights of a model file. All ranks must call it."""
    with context.world.no_timeout.failing_together():
        load_weights(model.parameters | model.buffers(), read_model(path).weights, model.meta_tensors)


def _can_be_built_whole(model: ShardedModel, loader: Loader, training: Training, live: Results) -> bool:
    """Tells whether a second, whole model fits on rank 0, and can be expected to give the `live` results."""
    if sum(tensor.nbytes for tensor in model.meta_tensors.values()) > MAX_WHOLE_BYTES:
        return False
    if training.min_world_size == 1:
        return True
    # The ranks of a split model each draw their own noise, which one process cannot repeat.
    draws_noise = bool(_difference(_results(model, loader, training, seed=1), live, training))
    return not any(model.world.host.gather(draws_noise))


def _difference_of_whole(context: Context, loader: Loader, saved: SavedModel, live: Results) -> str | None:
    training = context.settings.training
    alone = Training(precision=training.precision, micro_batch_size=training.micro_batch_size)
    whole = ShardedModel(saved.build(), World(device=context.world.device), alone)
    return _difference(_results(whole, loader, alone), live, training)


def _results(model: ShardedModel, loader: Loader, training: Training, seed: int = 0) -> Results:
    """Validates the same few samples on each rank, and returns the output of the model's first call.

    Equal outputs give equal metrics, and unlike an accuracy they do not jump with a rounding error. The
    task's sums stand in for an output that holds no tensors. Without validation data it takes training
    samples, and the result is empty if the task cannot evaluate those.
    """
    alone = replace(loader, splitter=BatchSplitter(), rank=0, workers=0)
    split = "val" if loader.data_with("val") else "train"
    results = {}
    with probing(model, training), nullcontext() if split == "val" else suppress(Exception):
        for data in loader.data_with(split):
            ids = few_ids(data.splits[split].source, min(training.micro_batch_size or 2, 2))
            (micro_batch,) = next(alone.evaluation_batches(data, split, ids)).micro_batches
            seed_host_generators(seed)
            seed_generators(model.world.device, seed)
            batch, outputs = model.to_device(micro_batch.batch), list[Any]()
            # A loss that compares samples need not work on so few.
            with intercepting_losses(lambda call: torch.zeros(call.rows, device=model.world.device)):
                sums = data.task.score_sums(recording(model, outputs.append), batch)
            results[data.with_prefix(split)] = _real_tensors(outputs[:1]) or _real_tensors(sums)
    return results


def _real_tensors(value: Any) -> list[Tensor]:
    """Returns the floating-point and complex tensors in `value`, on the CPU."""
    tensors = (leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor))
    return [each.detach().cpu() for each in tensors if each.is_floating_point() or each.is_complex()]


def _difference(loaded: Results, live: Results, training: Training) -> str | None:
    """Describes the first difference between two results that rounding does not explain, if there is one."""
    for name, tensors in live.items():
        if [each.shape for each in tensors] != [each.shape for each in loaded.get(name, [])]:
            return f"its output for data.{name} has other shapes"
        for pair in zip(tensors, loaded[name], strict=True):
            ours, theirs = (each.to(torch.complex128).nan_to_num(0, 0, 0) for each in pair)
            gap, size = float((ours - theirs).norm()), max(float(ours.norm()), float(theirs.norm()))
            if gap > 10 * rounding_tolerance(training) * size:
                return f"its output for data.{name} differs by {100 * gap / size:.2g}%"
    return None

"""Checks that a saved model, loaded as a user would load it, computes what the live one does."""

import copy
import logging
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from runner.base.errors import InputError, RunError
from runner.config.training import Training
from runner.contracts import Batch, Task
from runner.contracts.losses import intercepting_losses
from runner.data.loader import Loader
from runner.engine.evaluation import recording
from runner.engine.seeding import seed_everything
from runner.jobs.context import Context
from runner.jobs.probing import probing, real_tensors, rounding_tolerance, spaced_entries
from runner.multitask import MultiTask
from runner.parallel.model import ShardedModel
from runner.parallel.token_slices import connect_slices
from runner.parallel.world import World, raised_by_all
from runner.store.model_file import SavedModel, load_weights, read_model

log = logging.getLogger(__name__)

MAX_WHOLE_BYTES = 1 << 30
"""The size of the largest model of which a rank builds a second, whole copy."""

_CURE = (
    "Keep all that the model's output depends on in parameters and persistent buffers (register_buffer), "
    "not in plain attributes. checkpoint.verify_model=false accepts the difference."
)

Results = dict[str, list[Tensor]]
"""For each data set, the tensors that a model gives for a few of its samples."""


def refuse_unloadable(context: Context, model: ShardedModel, loader: Loader, header: SavedModel) -> None:
    """Refuses a new model that its recipe and weights do not rebuild. All ranks must call it."""
    reference = _Reference(context, model, loader)

    def compare(weights: Mapping[str, Tensor]) -> None:
        if problem := reference.difference_of_whole(replace(header, weights=weights)):
            raise _unloadable(problem)

    if not (reference.results and reference.allows_whole):
        return
    if not reference.is_sliced:
        model.call_with_full_weights(compare)
        return
    copies: dict[str, Tensor] = {}
    model.call_with_full_weights(lambda weights: copies.update({n: weights[n].data.cpu() for n in weights}))
    channel = context.world.no_timeout
    saved = replace(header, weights=channel.broadcast(copies))
    if problem := next(filter(None, channel.gather(reference.difference_of_whole(saved))), None):
        raise raised_by_all(_unloadable(problem))


def _unloadable(problem: str) -> InputError:
    return InputError(f"model: loaded from its file it would be another model, as {problem}. {_CURE}")


def verify_model_file(context: Context, model: ShardedModel, loader: Loader, path: Path) -> None:
    """Raises a `RunError` unless the file `path` holds the live model. All ranks must call it.

    If no second copy fits beside the live model, the file is loaded into that, in the run's layout.
    """
    reference, channel = _Reference(context, model, loader), context.world.no_timeout
    if not reference.results:
        log.info("The model file is not checked, as the live model does not repeat its own output.")
        return
    if not reference.allows_whole:
        load_in_place(context, model, path)
        problems = channel.gather(reference.difference(model))
    elif reference.is_sliced:
        with channel.failing_together():
            saved = read_model(path)
        problems = channel.gather(reference.difference_of_whole(saved))
    else:
        problems = [channel.on_main(lambda: reference.difference_of_whole(read_model(path)))]
    if problem := next(filter(None, problems), None):
        message = f"{path} is not the model that was validated: {problem}. {_CURE} The checkpoints are kept."
        raise raised_by_all(RunError(message))


def load_in_place(context: Context, model: ShardedModel, path: Path) -> None:
    """Gives the live model the weights of a model file. All ranks must call it."""
    with context.world.no_timeout.failing_together():
        load_weights(model.parameters | model.buffers(), read_model(path).weights, model.meta_tensors)


class _Reference:
    """The live model's outputs for the first micro-batch of each data set, which every rank evaluates.

    Equal outputs give equal metrics, and unlike an accuracy they do not jump with a rounding error. All ranks
    must make it together.
    """

    def __init__(self, context: Context, model: ShardedModel, loader: Loader) -> None:
        self._training, self._world, self._device = context.settings.training, model.world, model.world.device
        self._batches: list[tuple[str, Task, Batch]] = []
        split = "val" if loader.data_with("val") else "train"
        self.is_sliced = False
        """Whether ranks share the tokens of a batch, so that none can evaluate it alone."""
        rank = loader.rank if max(loader.splitter.slice_counts) > 1 else 0
        alone = replace(loader, rank=rank, workers=0, pin_memory=False)
        # Without validation data, a task need not be able to evaluate at all.
        self._tolerated = [Exception] if split == "train" else []
        for data in loader.data_with(split):
            with suppress(*self._tolerated):
                first = next(alone.evaluation_batches(data, split))
                self.is_sliced |= first.num_slices > 1
                self._batches.append((data.with_prefix(split), data.task, first.micro_batches[0].batch))
        self.results = self._outputs(model)
        """It is empty if the model cannot be evaluated, or draws from a generator that no seed reaches."""

        def varies(seed: int) -> bool:
            return any(model.world.host.max([bool(self.difference(model, seed))]))

        if varies(seed=0):
            self.results = {}
        fits = sum(tensor.nbytes for tensor in model.meta_tensors.values()) <= MAX_WHOLE_BYTES
        # The ranks of a split model each draw their own noise, which one process cannot repeat.
        self.allows_whole = fits and (self._training.min_world_size == 1 or not varies(seed=1))
        """Whether a second, whole model fits on a rank, and can be expected to give the `results`."""

    def difference_of_whole(self, saved: SavedModel) -> str | None:
        """Builds the saved model, and returns its `difference`. If `is_sliced`, all ranks must call it."""
        with self._world.no_timeout.failing_together() if self.is_sliced else nullcontext():
            module = saved.build()
        if self.is_sliced:
            branches = module.tasks.values() if isinstance(module, MultiTask) else [module]
            connect_slices(branches, self._world, self._training)
        alone = Training(precision=self._training.precision)
        return self.difference(ShardedModel(module, World(device=self._device), alone))

    def difference(self, model: ShardedModel, seed: int = 0) -> str | None:
        """Describes the first difference from the `results` that rounding does not explain, if any."""
        found = self._outputs(model, seed)
        for name, tensors in self.results.items():
            if [each.shape for each in tensors] != [each.shape for each in found.get(name, [])]:
                return f"its output for data.{name} has other shapes"
            for pair in zip(tensors, found[name], strict=True):
                ours, theirs = (each.nan_to_num(0, 0, 0) for each in pair)
                gap, size = float((ours - theirs).norm()), max(float(ours.norm()), float(theirs.norm()))
                if gap > 10 * rounding_tolerance(self._training) * size:
                    return f"its output for data.{name} differs by {100 * gap / size:.2g}%"
        return None

    def _outputs(self, model: ShardedModel, seed: int = 0) -> Results:
        """Returns the output of the model's first call for each batch, or else the task's sums."""
        results = {}
        # A loss that compares samples need not work on a part of a batch.
        without_losses = intercepting_losses(lambda call: torch.zeros(call.rows, device=self._device))
        with probing(model, self._training), without_losses, suppress(*self._tolerated):
            for name, task, batch in self._batches:
                seed_everything(self._device, seed)
                outputs: list[Any] = []
                sums = task.score_sums(
                    recording(model, outputs.append), model.to_device(copy.deepcopy(batch))
                )
                results[name] = list(map(spaced_entries, real_tensors(outputs[:1]) or real_tensors(sums)))
        return results

"""Tries a task on a few samples together and apart, to find out how they depend on each other.

It runs without gradients, dropout and batch statistics, and changes nothing in the run.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from runner.base.errors import InputError
from runner.contracts import Batch, Draw, Task
from runner.contracts.losses import Coupling, LossCall, intercepting_losses
from runner.data.collate_traits import CollateTraits, collate_traits
from runner.data.loader import Loader, RankBatch
from runner.data.loss_forms import loss_form, shared_arguments
from runner.data.own_loss import OwnLoss
from runner.data.splitter import BatchSplitter
from runner.data.supervised import Supervised
from runner.data.task_data import TaskData
from runner.engine.seeding import seed_everything
from runner.engine.whole_batch import over_whole_batch, with_update_sum
from runner.jobs.context import Context
from runner.jobs.probing import few_ids, request_for, restoring_state, rounding_tolerance
from runner.parallel.model import ShardedModel
from runner.parallel.world import World, raised_by_all

log = logging.getLogger(__name__)

_GROUP_SIZE = 4
_NUM_SAMPLES = 12
_STILL_LAYERS = (nn.modules.dropout._DropoutNd, nn.modules.batchnorm._NormBase, nn.MultiheadAttention)


class CouplingProbe:
    """Tries one task on a few samples of one data set. Every rank works on the same samples.

    It must be used within `probing`. With `in_training`, the model is called in training mode, in which it
    may compute further terms.
    """

    def __init__(
        self,
        context: Context,
        loader: Loader,
        model: ShardedModel,
        task: Task,
        data: TaskData,
        in_training: bool,
    ) -> None:
        training = context.settings.training
        self._training, self._model, self._task, self._data = training, model, task, data
        self._loader = replace(loader, rank=0, workers=0, pin_memory=False, few_shapes=False)
        self._split = next(iter(data.splits))
        self._in_training = in_training
        self._has_batch_statistics = False
        self._batch_size = data.batch_size or (_NUM_SAMPLES if training.batch_tokens else training.batch_size)
        # Without gradients, twice the samples of a training pass should fit into memory.
        self._in_a_pass = training.micro_batch_size or math.ceil(self._batch_size / context.world.mesh.data)
        ids = few_ids(data.splits[self._split].source, _NUM_SAMPLES)
        self._size = size = min(self._batch_size, 2 * self._in_a_pass, _GROUP_SIZE, len(ids))
        self._groups = [ids[start : start + size] for start in range(0, len(ids) - size + 1, size)]

    def coupling(self) -> Coupling | None:
        """Returns the cheapest coupling with which the loss does not depend on how a batch is split.

        It returns None if the model cannot be tried, for example because it needs gradients or more samples.
        """
        self._task.sample_coupling = Coupling()
        if self._size < 2:
            return Coupling()
        try:
            calls = [self._loss_calls(ids) for ids in (self._groups[0], self._groups[0][1:])]
        except Exception as error:  # If this is a fault, the first update will show it.
            log.debug("The model cannot be tried on a few samples: %r", error)
            # Samples that cannot share a batch, as those of different shapes, cannot be compared either.
            is_one_by_one = self._in_a_pass == 1 and not isinstance(error, torch.OutOfMemoryError)
            return Coupling() if is_one_by_one and self._training.coupling == "auto" else None
        base = self._coupling_of_loss(*calls)
        try:
            wholes = [self._mean_losses(base, ids, None) for ids in self._groups]
        except Exception as error:
            log.debug("The loss cannot be tried on a few samples: %r", error)
            return base
        self._refuse_mixed_validation()
        is_repeatable = self._agree(wholes[0], self._mean_losses(base, self._groups[0], None, seed=1))
        # Noise leaves nothing to compare, and batch statistics are known to depend on the layout.
        if base.is_indivisible or not is_repeatable or self._has_batch_statistics:
            return base
        collated_whole, traits = replace(base, collate=True), self._collate_traits(self._split)
        for candidate in (collated_whole, base) if traits.is_random else (base, collated_whole):
            if self._can_be_split(candidate, wholes):
                return candidate
        # Random augmentation of a batch that cannot be cut is like dropout: other draws, but the same loss.
        return replace(base, is_indivisible=traits.mixes or not traits.is_random)

    def _call_model(self, *arguments: Any, **keywords: Any) -> Any:
        if not self._in_training:
            return self._model(*arguments, **keywords)
        module = self._model.module
        with restoring_state(module) as has_changed_buffers:
            module.train()
            for layer in module.modules():
                if isinstance(layer, _STILL_LAYERS):
                    layer.eval()
            output = self._model(*arguments, **keywords)
            self._has_batch_statistics |= any(self._model.world.host.max([has_changed_buffers()]))
        return output

    def _batch(self, ids: list[int], micro_batch_size: int | None) -> RankBatch:
        request = request_for(self._data, ids, self._split)
        loader = replace(self._loader, splitter=BatchSplitter(micro_batch_size=micro_batch_size))
        return RankBatch(request, self._data, loader[request])

    def _loss_calls(self, ids: list[int]) -> list[LossCall]:
        """Returns the task's calls of `sample_losses` for these samples, without making them."""
        calls = []

        def record(call: LossCall) -> Tensor:
            calls.append(call)
            return torch.zeros(call.rows, device=self._model.world.device)

        (micro_batch,) = self._batch(ids, None).micro_batches
        with intercepting_losses(record):
            self._data.task.loss_sums(self._call_model, self._model.to_device(micro_batch.batch))
        return calls

    def _coupling_of_loss(self, calls: list[LossCall], of_fewer: list[LossCall]) -> Coupling:
        """Tries the loss function on the arguments that the task gives it."""
        is_forced = self._training.coupling == "batch"
        if not calls:
            has_weights = isinstance(self._task, OwnLoss) and _has_class_weights(self._model.module)
            return Coupling(is_indivisible=is_forced or has_weights)
        call = calls[0]
        if call.rows != self._size:  # The task shows the loss one sample at a time.
            return Coupling(is_indivisible=is_forced)
        shared = tuple(shared_arguments(call, of_fewer[0]))
        form = loss_form(call, shared, self._batch_size)
        if form != "batch" and not is_forced:
            return Coupling(loss=form if isinstance(self._task, Supervised) else "each")
        # A custom task may weigh the samples' losses unequally, which the gathered gradient would miss.
        is_built_in = type(self._task).__module__.startswith("runner.")
        return Coupling(loss="batch", shared=shared, is_indivisible=not is_built_in)

    def _mean_losses(
        self, coupling: Coupling, ids: list[int], micro_batch_size: int | None, seed: int = 0
    ) -> dict[str, float]:
        """Returns each loss term of the samples `ids`, as an update with such micro-batches would have it."""
        model, task = self._model, self._data.task
        self._task.sample_coupling = coupling
        micro_batches = self._batch(ids, micro_batch_size).micro_batches

        def loss_sums(index: int, batch: Batch) -> dict[str, Tensor]:
            seed_everything(model.world.device, seed)
            return task.loss_sums(self._call_model, batch)

        alone = World(device=model.world.device)
        summed = with_update_sum(loss_sums, model, task, micro_batches, alone)
        run = over_whole_batch(summed, model, coupling, micro_batches, 0, alone)
        sums, counts = defaultdict[str, float](float), defaultdict[str, float](float)
        for index, micro_batch in enumerate(micro_batches):
            for term, total in run(index, model.to_device(micro_batch.batch)).items():
                sums[term] += 0.0 if term in task.logged_sums else float(total)
            for term, count in task.counts(micro_batch.batch).items():
                counts[term] += count
        return {term: sums[term] / count for term, count in counts.items() if count}

    def _agree(self, first: Mapping[str, float], second: Mapping[str, float]) -> bool:
        """Tells whether two sets of loss terms are equal up to rounding, on all ranks."""
        tolerance = rounding_tolerance(self._training)
        agrees = first.keys() == second.keys() and all(
            math.isclose(value, second[term], rel_tol=tolerance, abs_tol=tolerance**2)
            for term, value in first.items()
            if math.isfinite(value)
        )
        return not self._model.world.host.max([not agrees])[0]

    def _can_be_split(self, coupling: Coupling, wholes: list[dict[str, float]]) -> bool:
        """Tells whether the halves of each group give the losses `wholes` of the undivided groups."""
        try:
            return all(
                self._agree(whole, self._mean_losses(coupling, ids, (len(ids) + 1) // 2))
                for ids, whole in zip(self._groups, wholes, strict=True)
            )
        except Exception as error:
            log.debug("A batch cannot be split with %s: %r", coupling, error)
            return False

    def _collate_traits(self, split: str) -> CollateTraits:
        source = self._data.splits[split].source
        ids = few_ids(source, _GROUP_SIZE + 1)
        draw = Draw(
            source=self._data.source_name,
            training=split == "train",
            dtype=self._loader.dtype,
            update_key=0,
            sample_keys=ids[:-1],
        )
        return collate_traits(self._task, source, ids, draw)

    def _refuse_mixed_validation(self) -> None:
        held_out = [name for name in self._data.splits if name != "train"]
        is_plain = isinstance(self._task, Supervised | OwnLoss)
        if is_plain and held_out and self._collate_traits(held_out[0]).mixes:
            message = (
                "data.val_collate: validation would use a collate function that mixes samples at random, as "
                "mixup does. Name one that does not, with _partial_: true. For samples of one shape, "
                "torch.utils.data.default_collate will do."
            )
            raise raised_by_all(InputError(message))


def _has_class_weights(module: nn.Module) -> bool:
    """Tells whether a model holds a mean that is weighted by class, which a few samples need not reveal."""
    losses = (each for each in module.modules() if isinstance(each, nn.CrossEntropyLoss | nn.NLLLoss))
    return any(loss.weight is not None and loss.reduction == "mean" for loss in losses)

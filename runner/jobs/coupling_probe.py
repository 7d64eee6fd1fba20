"""Tries a task on a few samples together and apart, to find out how they depend on each other.

It runs in evaluation mode, and changes nothing in the run.
"""

import copy
import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from runner.base.errors import InputError
from runner.contracts import Batch, Draw, Task
from runner.contracts.losses import Coupling, LossCall, intercepting_losses
from runner.data.loader import RankBatch, Request
from runner.data.loss_forms import loss_form, shared_arguments
from runner.data.own_loss import OwnLoss
from runner.data.plan import Cursor
from runner.data.seeding import read_seeded
from runner.data.splitter import BatchSplitter
from runner.data.supervised import Supervised
from runner.data.task_data import TaskData
from runner.engine.whole_batch import over_whole_batch
from runner.jobs.context import Context
from runner.jobs.probing import few_ids, rounding_tolerance
from runner.jobs.workload import Workload
from runner.parallel.devices import seed_generators
from runner.parallel.host_generators import call_seeded, seed_host_generators
from runner.parallel.model import ShardedModel
from runner.parallel.world import World, raised_by_all

log = logging.getLogger(__name__)

_GROUP_SIZE = 4
_NUM_SAMPLES = 12
_COLLATE_TRIES = 8
"""How often a collate function is called to see whether it mixes, which it may do only now and then."""


class CouplingProbe:
    """Tries one task on a few samples of one data set. Every rank works on the same samples."""

    def __init__(
        self, context: Context, workload: Workload, model: ShardedModel, task: Task, data: TaskData
    ) -> None:
        self._training, self._model, self._task, self._data = context.settings.training, model, task, data
        self._loader = replace(
            workload.loader(context), rank=0, workers=0, pin_memory=False, few_shapes=False
        )
        self._split = next(iter(data.splits))
        training = self._training
        batch_size = data.batch_size or (_GROUP_SIZE if training.batch_tokens else training.batch_size)
        # Without gradients, twice the samples of a training pass should fit into memory.
        in_a_pass = training.micro_batch_size or math.ceil(batch_size / context.world.axes["data"])
        size = min(batch_size, 2 * in_a_pass, _GROUP_SIZE)
        ids = few_ids(data.splits[self._split].source, _NUM_SAMPLES)
        self._groups = [ids[start : start + size] for start in range(0, len(ids), size)]

    def coupling(self) -> Coupling:
        """Returns the cheapest coupling with which the loss does not depend on how a batch is split."""
        self._task.sample_coupling = Coupling()
        if len(self._groups[0]) < 2:
            return Coupling()
        try:
            calls = [self._loss_calls(ids) for ids in (self._groups[0], self._groups[0][1:])]
            base = self._coupling_of_loss(*calls)
            wholes = [self._mean_losses(base, ids, None) for ids in self._groups]
        except _ChangingLoss:
            raise
        except Exception as error:
            # The task may need gradients or training mode. If this is a fault, the first update will show it.
            log.debug("The loss cannot be tested in evaluation mode: %r", error)
            is_plain = isinstance(self._task, Supervised) and self._training.weighting == "sample"
            # The whole batch is right for any loss.
            return Coupling(loss="batch" if is_plain and not isinstance(error, InputError) else "each")
        self._refuse_mixed_validation()
        if base.is_indivisible or not self._agree(
            wholes[0], self._mean_losses(base, self._groups[0], None, 1)
        ):
            return base  # A model that draws noise in evaluation mode gives nothing to compare.
        collated_whole = replace(base, collate=True)
        is_random = self._collation(self._split)[0]
        for candidate in (collated_whole, base) if is_random else (base, collated_whole):
            if self._can_be_split(candidate, wholes):
                return candidate
        return replace(base, is_indivisible=True)

    def _batch(self, ids: list[int], micro_batch_size: int | None) -> RankBatch:
        cursor = Cursor(step=1) if self._split == "train" else None
        request = Request(data=self._data.name, split=self._split, ids=ids, update_key=0, cursor=cursor)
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
            self._data.task.loss_sums(self._model, self._model.to_device(micro_batch.batch))
        return calls

    def _coupling_of_loss(self, calls: list[LossCall], of_fewer: list[LossCall]) -> Coupling:
        """Tries the loss function on the arguments that the task gives it."""
        is_forced = self._training.coupling == "batch"
        if not calls:
            has_weights = isinstance(self._task, OwnLoss) and _has_class_weights(self._model.module)
            return Coupling(is_indivisible=is_forced or has_weights)
        call = calls[0]
        if call.rows != len(self._groups[0]):  # The task shows the loss one sample at a time.
            return Coupling(is_indivisible=is_forced)
        shared = tuple(shared_arguments(call, of_fewer[0]))
        buffers = list(call.loss.buffers()) if isinstance(call.loss, nn.Module) else []
        before = [buffer.clone() for buffer in buffers]
        form = "batch" if is_forced else loss_form(call, shared)
        if buffers and not all(map(torch.equal, before, call.loss.buffers())):  # type: ignore[attr-defined]
            raise _ChangingLoss("loss: it changes its buffers, which are not saved. Move them to the model.")
        if form != "batch":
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
            seed_host_generators(seed)
            seed_generators(model.world.device, seed)
            return task.loss_sums(model, batch)

        run = over_whole_batch(loss_sums, model, coupling, micro_batches, 0, World(device=model.world.device))
        sums, counts = defaultdict[str, float](float), defaultdict[str, float](float)
        for index, micro_batch in enumerate(micro_batches):
            for term, total in run(index, model.to_device(micro_batch.batch)).items():
                sums[term] += float(total)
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
        """Tells whether micro-batches of one sample give the losses `wholes` of the undivided groups."""
        try:
            return all(
                self._agree(whole, self._mean_losses(coupling, ids, 1))
                for ids, whole in zip(self._groups, wholes, strict=True)
            )
        except Exception as error:
            log.debug("A batch cannot be split with %s: %r", coupling, error)
            return False

    def _collation(self, name: str) -> tuple[bool, bool]:
        """Returns whether `collate` draws random numbers for a split, and whether it then mixes samples."""
        split = self._data.splits[name]
        ids = few_ids(split.source, _GROUP_SIZE + 1)
        *samples, spare = read_seeded(split.source, ids, ids)
        draw = Draw(
            source=self._data.source_name,
            training=name == "train",
            dtype=self._loader.dtype,
            update_key=0,
            sample_keys=ids[:-1],
        )

        def others_rows(first: Any, seed: int) -> Iterator[Tensor]:
            """Collates the samples with `first` in front, and returns the tensors without its row."""
            seed_host_generators(seed)
            batch = self._task.collate(copy.deepcopy([first, *samples[1:]]), draw)
            leaves = (leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor))
            return (leaf[1:] for leaf in leaves if leaf.shape[:1] == (len(samples),))

        if len(samples) < 2 or not call_seeded(lambda: others_rows(samples[0], 0), 0)[1]:
            return False, False
        return True, any(
            one.shape == other.shape and not torch.equal(one.nan_to_num(), other.nan_to_num())
            for seed in range(_COLLATE_TRIES)
            for one, other in zip(others_rows(samples[0], seed), others_rows(spare, seed), strict=True)
        )

    def _refuse_mixed_validation(self) -> None:
        held_out = [name for name in self._data.splits if name != "train"]
        if isinstance(self._task, Supervised | OwnLoss) and held_out and self._collation(held_out[0])[1]:
            message = (
                "data.val_collate: validation would use a collate function that mixes samples at random, as "
                "mixup does. Name one that does not, such as torch.utils.data.default_collate with "
                "_partial_: true."
            )
            raise raised_by_all(InputError(message))


class _ChangingLoss(InputError):
    """Says that a loss has a state of its own, which a resumed run would lose."""


def _has_class_weights(module: nn.Module) -> bool:
    """Tells whether a model holds a mean that is weighted by class, which a few samples need not reveal."""
    losses = (each for each in module.modules() if isinstance(each, nn.CrossEntropyLoss | nn.NLLLoss))
    return any(loss.weight is not None and loss.reduction == "mean" for loss in losses)

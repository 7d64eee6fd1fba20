"""Reads and collates this rank's part of each batch, either on demand or ahead of time in workers."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import tee
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from runner.base.errors import RunError, known_cause
from runner.base.seeds import derive_key, derive_keys
from runner.contracts import Batch, Draw, MicroBatch
from runner.data.plan import BatchPlan, Cursor, count_within
from runner.data.seeding import read_seeded
from runner.data.splitter import BatchSplitter
from runner.data.task_data import TaskData
from runner.data.workers import Workers
from runner.parallel.transfer import pack

LoadResult = list[tuple[Any, ...]] | RunError
"""The fields of each `MicroBatch` as a tuple, or the error that prevented loading them."""


@dataclass(frozen=True, kw_only=True)
class Request:
    """Describes one batch to load. It is the same on all ranks, and lists the samples of all of them."""

    data: str
    """The name of the data set."""
    split: str
    ids: Sequence[int]
    update_key: int
    """The seed from which all random draws for this batch derive."""
    cursor: Cursor | None = None
    """The cursor after this batch has been consumed. None outside training."""


@dataclass(frozen=True)
class RankBatch:
    """This rank's part of a batch, or the error that occurred while it was loaded."""

    request: Request
    data: TaskData
    loaded: LoadResult
    num_slices: int = 1
    """The number of ranks that share the tokens of each sample of this batch."""

    @property
    def failure(self) -> RunError | None:
        """The error from loading, if any. Other ranks may have none, so use `raise_together` to raise it."""
        return self.loaded if isinstance(self.loaded, RunError) else None

    @property
    def micro_batches(self) -> list[MicroBatch]:
        """The micro-batches, on the host. If loading failed, its error is raised on this rank alone.

        Batches that come from a worker or go to an accelerator are packed, and `to_device` unpacks them.
        """
        if isinstance(self.loaded, RunError):
            raise self.loaded
        return [MicroBatch(batch, counts, dummy, self.num_slices) for batch, counts, dummy in self.loaded]


@dataclass(frozen=True, kw_only=True)
class Loader(Dataset):
    """Loads the batches of one rank, for training and for evaluation.

    It has no state: a `Request` decides the samples and the seeds. It is a torch `Dataset` that is indexed by
    requests, so that the workers of a `DataLoader` can run it.
    """

    task_data: Mapping[str, TaskData]
    splitter: BatchSplitter
    rank: int
    """Selects this rank's part from the splitter's result. Ranks that hold the same samples share a value."""
    seed: int
    dtype: torch.dtype
    batch_size: int
    batch_tokens: int | None = None
    weighting: str = "sample"
    evaluation_limit: int | None = None
    """The most samples of a split that are scored."""
    workers: int = 0
    pin_memory: bool = False
    few_shapes: bool = False
    """Whether tasks should pad the training batches to a few distinct shapes. See `Draw.few_shapes`."""
    timeout_seconds: float = 1800.0
    """How long to wait for a batch from a worker."""

    def data_with(self, split: str) -> list[TaskData]:
        """Returns the data sets that have this split."""
        return [data for data in self.task_data.values() if split in data.splits]

    def scored_ids(self, data: TaskData, split: str, max_samples: int | None) -> Sequence[int]:
        """Returns the samples of a split to score: all, or a fixed subset of at most `max_samples`."""
        size = len(data.splits[split].source)
        return fixed_subset(size, min(max_samples or size, self.evaluation_limit or size)) or range(size)

    def training_batches(
        self, plan: BatchPlan, cursor: Cursor, last_step: int
    ) -> Generator[RankBatch, None, None]:
        """Yields the batches of `plan` from `cursor` up to `last_step`. Closing it ends the workers."""
        return self._load(
            Request(
                data=name,
                split="train",
                ids=ids.tolist(),
                update_key=derive_key(self.seed, "update", next_cursor.step - 1),
                cursor=next_cursor,
            )
            for name, ids, next_cursor in plan.batches(cursor, last_step)
        )

    def evaluation_batches(
        self, data: TaskData, split: str, ids: Sequence[int] | None = None
    ) -> Generator[RankBatch, None, None]:
        """Yields batches that hold each of `ids` exactly once. Closing it ends the workers.

        By default it covers all samples of the split. The batches are no larger than those of training.
        """
        return self._load(self._evaluation_requests(data, split, ids))

    def _evaluation_requests(
        self, data: TaskData, split: str, ids: Sequence[int] | None
    ) -> Iterator[Request]:
        sizes, limit = data.splits[split].sizes, data.splits[split].source.evaluation_batch_size
        seed = derive_key(self.seed, split)
        remaining = range(len(sizes)) if ids is None else ids
        while remaining:
            count = data.batch_size or self.batch_size
            if data.batch_size is None and self.batch_tokens is not None:
                count = count_within(sizes, remaining, self.batch_tokens)
            # A loss that compares samples is evaluated on batches of the training batch's size.
            if limit and data.task.sample_coupling.loss != "batch":
                count = min(count, limit * self.splitter.num_ranks)
            yield Request(data=data.name, split=split, ids=list(remaining[:count]), update_key=seed)
            remaining = remaining[count:]

    def _load(self, requests: Iterable[Request]) -> Generator[RankBatch, None, None]:
        """Yields the batch of each request in turn."""
        if not self.workers:
            for request in requests:
                yield self._rank_batch(request, self._pinned(self[request]))
            return
        requests, requests_ahead = tee(requests)
        workers = Workers(self, requests_ahead, self.workers, self.pin_memory, self.timeout_seconds)
        loaded = None
        try:
            for request in requests:
                loaded = workers.take()
                yield self._rank_batch(request, loaded)
        finally:
            workers.close(has_failed=isinstance(loaded, RunError))

    def _rank_batch(self, request: Request, loaded: LoadResult) -> RankBatch:
        return RankBatch(request, self.task_data[request.data], loaded, self._num_slices(request))

    def _num_slices(self, request: Request) -> int:
        if self.splitter.slice_counts == (1,):
            return 1
        return self.splitter.num_slices(self.task_data[request.data].splits[request.split].sizes[request.ids])

    def _pinned(self, loaded: LoadResult) -> LoadResult:
        if isinstance(loaded, RunError) or not self.pin_memory:
            return loaded
        return [(batch.pin_memory(), *rest) for batch, *rest in loaded]

    def __getitem__(self, request: Request) -> LoadResult:
        """Loads this rank's micro-batches of one batch.

        An error whose cause is known is returned and not raised, because torch would wrap an error from a
        worker in a traceback.
        """
        data = self.task_data[request.data]
        split = data.splits[request.split]
        coupling = data.task.sample_coupling
        # A loss that sees the whole batch must get the samples in the batch's order.
        splitter = replace(self.splitter, balance=False) if coupling.loss == "batch" else self.splitter
        parts = splitter.cut(split.sizes[request.ids], split.costs[request.ids])[self.rank]
        # A dummy batch repeats a sample of the same batch, so it uses no parameter that would lie idle.
        filled, size = [positions or [0] for positions in parts], len(request.ids)
        try:
            if coupling.collate and filled != [list(range(size))]:
                whole = self.collated(request, range(size))
                batches = (data.task.cut_batch(whole, positions, size) for positions in filled)
            else:
                num_slices = self._num_slices(request)
                batches = (self.collated(request, positions, num_slices) for positions in filled)
            return [
                self._micro_batch(request, batch, is_dummy=not positions)
                for batch, positions in zip(batches, parts, strict=True)
            ]
        except RunError as error:
            return error
        except Exception as error:
            cause = known_cause(error)
            if not cause and isinstance(error, OSError):
                cause = f"{error!r} {error.filename or ''}"
            if not cause:
                raise
            return RunError(f"data.{data.with_prefix(request.split)} could not be loaded. {cause}".strip())

    def _micro_batch(self, request: Request, batch: Batch, is_dummy: bool) -> tuple[Any, ...]:
        """Returns the fields of a `MicroBatch`, with the batch packed if it is going to travel."""
        task = self.task_data[request.data].task
        counts = task.counts(batch) if request.cursor and not is_dummy else {}
        return pack(batch, self.pin_memory) if self.workers or self.pin_memory else batch, counts, is_dummy

    def collated(self, request: Request, positions: Sequence[int], num_slices: int = 1) -> Batch:
        """Reads and collates the samples at these positions in the batch, or this rank's slice of them."""
        data = self.task_data[request.data]
        split = data.splits[request.split]
        training = request.cursor is not None
        ids = [request.ids[position] for position in positions]
        places = positions if training else [0] * len(ids)
        seeds = derive_keys(request.update_key, request.data, zip(ids, places, strict=True))
        draw = Draw(
            source=data.source_name,
            training=training,
            dtype=self.dtype,
            step=request.cursor.step - 1 if request.cursor else 0,
            few_shapes=self.few_shapes and training,
            update_key=request.update_key,
            sample_keys=seeds,
            sample_weights=split.sizes[ids].tolist() if self.weighting == "token" else None,
            weighs_labels=self.weighting == "label",
            num_slices=num_slices,
            slice_index=self.rank % num_slices,
        )
        return data.task.collate(read_seeded(split.source, ids, seeds), draw)


def fixed_subset(size: int, max_samples: int | None) -> list[int] | None:
    """Returns `max_samples` sorted ids out of `size`, or None if all samples are to be used.

    The subset does not depend on the run's seed. It is pseudo-random, because evenly spaced samples could
    coincide with a period in the data.
    """
    if max_samples is None or size <= max_samples:
        return None
    generator = np.random.default_rng(derive_key("subset"))
    return sorted(generator.choice(size, max_samples, replace=False).tolist())

"""Reads and collates this rank's share of each batch, ahead of time if there are workers."""

import random
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import tee
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from runner.base.errors import RunError, known_cause
from runner.base.seeds import derive_key
from runner.contracts import Draw, MicroBatch, Source
from runner.data.plan import BatchPlan, Cursor, count_within
from runner.data.splitter import BatchSplitter
from runner.data.task_data import TaskData
from runner.data.workers import Workers
from runner.parallel.transfer import pack

Loaded = list[tuple[Any, ...]] | RunError
"""The parts of each micro-batch, or why there are none."""


@dataclass(frozen=True, kw_only=True)
class Request:
    """One batch over all ranks."""

    data: str
    split: str
    ids: Sequence[int]
    update_key: int
    cursor: Cursor | None = None
    """In training, the cursor once this batch is consumed."""


@dataclass(frozen=True)
class RankBatch:
    request: Request
    data: TaskData
    loaded: Loaded

    @property
    def failure(self) -> RunError | None:
        """It may be this rank's alone, so the loop tells the others before it raises it."""
        return self.loaded if isinstance(self.loaded, RunError) else None

    @property
    def micro_batches(self) -> list[MicroBatch]:
        """On the host, and packed if they come from a worker or go to an accelerator."""
        if isinstance(self.loaded, RunError):
            raise self.loaded
        return [MicroBatch(*parts) for parts in self.loaded]


@dataclass(frozen=True, kw_only=True)
class Loader(Dataset):
    task_data: Mapping[str, TaskData]
    splitter: BatchSplitter
    rank: int
    seed: int
    dtype: torch.dtype
    batch_size: int
    batch_tokens: int | None = None
    weighting: str = "sample"
    workers: int = 0
    pin_memory: bool = False
    few_shapes: bool = False
    timeout_seconds: float = 1800.0
    """Seconds to wait for a worker."""

    def data_with(self, split: str) -> list[TaskData]:
        return [data for data in self.task_data.values() if split in data.splits]

    def training_batches(
        self, plan: BatchPlan, cursor: Cursor, last_step: int
    ) -> Generator[RankBatch, None, None]:
        return self._load(
            Request(
                data=name,
                split="train",
                ids=ids.tolist(),
                update_key=derive_key(self.seed, "update", after.step - 1),
                cursor=after,
            )
            for name, ids, after in plan.batches(cursor, last_step)
        )

    def evaluation_batches(
        self, data: TaskData, split: str, ids: Sequence[int] | None = None
    ) -> Generator[RankBatch, None, None]:
        """Each of `ids`, or of all samples, exactly once, in batches no larger than those of training."""
        return self._load(self._scoring_requests(data, split, ids))

    def _scoring_requests(self, data: TaskData, split: str, ids: Sequence[int] | None) -> Iterator[Request]:
        sizes = data.splits[split].sizes
        waiting = range(len(sizes)) if ids is None else ids
        while waiting:
            count = data.batch_size or self.batch_size
            if data.batch_size is None and self.batch_tokens is not None:
                count = count_within(sizes, waiting, self.batch_tokens)
            key = derive_key(self.seed, split)
            yield Request(data=data.name, split=split, ids=list(waiting[:count]), update_key=key)
            waiting = waiting[count:]

    def _load(self, requests: Iterable[Request]) -> Generator[RankBatch, None, None]:
        if not self.workers:
            for request in requests:
                yield RankBatch(request, self.task_data[request.data], self._pinned(self[request]))
            return
        requests, ahead = tee(requests)
        workers, loaded = Workers(self, ahead, self.workers, self.pin_memory, self.timeout_seconds), None
        try:
            for request in requests:
                yield RankBatch(request, self.task_data[request.data], loaded := workers.take())
        finally:
            workers.close(has_failed=isinstance(loaded, RunError))

    def _pinned(self, loaded: Loaded) -> Loaded:
        if isinstance(loaded, RunError) or not self.pin_memory:
            return loaded
        return [(batch.pin_memory(), *rest) for batch, *rest in loaded]

    def __getitem__(self, request: Request) -> Loaded:
        """An error is returned. Raised in a worker, it would come back wrapped in a traceback."""
        data = self.task_data[request.data]
        split = data.splits[request.split]
        cut = self.splitter.cut(split.sizes[request.ids], split.costs[request.ids])
        try:
            return [self._piece(request, places) for places in cut[self.rank]]
        except RunError as error:
            return error
        except Exception as error:
            if cause := known_cause(error) or (
                isinstance(error, OSError) and f"{error!r} {error.filename or ''}"
            ):
                return RunError(
                    f"data.{data.with_prefix(request.split)} could not be loaded. {cause}".strip()
                )
            raise

    def _piece(self, request: Request, places: list[int]) -> tuple[Any, dict[str, float], bool]:
        data, is_dummy, training = self.task_data[request.data], not places, request.cursor is not None
        # A filler repeats a sample of the same batch, so it uses no parameter that the batch leaves idle.
        places = places or [0]
        ids = [request.ids[place] for place in places]
        keys = [
            derive_key(request.update_key, request.data, index, place if training else 0)
            for index, place in zip(ids, places, strict=True)
        ]
        split = data.splits[request.split]
        draw = Draw(
            source=data.source_name,
            training=training,
            dtype=self.dtype,
            step=request.cursor.step - 1 if request.cursor else 0,
            few_shapes=self.few_shapes and training,
            update_key=request.update_key,
            sample_keys=keys,
            sample_weights=split.sizes[ids].tolist() if self.weighting == "token" else None,
            weighs_labels=self.weighting == "label",
        )
        batch = data.task.collate(read_seeded(split.source, ids, keys), draw)
        counts = data.task.counts(batch) if training and not is_dummy else {}
        return pack(batch, self.pin_memory) if self.workers or self.pin_memory else batch, counts, is_dummy


def fixed_subset(size: int, most: int | None) -> list[int] | None:
    """The same whatever the seed; None for all. Evenly spaced ones could meet a period of the data."""
    if most is None or size <= most:
        return None
    return sorted(np.random.default_rng(derive_key("subset")).choice(size, most, replace=False).tolist())


def read_seeded(source: Source, ids: Sequence[int], keys: Sequence[int]) -> list[Any]:
    if not source.uses_global_rng:
        return source.read(ids)
    samples = []
    for index, key in zip(ids, keys, strict=True):
        seed_host_generators(key)
        samples += source.read([index])
    return samples


def seed_host_generators(key: int) -> None:
    random.seed(key)
    np.random.seed(key % 2**32)
    torch.default_generator.manual_seed(key)

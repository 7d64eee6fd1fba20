"""Reads and collates this rank's share of each batch, ahead of time if there are workers."""

import gc
import os
import random
import signal
import threading
import time
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from runner.base.errors import InputError
from runner.base.keys import derive_key
from runner.base.signals import STOP_SIGNALS
from runner.contracts import Draw, Piece, Source
from runner.data.plan import BatchPlan, Cursor, count_within
from runner.data.splitter import BatchSplitter
from runner.data.task_data import TaskData
from runner.parallel.transfer import pack

_BATCHES_AHEAD = 4
"""Shared among the workers, but each has at least one."""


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
    pieces: list[Piece]
    """On the host, and packed if they come from a worker or go to an accelerator."""


@dataclass(frozen=True, kw_only=True)
class Loader(Dataset):
    task_data: Mapping[str, TaskData]
    splitter: BatchSplitter
    rank: int
    seed: int
    dtype: torch.dtype
    batch_size: int
    batch_tokens: int | None = None
    weighs_tokens: bool = False
    workers: int = 0
    pin_memory: bool = False
    few_shapes: bool = False

    def data_with(self, split: str) -> list[TaskData]:
        return [data for data in self.task_data.values() if split in data.splits]

    def training(self, plan: BatchPlan, cursor: Cursor, last_step: int) -> Generator[RankBatch, None, None]:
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

    def scoring(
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
        loader = DataLoader(
            self,
            sampler=requests,
            batch_size=None,
            collate_fn=lambda result: result,
            num_workers=self.workers,
            multiprocessing_context="fork" if self.workers else None,
            worker_init_fn=_follow_parent,
            pin_memory=self.pin_memory,
            prefetch_factor=max(_BATCHES_AHEAD // self.workers, 1) if self.workers else None,
            # Without its own, the loader draws from the global generator.
            generator=torch.Generator(),
        )
        # CUDA aborts a forked process that collects a pinned batch from its parent's garbage.
        gc.freeze()
        try:
            results: Any = iter(loader)
        finally:
            gc.unfreeze()
        try:
            for result in results:
                if isinstance(result, InputError):
                    raise result
                request, pieces = result
                yield RankBatch(request, self.task_data[request.data], [Piece(*piece) for piece in pieces])
        finally:
            if self.workers:
                # A traceback may keep the iterator alive, and at exit its workers would ignore SIGTERM.
                results._shutdown_workers()

    def __getitem__(self, request: Request) -> Any:
        split = self.task_data[request.data].splits[request.split]
        cut = self.splitter.cut(split.sizes[request.ids], split.costs[request.ids])
        try:
            return request, [self._piece(request, places) for places in cut[self.rank]]
        except InputError as error:
            # Raised in a worker, it would come back wrapped in a traceback.
            return error

    def _piece(self, request: Request, places: list[int]) -> tuple[Any, dict[str, float], bool]:
        data, is_filler, training = self.task_data[request.data], not places, request.cursor is not None
        # A filler repeats a sample of the same batch, so it uses no parameter that the batch leaves idle.
        places = places or [0]
        ids = [request.ids[place] for place in places]
        keys = [
            derive_key(request.update_key, request.data, index, place if training else 0)
            for index, place in zip(ids, places, strict=True)
        ]
        draw = Draw(
            source=data.source_name,
            training=training,
            dtype=self.dtype,
            step=request.cursor.step - 1 if request.cursor else 0,
            few_shapes=self.few_shapes and training,
            update_key=request.update_key,
            sample_keys=keys,
            sample_weights=data.splits[request.split].sizes[ids].tolist() if self.weighs_tokens else None,
        )
        batch = data.task.collate(read_seeded(data.splits[request.split].source, ids, keys), draw)
        counts = data.task.counts(batch) if training and not is_filler else {}
        return pack(batch, self.pin_memory) if self.workers or self.pin_memory else batch, counts, is_filler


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


def _follow_parent(worker_id: int) -> None:
    """A worker outlives a signal to the whole job, since its rank must finish the step, but not its rank."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_when_orphaned, args=(os.getppid(),), daemon=True).start()


def _exit_when_orphaned(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)

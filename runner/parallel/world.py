"""The ranks of one job, and the few collectives that the engine needs. Alone, each is the identity."""

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from runner.base.errors import RunError, error_with_status, explain
from runner.parallel.shards import join, spread, total

T = TypeVar("T")
AXES = ("pipeline", "data", "context", "tensor")
_BUCKET_BYTES = 1 << 26


class Channel:
    """Exchanges plain data and CPU tensors between hosts, so the device never waits for it."""

    def __init__(self, group: Any = None) -> None:
        self._group = group
        self.rank = 0 if group is None else dist.get_rank(group)
        self.size = 1 if group is None else dist.get_world_size(group)

    def sum(self, values: Sequence[float]) -> list[float]:
        return self._reduce(values, dist.ReduceOp.SUM)

    def max(self, values: Sequence[float]) -> list[float]:
        return self._reduce(values, dist.ReduceOp.MAX)

    def _reduce(self, values: Sequence[float], operation: Any) -> list[float]:
        if self.size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, operation, self._group)
        return tensor.tolist()

    def broadcast(self, value: T, source: int = 0) -> T:
        if self.size == 1:
            return value
        buffer = io.BytesIO()
        if self.rank == source:
            torch.save(value, buffer)
        length = torch.tensor([buffer.tell()])
        dist.broadcast(length, group=self._group, group_src=source)
        data = buffer.getbuffer() if self.rank == source else bytearray(int(length))
        dist.broadcast(torch.frombuffer(data, dtype=torch.uint8), group=self._group, group_src=source)
        return value if self.rank == source else torch.load(io.BytesIO(data), weights_only=True)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        return [self.broadcast(value, source) for source in range(self.size)]

    def collect(self, value: T) -> Iterator[T]:
        """On rank 0, every rank's value in turn, so that it need hold only one. Nothing on the others."""
        if self.rank:
            torch.save(value, buffer := io.BytesIO())
            dist.send(torch.tensor([buffer.tell()]), 0, self._group)
            dist.send(torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8), 0, self._group)
            return
        yield value
        for source in range(1, self.size):
            dist.recv(length := torch.tensor([0]), source, self._group)
            dist.recv(
                torch.frombuffer(data := bytearray(int(length)), dtype=torch.uint8), source, self._group
            )
            yield torch.load(io.BytesIO(data), weights_only=True)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """If the block raises on any rank, it raises on all. The block must hold no collective."""
        own: Exception | None = None
        try:
            yield
        except Exception as error:
            own = error
        (first,) = self.max([0 if own is None else self.size - self.rank])
        if not first:
            return
        if self.size == 1:
            assert own is not None
            raise own
        message, status = self.broadcast(explain(own) if own else ("", 0), self.size - int(first))
        raise raised_by_all(error_with_status(message, int(status))) from own

    def on_main(self, function: Callable[[], T]) -> T:
        """Calls `function` on rank 0 alone. All ranks get its result, or its error."""
        result: Any = None
        with self.failing_together():
            if self.rank == 0:
                result = function()
        return self.broadcast(result)


def raised_by_all(error: RunError) -> RunError:
    error.on_all_ranks = True
    return error


@dataclass(frozen=True, kw_only=True, eq=False)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    num_local_ranks: int = 1
    axes: Mapping[str, int] = field(default_factory=lambda: dict.fromkeys(AXES, 1))
    """How the ranks divide stages, samples, points and layers, outermost first."""
    mesh: Any = None
    """Of a part: a `shard` axis, and `replica` and `tensor` axes if they are in use."""
    device_group: Any = None
    context_group: Any = None
    host: Channel = field(default_factory=Channel)
    background: Channel = field(default_factory=Channel)
    """For the thread that writes checkpoints."""
    no_timeout: Channel = field(default_factory=Channel)
    """Without a time limit, for waiting on the work of one rank."""
    divide: Callable[[np.ndarray], "World | None"] = lambda ranks: None
    """From ranks as (parts, replicas, shards, split layers), this rank's part, if any. Collective."""

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def rank_along(self, *names: str) -> int:
        """This rank's number among those that differ from it only along these axes."""
        number, stride = 0, self.size
        for name, length in self.axes.items():
            stride //= length
            number = number * length + self.rank // stride % length if name in names else number
        return number

    @property
    def counts_its_samples(self) -> bool:
        """Of the ranks that work on the same samples, it is the one that counts them."""
        return self.rank_along("context", "tensor") == 0 and self.is_last_stage

    @property
    def is_last_stage(self) -> bool:
        return self.rank_along("pipeline") == self.axes["pipeline"] - 1

    def across(self, stages: Sequence[int]) -> "World | None":
        """This rank and its like in those stages of the pipeline, if it is in one of them. Collective."""
        ranks = np.arange(self.size).reshape(self.axes["pipeline"], -1)
        return self.divide(ranks[list(stages)].T[:, None, :, None])

    def sum(self, tensor: Tensor) -> Tensor:
        """Adds a device tensor over all ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.device_group)
        return tensor

    def add(self, tensors: Sequence[Tensor]) -> None:
        """The same for many, in messages of bounded size."""
        ends = accumulate(tensor.nbytes for tensor in tensors)
        buckets = [(tensor.dtype, end // _BUCKET_BYTES) for tensor, end in zip(tensors, ends, strict=True)]
        for bucket in dict.fromkeys(buckets) if self.size > 1 else ():
            members = [tensor for tensor, own in zip(tensors, buckets, strict=True) if own == bucket]
            if total(members):
                spread(self.sum(join(members, members[0])), members)

    def broadcast(self, tensors: Sequence[Tensor], source: int = 0) -> None:
        """Overwrites device tensors with those of `source`, in one message for each type."""
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors) if self.size > 1 else ():
            members = [tensor.detach() for tensor in tensors if tensor.dtype == dtype]
            if not total(members):
                continue
            flat = join(members, members[0]) if self.rank == source else members[0].new_empty(total(members))
            dist.broadcast(flat.view(torch.uint8), group=self.device_group, group_src=source)
            if self.rank != source:
                spread(flat, members)

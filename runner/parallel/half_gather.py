"""FSDP2's all-gather, with the weights that autocast will round anyway sent rounded."""

import math
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby
from operator import itemgetter

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from runner.parallel.shards import local

_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


def in_message_order(unit: nn.Module) -> list[Tensor]:
    """The parameters that `unit` gathers, as FSDP2 lines them up: each module's after its children's."""

    def walk(module: nn.Module) -> Iterator[Tensor]:
        for child in module.children():
            yield from () if isinstance(child, FSDPModule) else walk(child)
        yield from module.parameters(recurse=False)

    return list(dict.fromkeys(walk(unit)))


class HalfGather:
    """The model still sees float32, so no bit changes. FSDP2's own policy has one type for a whole unit.

    It is made before the unit is sharded, and then told the `shards`.
    """

    def __init__(
        self, parameters: Sequence[Tensor], rounded: Collection[Tensor], dtype: torch.dtype, num_ranks: int
    ) -> None:
        shapes = [local(parameter).shape for parameter in parameters]
        self._sizes = [math.ceil(shape[0] / num_ranks) * shape[1:].numel() for shape in shapes]
        pairs = zip((parameter in rounded for parameter in parameters), self._sizes, strict=True)
        runs = [(kind, sum(size for _, size in run)) for kind, run in groupby(pairs, itemgetter(0))]
        self._is_rounded, self._run_sizes = [kind for kind, _ in runs], [size for _, size in runs]
        self._dtype, self._is_checked = dtype, False
        self.shards: Sequence[Tensor] = ()
        self.is_on = False

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, async_op: bool = False
    ) -> dist.Work | None:
        if not self.is_on:
            return _all_gather(output_tensor, input_tensor, group=group, async_op=async_op)
        if not self._is_checked:
            self._check(input_tensor)
        runs = list(zip(input_tensor.split(self._run_sizes), self._is_rounded, strict=True))
        exact, rounded = ([run for run, is_rounded in runs if is_rounded == kind] for kind in (False, True))
        # An even number of halves keeps each rank's float32 part aligned.
        spare = input_tensor[: sum(map(len, rounded)) % 2]
        half = torch.cat([*rounded, spare]).to(self._dtype)
        message = torch.cat([*exact, half.view(torch.float32)])
        gathered = message.new_empty(group.size(), len(message))
        _all_gather(gathered.view(-1).view(self._dtype), message.view(self._dtype), group=group)
        *exact_parts, halves = gathered.split([*map(len, exact), len(half) // 2], 1)
        rounded_parts = halves.view(self._dtype).float().split([*map(len, rounded), len(spare)], 1)
        sources = iter(exact_parts), iter(rounded_parts)
        parts = [next(sources[is_rounded]) for is_rounded in self._is_rounded]
        torch.cat(parts, 1, out=output_tensor.view(group.size(), -1))
        return None

    def _check(self, message: Tensor) -> None:
        """With another order than the one assumed, the wrong weights would be rounded."""
        own = [local(shard).flatten() for shard in self.shards]
        found = [part[: len(values)] for part, values in zip(message.split(self._sizes), own, strict=True)]
        if not torch.equal(torch.cat(found).view(torch.int32), torch.cat(own).view(torch.int32)):
            raise RuntimeError(f"FSDP2 of torch {torch.__version__} orders its parameters in another way.")
        self._is_checked = True

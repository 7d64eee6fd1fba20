"""A custom all-gather for FSDP2, which sends in half precision the weights that autocast will round anyway.

FSDP2's own mixed-precision policy has one dtype for a whole unit, so it would round the other weights too.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from runner.parallel.shards import local

_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


def in_message_order(unit: nn.Module) -> list[Tensor]:
    """Returns the parameters that an FSDP2 unit gathers, in FSDP2's order: children before their parent."""

    def walk(module: nn.Module) -> Iterator[Tensor]:
        for child in module.children():
            if not isinstance(child, FSDPModule):
                yield from walk(child)
        yield from module.parameters(recurse=False)

    return list(dict.fromkeys(walk(unit)))


class HalfGather:
    """Gathers the float32 `parameters` of one unit, and sends those in `rounded` as the half `dtype`.

    The model still sees float32 weights, and autocast rounds them to the same values, so no bit of the result
    changes. Create this before the unit is sharded, and set `shards` afterwards.
    """

    def __init__(
        self, parameters: Sequence[Tensor], rounded: Collection[Tensor], dtype: torch.dtype, num_ranks: int
    ) -> None:
        # FSDP2's input is this rank's shards end to end, each padded to the size of the first rank's shard.
        shapes = [local(parameter).shape for parameter in parameters]
        self._sizes = [math.ceil(shape[0] / num_ranks) * shape[1:].numel() for shape in shapes]
        # Neighbouring parameters that travel in the same dtype form one segment of that input.
        self._is_rounded: list[bool] = []
        self._segment_sizes: list[int] = []
        for is_rounded, indices in groupby(range(len(shapes)), lambda index: parameters[index] in rounded):
            self._is_rounded.append(is_rounded)
            self._segment_sizes.append(sum(self._sizes[index] for index in indices))
        self._dtype = dtype
        self._is_checked = False
        self.shards: Sequence[Tensor] = ()
        """The unit's parameters after sharding, against which the first message is checked."""
        self.is_on = False
        """Whether to round. It is set during training passes only."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Returns the output buffer, as FSDP2's `AllGather` interface requires."""
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, async_op: bool = False
    ) -> dist.Work | None:
        """Fills `output_tensor` (ranks · n,) with each rank's `input_tensor` (n,), in one all-gather."""
        if not self.is_on:
            return _all_gather(output_tensor, input_tensor, group=group, async_op=async_op)
        if not self._is_checked:
            self._check_order(input_tensor)
        segments = list(zip(input_tensor.split(self._segment_sizes), self._is_rounded, strict=True))
        exact = [segment for segment, is_rounded in segments if not is_rounded]
        rounded = [segment for segment, is_rounded in segments if is_rounded]
        # The message is the exact segments and then the rounded ones, two to each float32. Padding those to
        # an even number keeps every rank's float32 part aligned.
        padding = input_tensor[: sum(map(len, rounded)) % 2]
        half = torch.cat([*rounded, padding]).to(self._dtype)
        message = torch.cat([*exact, half.view(torch.float32)])
        gathered = message.new_empty(group.size(), len(message))
        _all_gather(gathered.view(-1).view(self._dtype), message.view(self._dtype), group=group)
        *exact_parts, halves = gathered.split([*map(len, exact), len(half) // 2], 1)
        rounded_parts = halves.view(self._dtype).float().split([*map(len, rounded), len(padding)], 1)
        next_exact, next_rounded = iter(exact_parts), iter(rounded_parts)
        parts = [next(next_rounded if is_rounded else next_exact) for is_rounded in self._is_rounded]
        torch.cat(parts, 1, out=output_tensor.view(group.size(), -1))
        return None

    def _check_order(self, message: Tensor) -> None:
        """Raises unless FSDP2 orders the shards as assumed, since the wrong weights would be rounded."""
        own = [local(shard).flatten() for shard in self.shards]
        found = [part[: len(values)] for part, values in zip(message.split(self._sizes), own, strict=True)]
        if not torch.equal(torch.cat(found).view(torch.int32), torch.cat(own).view(torch.int32)):
            raise RuntimeError(
                f"FSDP2 of torch {torch.__version__} orders its parameters in a way that runner does not "
                "know, so it cannot gather them in half precision. Use another version of torch."
            )
        self._is_checked = True

"""A batch's way to the device. Its small tensors travel in one buffer, as each crossing has a fixed cost."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map
from torch.utils.data import get_worker_info

from runner.parallel.devices import is_accelerator

_ALIGNMENT = 256
_LARGE_BYTES = 16 << 20
"""A larger tensor goes alone, since a copy would cost more than its own crossing."""


@dataclass(frozen=True)
class _Place:
    start: int
    """In bytes."""
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def within(self, buffer: Tensor) -> Tensor:
        # No view, or changing one tensor in place would count as changing all that autograd has saved.
        empty, offset = buffer.new_empty(0, dtype=self.dtype), self.start // self.dtype.itemsize
        return empty.set_(buffer.untyped_storage(), offset, self.shape, self.strides)


@dataclass(frozen=True)
class Packed:
    buffer: Tensor
    tree: Any
    """The batch, with places in `buffer` for its small tensors."""

    def pin_memory(self) -> "Packed":
        tree = tree_map(lambda leaf: leaf.pin_memory() if hasattr(leaf, "pin_memory") else leaf, self.tree)
        return Packed(self.buffer.pin_memory(), tree)


def pack(batch: Any, pinned: bool) -> Packed:
    """In a loader's worker the buffer is shared memory, and else `pinned` or plain."""
    members: list[tuple[_Place, Tensor]] = []
    size = 0

    def placed(leaf: Any) -> Any:
        nonlocal size
        is_plain = type(leaf) is Tensor and leaf.is_cpu and leaf.layout == torch.strided
        if not is_plain or leaf.is_nested or leaf.is_quantized or leaf.requires_grad:
            return leaf
        if leaf.nbytes >= _LARGE_BYTES:
            return leaf
        strides = leaf.stride() if leaf.is_contiguous() else torch.empty_like(leaf).stride()
        members.append((_Place(size, leaf.dtype, tuple(leaf.shape), strides), leaf))
        size += -(-leaf.nbytes // _ALIGNMENT) * _ALIGNMENT
        return members[-1][0]

    tree = tree_map(placed, batch)
    if get_worker_info():
        buffer = torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_shared(size or 1))
    else:
        buffer = torch.empty(size or 1, dtype=torch.uint8, pin_memory=pinned)
    for place, tensor in members:
        place.within(buffer).copy_(tensor)
    return Packed(buffer, tree)


def move(batch: Any, device: torch.device) -> Any:
    """Starts copying the tensors of a batch, and does not wait. Objects such as graphs move themselves."""
    if isinstance(batch, Packed):
        buffer, batch = batch.buffer.to(device, non_blocking=True), batch.tree
    elif not is_accelerator(device):
        return batch

    def moved(leaf: Any) -> Any:
        if isinstance(leaf, _Place):
            return leaf.within(buffer)
        if isinstance(leaf, Tensor):
            return leaf.to(device, non_blocking=True)
        return leaf.to(device) if is_accelerator(device) and hasattr(leaf, "to") else leaf

    return tree_map(moved, batch)

"""Moves a batch from the loader to the device.

Each transfer between processes, or to a device, has a fixed cost. So a batch's small tensors are packed into
one buffer, which makes each trip once.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map
from torch.utils.data import get_worker_info

from runner.parallel.devices import is_accelerator

_ALIGNMENT = 256
_LARGE_BYTES = 16 << 20
"""A tensor of this size or more is not packed, since the copy would cost more than a transfer of its own."""


@dataclass(frozen=True)
class _PackedTensor:
    """Describes a tensor that lies in a packed buffer."""

    start_byte: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def within(self, buffer: Tensor) -> Tensor:
        """Returns the tensor, which shares the memory of `buffer`."""
        # Views would share a version counter: changing one in place would invalidate all that autograd saved.
        offset = self.start_byte // self.dtype.itemsize
        empty = buffer.new_empty(0, dtype=self.dtype)
        return empty.set_(buffer.untyped_storage(), offset, self.shape, self.strides)


@dataclass(frozen=True)
class Packed:
    """A batch whose small tensors lie in one uint8 `buffer`. `move` unpacks it."""

    buffer: Tensor
    tree: Any
    """The batch, with a `_PackedTensor` in place of each small tensor."""

    def pin_memory(self) -> "Packed":
        """Returns a copy in pinned memory. torch's `DataLoader` calls this."""
        tree = tree_map(lambda leaf: leaf.pin_memory() if hasattr(leaf, "pin_memory") else leaf, self.tree)
        return Packed(self.buffer.pin_memory(), tree)


def _can_pack(leaf: Any) -> bool:
    is_plain = type(leaf) is Tensor and leaf.is_cpu and leaf.layout == torch.strided
    if not is_plain or leaf.is_nested or leaf.is_quantized or leaf.requires_grad:
        return False
    return leaf.nbytes < _LARGE_BYTES


def pack(batch: Any, pinned: bool) -> Packed:
    """Copies the small CPU tensors of `batch` into one buffer.

    In a loader's worker, the buffer is in shared memory. Elsewhere it is in pinned memory if `pinned` is set.
    """
    members: list[tuple[_PackedTensor, Tensor]] = []
    size = 0

    def reserve(leaf: Any) -> Any:
        nonlocal size
        if not _can_pack(leaf):
            return leaf
        strides = leaf.stride() if leaf.is_contiguous() else torch.empty_like(leaf).stride()
        packed = _PackedTensor(size, leaf.dtype, tuple(leaf.shape), strides)
        members.append((packed, leaf))
        size += (leaf.nbytes + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
        return packed

    tree = tree_map(reserve, batch)
    if get_worker_info():
        buffer = torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_shared(size or 1))
    else:
        buffer = torch.empty(size or 1, dtype=torch.uint8, pin_memory=pinned)
    for packed, tensor in members:
        packed.within(buffer).copy_(tensor)
    return Packed(buffer, tree)


def move(batch: Any, device: torch.device) -> Any:
    """Returns a plain or `Packed` batch unpacked on `device`, without waiting for the copies.

    Any other object with a method `to`, such as a graph, is asked to move itself.
    """
    if isinstance(batch, Packed):
        buffer = batch.buffer.to(device, non_blocking=True)
        batch = batch.tree
    elif not is_accelerator(device):
        return batch

    def moved(leaf: Any) -> Any:
        if isinstance(leaf, _PackedTensor):
            return leaf.within(buffer)
        if isinstance(leaf, Tensor):
            return leaf.to(device, non_blocking=True)
        return leaf.to(device) if is_accelerator(device) and hasattr(leaf, "to") else leaf

    return tree_map(moved, batch)

"""Moves between a whole tensor and this rank's shard of it. A plain tensor is its own shard."""

import heapq
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    # Importing DTensor, to ask for the class, would cost a run on one device half a second.
    return hasattr(tensor, "placements")


def local(tensor: Any) -> Tensor:
    """The entries on this rank, sharing their memory."""
    # `to_local` goes through autograd and DTensor's dispatch, at a hundred times the cost.
    return tensor._local_tensor.detach() if is_sharded(tensor) else tensor


def full_tensor(tensor: Any) -> Tensor:
    """Collective, if the tensor is sharded."""
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()


def local_index(tensor: Any, position: Mapping[str, int] | None = None) -> tuple[slice, ...]:
    """Selects the entries that this rank holds, or the one at `position` along the mesh's axes.

    The last ranks may hold none.
    """
    if not is_sharded(tensor):
        return ()
    spans, mesh = [range(length) for length in tensor.shape], tensor.device_mesh
    # A split layer is cut first, and each piece is then sharded.
    for axis, placement in reversed(list(enumerate(tensor.placements))):
        if not placement.is_replicate():
            height = math.ceil(len(spans[placement.dim]) / mesh.size(axis))
            place = position[mesh.mesh_dim_names[axis]] if position else mesh.get_local_rank(axis)
            spans[placement.dim] = spans[placement.dim][place * height : (place + 1) * height]
    return tuple(slice(span.start, span.stop) for span in spans)


def shard_like(values: Tensor, like: Tensor) -> Tensor:
    """The entries of whole `values` that this rank holds of `like`, on its device."""
    return values[local_index(like)].to(like.device)


def join_like(shard: Tensor, like: Any) -> Tensor:
    """The inverse of `shard_like`. Collective."""
    if not is_sharded(like):
        return shard
    mesh, placements = like.device_mesh, like.placements
    return (
        type(like).from_local(shard, mesh, placements, shape=like.shape, stride=like.stride()).full_tensor()
    )


def num_shards(tensor: Any) -> int:
    """Into how many different pieces the tensor is cut; the other ranks hold copies."""
    if not is_sharded(tensor):
        return 1
    cuts = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in cuts if not placement.is_replicate())


def total(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)


def join(tensors: Sequence[Tensor], like: Tensor) -> Tensor:
    """All their entries as one vector, which is `like` if there are none."""
    return torch.cat([like.new_empty(0), *(tensor.reshape(-1) for tensor in tensors)])


def spread(flat: Tensor, tensors: Sequence[Tensor]) -> None:
    """The inverse of `join`, in one launch."""
    if tensors:
        parts = flat.split([tensor.numel() for tensor in tensors])
        torch._foreach_copy_(list(tensors), [p.view(t.shape) for p, t in zip(parts, tensors, strict=True)])


def assign_owners(tensors: Mapping[str, torch.Tensor], num_ranks: int) -> dict[str, int]:
    """An owner for each tensor: largest first, each to the rank that has the least."""
    loads, owners = [(0, rank) for rank in range(num_ranks)], {}
    for name in sorted(tensors, key=lambda name: -tensors[name].numel()):
        load, owners[name] = loads[0]
        heapq.heapreplace(loads, (load + tensors[name].numel(), owners[name]))
    return owners

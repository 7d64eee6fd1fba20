"""Presents all trainable weights as one float64 vector, however they are sharded, for the Kalman filter."""

from collections.abc import Sequence

import torch
from torch import Tensor

from runner.parallel.model import ShardedModel
from runner.parallel.shards import is_sharded, local, num_shards, shard_like


class FlatView:
    """Reads the gradient, and changes the weights, as vectors of length `size` that are whole on each rank.

    `indices` has a tensor for each trainable parameter, of its shape, with each entry's index in the vector.
    """

    def __init__(self, model: ShardedModel, indices: Sequence[Tensor]) -> None:
        self._world = model.world
        self._parameters = list(model.trainable.values())
        self.size = sum(parameter.numel() for parameter in self._parameters)
        own = [shard_like(*pair).flatten() for pair in zip(indices, self._parameters, strict=True)]
        self._local_indices = torch.cat(own)
        self._local_sizes = [len(entries) for entries in own]
        self._is_sharded = any(map(is_sharded, self._parameters))
        # How often each entry would be counted in a sum over all ranks, as HSDP's replicas hold copies.
        self._num_copies = [
            model.world.size // num_shards(p) if self._is_sharded else 1 for p in self._parameters
        ]

    def gradient(self) -> Tensor:
        """Returns the gradient, with zeros for parameters that have none. All ranks must call it."""
        shards = [torch.zeros_like(local(p)) if p.grad is None else local(p.grad) for p in self._parameters]
        if max(self._num_copies) > 1:
            shards = list(torch._foreach_div(shards, self._num_copies))
        flat = torch.zeros(self.size, dtype=torch.float64, device=self._world.device)
        flat[self._local_indices] = torch.cat([shard.flatten() for shard in shards]).double()
        return self._world.sum(flat) if self._is_sharded else flat

    @torch.no_grad()
    def shift_weights(self, change: Tensor) -> None:
        """Adds the vector `change`, which must be the same on all ranks, to the weights."""
        shards = list(map(local, self._parameters))
        shifts = change[self._local_indices].split(self._local_sizes)
        torch._foreach_add_(shards, [shift.view_as(s) for shift, s in zip(shifts, shards, strict=True)])

"""All trainable weights as one float64 vector, however they are sharded."""

from collections.abc import Sequence

import torch
from torch import Tensor

from runner.parallel.model import ShardedModel
from runner.parallel.shards import is_sharded, local, num_shards, shard_like


class FlatView:
    def __init__(self, model: ShardedModel, places: Sequence[Tensor]) -> None:
        """`places` has, for each trainable parameter, the index of each of its entries in the vector."""
        self._world, self._parameters = model.world, list(model.trainable.values())
        self.size = sum(parameter.numel() for parameter in self._parameters)
        own = [shard_like(*pair).flatten() for pair in zip(places, self._parameters, strict=True)]
        self._places, self._sizes = torch.cat(own), [len(entries) for entries in own]
        self._is_sharded = any(map(is_sharded, self._parameters))
        self._copies = [
            model.world.size // num_shards(p) if self._is_sharded else 1 for p in self._parameters
        ]

    def gradient(self) -> Tensor:
        """Zero where there is none. Collective."""
        shards = [torch.zeros_like(local(p)) if p.grad is None else local(p.grad) for p in self._parameters]
        if max(self._copies) > 1:
            shards = list(torch._foreach_div(shards, self._copies))
        flat = torch.zeros(self.size, dtype=torch.float64, device=self._world.device)
        flat[self._places] = torch.cat([shard.flatten() for shard in shards]).double()
        return self._world.sum(flat) if self._is_sharded else flat

    @torch.no_grad()
    def shift_weights(self, change: Tensor) -> None:
        shards, shifts = list(map(local, self._parameters)), change[self._places].split(self._sizes)
        torch._foreach_add_(shards, [shift.view_as(s) for shift, s in zip(shifts, shards, strict=True)])

"""What the optimizer of one rank works on at each ZeRO stage, always as plain tensors.

An elementwise optimizer runs on the shards. Any other gets whole tensors, each on one owner, so it needs no
distributed code and is exact at every stage.
"""

import math
from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from runner.parallel.model import ShardedModel
from runner.parallel.shards import assign_owners, is_sharded, join_like, local, own_index, shard_like, whole


class OptimizerShard:
    """Stage 0: every rank updates everything."""

    def __init__(self, model: ShardedModel) -> None:
        self._world, self._parameters = model.world, model.trainable
        self._owners = assign_owners(model.trainable, model.world.size)
        self.tensors: dict[str, Tensor] = dict(model.trainable)

    def fetch(self) -> None:
        """Gives `tensors` their current values and gradients."""

    def publish(self) -> None:
        """Brings the updated `tensors` back into the model."""

    def whole_state(self, name: str, slot: Tensor) -> Tensor | None:
        """A piece of optimizer state in full, if this rank is the one to save it. Collective."""
        return slot if self._owners[name] == self._world.rank else None

    def state_index(self, name: str) -> tuple[slice, ...]:
        """Selects this rank's entries from a parameter's whole optimizer state."""
        return ()

    def _active(self) -> dict[str, Tensor]:
        return {name: p for name, p in self._parameters.items() if p.grad is not None}


class OwnedShard(OptimizerShard):
    """Stage 1: each rank updates the parameters dealt to it, and sends them to the others."""

    def __init__(self, model: ShardedModel) -> None:
        super().__init__(model)
        self.tensors = {name: p for name, p in self.tensors.items() if self._owners[name] == self._world.rank}

    def publish(self) -> None:
        active = self._active()
        for rank in range(self._world.size):
            self._world.broadcast([p for name, p in active.items() if self._owners[name] == rank], rank)


class LocalShard(OptimizerShard):
    """Stages 2 and 3, elementwise: each rank updates its shards in place."""

    def __init__(self, model: ShardedModel) -> None:
        super().__init__(model)
        self.tensors = {name: local(parameter).detach() for name, parameter in self.tensors.items()}

    def fetch(self) -> None:
        for name, parameter in self._active().items():
            # FSDP2 may move a shard to new memory in its first forward pass.
            self.tensors[name].data = local(parameter)
            self.tensors[name].grad = local(parameter.grad)

    def publish(self) -> None:
        for tensor in self.tensors.values():
            tensor.grad = None

    def whole_state(self, name: str, slot: Tensor) -> Tensor | None:
        return super().whole_state(name, join_like(slot, self._parameters[name]) if slot.ndim else slot)

    def state_index(self, name: str) -> tuple[slice, ...]:
        return own_index(self._parameters[name])


class GatheredShard(OptimizerShard):
    """Whole tensors from any placement, with collectives for each: the way for split layers."""

    def __init__(self, model: ShardedModel) -> None:
        super().__init__(model)
        self.tensors = self._empty_tensors(self._world.rank)

    def _empty_tensors(self, rank: int) -> dict[str, Tensor]:
        owned = {name: p for name, p in self._parameters.items() if self._owners[name] == rank}
        return {name: torch.zeros(p.shape, dtype=p.dtype, device=p.device) for name, p in owned.items()}

    def fetch(self) -> None:
        for name, parameter in self._active().items():
            values, gradient = whole(parameter), whole(parameter.grad)
            if name in self.tensors:
                self.tensors[name].copy_(values).grad = gradient.contiguous()

    def publish(self) -> None:
        for name, parameter in self._active().items():
            values = (
                self.tensors[name] if name in self.tensors else local(parameter).new_empty(parameter.shape)
            )
            values.grad = None
            self._world.broadcast([values], self._owners[name])
            local(parameter).copy_(shard_like(values, parameter))


class ExchangedShard(GatheredShard):
    """Stages 2 and 3: one all-to-all brings all rows to their owners, and one takes the results back."""

    def __init__(self, model: ShardedModel) -> None:
        OptimizerShard.__init__(self, model)
        self._group = model.world.mesh.get_group("shard")
        self._rank, self._size = dist.get_rank(self._group), dist.get_world_size(self._group)
        # Under HSDP each replica has its own owners, and the first replica's are the ones that save.
        self._owners = assign_owners(model.trainable, self._size)
        self.tensors = self._empty_tensors(self._rank)

    def fetch(self) -> None:
        active = self._active()
        mine = [self.tensors[name] for name in active if name in self.tensors]
        for tensor in mine:
            tensor.grad = torch.empty_like(tensor)
        weights, gradients = self._shards(active), self._shards({name: p.grad for name, p in active.items()})
        self._exchange(
            [first + second for first, second in zip(weights, gradients, strict=True)],
            self._rows(mine + [tensor.grad for tensor in mine]),
        )

    def publish(self) -> None:
        active = self._active()
        mine = [self.tensors[name] for name in active if name in self.tensors]
        self._exchange(self._rows(mine), self._shards(active))
        for tensor in mine:
            tensor.grad = None

    def _shards(self, tensors: Mapping[str, Tensor | None]) -> list[list[Tensor]]:
        """This rank's shards, by their owner."""
        return [
            [local(t) for name, t in tensors.items() if self._owners[name] == r] for r in range(self._size)
        ]

    def _rows(self, tensors: list) -> list[list[Tensor]]:
        """Views of whole tensors, by the rank that holds those rows. The last ranks may hold none."""
        heights = [math.ceil(len(tensor) / self._size) for tensor in tensors]
        return [
            [
                tensor[rank * height : (rank + 1) * height]
                for tensor, height in zip(tensors, heights, strict=True)
            ]
            for rank in range(self._size)
        ]

    def _exchange(self, outgoing: list[list[Tensor]], incoming: list[list[Tensor]]) -> None:
        like = local(next(iter(self._parameters.values())))
        sent = torch.cat([like.new_empty(0), *(tensor.reshape(-1) for part in outgoing for tensor in part)])
        sent_sizes, sizes = ([sum(t.numel() for t in part) for part in side] for side in (outgoing, incoming))
        received = like.new_empty(sum(sizes))
        dist.all_to_all_single(received, sent, sizes, sent_sizes, self._group)
        targets = [tensor for part in incoming for tensor in part]
        for target, values in zip(targets, received.split([t.numel() for t in targets]), strict=True):
            target.copy_(values.view(target.shape))


def optimizer_shard(model: ShardedModel, stage: int, elementwise: bool) -> OptimizerShard:
    if not any(map(is_sharded, model.trainable.values())):
        return OwnedShard(model) if stage == 1 else OptimizerShard(model)
    if elementwise:
        return LocalShard(model)
    return GatheredShard(model) if model.world.axes["tensor"] > 1 else ExchangedShard(model)

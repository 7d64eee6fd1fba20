"""What the optimizer of one rank works on at each ZeRO stage, always as plain tensors.

An elementwise optimizer runs on the shards. Any other gets whole tensors, each on one owner, so it needs no
distributed code and is exact at every stage.
"""

import itertools
from collections.abc import Collection, Mapping
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from runner.parallel.model import ShardedModel
from runner.parallel.shards import (
    assign_owners,
    is_sharded,
    join,
    join_like,
    local,
    local_index,
    spread,
    total,
)
from runner.parallel.world import World


class OptimizerShard:
    """Stage 0: every rank updates everything."""

    def __init__(self, world: World, parameters: Mapping[str, Tensor]) -> None:
        self._world, self._parameters = world, parameters
        self._owners = assign_owners(parameters, world.size)
        self.tensors: dict[str, Tensor] = dict(parameters)

    def fetch(self) -> None:
        """Gives `tensors` their current values and gradients."""

    def publish(self) -> None:
        """Brings the updated `tensors` back into the model."""

    def full_state(self, name: str, slot: Tensor) -> Tensor | None:
        """A piece of optimizer state in full and on the host, if this rank saves it. Collective."""
        return slot.cpu() if self._owners[name] == self._world.rank else None

    def state_index(self, name: str) -> tuple[slice, ...]:
        """Selects this rank's entries from a parameter's whole optimizer state."""
        return ()

    def _active(self) -> dict[str, Tensor]:
        return {name: p for name, p in self._parameters.items() if p.grad is not None}


class OwnedShard(OptimizerShard):
    """Stage 1: each rank updates the parameters dealt to it, and sends them to the others."""

    def __init__(self, world: World, parameters: Mapping[str, Tensor]) -> None:
        super().__init__(world, parameters)
        self.tensors = {name: p for name, p in self.tensors.items() if self._owners[name] == self._world.rank}

    def publish(self) -> None:
        active = self._active()
        for rank in range(self._world.size):
            self._world.broadcast([p for name, p in active.items() if self._owners[name] == rank], rank)


class LocalShard(OptimizerShard):
    """Stages 2 and 3, elementwise: each rank updates its shards in place."""

    def __init__(self, world: World, parameters: Mapping[str, Tensor]) -> None:
        super().__init__(world, parameters)
        self.tensors = {name: local(parameter).detach() for name, parameter in self.tensors.items()}

    def fetch(self) -> None:
        for name, parameter in self._active().items():
            # FSDP2 may move a shard to new memory in its first forward pass.
            self.tensors[name].data = local(parameter)
            self.tensors[name].grad = local(parameter.grad)

    def publish(self) -> None:
        for tensor in self.tensors.values():
            tensor.grad = None

    def full_state(self, name: str, slot: Tensor) -> Tensor | None:
        return super().full_state(name, join_like(slot, self._parameters[name]) if slot.ndim else slot)

    def state_index(self, name: str) -> tuple[slice, ...]:
        return local_index(self._parameters[name])


class ExchangedShard(OptimizerShard):
    """Stages 2 and 3, and split layers: one all-to-all brings the pieces to their owners, and one back."""

    def __init__(self, world: World, parameters: Mapping[str, Tensor]) -> None:
        super().__init__(world, parameters)
        # Under HSDP each replica has its own owners, and the first replica's are the ones that save.
        is_split = "tensor" in world.mesh.mesh_dim_names
        axes = dict(zip(world.mesh.mesh_dim_names, world.mesh.shape, strict=True))
        axes = axes if is_split else {"shard": axes["shard"]}
        self._group = world.device_group if is_split else world.mesh.get_group("shard")
        positions = [dict(zip(axes, at, strict=True)) for at in itertools.product(*map(range, axes.values()))]
        rank, self._ranks = dist.get_rank(self._group), range(len(positions))
        self._owners = assign_owners(parameters, len(positions))
        owned = {name: p for name, p in self._parameters.items() if self._owners[name] == rank}
        self.tensors = {name: local(p).new_zeros(p.shape) for name, p in owned.items()}
        self._pieces = [{name: local_index(p, at) for name, p in owned.items()} for at in positions]
        """For each rank, its entries of the tensors that this one owns."""
        self._senders = [{name for name, p in owned.items() if _is_first_copy(p, at)} for at in positions]
        self._sent = {name for name, p in self._parameters.items() if _is_first_copy(p, positions[rank])}

    def fetch(self) -> None:
        active = self._active()
        mine = {name: self.tensors[name] for name in active if name in self.tensors}
        for tensor in mine.values():
            tensor.grad = torch.empty_like(tensor)
        outgoing: list[list[Tensor]] = [[] for _ in self._ranks]
        for name in filter(self._sent.__contains__, active):
            outgoing[self._owners[name]] += [local(active[name]), local(active[name].grad)]
        incoming = [
            [
                cast(Tensor, part)[pieces[name]]
                for name in filter(senders.__contains__, mine)
                for part in (mine[name], mine[name].grad)
            ]
            for pieces, senders in zip(self._pieces, self._senders, strict=True)
        ]
        self._exchange(outgoing, incoming)

    def publish(self) -> None:
        active = self._active()
        mine = {name: self.tensors[name] for name in active if name in self.tensors}
        incoming: list[list[Tensor]] = [[] for _ in self._ranks]
        for name, parameter in active.items():
            incoming[self._owners[name]].append(local(parameter))
        self._exchange([[t[pieces[name]] for name, t in mine.items()] for pieces in self._pieces], incoming)
        for tensor in mine.values():
            tensor.grad = None

    def _exchange(self, outgoing: list[list[Tensor]], incoming: list[list[Tensor]]) -> None:
        """Both have a list for each rank."""
        like = local(next(iter(self._parameters.values())))
        sent_sizes, sizes = list(map(total, outgoing)), list(map(total, incoming))
        received = like.new_empty(sum(sizes))
        sent = join(list(itertools.chain(*outgoing)), like)
        dist.all_to_all_single(received, sent, sizes, sent_sizes, self._group)
        spread(received, list(itertools.chain(*incoming)))


def _is_first_copy(tensor: Any, position: Mapping[str, int]) -> bool:
    """Whether no earlier rank of the group holds the same entries."""
    placements = dict(zip(tensor.device_mesh.mesh_dim_names, tensor.placements, strict=True))
    cut = {name for name, placement in placements.items() if not placement.is_replicate()}
    return not any(place for name, place in position.items() if name not in cut)


class JoinedShard(OptimizerShard):
    """Over parameters that different ranks hold, as experts and the rest of a model."""

    def __init__(self, parts: Mapping[OptimizerShard, Collection[str]]) -> None:
        self._parts, self._part_of = list(parts), {name: part for part in parts for name in parts[part]}
        self.tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}

    def fetch(self) -> None:
        for part in self._parts:
            part.fetch()

    def publish(self) -> None:
        for part in self._parts:
            part.publish()

    def full_state(self, name: str, slot: Tensor) -> Tensor | None:
        return self._part_of[name].full_state(name, slot)

    def state_index(self, name: str) -> tuple[slice, ...]:
        return self._part_of[name].state_index(name)


def optimizer_shard(model: ShardedModel, stage: int, elementwise: bool) -> OptimizerShard:
    kind: type[OptimizerShard] = OwnedShard if stage == 1 else OptimizerShard
    if any(map(is_sharded, model.trainable.values())):
        kind = LocalShard if elementwise else ExchangedShard
    return JoinedShard({kind(world, own): own for world, own in model.by_holders(model.trainable).items()})

"""Gives each rank's optimizer its part of the parameters, as plain tensors, at every ZeRO stage.

An elementwise optimizer, such as Adam, runs on the shards. Any other, such as Muon, gets each tensor in full
on one *owning rank*. No optimizer therefore needs distributed code, and each is exact at every stage.
An optimizer that updates each expert of a stack by itself runs on a rank's own experts.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from runner.parallel.model import ShardedModel
from runner.parallel.shards import (
    assign_owners,
    flatten,
    gather_like,
    has_whole_experts,
    is_sharded,
    local,
    local_index,
    total_numel,
    unflatten_into,
)
from runner.parallel.world import World


class OptimizerShard:
    """The tensors that one rank's optimizer updates. In this base class, for stage 0, those are all of them.

    An update is `fetch()`, the optimizer's step on `tensors`, and `publish()`, on all ranks.
    """

    def __init__(self, world: World, parameters: Mapping[str, Tensor]) -> None:
        self._world, self._parameters = world, parameters
        self._owners = assign_owners(parameters, world.size)
        self.tensors: dict[str, Tensor] = dict(parameters)
        """The tensors to build the optimizer from, by the names of their parameters."""

    def fetch(self) -> None:
        """Gives `tensors` the model's current values and gradients."""

    def fetch_weights(self) -> None:
        """Gives `tensors` the model's values, for an optimizer whose constructor reads them."""

    def publish(self) -> None:
        """Writes the updated `tensors` back into the model, on all ranks."""

    def full_state(self, name: str, state: Tensor) -> Tensor | None:
        """Returns one of a parameter's optimizer states in full on the CPU, or None if another rank saves it.

        All ranks that have `name` in their `tensors` must call it.
        """
        return state.cpu() if self._owners[name] == self._world.rank else None

    def state_index(self, name: str) -> tuple[slice, ...]:
        """Returns the index that selects this rank's entries from a parameter's full optimizer state."""
        return ()

    def _with_gradients(self) -> dict[str, Tensor]:
        return {name: p for name, p in self._parameters.items() if p.grad is not None}


class OwnedShard(OptimizerShard):
    """Serves ZeRO stage 1: each rank updates the parameters that it owns, and then broadcasts them."""

    def __init__(self, world: World, parameters: Mapping[str, Tensor]) -> None:
        super().__init__(world, parameters)
        self.tensors = {name: p for name, p in self.tensors.items() if self._owners[name] == self._world.rank}

    def publish(self) -> None:
        updated = self._with_gradients()
        for rank in range(self._world.size):
            owned = [local(p) for name, p in updated.items() if self._owners[name] == rank]
            self._world.broadcast(owned, rank)


class LocalShard(OptimizerShard):
    """Serves sharded parameters with an elementwise optimizer: each rank updates its shards in place."""

    def __init__(self, world: World, parameters: Mapping[str, Tensor]) -> None:
        super().__init__(world, parameters)
        self.tensors = {name: local(parameter).detach() for name, parameter in self.tensors.items()}

    def fetch(self) -> None:
        for name, parameter in self._with_gradients().items():
            # FSDP2 may move a shard to new memory in its first forward pass.
            self.tensors[name].data = local(parameter)
            self.tensors[name].grad = local(parameter.grad)

    def publish(self) -> None:
        for tensor in self.tensors.values():
            tensor.grad = None

    def full_state(self, name: str, state: Tensor) -> Tensor | None:
        if state.ndim:  # A scalar, such as the step count, is not sharded.
            state = gather_like(state, self._parameters[name])
        return super().full_state(name, state)

    def state_index(self, name: str) -> tuple[slice, ...]:
        parameter = self._parameters[name]
        # A state may have one number for each expert.
        return local_index(parameter)[: 1 if has_whole_experts(parameter) else None]


class OwnedExperts(LocalShard):
    """Serves stacks of experts at ZeRO stage 1: one of the ranks with the same experts updates each stack."""

    def __init__(self, world: World, parameters: Mapping[str, Tensor]) -> None:
        mesh = world.device_mesh
        copies, group = (
            World(device=world.device, rank=each.rank(), size=each.size(), device_group=each)
            for each in (mesh.get_group("shard"), mesh.get_group("expert"))
        )
        self._among_copies = OwnedShard(copies, parameters)
        super().__init__(group, self._among_copies.tensors)

    def publish(self) -> None:
        super().publish()
        self._among_copies.publish()


class ExchangedShard(OptimizerShard):
    """Serves sharded parameters with an optimizer that needs full tensors.

    One all-to-all brings the shards of each weight and gradient to their owning rank, and a second one takes
    the updated weights back. Under HSDP each replica does this by itself, and the first replica saves the
    state. With tensor parallelism, and for stacks of experts, all ranks of the mesh exchange as one group.
    """

    def __init__(self, world: World, parameters: Mapping[str, Tensor]) -> None:
        super().__init__(world, parameters)
        axes = dict(zip(world.device_mesh.mesh_dim_names, world.device_mesh.shape, strict=True))
        if axes.keys() & {"tensor", "expert"}:
            self._group = world.device_group
        else:
            self._group = world.device_mesh.get_group("shard")
            axes = {"shard": axes["shard"]}
        # The coordinates in the mesh of each rank of the group.
        positions = [dict(zip(axes, at, strict=True)) for at in itertools.product(*map(range, axes.values()))]
        rank = dist.get_rank(self._group)
        self._owners = assign_owners(parameters, len(positions))
        owned = {name: p for name, p in self._parameters.items() if self._owners[name] == rank}
        self.tensors = {name: local(p).new_zeros(p.shape) for name, p in owned.items()}
        self._indices = [{name: local_index(p, at) for name, p in owned.items()} for at in positions]
        """For each rank, the index of its shard in each tensor that this rank owns."""
        self._received = [{name for name, p in owned.items() if _is_first_copy(p, at)} for at in positions]
        """For each rank, the names of the shards that it sends to this one. Copies are not sent."""
        self._sent = {name for name, p in self._parameters.items() if _is_first_copy(p, positions[rank])}

    def fetch(self) -> None:
        outgoing: list[list[Tensor]] = [[] for _ in self._indices]
        incoming: list[list[Tensor]] = [[] for _ in self._indices]
        for name, parameter in self._with_gradients().items():
            if name in self._sent:
                outgoing[self._owners[name]] += [local(parameter), local(parameter.grad)]
            if name in self.tensors:
                weight = self.tensors[name]
                weight.grad = gradient = torch.empty_like(weight)
                for rank, indices in enumerate(self._indices):
                    if name in self._received[rank]:
                        incoming[rank] += [weight[indices[name]], gradient[indices[name]]]
        self._exchange(outgoing, incoming)

    @torch.no_grad()
    def fetch_weights(self) -> None:
        outgoing: list[list[Tensor]] = [[] for _ in self._indices]
        for name, parameter in self._parameters.items():
            if name in self._sent:
                outgoing[self._owners[name]].append(local(parameter))
        incoming = [
            [weight[indices[name]] for name, weight in self.tensors.items() if name in received]
            for indices, received in zip(self._indices, self._received, strict=True)
        ]
        self._exchange(outgoing, incoming)

    def publish(self) -> None:
        updated = self._with_gradients()
        owned = {name: self.tensors[name] for name in updated if name in self.tensors}
        outgoing = [[weight[indices[name]] for name, weight in owned.items()] for indices in self._indices]
        incoming: list[list[Tensor]] = [[] for _ in self._indices]
        for name, parameter in updated.items():
            incoming[self._owners[name]].append(local(parameter))
        self._exchange(outgoing, incoming)
        for weight in owned.values():
            weight.grad = None

    def _exchange(self, outgoing: list[list[Tensor]], incoming: list[list[Tensor]]) -> None:
        """Sends `outgoing[rank]` to each rank, and fills `incoming[rank]` from it, in one all-to-all."""
        like = local(next(iter(self._parameters.values())))
        sent_sizes, received_sizes = list(map(total_numel, outgoing)), list(map(total_numel, incoming))
        received = like.new_empty(sum(received_sizes))
        sent = flatten(list(itertools.chain(*outgoing)), like)
        dist.all_to_all_single(received, sent, received_sizes, sent_sizes, self._group)
        unflatten_into(received, list(itertools.chain(*incoming)))


def _is_first_copy(tensor: Any, position: Mapping[str, int]) -> bool:
    """Returns whether no rank before the one at `position` in the mesh holds the same shard of `tensor`."""
    placements = dict(zip(tensor.device_mesh.mesh_dim_names, tensor.placements, strict=True))
    sharded_axes = {axis for axis, placement in placements.items() if not placement.is_replicate()}
    return not any(coordinate for axis, coordinate in position.items() if axis not in sharded_axes)


class JoinedShard(OptimizerShard):
    """Combines the optimizer shards of parameters that different ranks hold, such as experts and the rest.

    `parts` gives the names of each one's parameters.
    """

    def __init__(self, parts: Mapping[OptimizerShard, Collection[str]]) -> None:
        self._parts = list(parts)
        self._part_of = {name: part for part in parts for name in parts[part]}
        self.tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}

    def fetch(self) -> None:
        for part in self._parts:
            part.fetch()

    def fetch_weights(self) -> None:
        for part in self._parts:
            part.fetch_weights()

    def publish(self) -> None:
        for part in self._parts:
            part.publish()

    def full_state(self, name: str, state: Tensor) -> Tensor | None:
        return self._part_of[name].full_state(name, state)

    def state_index(self, name: str) -> tuple[slice, ...]:
        return self._part_of[name].state_index(name)


def optimizer_shard(
    model: ShardedModel, zero_stage: int, elementwise: bool, by_entry: Collection[str] = ()
) -> OptimizerShard:
    """Returns this rank's part of the trainable parameters, for an optimizer that is `elementwise` or not.

    `by_entry` names the parameters in which the optimizer updates each entry of the first axis by itself, as
    Muon does with a stack of experts.
    """

    def kind_of(name: str, parameter: Tensor, holders: World) -> type[OptimizerShard]:
        if not is_sharded(parameter):
            # All ranks of a partitioned model hold its encoder, but their optimizers draw different noise.
            is_in_encoder = model.is_partitioned and holders is model.world
            return OwnedShard if zero_stage or is_in_encoder else OptimizerShard
        if elementwise or (name in by_entry and has_whole_experts(parameter)):
            return OwnedExperts if zero_stage == 1 else LocalShard
        return ExchangedShard

    parts = defaultdict[tuple[type[OptimizerShard], World], dict[str, Tensor]](dict)
    for world, parameters in model.by_holders(model.trainable).items():
        for name, parameter in parameters.items():
            parts[kind_of(name, parameter, world), world][name] = parameter
    return JoinedShard({kind(world, own): own for (kind, world), own in parts.items()})

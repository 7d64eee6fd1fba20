"""Applies a run's layout to a model, and gives each rank the values of its part."""

import logging
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from runner.base.heartbeat import beat
from runner.config.training import Training
from runner.parallel import plans
from runner.parallel.ddp import Averaged, Replicated
from runner.parallel.deferred import Deferred, Fill
from runner.parallel.placement import Placement, replace_parameters
from runner.parallel.shards import local, local_index
from runner.parallel.world import World
from runner.parallel.wrapper import Wrapper

log = logging.getLogger(__name__)

AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
_SMALLEST_UNIT_BYTES = 1 << 19
"""A smaller block saves no memory worth its own collectives, so it is sharded with the module around it."""
_LARGE_MODEL_BYTES = 1 << 28


def _uses_fsdp(world: World, training: Training) -> bool:
    return world.device_group is not None and (training.zero_stage >= 2 or training.tensor_parallel > 1)


def is_partitioned(world: World, training: Training) -> bool:
    """Whether a rank holds less than the whole model."""
    return _uses_fsdp(world, training) or training.places_parameters


def hollow(tensor: Tensor, device: torch.device | str = "meta") -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=device, requires_grad=tensor.requires_grad)


class InitialValues:
    """Takes the parameters' values out of a model, which is left on the meta device.

    A rank makes its own entries of a deferred one. Any other comes from rank 0's host.
    """

    def __init__(self, module: nn.Module, world: World, deferred: Deferred) -> None:
        most, least = world.host.max([deferred.draws, -deferred.draws])
        self._world, self._fills, self._sent = world, dict[str, Fill](), dict[str, Tensor]()
        for name, parameter in module.named_parameters():
            fill = deferred.fill_of(parameter)
            if not fill or most != -least:
                self._sent[name] = hollow(parameter)
            if name not in self._sent or world.is_main:
                self._fills[name] = fill or parameter.detach().__getitem__
        replace_parameters(module, hollow)

    @torch.no_grad()
    def write_to(self, held: Mapping[str, Tensor]) -> None:
        """Collective."""
        for name, like in self._sent.items():
            values = hollow(like, self._world.device)
            if self._world.is_main:
                values.copy_(self._fills.pop(name)(()))
            self._world.broadcast([values])
            if name in held:
                local(held[name]).copy_(values[local_index(held[name])])
            beat()
        for name in held.keys() - self._sent.keys():
            local(held[name]).copy_(self._fills.pop(name)(local_index(held[name])))
            beat()


def parallelize(
    module: nn.Module, world: World, training: Training, branches: Mapping[str, nn.Module]
) -> tuple[Placement, Wrapper]:
    """Parameters on the meta device get their memory, and no values. Collective."""
    blocks = plans.find_blocks(module, training.blocks)
    units = plans.find_blocks(module, training.blocks, _SMALLEST_UNIT_BYTES)
    placement, uses_fsdp = Placement(module, world, training), _uses_fsdp(world, training)
    # A block must lie within one stage, and within the ranks that hold it.
    in_experts = {inner for each in placement.experts for inner in each.modules()}
    blocks = [
        block
        for block in blocks
        if block not in in_experts
        and not any(inner in placement.stages for inner in list(block.modules())[1:])
    ]
    if training.activation_checkpointing:
        plans.recompute(module, blocks)
    if world.axes["context"] > 1:
        plans.split_context(module, world)
    if world.axes["tensor"] > 1:
        plans.split_layers(module, placement.stage.mesh["tensor"], placement.away)
    if training.compile:
        # Equal blocks compile once, but a graph should capture as much of the pass as it can.
        is_whole = training.captures_graphs and not uses_fsdp and world.axes["context"] == 1
        models = list(branches.values()) or [module]
        for part in models if is_whole or not blocks else blocks:
            part.compile(mode=training.compile_mode)
    if uses_fsdp:
        own = {unit for unit in units if unit in blocks and unit not in placement.away}
        return placement, _shard(module, own, placement, training)
    if training.places_parameters:
        replace_parameters(module, lambda parameter: hollow(parameter, world.device))
        return placement, Averaged(placement.holders, module)
    return placement, Wrapper() if world.device_group is None else Replicated(module, world, branches)


def _shard(module: nn.Module, blocks: set[nn.Module], placement: Placement, training: Training) -> Wrapper:
    from runner.parallel.fsdp import FullySharded

    world, meshes = placement.stage, dict.fromkeys(placement.experts, placement.expert_copies.mesh)
    units = [unit for unit in reversed(list(module.modules())) if unit in blocks or unit in meshes]
    is_known = all(type(each).__module__.startswith(("runner.", "torch.")) for each in module.modules())
    rounded, dtype = plans.autocast_weights(module), AUTOCAST.get(training.precision)
    units = plans.self_contained(module, units)
    size = sum(parameter.nbytes for parameter in module.parameters())
    if not units and size > _LARGE_MODEL_BYTES and training.zero_stage == 3:
        problem = f"The model has no blocks, so each rank gathers all its {size / 1e9:.1f} GB at once"
        log.warning("%s. Name its repeated modules: training.blocks=['layers.*'].", problem)
    wrapper = FullySharded(module, units, world, training.zero_stage, not is_known, rounded, dtype, meshes)
    # `to_empty` would also wipe the buffers.
    module._apply(lambda tensor: torch.empty_like(tensor, device=world.device) if tensor.is_meta else tensor)
    return wrapper

"""Applies a run's kinds of parallelism to a model, and gives each rank the initial values of its shards."""

import logging
from collections.abc import Mapping
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn

from runner.base.heartbeat import beat
from runner.config.training import Training
from runner.parallel import plans
from runner.parallel.ddp import AllReduceWrapper, DDPWrapper
from runner.parallel.deferred import Deferred, Fill
from runner.parallel.encoders import hiding
from runner.parallel.placement import Placement, replace_parameters
from runner.parallel.shards import local, local_index
from runner.parallel.token_slices import connect_slices
from runner.parallel.world import World
from runner.parallel.wrapper import Wrapper

log = logging.getLogger(__name__)

AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
"""The dtype of autocast for each `training.precision` that uses it."""
_SMALLEST_UNIT_BYTES = 1 << 19
"""A smaller block saves no memory worth its own collectives, so it is sharded with the module around it."""
_LARGE_MODEL_BYTES = 1 << 28


def _uses_fsdp(world: World, training: Training) -> bool:
    return world.device_group is not None and (training.zero_stage >= 2 or training.tensor_parallel > 1)


def is_partitioned(world: World, training: Training) -> bool:
    """Returns whether a rank holds only a part of the model: shards, one pipeline stage, or some experts."""
    return _uses_fsdp(world, training) or training.places_parameters


def uses_cuda_graphs(world: World, training: Training) -> bool:
    """Returns whether the training passes run as CUDA graphs, which they never do under FSDP2."""
    return training.captures_graphs and not _uses_fsdp(world, training)


def uninitialised(like: Tensor, device: torch.device | str = "meta") -> Tensor:
    """Returns a plain tensor without values that has the full shape, dtype and `requires_grad` of `like`."""
    return torch.empty(like.shape, dtype=like.dtype, device=device, requires_grad=like.requires_grad)


class InitialValues:
    """Keeps a model's initial values while it is partitioned, and replaces its parameters by meta tensors.

    Each rank later computes its own shard of a deferred parameter. Any other parameter is sent by rank 0,
    and so are all of them if the ranks' random draws differed. All ranks must create it.
    """

    def __init__(self, module: nn.Module, world: World, deferred: Deferred) -> None:
        highest, minus_lowest = world.host.max([deferred.rng_digest, -deferred.rng_digest])
        ranks_drew_alike = highest == -minus_lowest
        self._world = world
        self._fills: dict[str, Fill] = {}
        self._sent: dict[str, Tensor] = {}
        """A meta tensor for each parameter that rank 0 sends."""
        self._note(module, deferred, ranks_drew_alike)
        replace_parameters(module, uninitialised)
        deferred.restore_held()

    def _note(self, module: nn.Module, deferred: Deferred, ranks_drew_alike: bool) -> None:
        """Notes where the values of each parameter will come from."""
        for name, parameter in module.named_parameters():
            fill = deferred.fill_of(parameter)
            if not (fill and ranks_drew_alike):
                self._sent[name] = uninitialised(parameter)
            if name not in self._sent or self._world.is_main:
                self._fills[name] = fill or parameter.detach().__getitem__

    @torch.no_grad()
    def write_to(self, parameters: Mapping[str, Tensor]) -> None:
        """Fills this rank's `parameters`, one at a time. All ranks must call it."""
        for name, like in self._sent.items():
            values = uninitialised(like, self._world.device)
            if self._world.is_main:
                values.copy_(self._fills.pop(name)(()))
            self._world.broadcast([values])
            if name in parameters:
                local(parameters[name]).copy_(values[local_index(parameters[name])])
            beat()
        for name in parameters.keys() - self._sent.keys():
            local(parameters[name]).copy_(self._fills.pop(name)(local_index(parameters[name])))
            beat()


def parallelize(
    module: nn.Module,
    world: World,
    training: Training,
    branches: Mapping[str, nn.Module],
    encoders: list[nn.Module],
) -> tuple[Placement, Wrapper]:
    """Changes `module` in place to run on the ranks as `training` asks. All ranks must call it.

    The order is: pipeline and expert parallelism, activation checkpointing, context and tensor parallelism,
    `torch.compile`, and last FSDP2 or DDP. Parameters on the meta device get memory, but no values.
    `branches` has each task's model if `module` is a multi-task model, and is empty otherwise. The
    `encoders` stay whole on every rank, and only activation checkpointing applies to them.
    """
    # The blocks are measured before `Placement` removes the parameters of other ranks.
    blocks = plans.find_blocks(module, training.blocks)
    large_blocks = plans.find_blocks(module, training.blocks, _SMALLEST_UNIT_BYTES)
    with hiding(encoders):
        placement = Placement(module, world, training)
    # A block around an encoder would ask for the features again when it is recomputed.
    blocks = [b for b in placement.undivided(blocks) if set(encoders).isdisjoint(list(b.modules())[1:])]
    if training.activation_checkpointing:
        plans.apply_activation_checkpointing(module, blocks)
    for encoder in encoders if is_partitioned(world, training) else ():
        replace_parameters(encoder, lambda parameter: uninitialised(parameter, world.device))
    units = {block for block in large_blocks if block in blocks and block not in encoders}
    with hiding(encoders):
        return placement, _wrap(module, world, training, branches, placement, blocks, units)


def _wrap(
    module: nn.Module,
    world: World,
    training: Training,
    branches: Mapping[str, nn.Module],
    placement: Placement,
    blocks: list[nn.Module],
    units: set[nn.Module],
) -> Wrapper:
    """Does the part of `parallelize` that follows activation checkpointing. `units` are FSDP2's units."""
    uses_fsdp = _uses_fsdp(world, training)
    if world.mesh.context > 1:
        plans.apply_context_parallelism(module, world)
    elif training.context_parallel != 1:
        connect_slices(list(branches.values()) or [module], world, training)
    # The hooks that follow belong to a module's own stage alone.
    placement.model_hooks = {planned: list(planned._forward_hooks) for planned in placement.stages}
    if world.mesh.tensor > 1:
        plans.apply_tensor_parallelism(module, placement.stage_world.device_mesh["tensor"], placement.remote)
    if training.compile:
        # Equal blocks compile only once, but a CUDA graph should capture as much of the pass as it can.
        captures_all = uses_cuda_graphs(world, training) and world.mesh.context == 1
        models = list(branches.values()) or [module]
        mode = _compile_mode(training, uses_fsdp)
        for part in models if captures_all or not blocks else blocks:
            _compile(part, mode)
    if uses_fsdp:
        return _apply_fsdp(module, units - placement.remote, placement, training)
    if training.places_parameters:
        replace_parameters(
            module, lambda p: torch.empty_like(p, device=world.device).requires_grad_(p.requires_grad)
        )
        return AllReduceWrapper(placement.reducers, module)
    is_frozen = training.encoder_parallel and not any(p.requires_grad for p in module.parameters())
    if world.device_group is None or is_frozen:
        return Wrapper()
    return DDPWrapper(module, world, branches)


def _compile(module: nn.Module, mode: str) -> None:
    """Compiles `module` in place."""
    # torch starts tracing only in code outside torch, and so would leave an `nn.Sequential` eager.
    if "forward" not in vars(module) and type(module).forward.__module__.startswith("torch.nn."):
        module.forward = update_wrapper(partial(_own_forward, module), module.forward)
    module.compile(mode=mode)


def _own_forward(module: nn.Module, *arguments: Any, **keywords: Any) -> Any:
    return type(module).forward(module, *arguments, **keywords)


def _compile_mode(training: Training, uses_fsdp: bool) -> str:
    """Returns the mode for `torch.compile`, which under FSDP2 is the nearest one without CUDA graphs.

    FSDP2 gathers the weights into new memory for each pass. torch records a graph again whenever the address
    of a weight has changed, and sets no limit to that.
    """
    if not (uses_fsdp and training.captures_graphs):
        return training.compile_mode
    mode = "max-autotune-no-cudagraphs" if training.compile_mode == "max-autotune" else "default"
    log.warning(
        "training.compile_mode=%s: the model is compiled in the mode %s, because CUDA graphs would be "
        "recorded again whenever FSDP2 moves the weights. For CUDA graphs, use training.zero_stage=0 or 1 "
        "without tensor_parallel.",
        training.compile_mode,
        mode,
    )
    return mode


def _apply_fsdp(
    module: nn.Module, blocks: set[nn.Module], placement: Placement, training: Training
) -> Wrapper:
    """Shards `module`, with an FSDP2 unit for each of `blocks` and each list or stack of experts."""
    from runner.parallel.fsdp import FSDPWrapper  # FSDP2 is slow to import, and most runs do not need it.

    world = placement.stage_world
    meshes = dict.fromkeys(placement.expert_lists, placement.stack_world.device_mesh["shard"])
    units = [unit for unit in reversed(list(module.modules())) if unit in blocks or unit in meshes]
    units = plans.self_contained(module, units)
    size = sum(parameter.nbytes for parameter in module.parameters())
    if not units and size > _LARGE_MODEL_BYTES and training.zero_stage == 3:
        problem = f"The model has no blocks, so each rank gathers all its {size / 1e9:.1f} GB at once"
        log.warning("%s. Name its repeated modules: training.blocks=['layers.*'].", problem)
    # Only built-in models are known to run the same blocks on every rank.
    may_skip = not all(type(each).__module__.startswith(("runner.", "torch.")) for each in module.modules())
    rounded, dtype = plans.autocast_weights(module), AUTOCAST.get(training.precision)
    wrapper = FSDPWrapper(module, units, world, training.zero_stage, may_skip, rounded, dtype, meshes)
    # `to_empty` would also wipe the buffers.
    module._apply(lambda tensor: torch.empty_like(tensor, device=world.device) if tensor.is_meta else tensor)
    return wrapper

"""ZeRO stages 2 and 3, made safe for parameters that only some ranks use."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.utils._pytree import tree_map_only

from runner.base.errors import InputError
from runner.parallel.world import World


def _without_views(unit: nn.Module, inputs: object, output: Any) -> Any:
    """Changing a view in place would drop the hook that FSDP2 puts on it, and with it the gradients."""
    return tree_map_only(Tensor, lambda x: x.clone() if x.requires_grad and x._is_view() else x, output)


class FullySharded:
    """FSDP2 packs whichever gradients a rank has into one message, and would mix up those of different ranks.

    So each unit's missing gradients are filled with zeros, and afterwards those that no rank produced are
    dropped again, or idle weights would decay and drift.
    """

    def __init__(self, model: nn.Module, blocks: list[nn.Module], world: World, stage: int) -> None:
        self._world = world
        for name, parameter in model.named_parameters():
            if parameter.ndim == 0:
                raise InputError(f"Stages 2 and 3 cannot shard the scalar {name}. Give it shape (1,).")
        mesh = world.mesh[tuple(name for name in world.mesh.mesh_dim_names if name != "tensor")]
        self._units: list[Any] = [*blocks, model]
        self._names: dict[nn.Module, dict[str, str]] = {}
        self._gathered: dict[nn.Module, list[Tensor]] = {}
        self._used: set[str] = set()
        self._assign_parameters(model)
        for unit in self._units:
            unit.register_forward_hook(_without_views)
            fully_shard(unit, mesh=mesh, reshard_after_forward=stage == 3)
            unit.register_forward_pre_hook(self._watch_gathered)

    def _assign_parameters(self, model: nn.Module) -> None:
        """Each trainable parameter belongs to the innermost unit around it."""
        unclaimed = {
            parameter: name for name, parameter in model.named_parameters() if parameter.requires_grad
        }
        for unit in self._units:
            inside = dict(unit.named_parameters())
            self._names[unit] = {path: unclaimed.pop(p) for path, p in inside.items() if p in unclaimed}

    def _watch_gathered(self, unit: nn.Module, inputs: object) -> None:
        # The gathered parameters can only be reached during a forward pass, but are the same in each.
        if unit not in self._gathered:
            self._gathered[unit] = [unit.get_parameter(path) for path in self._names[unit]]
            for parameter, name in zip(self._gathered[unit], self._names[unit].values(), strict=True):
                parameter.register_hook(partial(self._note_gradient, unit, name))

    def _note_gradient(self, unit: nn.Module, name: str, gradient: Tensor | None) -> None:
        if gradient is not None:
            self._used.add(name)
        if self._gathered[unit][0].grad is None:
            self._fill(unit)

    def _fill(self, unit: nn.Module) -> None:
        for parameter in self._gathered[unit]:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    def before_backward(self) -> None:
        self._fill(self._units[-1])

    def drop_idle_gradients(self, parameters: Mapping[str, Tensor]) -> None:
        used = self._world.host.max([name in self._used for name in parameters])
        for parameter, is_used in zip(parameters.values(), used, strict=True):
            if not is_used:
                parameter.grad = None
        self._used.clear()

    def reshard(self) -> None:
        """A forward pass without a backward one leaves copies gathered, which would hide later updates."""
        for unit in self._units:
            unit.reshard()

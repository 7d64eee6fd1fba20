"""ZeRO stages 2 and 3 with FSDP2, made safe for parameters that only some ranks use.

A *unit* is a module on which `fully_shard` is called: its parameters are gathered, and its gradients are
reduced, in one collective each. The units are the model's blocks, and the root, which has all the rest.
"""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Variable
from torch.autograd.graph import register_multi_grad_hook
from torch.distributed.fsdp import fully_shard
from torch.utils._pytree import tree_leaves, tree_map_only

from runner.base.errors import InputError
from runner.parallel.experts import sharded_axis
from runner.parallel.half_gather import HalfGather, in_message_order
from runner.parallel.world import World, raised_by_all
from runner.parallel.wrapper import Wrapper


def _clone_views(unit: nn.Module, inputs: object, output: Any) -> Any:
    """Copies outputs that are views. Changing a view in place would drop FSDP2's hook, and the gradients."""
    return tree_map_only(Tensor, lambda x: x.clone() if x.requires_grad and x._is_view() else x, output)


def _needing_gradients(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and leaf.requires_grad]


def _half_gather_for(
    unit: nn.Module, rounded: Collection[Tensor], dtype: torch.dtype | None, mesh: Any
) -> HalfGather | None:
    """Returns a half-precision all-gather if the unit, which is not yet sharded, can gain from one."""
    parameters = in_message_order(unit)
    is_float32 = all(parameter.dtype == torch.float32 for parameter in parameters)
    if dtype and is_float32 and any(parameter in rounded for parameter in parameters):
        return HalfGather(parameters, rounded, dtype, mesh["shard"].size())
    return None


class FSDPWrapper(Wrapper):
    """Shards a model with FSDP2, and guards against two ways in which that silently gives wrong numbers.

    FSDP2 packs whichever gradients a rank has into one message, and so mixes up those of ranks that used
    different parameters. Each unit's missing gradients are therefore filled with zeros. Those that no rank
    produced are dropped afterwards (see `take_used`), or unused weights would decay and drift.

    FSDP2 also pairs collectives by their order alone, so ranks that run different blocks would swap weights.
    If the model may skip blocks, the hosts therefore compare each unit that they enter.
    """

    def __init__(
        self,
        model: nn.Module,
        blocks: list[nn.Module],
        world: World,
        zero_stage: int,
        may_skip_blocks: bool,
        rounded: Collection[Tensor],
        autocast_dtype: torch.dtype | None,
        expert_meshes: Mapping[nn.Module, Any],
    ) -> None:
        """Shards `blocks`, which must be ordered innermost first, and then the rest of `model`.

        In training, the parameters in `rounded` are gathered as `autocast_dtype`. The blocks in
        `expert_meshes` are sharded over the mesh given there, and all others over that of `world`. If a mesh
        has a `replica` axis, this is HSDP.
        """
        for name, parameter in model.named_parameters():
            if parameter.ndim == 0:
                raise InputError(
                    f"ZeRO stages 2 and 3 cannot shard the scalar {name}. Give that parameter the shape (1,)."
                )
        self._world = world
        self._keeps_weights = zero_stage < 3
        self._root: Any = model
        self._units: list[Any] = [*blocks, model]
        self._paths = self._assign_parameters()
        self._gathered: dict[nn.Module, list[Tensor]] = {}
        """The unsharded trainable parameters of each unit that has run."""
        self._zeros: dict[Tensor, Tensor] = {}
        """For each of those parameters, the gradient that stands in for a missing one."""
        self._used: set[str] = set()
        self._half_gathers: list[HalfGather] = []
        data_mesh = world.device_mesh[
            tuple(name for name in world.device_mesh.mesh_dim_names if name != "tensor")
        ]
        for unit in self._units:
            mesh = expert_meshes.get(unit, data_mesh)
            gather = _half_gather_for(unit, rounded, autocast_dtype, mesh)
            self._shard(unit, mesh, gather, compares_units=may_skip_blocks and bool(blocks))

    def _assign_parameters(self) -> dict[nn.Module, dict[str, str]]:
        """Assigns each trainable parameter to the innermost unit around it.

        Returns, for each unit, a mapping from its parameters' paths in the unit to their paths in the model.
        """
        unclaimed = {p: path for path, p in self._root.named_parameters() if p.requires_grad}
        return {
            unit: {path: unclaimed.pop(p) for path, p in unit.named_parameters() if p in unclaimed}
            for unit in self._units
        }

    def _shard(self, unit: Any, mesh: Any, gather: HalfGather | None, compares_units: bool) -> None:
        """Shards one unit. The order matters, since `fully_shard` registers hooks between ours."""
        unit.register_forward_hook(_clone_views)
        if compares_units:
            unit.register_forward_hook(self._after_forward)
        axis = partial(sharded_axis, num_ranks=mesh.shape[-1])
        # Outside a list, torch 2.11 refuses a `ModuleList` even if it has a `forward`, as experts do.
        fully_shard([unit], mesh=mesh, reshard_after_forward=not self._keeps_weights, shard_placement_fn=axis)
        if gather:
            gather.shards = in_message_order(unit)
            unit.set_custom_all_gather(gather)
            self._half_gathers.append(gather)
        unit.register_forward_pre_hook(self._watch_gathered)
        if compares_units:
            unit.register_forward_pre_hook(self._before_forward, prepend=True, with_kwargs=True)

    def _check_same_unit(self, unit: nn.Module, needs_gradient: bool = False) -> None:
        """Raises on all ranks unless all are at `unit`, and agree on whether its input needs a gradient."""
        code = 2 * self._units.index(unit) + needs_gradient
        highest, lowest = (abs(int(each)) for each in self._world.host.max([code, -code]))
        if lowest == highest:
            return
        names = {module: f"'{name}'" for name, module in self._root.named_modules() if name}
        one, other = (
            names.get(self._units[each // 2], "the rest of the model") for each in (lowest, highest)
        )
        if one == other:
            other = "it with an input that needs a gradient"
        message = (
            f"At ZeRO stages 2 and 3 all ranks must use the same blocks, but one runs {one} and another "
            f"{other}. Take these out of training.blocks and the model's repeated_blocks, or use "
            "training.zero_stage=0 or 1."
        )
        raise raised_by_all(InputError(message))

    def _before_forward(self, unit: nn.Module, *inputs: Any) -> None:
        self._check_same_unit(unit, unit is not self._root and bool(_needing_gradients(inputs)))

    def _after_forward(self, unit: nn.Module, inputs: object, output: Any) -> None:
        """Compares the ranks at the end of the model, and arranges to do so in the unit's backward pass."""
        if unit is self._root:
            self._check_same_unit(unit)
        if tensors := _needing_gradients(output):
            register_multi_grad_hook(tensors, partial(self._enter_backward, unit), mode="any")

    def _enter_backward(self, unit: nn.Module, gradient: object) -> None:
        if unit is self._root:  # The ranks meet at the end of the pass, before FSDP2's own last reductions.
            Variable._execution_engine.queue_callback(partial(self._check_same_unit, unit))
        else:
            self._check_same_unit(unit)
            # A block that returned its input unchanged would get no gradient, and so skip its reduction.
            self._fill_missing_gradients(unit)

    def _watch_gathered(self, unit: nn.Module, inputs: object) -> None:
        """Hooks into the gradients of the unit's unsharded parameters, on its first forward pass."""
        # Those parameters can only be reached during a forward pass, but are the same objects in each.
        if unit not in self._gathered:
            self._gathered[unit] = [unit.get_parameter(path) for path in self._paths[unit]]
            for parameter, path in zip(self._gathered[unit], self._paths[unit].values(), strict=True):
                self._zeros[parameter] = parameter.new_zeros(()).expand(parameter.shape)
                parameter.register_hook(partial(self._note_gradient, unit, parameter, path))

    def _note_gradient(self, unit: nn.Module, parameter: Tensor, path: str, gradient: Tensor | None) -> None:
        """Runs before autograd accumulates `gradient`, and makes room for it among the unit's zeros."""
        if self._gathered[unit][0].grad is None:
            self._fill_missing_gradients(unit)
        if gradient is not None:
            self._used.add(path)
            if parameter.grad is self._zeros[parameter]:
                parameter.grad = None

    def _fill_missing_gradients(self, unit: nn.Module) -> None:
        """Sets missing gradients to an expanded zero, which costs no memory and no kernel launch."""
        for parameter in self._gathered[unit]:
            if parameter.grad is None:
                parameter.grad = self._zeros[parameter]

    def forward(self, loss: Callable[[], Tensor], is_last: bool) -> Tensor:
        for gather in self._half_gathers:
            gather.is_on = True
        return loss()

    def before_backward(self, is_last: bool) -> None:
        # Stage 2 gathers once and reduces once for all micro-batches. At the end of the last pass, FSDP2 also
        # reduces the units that took no part in it, such as those of the rank's other pipeline stages.
        if self._keeps_weights:
            self._root.set_reshard_after_backward(is_last)
            self._root.set_requires_gradient_sync(is_last)
        if self._root in self._gathered:
            self._fill_missing_gradients(self._root)

    def end_update(self) -> None:
        for gather in self._half_gathers:
            gather.is_on = False

    def take_used(self) -> set[str]:
        used, self._used = self._used, set()
        return used

    def reshard(self) -> None:
        # Gathered copies that stayed in place would hide later updates of the shards.
        for unit in self._units:
            unit.reshard()

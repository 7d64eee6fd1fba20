"""ZeRO stages 2 and 3, made safe for parameters that only some ranks use."""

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
from runner.parallel.half_gather import HalfGather, in_message_order
from runner.parallel.world import World, raised_by_all
from runner.parallel.wrapper import Wrapper


def _without_views(unit: nn.Module, inputs: object, output: Any) -> Any:
    """Changing a view in place would drop the hook that FSDP2 puts on it, and with it the gradients."""
    return tree_map_only(Tensor, lambda x: x.clone() if x.requires_grad and x._is_view() else x, output)


def _needing_gradients(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and leaf.requires_grad]


class FullySharded(Wrapper):
    """FSDP2 packs whichever gradients a rank has into one message, and would mix up those of different ranks.

    So each unit's missing gradients are filled with zeros, and afterwards those that no rank produced are
    dropped again, or idle weights would decay and drift. If the model `may_skip` blocks, the hosts compare
    each one that they enter.
    """

    def __init__(
        self,
        model: nn.Module,
        blocks: list[nn.Module],
        world: World,
        stage: int,
        may_skip: bool,
        rounded: Collection[Tensor],
        autocast_dtype: torch.dtype | None,
        own_meshes: Mapping[nn.Module, Any],
    ) -> None:
        """In training, the parameters in `rounded` travel as `autocast_dtype`. Experts have `own_meshes`."""
        self._world, self._keeps_weights = world, stage < 3
        for name, parameter in model.named_parameters():
            if parameter.ndim == 0:
                raise InputError(f"Stages 2 and 3 cannot shard the scalar {name}. Give it shape (1,).")
        usual = world.mesh[tuple(name for name in world.mesh.mesh_dim_names if name != "tensor")]
        self._units: list[Any] = [*blocks, model]
        self._names: dict[nn.Module, dict[str, str]] = {}
        self._gathered: dict[nn.Module, list[Tensor]] = {}
        self._used: set[str] = set()
        self._zeros: dict[Tensor, Tensor] = {}
        self._gathers: list[HalfGather] = []
        self._assign_parameters(model)
        for unit in self._units:
            unit.register_forward_hook(_without_views)
            if may_skip and blocks:
                unit.register_forward_hook(self._watch_backward)
            own, gather, mesh = in_message_order(unit), None, own_meshes.get(unit, usual)
            is_single = all(parameter.dtype == torch.float32 for parameter in own)
            if autocast_dtype and is_single and any(parameter in rounded for parameter in own):
                gather = HalfGather(own, rounded, autocast_dtype, mesh["shard"].size())
            del own
            fully_shard(unit, mesh=mesh, reshard_after_forward=not self._keeps_weights)
            if gather:
                gather.shards = in_message_order(unit)
                unit.set_custom_all_gather(gather)
                self._gathers.append(gather)
            unit.register_forward_pre_hook(self._watch_gathered)
            if may_skip and blocks:
                unit.register_forward_pre_hook(self._before_forward, prepend=True, with_kwargs=True)

    def _agree(self, unit: nn.Module, needs_gradient: bool = False) -> None:
        """FSDP2 pairs collectives by their order alone, so ranks in different blocks would swap weights."""
        place = 2 * self._units.index(unit) + needs_gradient
        last, first = (abs(int(each)) for each in self._world.host.max([place, -place]))
        if first != last:
            names = {module: f"'{name}'" for name, module in self._units[-1].named_modules() if name}
            one, other = (
                names.get(self._units[each // 2], "the rest of the model") for each in (first, last)
            )
            other = "it with an input that needs a gradient" if one == other else other
            message = (
                f"At stages 2 and 3 all ranks must use the same blocks, but one runs {one} and another "
                f"{other}. Take them out of training.blocks and repeated_blocks, or use stage 0 or 1."
            )
            raise raised_by_all(InputError(message))

    def _before_forward(self, unit: nn.Module, *inputs: Any) -> None:
        self._agree(unit, unit is not self._units[-1] and bool(_needing_gradients(inputs)))

    def _watch_backward(self, unit: nn.Module, inputs: object, output: Any) -> None:
        if unit is self._units[-1]:
            self._agree(unit)
        if tensors := _needing_gradients(output):
            register_multi_grad_hook(tensors, partial(self._enter_backward, unit), mode="any")

    def _enter_backward(self, unit: nn.Module, gradient: object) -> None:
        if unit is self._units[-1]:  # The ranks meet at the end, before FSDP2's own last reductions.
            Variable._execution_engine.queue_callback(partial(self._agree, unit))
        else:
            self._agree(unit)
            # A block that let its input through unchanged would get no gradient, and send none.
            self._fill(unit)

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
                self._zeros[parameter] = parameter.new_zeros(()).expand(parameter.shape)
                parameter.register_hook(partial(self._note_gradient, unit, parameter, name))

    def _note_gradient(self, unit: nn.Module, parameter: Tensor, name: str, gradient: Tensor | None) -> None:
        if self._gathered[unit][0].grad is None:
            self._fill(unit)
        if gradient is not None:
            self._used.add(name)
            if parameter.grad is self._zeros[parameter]:
                parameter.grad = None

    def _fill(self, unit: nn.Module) -> None:
        """The zeros take no memory and no launch, and give way to a real gradient."""
        for parameter in self._gathered[unit]:
            if parameter.grad is None:
                parameter.grad = self._zeros[parameter]

    def forward(self, loss: Callable[[], Tensor], is_last: bool) -> Tensor:
        for gather in self._gathers:
            gather.is_on = True
        return loss()

    def before_backward(self, is_last: bool) -> None:
        root = self._units[-1]
        if self._keeps_weights:
            root.set_reshard_after_backward(is_last)
            root.set_requires_gradient_sync(is_last)
        if root in self._gathered:
            self._fill(root)

    def end_update(self) -> None:
        for gather in self._gathers:
            gather.is_on = False

    def take_used(self) -> set[str]:
        used, self._used = self._used, set()
        return used

    def reshard(self) -> None:
        """A forward pass without a backward one leaves copies gathered, which would hide later updates."""
        for unit in self._units:
            unit.reshard()

"""Applies the plain-data plans that models carry: their blocks, and how layers and samples may be split.

`tensor_plan` maps name patterns of linear layers to `column` or `row`. `context_plan` maps name patterns of
modules to what happens to their output: `split` along axis 1, `sum` over the ranks, or `join` along axis 1.
`pipeline_plan` names modules in the order of their calls, and `expert_plan` lists of experts.
`autocast_layers` names modules whose linear layers and convolutions never run outside autocast. A module with
`recomputes = False` does its own activation checkpointing, once that is set to True.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from runner.base.errors import InputError
from runner.config.options import OptionError
from runner.parallel.world import World


def _named(owner: nn.Module, pattern: str) -> list[nn.Module]:
    depth = pattern.count(".")
    named = owner.named_modules(remove_duplicate=False)
    return [
        module for name, module in named if name and name.count(".") == depth and fnmatchcase(name, pattern)
    ]


def declared_in(model: nn.Module, attribute: str) -> Iterator[tuple[nn.Module, Any]]:
    """Not from inside a module that differentiates in its forward pass, which stays whole."""
    whole = [owner for owner in model.modules() if getattr(owner, "repeated_blocks", ()) is None]
    inside = {module for owner in whole for module in owner.modules() if module is not owner}
    for owner in (owner for owner in model.modules() if owner not in inside):
        plan = getattr(owner, attribute, None) or ()
        for pattern in plan:
            for module in _named(owner, pattern):
                yield module, plan[pattern] if isinstance(plan, dict) else None


def find_blocks(model: nn.Module, patterns: Iterable[str], min_bytes: int = 0) -> list[nn.Module]:
    """The model's own blocks of at least `min_bytes`, and all that the config names, inner first."""
    declared = (module for module, _ in declared_in(model, "repeated_blocks"))
    blocks = {module for module in declared if sum(p.nbytes for p in module.parameters()) >= min_bytes}
    for pattern in patterns:
        if any(getattr(module, "repeated_blocks", ()) is None for module in model.modules()):
            raise OptionError("training.blocks", pattern, "a model with forces cannot be cut into blocks.")
        if not (found := [module for owner in model.modules() for module in _named(owner, pattern)]):
            names = ", ".join(name for name, _ in list(model.named_modules())[1:40])
            raise InputError(
                f"training.blocks: the pattern '{pattern}' matches no module. There are: {names}"
            )
        blocks.update(found)
    return [module for module in reversed(list(model.modules())) if module in blocks]


def self_contained(model: nn.Module, blocks: list[nn.Module]) -> list[nn.Module]:
    """Those that share no parameter with the rest, which would find it sharded while the block is idle."""
    paths: dict[object, list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        paths[parameter].append(name)
    for name, module in model.named_modules(remove_duplicate=False):
        paths[module].append(f"{name}.")
    return [
        block
        for block in blocks
        if all(name.startswith(tuple(paths[block])) for p in block.parameters() for name in paths[p])
    ]


def autocast_weights(model: nn.Module) -> set[Tensor]:
    """Those that the model promises to use only in products under autocast."""
    kinds = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
    layers = (layer for part, _ in declared_in(model, "autocast_layers") for layer in part.modules())
    return {p for m in layers if isinstance(m, kinds) for p in (m.weight, m.bias) if p is not None}


def recompute(model: nn.Module, blocks: list[nn.Module]) -> None:
    """Activation checkpointing that leaves the parameters' names alone."""
    selves: list[Any] = [module for module in model.modules() if getattr(module, "recomputes", None) is False]
    for module in selves:
        module.recomputes = True
    if not blocks and not selves:
        problem = (
            "the model has no blocks. Unless it computes forces, name some: training.blocks=['layers.*']."
        )
        raise OptionError("training.activation_checkpointing", "true", problem)
    for module in model.modules():
        # A published model's key-value cache would be appended to twice.
        if getattr(getattr(module, "config", None), "use_cache", None) is True:
            module.config.use_cache = False  # type: ignore[union-attr]
    for block in blocks:
        block.forward = partial(_recomputed, block.forward)


def _recomputed(forward: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """`torch.compile` skips a module whose forward is `checkpoint` itself."""
    return checkpoint(forward, *arguments, use_reentrant=False, **keywords)


def split_layers(model: nn.Module, mesh: Any, away: Collection[nn.Module]) -> None:
    """`away` are the modules of other pipeline stages."""
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    key, size = "training.tensor_parallel", mesh.size()
    if not (layers := dict(declared_in(model, "tensor_plan"))):
        problem = "the model has no tensor_plan. Models with forces cannot: their gradients would be wrong."
        raise OptionError(key, size, problem)
    heads = {
        child: getattr(parent, "head_dim", 1) for parent in model.modules() for child in parent.children()
    }
    for layer, style in ((layer, style) for layer, style in layers.items() if layer not in away):
        width = layer.get_parameter("weight").shape[0 if style == "column" else 1]
        if width % size:
            raise OptionError(key, size, f"must divide the width of each split layer; one is {width}.")
        if width // size % heads[layer]:
            raise OptionError(key, size, f"must divide the {width // heads[layer]} heads of a split layer.")
        parallel_style = ColwiseParallel() if style == "column" else RowwiseParallel()
        parallelize_module(layer, mesh, parallel_style, src_data_rank=None)


class _SumOverRanks(torch.autograd.Function):
    """Every rank goes on with the sum, so the gradient of each summand is the sum of theirs."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group = group
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return _SumOverRanks.apply(gradient, ctx.group), None


class _Context:
    """Forward hooks that give each rank a run of the points."""

    def __init__(self, group: Any) -> None:
        self._group, self._rank, self._size = group, dist.get_rank(group), dist.get_world_size(group)
        self._before = self._after = 0

    def split(self, module: nn.Module, inputs: object, points: Tensor) -> Tensor:
        count = points.shape[1]
        start, end = (count * rank // self._size for rank in (self._rank, self._rank + 1))
        self._before, self._after = start, count - end
        return points[:, start:end]

    def sum(self, module: nn.Module, inputs: object, partial_sum: Tensor) -> Tensor:
        return _SumOverRanks.apply(partial_sum, self._group)

    def join(self, module: nn.Module, inputs: object, points: Tensor) -> Tensor:
        padding = [0, 0] * (points.ndim - 2) + [self._before, self._after]
        return _SumOverRanks.apply(nn.functional.pad(points, padding), self._group)


def split_context(model: nn.Module, world: World) -> None:
    if not (seams := dict(declared_in(model, "context_plan"))):
        problem = "the model has no context_plan. Transolver has one on meshes, not on grids."
        raise OptionError("training.context_parallel", world.axes["context"], problem)
    context = _Context(world.context_group)
    for module, action in seams.items():
        module.register_forward_hook(getattr(context, action))

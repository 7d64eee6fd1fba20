"""Reads the plans that a model declares as plain attributes, and applies those that act on single modules.

A plan names submodules by patterns, in which `*` stands for one part of a name. Any module may have one.

- `repeated_blocks` names the blocks, which FSDP2 shards and activation checkpointing recomputes one by one.
  None means that the module differentiates in its forward pass (forces), and must stay whole.
- `conditional_blocks` names blocks that only some batches run, such as an image encoder's. They are
  recomputed like the others, but sharded with the module around them, so that the ranks may differ.
- `tensor_plan` maps linear layers to `column` or `row`, for tensor parallelism as in Megatron-LM. If a
  layer's parent has the attribute `head_dim`, no attention head of that size is cut in two. A module
  that has weights and acts on the split activations, such as a norm of each head, is marked `between`.
- `context_plan` maps modules to what context parallelism does with their output: `split` it along axis 1,
  `sum` it over the ranks, or `join` it along axis 1.
- `pipeline_plan` names modules in the order of their calls. See `pipeline`.
- `expert_plan` names lists or stacks of experts. See `experts`.
- `encoder_plan` names an image encoder, which all ranks can run. See `encoders`.
- `autocast_layers` names modules whose linear layers and convolutions never run outside autocast.
- `recomputes = False` marks a module that does its own activation checkpointing once this is set to True.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import nullcontext
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from runner.base.errors import InputError
from runner.config.options import OptionError
from runner.parallel.buffers import UsingBuffers, copy_buffers, running_buffer_names
from runner.parallel.devices import seed_generators
from runner.parallel.world import World


def _matching(parent: nn.Module, pattern: str) -> list[nn.Module]:
    """Returns the submodules whose path within `parent` matches `pattern`, part for part."""
    depth = pattern.count(".")
    named = parent.named_modules(remove_duplicate=False)
    return [
        module for name, module in named if name and name.count(".") == depth and fnmatchcase(name, pattern)
    ]


def _must_stay_whole(module: nn.Module) -> bool:
    return getattr(module, "repeated_blocks", ()) is None


def declared_in(model: nn.Module, attribute: str) -> dict[nn.Module, Any]:
    """Returns the modules that the plans called `attribute` name anywhere in `model`, in the plans' order.

    Each comes with its value if the plan is a dict, and else with None. Plans inside a module that must stay
    whole are ignored.
    """
    whole = filter(_must_stay_whole, model.modules())
    ignored = {inner for outer in whole for inner in outer.modules() if inner is not outer}
    declared = {}
    for parent in model.modules():
        if parent in ignored:
            continue
        plan = getattr(parent, attribute, None) or ()
        for pattern in plan:
            for module in _matching(parent, pattern):
                declared[module] = plan[pattern] if isinstance(plan, dict) else None
    return declared


def find_blocks(model: nn.Module, patterns: Iterable[str], min_bytes: int | None = None) -> list[nn.Module]:
    """Returns the declared blocks, and all modules that `patterns` match.

    With `min_bytes`, it leaves out the declared blocks that are not sharded by themselves: the smaller ones,
    and the conditional ones.

    `patterns` is `training.blocks`. A block comes before any block that contains it, as FSDP2 needs.
    """
    blocks = set(declared_in(model, "repeated_blocks"))
    if min_bytes is None:
        blocks.update(declared_in(model, "conditional_blocks"))
    else:
        blocks = {module for module in blocks if sum(p.nbytes for p in module.parameters()) >= min_bytes}
    for pattern in patterns:
        if any(map(_must_stay_whole, model.modules())):
            problem = "a model with forces cannot be cut into blocks. Leave this key out."
            raise OptionError("training.blocks", pattern, problem)
        found = [module for parent in model.modules() for module in _matching(parent, pattern)]
        if not found:
            names = ", ".join(name for name, _ in list(model.named_modules())[1:40])
            raise InputError(
                f"training.blocks: the pattern '{pattern}' matches no module. The first modules are: {names}"
            )
        blocks.update(found)
    return [module for module in reversed(list(model.modules())) if module in blocks]


def self_contained(model: nn.Module, blocks: list[nn.Module]) -> list[nn.Module]:
    """Returns the `blocks` that share no parameter with the rest of `model`.

    Only those can be sharded by themselves: the rest would find a shared parameter not gathered.
    """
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
    """Returns the weights and biases of the linear layers and convolutions within `autocast_layers`."""
    kinds = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
    modules = (inner for module in declared_in(model, "autocast_layers") for inner in module.modules())
    return {p for m in modules if isinstance(m, kinds) for p in (m.weight, m.bias) if p is not None}


def apply_activation_checkpointing(model: nn.Module, blocks: list[nn.Module]) -> None:
    """Makes the backward pass recompute `blocks`. Unlike torch's wrapper, this keeps the parameter names."""
    capable: list[Any] = [
        module for module in model.modules() if getattr(module, "recomputes", None) is False
    ]
    for module in capable:
        module.recomputes = True
    if not blocks and not capable:
        problem = (
            "the model has no blocks to recompute. Name its repeated modules, as in "
            "training.blocks=['layers.*']. A model that computes forces cannot have blocks."
        )
        raise OptionError("training.activation_checkpointing", "true", problem)
    for module in model.modules():
        # Recomputation would append to the key-value cache of a Hugging Face model a second time.
        if getattr(getattr(module, "config", None), "use_cache", None) is True:
            module.config.use_cache = False  # type: ignore[union-attr]
    for block in blocks:
        block.forward = partial(_checkpointed, block.forward, block, running_buffer_names(block))


def _checkpointed(
    forward: Callable[..., Any], block: nn.Module, buffers: list[str], /, *arguments: Any, **keywords: Any
) -> Any:
    """Wraps `checkpoint`, because `torch.compile` skips a module whose forward is that function itself.

    The recomputation gets the `buffers` that the first pass began with, and does not update them again.
    """
    if buffers and torch.is_grad_enabled() and not torch.compiler.is_compiling():
        before = copy_buffers(block, buffers)
        keywords["context_fn"] = lambda: (nullcontext(), UsingBuffers(block, before))
    return checkpoint(forward, *arguments, use_reentrant=False, **keywords)


def apply_tensor_parallelism(model: nn.Module, mesh: Any, remote: Collection[nn.Module]) -> None:
    """Splits the layers of the `tensor_plan` over `mesh`, except the `remote` ones of other stages.

    A weight of shape (outputs, inputs) is split along its outputs for `column`, and its inputs for `row`.
    """
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    key, size = "training.tensor_parallel", mesh.size()
    styles = declared_in(model, "tensor_plan")
    if not styles:
        problem = (
            "the model has no tensor_plan, which names the layers to split. Add one, or set this key to 1. "
            "A model that computes forces cannot have one, since its gradients would be wrong."
        )
        raise OptionError(key, size, problem)
    parents = {child: parent for parent in model.modules() for child in parent.children()}
    for layer, style in styles.items():
        if style not in ("column", "row", "between"):
            raise OptionError(key, size, f"the tensor_plan has '{style}'. Use column, row or between.")
        if layer in remote or style == "between":
            continue
        width = layer.get_parameter("weight").shape[0 if style == "column" else 1]
        if width % size:
            raise OptionError(key, size, f"must divide the width of each split layer, but one has {width}.")
        head_dim = getattr(parents[layer], "head_dim", 1)
        if width // size % head_dim:
            raise OptionError(key, size, f"must divide the {width // head_dim} heads of a split layer.")
        parallel_style = ColwiseParallel() if style == "column" else RowwiseParallel()
        parallelize_module(layer, mesh, parallel_style, src_data_rank=None)
        if not type(parents[layer]).__module__.startswith("runner."):
            # The output is a view that autograd forbids to change in place, as `x += y` would.
            layer.register_forward_hook(lambda module, inputs, output: output.clone())


class _SumOverRanks(torch.autograd.Function):
    """A differentiable all-reduce. Every rank uses the sum, so the backward pass is an all-reduce too."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group = group
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return _SumOverRanks.apply(gradient, ctx.group), None


class _ContextHooks:
    """The forward hooks of context parallelism. Each method is named after its action in a `context_plan`."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self._rank, self._size = dist.get_rank(group), dist.get_world_size(group)
        self._num_before = self._num_after = 0

    def split(self, module: nn.Module, inputs: object, points: Tensor) -> Tensor:
        """Returns this rank's consecutive points of a (batch, points, ...) tensor."""
        if module.training:  # So far the ranks have drawn alike. Their own points need their own dropout.
            seed_generators(points.device, int(torch.randint(1 << 62, ())) + self._rank)
        count = points.shape[1]
        start = count * self._rank // self._size
        end = count * (self._rank + 1) // self._size
        self._num_before, self._num_after = start, count - end
        return points[:, start:end]

    def sum(self, module: nn.Module, inputs: object, partial_sum: Tensor) -> Tensor:
        """Returns the sum over all points, given the sum over this rank's."""
        return _SumOverRanks.apply(partial_sum, self._group)

    def join(self, module: nn.Module, inputs: object, points: Tensor) -> Tensor:
        """Inverts the latest `split`: pads this rank's points with zeros, and sums over the ranks."""
        padding = [0, 0] * (points.ndim - 2) + [self._num_before, self._num_after]
        return _SumOverRanks.apply(nn.functional.pad(points, padding), self._group)


def apply_context_parallelism(model: nn.Module, world: World) -> None:
    """Splits the points of each sample over the `context` axis, as the model's `context_plan` says."""
    key, size = "training.context_parallel", world.mesh.context
    actions = declared_in(model, "context_plan")
    if not actions:
        problem = (
            "the model has no context_plan, which says how to split its points. Add one, or set this key to "
            "1. Transolver has one on meshes, but not on grids."
        )
        raise OptionError(key, size, problem)
    for action in actions.values():
        if action not in ("split", "sum", "join"):
            raise OptionError(key, size, f"the context_plan has '{action}'. Use split, sum or join.")
    hooks = _ContextHooks(cast(World, world.subworld(world.mesh.along("context"))).device_group)
    for module, action in actions.items():
        module.register_forward_hook(getattr(hooks, action))

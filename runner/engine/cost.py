"""Counts the FLOPs and the activation memory of one training pass, without holding the activations."""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from runner.base.heartbeat import beat
from runner.parallel.plans import declared_in

LARGE_BYTES = 1 << 18
"""The values of a larger weight or activation are not kept for a count, which needs only their shapes."""


class Cost(NamedTuple):
    """Holds the cost of one forward and backward pass of the unsplit model, without recomputation."""

    flops: float = 0
    """The FLOPs of matrix products, convolutions, attention and FFTs, at 2 for each multiply-add."""
    block_flops: float = 0
    """The FLOPs of the blocks' forward passes, which activation checkpointing repeats."""
    encoder_flops: float = 0
    """The FLOPs of the forward passes of the `encoder_plan`."""
    operators: float = 0
    """The number of operators, other than views, that the host starts."""
    saved_bytes: float = 0
    """The activations that the forward pass keeps for the backward pass."""
    block_bytes: float = 0
    """The part of `saved_bytes` that is kept inside blocks."""
    encoder_bytes: float = 0
    """The part that is kept inside the encoder."""
    split_bytes: float = 0
    """The part that is kept between the column and row layers of a `tensor_plan`."""
    input_bytes: float = 0
    """The sum of each block's largest input."""
    largest_bytes: float = 0
    """The largest activation."""


def _flops(func: Any, args: Any, kwargs: Any, result: Any) -> float | None:
    """Returns the FLOPs of one operator, or None if it has no formula."""
    name = func.overloadpacket.__name__
    if name.startswith("_scaled_dot_product"):
        # A fused kernel counts as the plain products do: without its recomputation, and whatever its mask.
        is_backward = name.endswith("backward")
        query, key, value = args[is_backward : is_backward + 3]
        pairs = math.prod(query.shape[:-1]) * key.shape[-2]
        return (4 if is_backward else 2) * pairs * (query.shape[-1] + value.shape[-1])
    if name in ("_fft_c2c", "_fft_r2c", "_fft_c2r"):
        signal = result if name == "_fft_c2r" else args[0]
        length = math.prod(signal.shape[axis] for axis in args[1])
        return (5 if name == "_fft_c2c" else 2.5) * signal.numel() * math.log2(length)
    if name == "_grouped_mm":  # Each row of a 2-D operand, or each inner index of two, is in one group.
        left, right = args[:2]
        is_grouped_by_column = left.ndim > right.ndim
        return 2 * math.prod(left.shape[-2:] if is_grouped_by_column else left.shape) * right.shape[-1]
    if name in ("mv", "addmv", "dot"):
        return 2 * args[name == "addmv"].numel()
    if formula := flop_registry.get(func.overloadpacket):
        is_complex = isinstance(result, Tensor) and result.is_complex()
        return (4 if is_complex else 1) * formula(*args, **kwargs, out_val=result)
    return None


class PassCounter(TorchDispatchMode):
    """Counts passes through `module`. It must be a model that is not trained, since it gets hooks.

    torch's `FlopCounterMode` tracks modules in a way that fails if a model differentiates inside `forward`.
    """

    def __init__(self, module: nn.Module, blocks: list[nn.Module]) -> None:
        super().__init__()
        self.unknown: set[str] = set()
        """The operators that may do much work, and have no formula."""
        self._module = module
        self._totals = Counter[str]()
        self._open = Counter[str]()
        """How many of the running modules are a `block` or an `encoder`, and whether one is `split`."""
        self._seen = weakref.WeakSet[torch.UntypedStorage]()
        self._weights = {tensor.untyped_storage() for tensor in module.parameters()}
        for kind, modules in (("block", blocks), ("encoder", declared_in(module, "encoder_plan"))):
            for each in modules:
                each.register_forward_pre_hook(partial(self._enter, kind), with_kwargs=True)
                each.register_forward_hook(partial(self._leave, kind))
        for layer, style in declared_in(module, "tensor_plan").items():
            layer.register_forward_hook(partial(self._after_planned_layer, style))
        for parameter in module.parameters():
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))

    def count(self, loss: Callable[[], Tensor]) -> Cost:
        """Returns the cost of `loss()` and of its backward pass, whose gradients are meaningless."""
        self._totals, self._open, self._seen = Counter(), Counter(), weakref.WeakSet()
        with self._visible_products(), torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack), self:
            loss().backward()
        return Cost(**self._totals)

    @contextmanager
    def _visible_products(self) -> Iterator[None]:
        """Turns off the fused kernels of recurrent layers, which hide their matrix products."""
        with ExitStack() as stack:
            if any(isinstance(layer, nn.RNNBase) for layer in self._module.modules()):
                stack.enter_context(torch.backends.cudnn.flags(enabled=False))
                stack.enter_context(torch.backends.mkldnn.flags(enabled=False, allow_tf32=None))
            yield

    def _enter(self, kind: str, module: nn.Module, *inputs: Any) -> None:
        if kind == "block" and not self._open[kind]:
            floats = (x for x in tree_leaves(inputs) if isinstance(x, Tensor) and x.is_floating_point())
            self._totals["input_bytes"] += max((tensor.nbytes for tensor in floats), default=0)
        self._open[kind] += 1

    def _leave(self, kind: str, *_: Any) -> None:
        self._open[kind] -= 1

    def _after_planned_layer(self, style: str, *_: Any) -> None:
        self._open["split"] = style != "row"

    def _pack(self, tensor: Tensor) -> Any:
        """Counts a tensor that autograd saves, and drops the values of a large activation."""
        if tensor.layout != torch.strided or (storage := tensor.untyped_storage()) in self._weights:
            return tensor.detach()
        size = storage.nbytes()
        if storage not in self._seen:
            self._seen.add(storage)
            self._totals["largest_bytes"] = max(self._totals["largest_bytes"], size)
            for kind in ("saved", "block", "encoder", "split"):
                self._totals[f"{kind}_bytes"] += size if kind == "saved" or self._open[kind] else 0
        if size <= LARGE_BYTES or not (tensor.is_floating_point() or tensor.is_complex()):
            return tensor.detach()
        zeros = partial(torch.zeros, size // tensor.itemsize, dtype=tensor.dtype, device=tensor.device)
        return zeros, tensor.shape, tensor.stride(), tensor.storage_offset()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        beat()
        self._totals["operators"] += not func.is_view
        flops: Any = _flops(func, args, kwargs or {}, result)
        if flops is not None:
            self._totals["flops"] += flops
            for kind in ("block", "encoder"):
                self._totals[f"{kind}_flops"] += flops if self._open[kind] else 0
        elif func.namespace not in ("aten", "prim", "profiler") or "trilinear" in func.name():
            self.unknown.add(func.name())
        return result


def _unpack(saved: Any) -> Tensor:
    return saved if isinstance(saved, Tensor) else saved[0]().as_strided(*saved[1:])

"""Activation checkpointing for layers that are differentiated twice.

With torch's checkpointing, the pass for forces would keep all that it recomputes, for the pass for the
weights. Here the pass for forces is a recomputed function too, so a layer keeps only its inputs and their
gradients.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

Function = Callable[..., tuple[Tensor, ...]]


@contextmanager
def recomputing(layers: Iterable[nn.Module], enabled: bool | None) -> Iterator[None]:
    """Checkpoints the calls of `layers`, if `enabled`.

    They must draw no random numbers and change no buffer.
    """
    layers = list(layers) if enabled else []
    for layer in layers:
        layer.forward = partial(_call, layer)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def _call(layer: nn.Module, *arguments: Any, **keywords: Any) -> Any:
    """Calls a layer as a `_Recomputed` function of its weights and of those inputs that need a gradient."""
    leaves, form = tree_flatten((arguments, keywords))
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.requires_grad]
    weights = {name: p for name, p in layer.named_parameters() if p.requires_grad and layer.training}
    device = next(layer.parameters()).device.type
    autocast = partial(
        torch.autocast, device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
    )
    inputs = [leaves[place] for place in places]
    returned: list[Any] = []
    for place in places:
        leaves[place] = None

    def function(*tensors: Tensor) -> tuple[Tensor, ...]:
        given = dict(zip(places, tensors, strict=False))
        arguments, keywords = tree_unflatten([given.get(at, leaf) for at, leaf in enumerate(leaves)], form)
        wrapper = vars(layer).pop("forward", None)
        try:
            with autocast():
                state = dict(zip(weights, tensors[len(places) :], strict=True))
                outputs, output_form = tree_flatten(
                    torch.func.functional_call(layer, state, arguments, keywords)
                )
        finally:
            if wrapper:
                layer.forward = wrapper
        returned[:] = output_form, [... if isinstance(each, Tensor) else each for each in outputs]
        return tuple(each for each in outputs if isinstance(each, Tensor))

    tensors = iter(_Recomputed.apply(function, len(inputs), *inputs, *weights.values()))
    return tree_unflatten([next(tensors) if each is ... else each for each in returned[1]], returned[0])


class _Recomputed(torch.autograd.Function):
    """Runs a function without keeping its activations, and runs it again in each backward pass.

    A pass that will itself be differentiated is the one for forces, and needs only the first `num_inputs`
    gradients.
    """

    @staticmethod
    def forward(ctx: Any, function: Function, num_inputs: int, *tensors: Tensor) -> tuple[Any, ...]:
        ctx.function, ctx.num_inputs = function, num_inputs
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return function(*(tensor.detach() for tensor in tensors))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Any, ...]:
        tensors = ctx.saved_tensors
        used = [at for at, each in enumerate(gradients) if each is not None]

        count = ctx.num_inputs if torch.is_grad_enabled() else len(tensors)
        pull_back = partial(_pull_back, ctx.function, len(tensors), count, used)
        found = _Recomputed.apply(pull_back, 0, *tensors, *(gradients[at] for at in used))
        return None, None, *found, *[None] * (len(tensors) - count)


def _pull_back(
    function: Function, size: int, count: int, used: list[int], *tensors: Tensor
) -> tuple[Any, ...]:
    """Returns the gradients of the first `count` of `size` inputs.

    `tensors` holds the inputs, followed by the gradients of the `used` outputs.
    """
    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        inputs = [each.requires_grad_() for each in tensors[:count]]
        outputs = function(*inputs, *tensors[count:size])
        pairs = [
            (outputs[at], by)
            for at, by in zip(used, tensors[size:], strict=True)
            if outputs[at].requires_grad
        ]
        if not pairs:
            return (None,) * count
        ends, gradients = zip(*pairs, strict=True)
        return torch.autograd.grad(ends, inputs, gradients, create_graph=keeps_graph, allow_unused=True)

"""Measures a model's FLOPs and activation memory, for `diagnostics.cost`."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry


@dataclass(frozen=True)
class Cost:
    """The cost of one token in a forward and a backward pass."""

    flops: float
    """Counts matrix products, convolutions and attention, at 2 for each multiply-add. FFTs count as 0."""
    activation_bytes: float
    """The memory that the forward pass keeps for the backward pass, without the weights."""


class _FlopCounter(TorchDispatchMode):
    """Adds up the FLOPs of all operations.

    torch's `FlopCounterMode` also tracks modules, which fails if a model differentiates inside `forward`.
    """

    total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if formula := flop_registry.get(func.overloadpacket):
            self.total += formula(*args, **(kwargs or {}), out_val=result)
        return result


def measure_cost(module: nn.Module, loss_sums: Callable[[nn.Module], dict[str, Tensor]], tokens: int) -> Cost:
    """Returns the cost per token of `loss_sums(module)`, which computes the loss of `tokens` tokens.

    It runs a copy of the module, so that no buffer or gradient of the model changes.
    """
    module = copy.deepcopy(module)
    weight_addresses = {parameter.untyped_storage().data_ptr() for parameter in module.parameters()}
    saved_bytes: dict[int, int] = {}

    def record_saved(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weight_addresses:
            saved_bytes[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record_saved, lambda tensor: tensor):
        loss_sums(module)
    with sdpa_kernel(SDPBackend.MATH), _FlopCounter() as counter:
        torch.stack([total.double().sum() for total in loss_sums(module).values()]).sum().backward()
    return Cost(counter.total / tokens, sum(saved_bytes.values()) / tokens)

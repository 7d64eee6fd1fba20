"""What a model costs for each token, counted in a forward and backward pass over one sample."""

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
    flops: float
    """Of matrix products, convolutions and attention, at 2 for each multiply-add. FFTs count as 0."""
    activation_bytes: float


class _FlopCount(TorchDispatchMode):
    """torch's own counter also follows modules, which fails on a model that differentiates inside."""

    total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if formula := flop_registry.get(func.overloadpacket):
            self.total += formula(*args, **(kwargs or {}), out_val=result)
        return result


def measure_cost(module: nn.Module, loss_sums: Callable[[nn.Module], dict[str, Tensor]], tokens: int) -> Cost:
    """Runs a copy, so that no buffer or gradient of the model changes."""
    module = copy.deepcopy(module)
    weights = {parameter.untyped_storage().data_ptr() for parameter in module.parameters()}
    kept: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            kept[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss_sums(module)
    with sdpa_kernel(SDPBackend.MATH), _FlopCount() as count:
        torch.stack([total.double() for total in loss_sums(module).values()]).sum().backward()
    return Cost(count.total / tokens, sum(kept.values()) / tokens)

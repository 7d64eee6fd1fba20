"""DeePMD's activation functions, and a cheaper form of SiLU for models that are differentiated twice."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from runner.domains.atomistic.config.models import SILUT

ActivationFunction = Callable[[Tensor], Tensor]

_PLAIN: dict[str, ActivationFunction] = {
    "tanh": torch.tanh,
    "gelu": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "relu": functional.relu,
    "relu6": functional.relu6,
    "softplus": functional.softplus,
    "sigmoid": torch.sigmoid,
    "none": torch.positive,
}


def activation_named(name: str, shortcuts: bool = False) -> ActivationFunction:
    """Returns an activation. With `shortcuts` it may lack the third derivative that Hessians need."""
    match = SILUT.fullmatch(name)
    threshold = float(match[1] or 3) if match else math.inf
    if shortcuts and (match or name == "silu"):
        return partial(_quick_silut, threshold)
    return partial(_silut, threshold) if match else _PLAIN[name]


def _joint(threshold: float) -> tuple[float, float]:
    """Returns SiLU's value and slope at the threshold."""
    gate = 1 / (1 + math.exp(-threshold))
    return threshold * gate, gate + threshold * gate * (1 - gate)


def _silut(threshold: float, x: Tensor) -> Tensor:
    """Computes SiLU, which levels off as a tanh from `threshold` on."""
    value, slope = _joint(threshold)
    return torch.where(x < threshold, functional.silu(x), value + torch.tanh(slope * (x - threshold)))


def _quick_silut(threshold: float, x: Tensor) -> Tensor:
    return _WithSlope.apply(x, threshold)[0]


class _WithSlope(torch.autograd.Function):
    """Computes SiLUT, with its slope φ′ as a second output.

    The pass for forces is then one product, and the pass for the weights two.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
        x = x.contiguous()
        gate = x.sigmoid()
        y = x * gate
        slope = torch.lerp(y, y.new_ones(()), gate)
        # φ″ = (1 − g)(2φ′ − φ)
        curvature = gate.sub_(1).mul_(torch.sub(y, slope, alpha=2))
        if threshold < math.inf and x.numel() and not (x.is_cpu and x.amax() < threshold):
            _level_off(x, threshold, y, slope, curvature)
        ctx.save_for_backward(slope, curvature)
        ctx.set_materialize_grads(False)
        return y, slope

    @staticmethod
    def backward(ctx: Any, by_y: Tensor | None, by_slope: Tensor | None) -> tuple[Any, None]:
        slope, curvature = ctx.saved_tensors
        if by_slope is None:
            return None if by_y is None else by_y * slope, None
        by_x = _last_order(ctx, by_slope, curvature)
        return by_x if by_y is None else by_x.addcmul_(by_y, slope), None


@once_differentiable
def _last_order(ctx: Any, by_slope: Tensor, curvature: Tensor) -> Tensor:
    return by_slope * curvature


def _level_off(x: Tensor, threshold: float, *results: Tensor) -> None:
    """Overwrites φ, φ′ and φ″ above the threshold.

    Few entries lie that high. Finding them pays on a CPU, but would make an accelerator wait.
    """
    value, slope = _joint(threshold)
    is_high = x >= threshold
    places = is_high.view(-1).nonzero()[:, 0] if x.is_cpu else None
    tanh = torch.tanh(slope * ((x if places is None else x.view(-1)[places]) - threshold))
    own_slope = slope * (1 - tanh * tanh)
    for result, high in zip(results, (value + tanh, own_slope, -2 * slope * tanh * own_slope), strict=True):
        if places is None:
            result.copy_(torch.where(is_high, high, result))
        else:
            result.view(-1)[places] = high

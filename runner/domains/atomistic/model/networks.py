"""DeePMD's residual perceptrons."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "gelu": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "relu": functional.relu,
    "relu6": functional.relu6,
    "softplus": functional.softplus,
    "sigmoid": torch.sigmoid,
    "none": torch.positive,
}


def full_precision(like: Tensor) -> AbstractContextManager:
    """Suspends autocast."""
    return torch.autocast(like.device.type, enabled=False)


class Linear(nn.Linear):
    """With DeePMD's initial values."""

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=(self.in_features + self.out_features) ** -0.5)
        nn.init.normal_(self.bias)


class Layer(Linear):
    """φ(Wx + b) ⊙ dt + skip, where the skip is x, (x, x) or nothing, as the widths allow."""

    def __init__(self, in_features: int, out_features: int, activation: str, resnet_dt: bool) -> None:
        super().__init__(in_features, out_features)
        self.activation = ACTIVATIONS[activation]
        self.has_skip = out_features in (in_features, 2 * in_features)
        self.dt = (
            nn.Parameter(0.1 + 0.001 * torch.randn(out_features)) if resnet_dt and self.has_skip else None
        )

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self.activation(super().forward(inputs))
        if self.dt is not None:
            outputs = outputs * self.dt
        if not self.has_skip:
            return outputs
        return outputs + (
            inputs if self.in_features == self.out_features else torch.cat([inputs, inputs], -1)
        )


class EmbeddingNet(nn.ModuleList):
    def __init__(self, widths: Sequence[int], activation: str, resnet_dt: bool) -> None:
        super().__init__(Layer(*sizes, activation, resnet_dt) for sizes in pairwise(widths))

    def forward(self, inputs: Tensor) -> Tensor:
        first, *others = self
        # Half precision would round the distances that come in here to steps of about 0.01 Å.
        with full_precision(inputs):
            inputs = first(inputs)
        for layer in others:
            inputs = layer(inputs)
        return inputs


class FittingNet(nn.ModuleList):
    """Residual layers and a linear map to `widths[-1]`, which works in the precision of the weights."""

    def __init__(self, widths: Sequence[int], activation: str, resnet_dt: bool) -> None:
        hidden = [Layer(*sizes, activation, resnet_dt) for sizes in pairwise(widths[:-1])]
        super().__init__([*hidden, Linear(widths[-2], widths[-1])])

    def forward(self, inputs: Tensor) -> Tensor:
        *hidden, last = self
        for layer in hidden:
            inputs = layer(inputs)
        with full_precision(inputs):
            return last(inputs.to(cast(Linear, last).weight.dtype))

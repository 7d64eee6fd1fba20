"""Building blocks of models: DeePMD-kit's residual perceptrons, and functions of the pair vectors."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from runner.domains.atomistic.model.activations import activation_named
from runner.domains.precision import full_precision


class Linear(nn.Linear):
    """A linear layer with DeePMD-kit's initial values."""

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=(self.in_features + self.out_features) ** -0.5)
        if self.bias is not None:
            nn.init.normal_(self.bias)


def _add_skip(outputs: Tensor, inputs: Tensor) -> Tensor:
    """Returns outputs + x or outputs + (x, x), without making the latter tensor."""
    return (outputs.unflatten(1, (-1, inputs.shape[1])) + inputs[:, None]).flatten(1)


def _fold(gradient: Tensor, width: int) -> Tensor:
    """Applies the transpose of the skip connection."""
    return gradient if gradient.shape[1] == width else gradient[:, :width] + gradient[:, width:]


class _TanhLayerWithSlopes(torch.autograd.Function):
    """Computes a layer's (rows, out) values and their slopes along one direction, from its inputs'.

    With h = tanh(Wx + b) the slope is h′ = (1 − h²) W x′. Autograd would take about twice as many passes over
    memory for the gradients of both, and these passes are most of the cost.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, x_slope: Tensor, weight: Tensor, bias: Tensor, dt: Tensor | None, has_skip: bool
    ) -> tuple[Tensor, Tensor]:
        h, h_slope = functional.linear(x, weight, bias).tanh_(), functional.linear(x_slope, weight)
        torch.ops.aten.tanh_backward(h_slope, h, grad_input=h_slope)
        ctx.save_for_backward(x, x_slope, weight, dt, h, h_slope)
        ctx.has_skip = has_skip
        y, y_slope = (h, h_slope) if dt is None else (h * dt, h_slope * dt)
        return (_add_skip(y, x), _add_skip(y_slope, x_slope)) if has_skip else (y, y_slope)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, by_y: Tensor, by_y_slope: Tensor) -> tuple[Tensor | None, ...]:
        x, x_slope, weight, dt, h, h_slope = ctx.saved_tensors
        by_h, by_h_slope, by_dt = by_y, by_y_slope, None
        if dt is not None:
            by_h, by_h_slope = by_y * dt, by_y_slope * dt
            by_dt = (by_y * h).addcmul_(by_y_slope, h_slope).sum(0)
        scratch = by_h_slope * h_slope
        by_z = torch.ops.aten.tanh_backward(by_h, h).addcmul_(scratch, h, value=-2)
        by_z_slope = torch.ops.aten.tanh_backward(by_h_slope, h, grad_input=scratch)
        by_weight = (by_z.T @ x).addmm_(by_z_slope.T, x_slope)
        by_x = by_x_slope = None
        if any(ctx.needs_input_grad[:2]):
            by_x, by_x_slope = by_z @ weight, by_z_slope @ weight
            if ctx.has_skip:
                by_x += _fold(by_y, x.shape[1])
                by_x_slope += _fold(by_y_slope, x.shape[1])
        return by_x, by_x_slope, by_weight, by_z.sum(0), by_dt, None


class Layer(Linear):
    """Computes φ(Wx + b) ⊙ dt + skip, where the skip is x, (x, x) or nothing, as the widths allow."""

    def __init__(self, in_features: int, out_features: int, activation: str, resnet_dt: bool) -> None:
        super().__init__(in_features, out_features)
        self.activation = activation_named(activation)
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
    """A stack of residual layers, whose first always runs in full precision."""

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

    def with_slopes(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Returns G(s) and dG/ds as (rows, M), for a tanh net of one (rows, 1) input, without autocast."""
        values, slopes = inputs, torch.ones_like(inputs)
        for layer in self:
            assert layer.activation is torch.tanh
            values, slopes = _TanhLayerWithSlopes.apply(
                values, slopes, layer.weight, layer.bias, layer.dt, layer.has_skip
            )
        return values, slopes


class FittingNet(nn.ModuleList):
    """Residual layers, and a linear map to `widths[-1]` that works in the precision of the weights."""

    def __init__(self, widths: Sequence[int], activation: str, resnet_dt: bool) -> None:
        hidden = [Layer(*sizes, activation, resnet_dt) for sizes in pairwise(widths[:-1])]
        super().__init__([*hidden, Linear(widths[-2], widths[-1])])

    def forward(self, inputs: Tensor) -> Tensor:
        *hidden, last = self
        for layer in hidden:
            inputs = layer(inputs)
        with full_precision(inputs):
            return last(inputs.to(cast(Linear, last).weight.dtype))


def switch(distances: Any, start: float, end: float) -> Any:
    """Falls from 1 at `start` to 0 at `end`, with two continuous derivatives. It takes arrays and tensors."""
    u = ((distances - start) / (end - start)).clip(0, 1)
    return 1 + u * u * u * (u * (15 - 6 * u) - 10)


def lengths(vectors: Tensor) -> Tensor:
    """Returns the lengths of (3, pairs) vectors. Their derivatives stay finite at length zero."""
    return vectors.square().sum(0).clamp_min(1e-12).sqrt()


class HostCopy:
    """Reads a buffer on the host, without waiting for the device each time."""

    def __init__(self, convert: Callable[[list[Any]], Any] = list) -> None:
        self._convert = convert
        self._stamp: object = None
        self._values: Any = None

    def of(self, buffer: Tensor) -> Any:
        """Returns the buffer's values, as a list or as what `convert` makes of that.

        They are fetched again only after it is written or replaced.
        """
        stamp = None if buffer.is_inference() else (buffer.data_ptr(), buffer._version)
        if stamp is None or stamp != self._stamp:
            self._stamp, self._values = stamp, self._convert(buffer.tolist())
        return self._values


def embedding_table(rows: int, width: int) -> nn.Embedding:
    """Returns an `nn.Embedding` with DeePMD-kit's initial values."""
    table = nn.Embedding(rows, width)
    nn.init.normal_(table.weight, std=(rows + width) ** -0.5)
    return table

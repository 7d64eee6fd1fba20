"""Physics attention: points are softly sorted into a few slices, which attend to each other.

B samples, N points, C channels, H heads of size D, M slices.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.domains.pde import winograd
from runner.domains.pde.options import TransolverOptions
from runner.domains.precision import full_precision

_CONVOLUTIONS = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}
_CONVOLVE = {1: functional.conv1d, 2: functional.conv2d, 3: functional.conv3d}


class MLP(nn.Module):
    """Two linear layers with an activation between them."""

    def __init__(self, inputs: int, hidden: int, outputs: int, activation: nn.Module) -> None:
        super().__init__()
        self.fc1 = nn.Linear(inputs, hidden)
        self.activation = activation
        self.fc2 = nn.Linear(hidden, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.activation(self.fc1(x)))


class PhysicsAttention(nn.Module):
    """Transolver's attention. It projects the points by convolutions on a grid, and linearly on a mesh."""

    def __init__(self, options: TransolverOptions, grid_axes: int) -> None:
        super().__init__()
        width, slices, size = options.n_hidden, options.slice_num, options.n_hidden // options.n_head
        self.num_heads, self.plus = options.n_head, options.plus

        def projection() -> nn.Module:
            return (
                _CONVOLUTIONS[grid_axes](width, width, 3, padding=1) if grid_axes else nn.Linear(width, width)
            )

        self.temperature = nn.Parameter(torch.full((options.n_head,), 0.5))
        self.route = projection()
        if options.plus:
            self.temp = MLP(size, slices, 1, nn.GELU())
        else:
            self.value = projection()
        self.slice = nn.Linear(size, slices)
        self.qkv = nn.Linear(size, 3 * size, bias=False)
        self.out = nn.Linear(width, width)
        self.dropout = nn.Dropout(options.dropout or 0.0)
        # Where the points of a sample are split over ranks, their sums are joined here.
        self.sum_points = nn.Identity()

    def forward(self, x: Tensor, grid: Sequence[int], mask: Tensor | None, uniform: Tensor | None) -> Tensor:
        """Maps `x`, shaped (B, N, C), to the same shape.

        `mask` is (B, N). `uniform` is (B, N, H, M), and holds the noise of Transolver++.
        """
        route, value = self._project(x, grid)
        batch, heads = x.shape[0], self.num_heads
        # Points are the last axis, so that the softmax over a few slices vectorises.
        logits = self._point_logits(route, uniform) if self.plus else self._logits(route)
        weights = logits.softmax(2)
        if mask is not None:
            weights = weights * mask[:, None, None]
        tokens = self._tokens(weights, value)
        tokens = functional.scaled_dot_product_attention(*self.qkv(tokens).chunk(3, -1))
        # The output layer is linear, so it is applied to the M tokens and not to the N points.
        per_head = self.out.weight.unflatten(1, (heads, -1)).permute(1, 2, 0)
        tokens = (tokens @ per_head).reshape(batch, -1, x.shape[-1])
        return self.dropout(torch.baddbmm(self.out.bias, weights.flatten(1, 2).mT, tokens))

    def _project(self, x: Tensor, grid: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Returns the features that assign points to slices, and the values that slices average."""
        layers: list = [self.route] if self.plus else [self.route, self.value]
        weight = torch.cat([layer.weight for layer in layers])
        bias = torch.cat([layer.bias for layer in layers])
        if not grid:
            both = functional.linear(x, weight, bias)
        elif winograd.pays_for(image := x.unflatten(1, tuple(grid))):
            both = winograd.convolve(image, weight, bias).flatten(1, -2)
        else:
            convolve = _CONVOLVE[len(grid)]
            both = convolve(image.movedim(-1, 1), weight, bias, padding=1).movedim(1, -1).flatten(1, -2)
        return (both, both) if self.plus else both.chunk(2, -1)  # type: ignore[return-value]

    def _logits(self, route: Tensor) -> Tensor:
        """Returns the slice logits, (B, H, M, N), by one product with a block-diagonal matrix."""
        # A temperature starts on its lower bound, where the clamp of torch 2.14 passes no gradient.
        bounded = self.temperature.detach().clamp(0.5, 5.0)
        inverse = torch.where(bounded == self.temperature, self.temperature, bounded).reciprocal()
        weight = torch.kron(inverse.diag(), self.slice.weight)
        bias = (inverse[:, None] * self.slice.bias).view(-1, 1)
        return torch.baddbmm(bias, weight.expand(route.shape[0], -1, -1), route.mT).unflatten(
            1, (self.num_heads, -1)
        )

    def _point_logits(self, route: Tensor, uniform: Tensor | None) -> Tensor:
        """Returns the logits of Transolver++, with a temperature for each point and Gumbel noise."""
        route = route.unflatten(-1, (self.num_heads, -1))
        temperature = (self.temperature[:, None] + functional.gelu(self.temp(route))).clamp_min(0.01)
        logits = self.slice(route)
        if uniform is not None:
            logits = logits - torch.log(1e-8 - torch.log(uniform + 1e-8))
        return (logits / temperature).permute(0, 2, 3, 1)

    def _tokens(self, weights: Tensor, value: Tensor) -> Tensor:
        """Returns each slice's weighted mean of the values, shaped (B, H, M, D)."""
        heads, dtype = self.num_heads, self.temperature.dtype
        # Sums over many points overflow in half precision.
        with full_precision(value):
            weights = weights.to(dtype)
            all_pairs = (
                (weights.flatten(1, 2) @ value.to(dtype)).unflatten(2, (heads, -1)).unflatten(1, (heads, -1))
            )
            sums = self.sum_points(all_pairs.diagonal(dim1=1, dim2=3).movedim(-1, 1))
            return sums / (self.sum_points(weights.sum(-1, keepdim=True)) + 0.01)

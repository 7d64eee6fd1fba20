"""The learnt functions of a pair's distance: one layer on Bessel functions, with a bias for the two types."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from runner.domains.atomistic.families.moments.options import MomentsOptions

TYPE_BIAS_DEVIATION = 0.35


class _SiluWithSlopes(torch.autograd.Function):
    """Computes SiLU(z) and its slope SiLU′(z) z′. Autograd would take twice as many passes over memory."""

    @staticmethod
    def forward(ctx: Any, z: Tensor, z_slope: Tensor) -> tuple[Tensor, Tensor]:
        sigmoid = z.sigmoid()
        values = z * sigmoid
        first = torch.lerp(values, z.new_ones(()), sigmoid)
        ctx.save_for_backward(z_slope, sigmoid, values, first)
        return values, first * z_slope

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, by_values: Tensor, by_slopes: Tensor) -> tuple[Tensor, Tensor]:
        z_slope, sigmoid, values, first = ctx.saved_tensors
        second = (first * 2).sub_(values)
        second.addcmul_(second, sigmoid, value=-1)  # SiLU″ = (1 − σ)(2 SiLU′ − SiLU)
        return second.mul_(z_slope).mul_(by_slopes).addcmul_(by_values, first), by_slopes * first


class Radial(nn.Module):
    """Maps a pair's distance and types to `radial_width` values, which fall smoothly to 0 at the cut-off."""

    frequencies: Tensor

    def __init__(self, options: MomentsOptions, num_types: int) -> None:
        super().__init__()
        self.rcut, self.num_types = options.rcut, num_types
        size, width = options.num_basis, options.radial_width
        # With nn.Linear's transposed layout, MKL takes twenty times as long for this weight's gradient.
        self.weight = nn.Parameter(torch.randn(size, width) / math.sqrt(3 * size))
        self.centre_bias = nn.Parameter(TYPE_BIAS_DEVIATION * torch.randn(num_types, width))
        self.neighbour_bias = nn.Parameter(TYPE_BIAS_DEVIATION * torch.randn(num_types, width))
        # It starts at zero, so that a pair of types that the data lacks is described by its two ends.
        self.pair_bias = nn.Parameter(torch.zeros(num_types, num_types, width))
        self.register_buffer("frequencies", torch.arange(1, size + 1) * (math.pi / self.rcut), False)

    def forward(self, distances: Tensor, centre_type: Tensor, neighbour_type: Tensor) -> Tensor:
        """Returns the (pairs, radial_width) values, given the (pairs,) distances in Å and types."""
        basis = torch.sin(self.frequencies[:, None] * distances) * (2 / distances)
        hidden = functional.silu(self._linear(basis, centre_type, neighbour_type))
        return hidden * self.envelope(distances)[0][:, None]

    def hidden_with_slopes(
        self, distances: Tensor, centre_type: Tensor, neighbour_type: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns the (pairs, radial_width) values without the `envelope`, and their slopes in 1/Å."""
        phases = self.frequencies[:, None] * distances
        basis = phases.sin() * (2 / distances)
        basis_slopes = (phases.cos() * (2 * self.frequencies[:, None]) - basis) / distances
        inputs = self._linear(basis, centre_type, neighbour_type)
        return _SiluWithSlopes.apply(inputs, basis_slopes.T @ self.weight)

    def envelope(self, distances: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the (pairs,) factor that falls from 1 to 0, and its slope. It is smooth to 2nd order."""
        u = (distances / self.rcut).clamp_max(1)
        return 1 - u**5 * (21 + u * (15 * u - 35)), (u * u * (1 - u)).square() * (-105 / self.rcut)

    def _linear(self, basis: Tensor, centre_type: Tensor, neighbour_type: Tensor) -> Tensor:
        """Applies the layer to the (num_basis, pairs) `basis`."""
        table = (self.centre_bias[:, None] + self.neighbour_bias + self.pair_bias).flatten(0, 1)
        bias = table.index_select(0, centre_type * self.num_types + neighbour_type)
        return torch.addmm(bias, basis.T, self.weight)

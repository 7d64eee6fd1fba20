"""The learnt functions of a pair's distance: one layer on Bessel functions, with a bias for the two types."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from runner.domains.atomistic.families.moments.options import MomentsOptions

TYPE_BIAS_DEVIATION = 0.35
SATURATION = 0.2
"""Below the data, the distance that the layer sees levels off at most this fraction below the shortest."""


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


class RadialParts(NamedTuple):
    """The radial functions as the product `hidden` × `envelope`, with slopes by the levelled distance."""

    hidden: Tensor
    """(pairs, radial_width)"""
    hidden_slope: Tensor
    envelope: Tensor
    """(pairs,)"""
    envelope_slope: Tensor
    stretch: Tensor
    """(pairs,): the slope of the levelled distance by the true one."""


class Radial(nn.Module):
    """Maps a pair's distance and types to `radial_width` values, which fall smoothly to 0 at the cut-off.

    Below the shortest distance of the training data, the values level off. Left to extrapolate, they would
    dig holes that are deeper than the repulsion of light atoms is high.
    """

    frequencies: Tensor
    shortest: Tensor
    """(types, types): the shortest training distance in Å. A pair that the data lacks has the cut-off."""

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
        self.register_buffer("shortest", torch.zeros(num_types, num_types))

    def forward(self, distances: Tensor, centre_type: Tensor, neighbour_type: Tensor) -> Tensor:
        """Returns the (pairs, radial_width) values, given the (pairs,) distances in Å and types."""
        kinds = centre_type * self.num_types + neighbour_type
        distances = self._level_off(distances, kinds)[0]
        basis = torch.sin(self.frequencies[:, None] * distances) * (2 / distances)
        return functional.silu(self._linear(basis, kinds)) * self._envelope(distances)[0][:, None]

    def with_slopes(self, distances: Tensor, centre_type: Tensor, neighbour_type: Tensor) -> RadialParts:
        """Returns the factors of `forward` and their slopes, which autograd follows to the weights alone."""
        kinds = centre_type * self.num_types + neighbour_type
        distances, stretch = self._level_off(distances, kinds)
        phases = self.frequencies[:, None] * distances
        basis = phases.sin() * (2 / distances)
        basis_slopes = (phases.cos() * (2 * self.frequencies[:, None]) - basis) / distances
        hidden, slopes = _SiluWithSlopes.apply(self._linear(basis, kinds), basis_slopes.T @ self.weight)
        return RadialParts(hidden, slopes, *self._envelope(distances), stretch)

    def _level_off(self, distances: Tensor, kinds: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the (pairs,) distances that the layer sees, a smooth function, and their slopes."""
        shortest = self.shortest.flatten().index_select(0, kinds)
        depth = (shortest - distances).clamp_min(0)
        growth = 1 + (depth / (SATURATION * shortest).clamp_min(1e-6)).square().square()
        factor = growth.sqrt().rsqrt()
        return distances + depth * (1 - factor), factor / growth

    def _envelope(self, distances: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the (pairs,) factor that falls from 1 to 0, and its slope. Two derivatives are smooth."""
        u = (distances / self.rcut).clamp_max(1)
        return 1 - u**5 * (21 + u * (15 * u - 35)), (u * u * (1 - u)).square() * (-105 / self.rcut)

    def _linear(self, basis: Tensor, kinds: Tensor) -> Tensor:
        """Applies the layer to the (num_basis, pairs) `basis`. `kinds` numbers the ordered pairs of types."""
        table = (self.centre_bias[:, None] + self.neighbour_bias + self.pair_bias).flatten(0, 1)
        return torch.addmm(table.index_select(0, kinds), basis.T, self.weight)

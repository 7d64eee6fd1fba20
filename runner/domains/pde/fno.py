"""The Fourier neural operator of Li et al. (ICLR 2021), in its classic form, on one to three axes."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.contracts import OptionError
from runner.domains.pde.attention import MLP
from runner.domains.pde.geometry import required, unit_grid
from runner.domains.pde.options import FNOOptions
from runner.domains.precision import full_precision


class FourierLayer(nn.Module):
    """W v + b + K v, where K mixes the channels of each low frequency and drops the others."""

    def __init__(self, width: int, modes: int, num_axes: int) -> None:
        super().__init__()
        self.modes = modes
        self.pointwise = nn.Linear(width, width)
        frequencies = [2 * modes] * (num_axes - 1) + [modes]
        # Real and imaginary parts, since loss scaling and Muon know no complex numbers.
        self.spectral = nn.Parameter(torch.empty(*frequencies, 2, width, width))
        with torch.no_grad():
            self.spectral.uniform_().div_(width**2)

    def forward(self, v: Tensor) -> Tensor:
        """(B, *grid, C) to the same."""
        grid, axes = v.shape[1:-1], tuple(range(1, v.ndim - 1))
        # Half-precision transforms exist for powers of two only.
        with full_precision(v):
            spectrum = torch.fft.rfftn(v.to(self.spectral.dtype), dim=axes)[..., : self.modes, :]
            for axis in axes[:-1]:
                ends = spectrum.narrow(axis, 0, self.modes), spectrum.narrow(axis, -self.modes, self.modes)
                spectrum = torch.cat(ends, axis)
            spectrum = torch.einsum("b...i,...io->b...o", spectrum, torch.complex(*self.spectral.unbind(-3)))
            for axis in axes[:-1]:
                low, high = spectrum.chunk(2, axis)
                gap = [*low.shape[:axis], v.shape[axis] - 2 * self.modes, *low.shape[axis + 1 :]]
                spectrum = torch.cat([low, low.new_zeros(gap), high], axis)
                spectrum = torch.fft.ifft(spectrum, dim=axis)
            # The constant term of a real signal is real. CPU libraries assume so; cuFFT need not.
            constant, waves = spectrum.split([1, self.modes - 1], -2)
            spectrum = torch.cat([constant.real.to(spectrum.dtype), waves], -2)
            mixed = torch.fft.irfft(spectrum, n=grid[-1], dim=-2)
        return self.pointwise(v) + mixed


class FNO(nn.Module):
    repeated_blocks = ("layers.*",)
    autocast_layers = ("lift", "layers", "head")

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.options = chosen = FNOOptions.parse(options)
        axes, width = required(chosen, "grid_axes"), chosen.width
        self.lift = nn.Linear(axes + required(chosen, "functional_dim"), width)
        self.layers = nn.ModuleList(FourierLayer(width, chosen.modes, axes) for _ in range(chosen.n_layers))
        self.head = MLP(width, 4 * width, required(chosen, "out_dim"), nn.GELU())

    def forward(self, fx: Tensor) -> Tensor:
        """(B, *grid, functional_dim) to (B, *grid, out_dim)."""
        grid = [int(size) for size in fx.shape[1:-1]]  # This fixes the grid in an exported program.
        padding = [math.ceil(self.options.padding * size) for size in grid]
        most = min(size + extra for size, extra in zip(grid, padding, strict=True)) // 2
        if self.options.modes > most:
            problem = f"a grid of {' x '.join(map(str, grid))} has room for at most {most}."
            raise OptionError("model.modes", self.options.modes, problem)
        positions = unit_grid(grid, fx).flip(-1).view(*grid, -1).expand(fx.shape[0], *grid, -1)
        v = self.lift(torch.cat([positions, fx], -1))
        v = functional.pad(v, [0, 0, *(side for extra in reversed(padding) for side in (0, extra))])
        for index, layer in enumerate(self.layers):
            v = layer(functional.gelu(v) if index else v)
        return self.head(v[(slice(None), *(slice(size) for size in grid))])

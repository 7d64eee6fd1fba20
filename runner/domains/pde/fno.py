"""The Fourier neural operator of Li et al. (ICLR 2021), in its classic form, on one to three axes."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.contracts import OptionError
from runner.domains.constants import constant
from runner.domains.pde.attention import MLP
from runner.domains.pde.geometry import unit_grid
from runner.domains.pde.options import FNOOptions
from runner.domains.precision import full_precision


def _transforms(
    grid: tuple[int, ...], modes: int, dtype: torch.dtype, device: torch.device
) -> list[tuple[Tensor, Tensor]]:
    """Returns the truncated Fourier transform and its inverse, as real matrices, for each axis from the last.

    So few frequencies are kept that these products beat an FFT, and every runtime can multiply matrices.
    """
    pairs: list[tuple[Tensor, Tensor]] = []
    for size in reversed(grid):
        frequencies = torch.arange(modes, device=device)
        frequencies = torch.cat([frequencies, frequencies - modes]) if pairs else frequencies
        angles = (frequencies[:, None] * torch.arange(size, device=device) % size).to(dtype) * (
            2 * math.pi / size
        )
        cos, sin = angles.cos(), angles.sin()
        if pairs:
            # At the most modes, the two signs overlap. Each frequency must count only once.
            distinct = ((-size <= 2 * frequencies) & (2 * frequencies < size))[:, None]
            cos, sin = cos * distinct, sin * distinct
            forward = torch.cat([torch.stack([cos, sin], 2), torch.stack([-sin, cos], 2)]).flatten(1)
            pairs.append((forward, forward.T / size))
        else:
            # The signal is real, so each wave stands for its mirror image too. The constant and the Nyquist
            # frequency have no mirror image and no sine.
            mirrored = 2 * frequencies % size > 0
            forward = torch.cat([cos, -sin * mirrored[:, None]])
            pairs.append((forward, forward.T * (1 + mirrored).repeat(2) / size))
    return pairs


_kept_transforms = constant(_transforms)


class FourierLayer(nn.Module):
    """Computes W v + b + K v, where K mixes the channels of each low frequency and drops the others."""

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
        """Maps (B, *grid, C) to the same shape."""
        grid, width = [int(size) for size in v.shape[1:-1]], v.shape[-1]
        # The sums over a whole axis would lose too much in half precision.
        with full_precision(v):
            spectrum, columns, shapes = v.to(self.spectral.dtype), width, []
            transforms = (_transforms if torch.compiler.is_compiling() else _kept_transforms)(
                tuple(grid), self.modes, spectrum.dtype, v.device
            )
            # From the last axis to the first. Each product takes the real and imaginary parts from just after
            # its axis, and puts them just before it.
            for forward, _ in transforms:
                spectrum = forward @ spectrum.reshape(-1, forward.shape[1], columns)
                shapes.append((-1, len(forward), columns))
                columns *= len(forward) // 2
            real, imaginary = self.spectral.flatten(0, -4).unbind(1)
            weights = torch.cat([torch.cat([real, imaginary], 2), torch.cat([-imaginary, real], 2)], 1)
            by_frequency = spectrum.view(-1, 2, len(weights), width).permute(2, 0, 1, 3).flatten(2)
            spectrum = (by_frequency @ weights).unflatten(2, (2, width)).permute(1, 2, 0, 3)
            for (_, inverse), shape in zip(transforms[::-1], shapes[::-1], strict=True):
                spectrum = inverse @ spectrum.reshape(shape)
        return self.pointwise(v) + spectrum.view(v.shape)


class FNO(nn.Module):
    """A Fourier neural operator: a linear lift, Fourier layers on the padded grid, and a pointwise MLP."""

    repeated_blocks = ("layers.*",)
    autocast_layers = ("lift", "layers", "head")

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.options = chosen = FNOOptions.parse(options)
        axes, width = chosen.required("grid_axes"), chosen.width
        self.lift = nn.Linear(axes + chosen.required("functional_dim"), width)
        self.layers = nn.ModuleList(FourierLayer(width, chosen.modes, axes) for _ in range(chosen.n_layers))
        self.head = MLP(width, 4 * width, chosen.required("out_dim"), nn.GELU())

    def forward(self, fx: Tensor) -> Tensor:
        """Maps (B, *grid, functional_dim) to (B, *grid, out_dim)."""
        grid = [int(size) for size in fx.shape[1:-1]]  # This fixes the grid in an exported program.
        padding = [math.ceil(self.options.padding * size) for size in grid]
        most = min(size + extra for size, extra in zip(grid, padding, strict=True)) // 2 + 1
        if self.options.modes > most:
            problem = f"a grid of {' x '.join(map(str, grid))} has room for at most {most} modes."
            raise OptionError("model.modes", self.options.modes, problem)
        positions = unit_grid(grid, fx).flip(-1).view(*grid, -1).expand(fx.shape[0], *grid, -1)
        v = self.lift(torch.cat([positions, fx], -1))
        v = functional.pad(v, [0, 0, *(side for extra in reversed(padding) for side in (0, extra))])
        for index, layer in enumerate(self.layers):
            v = layer(functional.gelu(v) if index else v)
        return self.head(v[(slice(None), *(slice(size) for size in grid))])

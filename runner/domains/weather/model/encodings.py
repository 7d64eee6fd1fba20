"""Fourier features of position, size, level and time. They need float64, whatever the weights have."""

import math

import torch
from torch import Tensor

from runner.domains.constants import constant
from runner.domains.weather.clock import GREGORIAN, YEAR_DAYS
from runner.domains.weather.grid import Grid
from runner.domains.weather.options import ESFMOptions

LEVEL_WAVELENGTHS = (0.01, 1e5)
LEAD_WAVELENGTHS = (1 / 60, 504.0)
SCALE_WAVELENGTHS = (1.0814085263058031e-4, 511207893.39581096)
"""These hold for a `grid_deg_delta` of 0.01. The shortest scales with its cube."""


def fourier(values: Tensor, shortest: float, longest: float, width: int) -> Tensor:
    """Returns (..., width) features: the sines, then the cosines, of geometrically spaced wavelengths."""
    exponents = math.log10(shortest), math.log10(longest)
    wavelengths = torch.logspace(*exponents, width // 2, dtype=torch.float64, device=values.device)
    return _sines_and_cosines(values.double()[..., None] * (2 * math.pi / wavelengths))


def _sines_and_cosines(angles: Tensor) -> Tensor:
    return torch.cat([angles.sin(), angles.cos()], -1)


@constant
def value_features(
    values: tuple[float, ...],
    wavelengths: tuple[float, float],
    width: int,
    device: torch.device,
    dtype: torch.dtype,
) -> Tensor:
    """Returns the features of levels or lead times, (len(values), width)."""
    return fourier(torch.tensor(values, dtype=torch.float64), *wavelengths, width).to(device, dtype)


@constant
def patch_features(
    grid_digest: str,
    patch_size: int,
    delta: float,
    float32: bool,
    width: int,
    device: torch.device,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Returns the features of the patches' positions and of their sizes, each (h·w, width)."""
    grid = Grid.with_digest(grid_digest)
    centres = [torch.from_numpy(degrees).flatten() for degrees in grid.patch_centres(patch_size)]
    position = torch.cat([fourier(degrees, delta, 720, width // 2) for degrees in centres], -1)
    sides = grid.patch_root_areas(patch_size, delta, float32).flatten()
    scale = fourier(sides, SCALE_WAVELENGTHS[0] * (delta / 0.01) ** 3, SCALE_WAVELENGTHS[1], width)
    return position.to(device, dtype), scale.to(device, dtype)


@constant
def token_features(rows: int, columns: int, width: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Returns the features of each token's row and then its column, (rows·columns, width)."""
    rates = 10000 ** -(torch.arange(width // 4, dtype=torch.float64) / (width // 4))
    places = torch.cartesian_prod(torch.arange(rows), torch.arange(columns))
    return _sines_and_cosines(places[..., None] * rates).flatten(1).to(device, dtype)


def num_time_features(options: ESFMOptions) -> int:
    """Returns the width of `time_features`."""
    if options.time_encoding == "harmonics":
        return 2 * (options.day_harmonics + options.year_harmonics)
    return options.embed_dim


def time_features(hours: Tensor, options: ESFMOptions) -> Tensor:
    """Returns the features, (B, features), of float64 hours since 1970."""
    if options.time_encoding != "harmonics":
        factor = 60 if options.time_encoding == "minutes" else 1
        return fourier(hours * factor, 1, 8766 * factor, options.embed_dim)
    cycles = ((24, options.day_harmonics), (24 * YEAR_DAYS[GREGORIAN], options.year_harmonics))
    turns = [
        (hours / period % 1)[:, None] * torch.arange(1, n + 1, device=hours.device) for period, n in cycles
    ]
    return _sines_and_cosines(2 * math.pi * torch.cat(turns, -1))

"""The noise by which ensemble members differ.

The host draws white noise from seeds, so that it depends on neither the device nor the layout. The model
smooths it into random fields of several correlation lengths. The decoder predicts how each output mixes those
fields, and how strong the mixture is at each place. So the spread follows the weather, and a member is as
smooth as the truth. Noise that enters the tokens instead leaves the pattern of the patches in each member.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from runner.contracts import derive_key
from runner.domains.constants import constant
from runner.domains.weather.grid import Grid

LENGTHS = (1, 2, 4, 8, 16, 32, 64, 128)
"""The distances between the independent values of the noise fields, in cells."""
COPIES = 4
"""The independent fields of each length. With several, two outputs can have any correlation."""
NUM_PARAMETERS = 1 + len(LENGTHS) * COPIES
"""What the decoder predicts for each token and output: a strength, and the weight of each noise field."""


def _knots(grid: Grid, length: int) -> tuple[int, int]:
    """Returns the rows and columns of independent values that one noise field is interpolated from."""
    rows, columns = (math.ceil(size / length) + 1 for size in grid.shape)
    return rows, columns


class WhiteNoise:
    """The white noise of some forecasts, with one seed for each. A step's noise is drawn when it is read.

    A member's noise does not depend on the number of members or steps.
    """

    def __init__(self, seeds: Sequence[int], members: Sequence[int], grid: Grid) -> None:
        self._seeds, self._members = seeds, members
        self._size = COPIES * sum(math.prod(_knots(grid, length)) for length in LENGTHS)

    def __getitem__(self, step: int) -> Tensor:
        """Returns standard normal values, (forecasts, members, values), for the step with this index."""
        keys = [derive_key(seed, "noise", member, step) for seed in self._seeds for member in self._members]
        values = np.stack(
            [np.random.default_rng(key).standard_normal(self._size, np.float32) for key in keys]
        )
        return torch.from_numpy(values).unflatten(0, (len(self._seeds), -1))


def forecast_seed(seed: int, start: int) -> int:
    """Returns the seed of the forecast that starts at the time `start`, outside training."""
    return derive_key(seed, "forecast", int(start))


def first_parameters() -> Tensor:
    """Returns random parameters to start from: a spread of about a third of a deviation, at large scales."""
    directions = functional.normalize(torch.randn(len(LENGTHS), COPIES), dim=1)
    sizes = 0.3 * torch.tensor(LENGTHS) / LENGTHS[-1]
    return torch.cat([torch.zeros(1), (sizes[:, None] * directions).flatten()])


def _distances(size: int, places: Tensor, wraps: bool) -> Tensor:
    """Returns the distances (size, places) from each cell of an axis to the `places`, in cells."""
    distances = torch.arange(size, dtype=torch.float64)[:, None] - places
    return ((distances + size / 2) % size - size / 2 if wraps else distances).abs()


@constant
def _smoothing(
    size: int, knots: int, length: int, wraps: bool, device: torch.device, dtype: torch.dtype
) -> Tensor:
    """Returns the matrix (size, knots) that smooths white noise along one axis, and keeps its variance."""
    if length == 1:
        return torch.eye(size, knots).to(device, dtype)
    places = torch.arange(knots) * (size / knots if wraps else length)
    weights = torch.exp(-(_distances(size, places, wraps) / length).square())
    weights = weights.masked_fill(weights < 1e-6, 0)  # Denormal numbers would slow a CPU down.
    return functional.normalize(weights, dim=1).to(device, dtype)


@constant
def _interpolation(
    size: int, patch_size: int, wraps: bool, device: torch.device, dtype: torch.dtype
) -> Tensor:
    """Returns the matrix (size, patches) that interpolates linearly from patch centres to cells."""
    centres = torch.arange(0, size, patch_size) + (patch_size - 1) / 2
    weights = (patch_size - _distances(size, centres, wraps)).clamp(min=0)
    return functional.normalize(weights, p=1, dim=1).to(device, dtype)


def noise_fields(white: Tensor, grid: Grid) -> Tensor:
    """Smooths white noise (B, E, values) into fields (B, E, lengths · copies, H, W) of variance 1."""
    shapes, fields = [_knots(grid, length) for length in LENGTHS], []
    parts = white.split([COPIES * rows * columns for rows, columns in shapes], -1)
    for length, shape, part in zip(LENGTHS, shapes, parts, strict=True):
        down = _smoothing(grid.shape[0], shape[0], length, False, white.device, white.dtype)
        across = _smoothing(grid.shape[1], shape[1], length, grid.is_periodic, white.device, white.dtype)
        fields.append(down @ part.unflatten(-1, (COPIES, *shape)) @ across.T)
    return torch.cat(fields, 2)


def perturbations(parameters: Tensor, white: Tensor, grid: Grid, patch_size: int) -> Tensor:
    """Maps the decoder's parameters (B, h·w, F, NUM_PARAMETERS) and white noise to (B, E, F, H, W)."""
    down, across = (
        _interpolation(size, patch_size, wraps, parameters.device, parameters.dtype)
        for size, wraps in zip(grid.shape, (False, grid.is_periodic), strict=True)
    )
    strengths = functional.softplus(parameters[..., 0]).mT.unflatten(2, (down.shape[1], -1))
    weights = parameters[..., 1:].mean(1)
    mixed = torch.einsum("bfc,bechw->befhw", weights, noise_fields(white.to(parameters.dtype), grid))
    return (down @ strengths @ across.T)[:, None] * mixed

"""Computes the coordinates of the points of a regular grid."""

from collections.abc import Sequence

import torch
from torch import Tensor

from runner.domains.constants import constant


def unit_grid(shape: Sequence[int], like: Tensor) -> Tensor:
    """Returns a grid's points in the unit box, shaped (points, axes) and in row-major order.

    The result has the type and device of `like`. It is cached, so it must not be changed in place.
    """
    # A traced pass may have symbolic sizes.
    make = _unit_grid if torch.compiler.is_compiling() else _kept_unit_grid
    return make(tuple(shape), like.dtype, like.device)


def _unit_grid(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    axes = [torch.arange(size, dtype=dtype, device=device) / max(size - 1, 1) for size in shape]
    return torch.stack(torch.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(shape))


_kept_unit_grid = constant(_unit_grid)

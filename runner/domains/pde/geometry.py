"""Coordinates of grid points, and the sizes that an operator must be told."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from runner.contracts import OptionError


def unit_grid(shape: Sequence[int], like: Tensor) -> Tensor:
    """(points, axes) in the unit box, row-major, with the type and device of `like`."""
    axes = [torch.arange(size, dtype=like.dtype, device=like.device) / max(size - 1, 1) for size in shape]
    return torch.stack(torch.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(shape))


def required(options: Any, key: str) -> int:
    if (value := getattr(options, key)) is None:
        raise OptionError(f"model.{key}", None, "there is no field data to take it from, so give it.")
    return int(value)

"""Losses on whole fields. Each takes (B, *points, channels), and returns one value for each sample.

`cell_weights` has the same shape. It holds the areas of a surface's cells, and is zero where one is missing.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from runner.contracts import InputError
from runner.domains.pde.options import MSEOptions, RelativeL2Options


def relative_l2(prediction: Tensor, target: Tensor, cell_weights: Tensor | None = None) -> Tensor:
    """Returns ‖prediction − target‖ / ‖target‖ for each sample."""
    fields = [prediction - target, target]
    if cell_weights is not None:
        fields = [field * cell_weights.sqrt() for field in fields]
    error, size = (field.reshape(len(field), -1) for field in fields)
    return torch.linalg.vector_norm(error, dim=1) / torch.linalg.vector_norm(size, dim=1)


def _central_difference(field: Tensor, axis: int) -> Tensor:
    """Differences a field along `axis`, with zeros beyond the grid.

    The spacing cancels in a relative error.
    """
    padded = functional.pad(field.movedim(axis, -1), (1, 1))
    return padded[..., 2:] - padded[..., :-2]


def _error_of_differences(
    prediction: Tensor, target: Tensor, cell_weights: Tensor | None, axis: int
) -> Tensor:
    """Returns each sample's relative error of the differences along `axis` that take no missing cell."""
    ours, theirs = _central_difference(prediction, axis), _central_difference(target, axis)
    if cell_weights is None:
        return relative_l2(ours, theirs)
    is_known = functional.pad(cell_weights.movedim(axis, -1), (1, 1), value=1) > 0
    weights = cell_weights.movedim(axis, -1) * (is_known[..., 2:] & is_known[..., :-2])
    # Scattered sensors may leave no difference. Equal sides then give an error of 0, in place of 0 / 0.
    has_any = weights.sum(tuple(range(1, weights.ndim)), keepdim=True) > 0
    ours, theirs, weights = (torch.where(has_any, each, 1) for each in (ours, theirs, weights))
    return relative_l2(ours, theirs, weights)


class RelativeL2:
    """The relative L2 error of the field, and optionally that of its derivatives."""

    def __init__(self, **options: Any) -> None:
        self.options = RelativeL2Options.parse(options)

    def __call__(self, prediction: Tensor, target: Tensor, cell_weights: Tensor | None = None) -> Tensor:
        _refuse_broadcasting(prediction, target)
        loss = relative_l2(prediction, target, cell_weights)
        if not self.options.gradient_weight:
            return loss
        axes = range(1, prediction.ndim - 1)
        if self.options.zero_boundary:
            inside = prediction[(slice(None), *(slice(1, -1) for _ in axes))]
            prediction = functional.pad(inside, [0, 0] + [1, 1] * len(axes))
        for axis in axes:
            error = _error_of_differences(prediction, target, cell_weights, axis)
            loss = loss + self.options.gradient_weight * error
        return loss


class MSE:
    """The mean squared error. On field data it is taken in units of each channel's deviation."""

    def __init__(self, **options: Any) -> None:
        MSEOptions.parse(options)

    def __call__(self, prediction: Tensor, target: Tensor, cell_weights: Tensor | None = None) -> Tensor:
        _refuse_broadcasting(prediction, target)
        squares = (prediction - target).square().reshape(len(target), -1)
        if cell_weights is None:
            return squares.mean(1)
        weights = cell_weights.reshape(len(target), -1)
        return (squares * weights).sum(1) / weights.sum(1)


def _refuse_broadcasting(prediction: Tensor, target: Tensor) -> None:
    if prediction.shape != target.shape:
        raise InputError(
            f"model: its output has the shape {tuple(prediction.shape)}, but the target has "
            f"{tuple(target.shape)}."
        )

"""Tells from a Kalman filter's residuals whether it diverges."""

import math
from statistics import fmean

import torch
from torch import Tensor

_MEMORY = 100
"""The usual residual is the lowest mean over this many steps."""
_PATIENCE = 20
_SHORT_PATIENCE = 3
_EXPLOSION = 100.0
_FLOOR = 1e-3
"""Residuals below this fraction of the first one are never too large. Near an exact fit, they are noise."""


class ResidualTrend:
    """Follows the residual of one kind of measurement on one data set, with one value for each step.

    A residual is *high* if it exceeds `factor` times the usual one. Hard batches are high too, but they do
    not come in a long row. So the filter diverges if 20 residuals in a row are high, or if three in a row
    exceed the limit a hundredfold.
    """

    def __init__(self) -> None:
        self._first = 0.0
        self._lowest_mean = math.inf
        self._history: list[float] = []
        self.high: list[float] = []
        """The latest residuals, as far back as all are high. They do not count in `usual` yet."""

    @property
    def usual(self) -> float:
        """The lowest mean over 100 steps, or the mean of the latest steps if that is lower."""
        return min(self._lowest_mean, fmean(self._history)) if self._history else math.inf

    def add(self, residual: float, factor: float) -> bool:
        """Adds a step's residual, which must be above zero. Returns whether the filter diverges."""
        self._first = self._first or residual
        # The first few batches may all have been easy ones.
        margin = max(_PATIENCE / max(len(self._history), 1), 1)
        limit = max(factor * margin * self.usual, _FLOOR * self._first)
        self.high.append(residual)
        if residual <= limit:
            self._history = [*self._history, *self.high][-_MEMORY:]
            self.high = []
            if len(self._history) == _MEMORY:
                self._lowest_mean = self.usual
        has_exploded = sum(each > _EXPLOSION * limit for each in self.high[-_SHORT_PATIENCE:])
        return len(self.high) >= _PATIENCE or has_exploded == _SHORT_PATIENCE

    def state(self) -> Tensor:
        """Returns all that it remembers, as one float64 vector."""
        values = [self._first, self._lowest_mean, len(self._history), *self._history, *self.high]
        return torch.tensor(values, dtype=torch.float64)

    def restore(self, saved: Tensor) -> None:
        """Loads a result of `state`."""
        self._first, self._lowest_mean, length, *values = saved.tolist()
        self._history, self.high = values[: int(length)], values[int(length) :]

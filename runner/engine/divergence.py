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

    A residual is *high* if it exceeds `factor` times the usual one. Hard batches are high too, but they are a
    minority, since they count in the mean. So each high residual adds one to the `excess`, and any other
    takes two away. The filter diverges at an excess of 20, or if three residuals in a row are a hundred times
    too high.
    """

    def __init__(self) -> None:
        self._first = 0.0
        self._lowest_mean = math.inf
        self._history: list[float] = []
        self.excess = 0
        self.recent: list[float] = []
        """The residuals since the excess was last zero. They do not count in `usual` until it is again."""

    @property
    def usual(self) -> float:
        """The lowest mean over 100 steps, or the mean of the latest steps if that is lower."""
        return min(self._lowest_mean, fmean(self._history)) if self._history else math.inf

    def add(self, residual: float, factor: float, is_last: bool = False) -> bool:
        """Adds a step's residual, which must be above zero. Returns whether the filter diverges.

        At the run's last step, half the excess is enough, since no more evidence will come.
        """
        self._first = self._first or residual
        # The first few batches may all have been easy ones.
        margin = max(_PATIENCE / max(len(self._history), 1), 1)
        limit = max(factor * margin * self.usual, _FLOOR * self._first)
        self.recent.append(residual)
        self.excess = self.excess + 1 if residual > limit else max(self.excess - 2, 0)
        if not self.excess or factor == math.inf:
            self._history = [*self._history, *self.recent][-_MEMORY:]
            self.excess, self.recent = 0, []
            if len(self._history) == _MEMORY:
                self._lowest_mean = self.usual
        num_exploded = sum(each > _EXPLOSION * limit for each in self.recent[-_SHORT_PATIENCE:])
        return self.excess >= _PATIENCE / (1 + is_last) or num_exploded == _SHORT_PATIENCE

    def state(self) -> Tensor:
        """Returns all that it remembers, as one float64 vector."""
        values = [self._first, self._lowest_mean, self.excess, len(self._history)]
        return torch.tensor([*values, *self._history, *self.recent], dtype=torch.float64)

    def restore(self, saved: Tensor) -> None:
        """Loads a result of `state`."""
        self._first, self._lowest_mean, excess, length, *values = saved.tolist()
        self.excess = int(excess)
        self._history, self.recent = values[: int(length)], values[int(length) :]

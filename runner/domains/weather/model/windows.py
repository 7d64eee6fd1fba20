"""Decides which tokens attend to one another. Rolling, padding and cutting a 3-D grid are one gather."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from runner.domains.constants import constant


@dataclass(frozen=True)
class AttentionWindows:
    """The assignment of a grid's tokens to attention windows."""

    size: int
    """The number of tokens in a window."""
    order: Tensor
    """The token in each place, (windows·size,). Padding has the number after the last token."""
    places: Tensor
    """The place of each token, (tokens,)."""
    mask: Tensor | None
    """What is added to the logits, (windows, 1, size, size)."""

    def cut(self, tokens: Tensor) -> Tensor:
        """Cuts (B, tokens, D) into (B·windows, size, D), padded with zeros."""
        if len(self.order) > len(self.places):
            tokens = functional.pad(tokens, (0, 0, 0, 1))
        return tokens.index_select(1, self.order).view(-1, self.size, tokens.shape[-1])

    def join(self, windows: Tensor) -> Tensor:
        """Joins (B·windows, size, D) back into (B, tokens, D)."""
        return windows.reshape(-1, len(self.order), windows.shape[-1]).index_select(1, self.places)


@constant
def plan_windows(
    shape: tuple[int, ...],
    window: tuple[int, ...],
    is_shifted: bool,
    is_periodic: bool,
    blocked_logit: float,
    device: torch.device,
    dtype: torch.dtype,
) -> AttentionWindows:
    """Returns the windows of a (levels, rows, columns) grid of tokens (Liu et al., 2021)."""
    sizes = [min(length, size) for length, size in zip(shape, window, strict=True)]
    shifts = [size // 2 if is_shifted and size < n else 0 for n, size in zip(shape, sizes, strict=True)]
    tokens = np.arange(np.prod(shape)).reshape(shape)
    order = _cut(np.roll(tokens, [-shift for shift in shifts], (0, 1, 2)), sizes, padding=tokens.size)
    mask = None
    if any(shifts):
        axes = map(_zones, shape, sizes, shifts, (False, False, is_periodic))
        zones = _cut(np.ravel_multi_index(np.ix_(*axes), (3, 3, 3)), sizes, padding=-1)
        is_blocked = torch.from_numpy(zones[:, None, :, None] != zones[:, None, None, :])
        mask = is_blocked.to(device, dtype) * blocked_logit
    places = np.argsort(order, axis=None)[: tokens.size]
    forth, back = (torch.from_numpy(indices.ravel()).to(device) for indices in (order, places))
    return AttentionWindows(order.shape[1], forth, back, mask)


def _zones(length: int, size: int, shift: int, is_periodic: bool) -> np.ndarray:
    """Numbers the zones along a rolled axis.

    Tokens of different zones were not neighbours before the roll.
    """
    positions = np.arange(length)
    if not shift:
        return np.zeros_like(positions)
    return (positions >= length - size).astype(int) + ((positions >= length - shift) & (not is_periodic))


def _cut(values: np.ndarray, sizes: list[int], padding: int) -> np.ndarray:
    """Cuts (levels, rows, columns) into (windows, size)."""
    extras = [-length % size for length, size in zip(values.shape, sizes, strict=True)]
    values = np.pad(values, [(extra // 2, extra - extra // 2) for extra in extras], constant_values=padding)
    split = [n for length, size in zip(values.shape, sizes, strict=True) for n in (length // size, size)]
    return values.reshape(split).transpose(0, 2, 4, 1, 3, 5).reshape(-1, np.prod(sizes))

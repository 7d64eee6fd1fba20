"""Finds the cells that have no value, such as land or the inside of an obstacle, and makes them NaN."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from runner.contracts import InputError

SMALLEST_FILL_VALUE = 1e19
_LARGEST_BESIDE_FILL = 1e10


class Gaps(NamedTuple):
    """Says which side of a sample has missing cells."""

    in_input: bool = False
    in_solution: bool = False
    differ: bool = False
    """Whether the solution is missing in other cells than the input."""


def mark_missing(
    values: np.ndarray, names: Sequence[str], fill_values: Sequence[float] | None, where: str
) -> bool:
    """Replaces the fill values in `values` with NaN, and tells whether any value is missing.

    `values` is (frames, *points, channels), `names` are those of the channels, and `where` names the sample.
    An infinity is refused, and so is a frame of a channel that has no value at all, as after a failed solve.
    """
    for fill in fill_values or ():
        # The file may have rounded the number to single precision.
        values[np.isclose(values, fill, rtol=1e-7, atol=0)] = np.nan
    if not values.size or abs(values).max() < SMALLEST_FILL_VALUE:
        return False
    for number, name in enumerate(names):
        channel = values[..., number]
        if np.isinf(channel).any():
            raise InputError(f"{where}: '{name}' holds infinity. Repair or remove it.")
        if fill_values is None:
            _mark_undeclared(channel, f"{where}: '{name}'")
        if np.isnan(channel).reshape(len(channel), -1).all(1).any():
            raise InputError(f"{where}: '{name}' holds NaN or fill values only. Repair or remove it.")
    return bool(np.isnan(values).any())


def _mark_undeclared(channel: np.ndarray, what: str) -> None:
    """Marks one huge number that stands far from all other values. A plasma's density has no such gap."""
    is_huge = abs(channel) >= SMALLEST_FILL_VALUE
    huge, others = channel[is_huge], abs(channel[~is_huge & ~np.isnan(channel)])
    if not len(huge) or np.ptp(huge) or not len(others) or others.max() > _LARGEST_BESIDE_FILL:
        return
    if not others.any():
        raise InputError(
            f"{what} holds only 0 and {huge[0]:g}. Give 'data.fill_values=[{huge[0]:.7g}]' if that marks "
            "missing cells, or 'data.fill_values=[]' if it is a value."
        )
    channel[is_huge] = np.nan

"""Handles the components of a vector or tensor that a solver writes but does not compute.

Solvers give the velocity of a 2-D case three components, of which one is zero or rounding noise.
"""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from runner.contracts import Arrays, InputError, deviation

_NOISE = 1e-12
"""The size of rounding noise, relative to the largest component."""


def _sizes(moments: np.ndarray) -> np.ndarray:
    return np.hypot(moments[1], deviation(moments))


def _largest_components(moments: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """Returns for each channel the number of the largest channel of the same array."""
    arrays = np.array([re.sub(r"_\d+$", "", name) for name in names])
    return np.array([np.where(arrays == array, _sizes(moments), -1).argmax() for array in arrays])


def scale_zero_components(moments: Arrays, names: Sequence[str], history: int) -> Arrays:
    """Gives a component of the solution that is always zero the deviation of its array's largest one.

    Its scale would otherwise be 1 in any unit, and its error could dwarf a slow flow. The first `history`
    frames among the inputs are scaled alike.
    """
    is_zero, largest = _sizes(moments["output"]) == 0, _largest_components(moments["output"], names)
    scaled: Arrays = {key: moments[key].copy() for key in ("input", "output", "change") if key in moments}
    for key, own in scaled.items():
        for frame in range(history if key == "input" else 1):
            channels = own[:, frame * len(names) : (frame + 1) * len(names)]
            channels[2, is_zero] = channels[2, largest[is_zero]]
    return {**moments, **scaled}


def refuse_noise(moments: np.ndarray, names: Sequence[str], stored_as: Mapping[str, Sequence[str]]) -> None:
    """Refuses a solution that is all zero, or has a component that standardising would blow up from noise."""
    sizes = _sizes(moments)
    if len(names) > 1 and not sizes.any():
        raise InputError(
            f"data.target_key: {', '.join(names)} are zero in all training samples. Name other arrays, or "
            "other data.blocks."
        )
    is_noise = (sizes > 0) & (sizes < _NOISE * sizes[_largest_components(moments, names)])
    if is_noise.any():
        keys = [_key(name, stored_as[name][0]) for name, bad in zip(names, is_noise, strict=True) if not bad]
        raise InputError(
            f"data.target_key: {names[is_noise.argmax()]} holds only rounding noise, which no model can "
            f"learn. Leave it out with 'data.target_key=[{','.join(keys)}]'. If it is a real field, give "
            "data.refuse_ambiguous=false."
        )


def _key(channel: str, array: str) -> str:
    """Returns the entry of `data.target_key` that selects one channel of an array."""
    match = re.search(r"_(\d+)$", channel)
    return f"{array}:{match[1]}" if match and not array.endswith(channel) else array

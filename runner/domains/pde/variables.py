"""Arrays whose axes have names: n samples, t time, x y z a grid, p a mesh's points, c channels."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

ALL = slice(None)


class Variable:
    """One array of a file, with a letter for each axis and the channels that are taken from it."""

    def __init__(self, name: str, array: Any, axes: str, channels: slice = ALL) -> None:
        self.name, self.array, self.axes, self.channels = name, array, axes, channels
        self._all_channels = math.prod(n for axis, n in zip(axes, array.shape, strict=True) if axis == "c")

    @cached_property
    def channel_names(self) -> list[str]:
        """The array's name for each channel that is taken, with a number if the array has several."""
        stem, numbers = self.name.rpartition("/")[2], range(self._all_channels)
        return [f"{stem}_{number}" if len(numbers) > 1 else stem for number in numbers[self.channels]]

    def __str__(self) -> str:
        chosen = "" if self.channels == ALL else f", of which {', '.join(self.channel_names)}"
        return f"{self.name} ({', '.join(map('{}={}'.format, self.axes, self.array.shape))}{chosen})"

    def read(self, index: int, cuts: Mapping[str, slice]) -> np.ndarray:
        """Reads the slices `cuts` of sample `index`.

        The result has the axes of `cuts` in their order, and then the channels. An axis that the array lacks
        has length 1.
        """
        where: list[int | slice] = []
        for axis, size in zip(self.axes, self.array.shape, strict=True):
            if axis == "n":
                where.append(index)
            else:
                where.append(cuts.get(axis, ALL) if size > 1 else ALL)
        values = np.asarray(self.array[tuple(where)])
        left = self.axes.replace("n", "")
        order = [left.index(axis) for axis in cuts if axis in left]
        shape = [values.shape[left.index(axis)] if axis in left else 1 for axis in cuts]
        order += [place for place in range(len(left)) if place not in order]
        return values.transpose(order).reshape(*shape, self._all_channels)[..., self.channels]

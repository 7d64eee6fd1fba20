"""Arrays whose axes have names: n samples, t time, x y z a grid, p a mesh's points, c channels."""

import math
from collections.abc import Mapping
from functools import cache, cached_property
from typing import Any

import numpy as np

ALL = slice(None)
MOST_CHANNELS = 9
"""The length up to which an axis of unknown meaning may hold channels: the components of a tensor."""


class Variable:
    """One array of a file, with a letter for each axis and the channels that are taken from it.

    `renamed` gives new names to the array, or to its channels.
    """

    def __init__(
        self,
        name: str,
        array: Any,
        axes: str,
        channels: slice = ALL,
        renamed: Mapping[str, str] | None = None,
    ) -> None:
        self.name, self.array, self.axes, self.channels = name, array, axes, channels
        self._renamed = renamed or {}
        self._all_channels = math.prod(n for axis, n in zip(axes, array.shape, strict=True) if axis == "c")
        self.width = len(range(self._all_channels)[channels])
        """The number of channels that `read` gives. A complex channel counts once."""

    @cached_property
    def channel_names(self) -> list[str]:
        """The array's name for each real channel that is taken, with a number if the array has several."""
        stem, numbers = self.name.rpartition("/")[2], range(self._all_channels)
        stem = self._renamed.get(self.name) or self._renamed.get(stem, stem)
        names = [stem][self.channels]
        if len(numbers) > 1:
            names = [self._renamed.get(name := f"{stem}_{number}", name) for number in numbers[self.channels]]
        if self.array.dtype.kind == "c":
            names = [f"{name}_{part}" for name in names for part in ("re", "im")]
            return [self._renamed.get(name, name) for name in names]
        return names

    @property
    def new_names(self) -> dict[str, str]:
        """The name of each channel, by the name that it would have without `renamed`."""
        stored = Variable(self.name, self.array, self.axes, self.channels).channel_names
        return dict(zip(stored, self.channel_names, strict=True))

    def __str__(self) -> str:
        chosen = "" if self.channels == ALL else f", of which {', '.join(self.channel_names)}"
        return f"{self.name} ({', '.join(map('{}={}'.format, self.axes, self.array.shape))}{chosen})"

    def describe(self, point: str) -> str:
        """Returns the name and the shape in words. `point` is the word for a point of a mesh."""
        nouns = {"n": "sample", "t": "frame", "p": point, "c": "channel"}
        sizes = [
            counted(size, nouns[axis]) if axis in nouns else f"{size} along {axis}"
            for axis, size in zip(self.axes, self.array.shape, strict=True)
        ]
        if self.channels != ALL:
            sizes.append(f"using {' and '.join(self.channel_names)}")
        return f"{self.name} ({', '.join(sizes)})" if math.prod(self.array.shape) > 1 else self.name

    def size(self, axis: str) -> int:
        """Returns the length of an axis other than the channels, or 1 if the array lacks it."""
        return self.array.shape[self.axes.index(axis)] if axis in self.axes else 1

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
        places, order = _arrangement(self.axes, *cuts)
        shape = [1 if place is None else values.shape[place] for place in places]
        return values.transpose(order).reshape(*shape, self._all_channels)[..., self.channels]


def counted(count: int, noun: str, plural: str = "") -> str:
    """Returns a number with its noun, as in `1 frame` and `2 frames`."""
    return f"{count} {noun if count == 1 else plural or noun + 's'}"


@cache
def _arrangement(axes: str, *wanted: str) -> tuple[list[int | None], list[int]]:
    """Returns the place of each `wanted` axis among a sample's `axes`, and the order that puts them first."""
    left = axes.replace("n", "")
    places = [left.index(axis) if axis in left else None for axis in wanted]
    order = [place for place in places if place is not None]
    return places, order + [place for place in range(len(left)) if place not in order]


def as_real(values: np.ndarray) -> np.ndarray:
    """Makes each complex channel on the last axis two real ones. Both are NaN if either is."""
    if values.dtype.kind != "c":
        return values
    values = np.where(np.isnan(values), complex(np.nan, np.nan), values)
    return np.stack([values.real, values.imag], -1).reshape(*values.shape[:-1], -1)


def may_be_channels(size: int, others: tuple[int, ...]) -> bool:
    """Tells whether an axis is so short that it may hold channels, beside the `others` of one field."""
    return bool(others) and (size <= 3 or (size <= MOST_CHANNELS and 2 * size <= min(others)))

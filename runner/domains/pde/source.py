"""Samples of fields, the form that they have, and the base class of their sources."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from runner.contracts import InputError, Quantity, Source


@dataclass(frozen=True)
class Sample:
    """One input field with its solution, or a run of frames of one trajectory, in physical units."""

    x: np.ndarray
    """The input, shaped (*grid, channels), or (points, channels) on a mesh."""
    y: np.ndarray
    """The solution, shaped like `x`. It has no channel if it is unknown.

    A trajectory has its frames along a further, first axis.
    """
    origin: str
    """Where the sample comes from, for messages."""
    pos: np.ndarray | None = None
    """The positions on a mesh or a curved grid, shaped (*points, coordinates)."""
    time: float | None = None
    ticks: Mapping[str, np.ndarray] = field(default_factory=dict)
    """The coordinates along x, y, z and t, as far as the file gives them."""
    mesh_file: Path | None = None


@dataclass(frozen=True)
class Form:
    """The geometry and the channels that all samples of a source share."""

    grid: tuple[int, ...]
    """The number of points along each axis. It is empty on a mesh."""
    input_channels: int
    output_channels: int
    coordinates: int
    has_time: bool = False
    is_curved: bool = False
    input_names: Sequence[str] = field(default=("x",), compare=False)
    output_names: Sequence[str] = field(default=("y",), compare=False)
    vectors: Sequence[Sequence[str]] = field(default=(), compare=False)
    """The channels that turn with the axes, where the files say so."""

    @property
    def has_positions(self) -> bool:
        """Whether samples come with the positions of their points, as on a mesh or a curved grid."""
        return self.is_curved or not self.grid

    def __str__(self) -> str:
        size = " x ".join(map(str, self.grid))
        if not self.grid:
            domain = f"{self.coordinates}-D meshes"
        else:
            domain = f"a curved grid of {size}" if self.is_curved else f"a grid of {size}"
        text = f"{domain}, {self.input_channels} -> {self.output_channels} channels"
        return f"{text}, timed" if self.has_time else text

    def refuse_other_order(self, other: "Form", where: str) -> None:
        """Raises an `InputError` if `other`, found in `where`, has the same channels in another order."""
        for key, ours, theirs in (
            ("input", self.input_names, other.input_names),
            ("target", self.output_names, other.output_names),
        ):
            if list(ours) != list(theirs) and sorted(ours) == sorted(theirs):
                raise InputError(
                    f"{where} has the channels {theirs}, and other data {ours}. "
                    f"List the arrays in data.{key}_key."
                )

    def fits(self, other: "Form") -> bool:
        """Tells whether one model can serve both forms: they differ at most in the size of the grid."""
        return len(self.grid) == len(other.grid) and replace(self, grid=other.grid) == other


class FieldSource(Source):
    """A source whose samples are `Sample`s of one `Form`."""

    form: Form

    def sizes(self) -> np.ndarray:
        return np.broadcast_to(math.prod(self.form.grid), len(self))

    def stored_as(self) -> dict[str, list[str]]:
        """Returns the names of the arrays that give `x`, `y`, `pos` and `time`."""
        return {}

    def quantities(self, ids: Sequence[int]) -> list[Quantity]:
        samples, found = dict(zip(ids, self.read(ids), strict=True)), []

        def place(arrays_of: Mapping[int, np.ndarray], index: int, entry: int) -> str:
            point = np.unravel_index(entry, arrays_of[index].shape[:-1])
            return f"{samples[index].origin}, point {', '.join(map(str, point))}"

        for key, name in {"x": "input", "y": "solution", "pos": "position", "time": "time"}.items():
            given = {index: getattr(sample, key) for index, sample in samples.items()}
            arrays = {index: np.atleast_1d(array) for index, array in given.items() if array is not None}
            width = max((array.shape[-1] for array in arrays.values()), default=0)
            found += [
                Quantity(
                    name=f"{name} {channel}" if width > 1 else name,
                    values={index: array[..., channel] for index, array in arrays.items()},
                    stored_as=self.stored_as().get(key, ()),
                    place=partial(place, arrays),
                )
                for channel in range(width)
            ]
        return found

    def describe(self) -> str:
        return f"{len(self)} samples on {self.form}"

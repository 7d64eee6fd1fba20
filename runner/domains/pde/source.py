"""Samples of fields, the form that they have, and the base class of their sources."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from runner.contracts import Quantity, Source
from runner.domains.pde.arrays import ArrayFile
from runner.domains.pde.variables import counted

CHANNEL_NAMES = {"x": "input_names", "forcing": "forcing_names", "y": "output_names"}
"""For each array of a `Sample` that has named channels, the attribute of `Form` with those names."""


@dataclass(frozen=True)
class Form:
    """The geometry and the channels that all samples of a source share. Equal forms have equal shapes."""

    grid: tuple[int, ...]
    """The number of points along each axis. It is empty on a mesh."""
    input_channels: int
    output_channels: int
    coordinates: int
    has_time: bool = False
    is_curved: bool = False
    forcing_channels: int = 0
    """The number of inputs that vary along a trajectory. `input_channels` does not count them."""
    input_names: Sequence[str] = field(default=("x",), compare=False)
    output_names: Sequence[str] = field(default=("y",), compare=False)
    forcing_names: Sequence[str] = field(default=(), compare=False)
    axis_names: Sequence[str] = field(default=(), compare=False)
    """The names of the grid's axes, where the files have them. A minus marks a descending coordinate."""
    vectors: Sequence[Sequence[str]] = field(default=(), compare=False)
    """The channels that turn with the axes, where the files say so."""
    time_step: float | None = field(default=None, compare=False)
    """The time between two frames of a trajectory, where the files state times."""
    location: str | None = field(default=None, compare=False)
    """Whether the values of a solver's mesh lie at its `points` or in its `cells`."""
    cell_dimension: int = field(default=0, compare=False)
    """The dimension of the cells of a solver's mesh, or 0 if there are none."""
    has_areas: bool = field(default=False, compare=False)
    has_mask: bool = field(default=False, compare=False)
    """Whether an array of the files says which cells of the grid are missing."""

    @property
    def has_positions(self) -> bool:
        """Whether samples come with the positions of their points, as on a mesh or a curved grid."""
        return self.is_curved or not self.grid

    @property
    def channel_names(self) -> list[str]:
        """The names of all inputs and outputs."""
        return [*self.input_names, *self.forcing_names, *self.output_names]

    def __str__(self) -> str:
        channels = f"{self.input_channels} -> {self.output_channels} channels"
        if not self.output_channels:
            channels = f"{counted(self.input_channels, 'input channel')} and no solution"
        return self.describe(channels)

    def describe(self, *details: str) -> str:
        """Returns the geometry, then the `details`, and then what depends on time."""
        size = " x ".join(map(str, self.grid))
        if not self.grid:
            domain = f"{self.coordinates}-D meshes"
        else:
            domain = f"a curved grid of {size}" if self.is_curved else f"a grid of {size}"
        text = ", ".join([domain, *details])
        if self.forcing_channels:
            text += f", with {', '.join(self.forcing_names)} varying in time"
        if self.time_step:
            text += f", frames {self.time_step:g} apart"
        return f"{text}, with the time as an input" if self.has_time else text

    def fits(self, other: "Form") -> bool:
        """Tells whether one model can serve both forms: they differ at most in the size of the grid."""
        return len(self.grid) == len(other.grid) and replace(self, grid=other.grid) == other

    def orders_in(self, other: "Form") -> dict[str, list[int]]:
        """Returns where each channel lies in `other`, for the arrays that it has in another order."""
        orders = {}
        for key, attribute in CHANNEL_NAMES.items():
            ours, theirs = list(getattr(self, attribute)), list(getattr(other, attribute))
            if ours != theirs and sorted(ours) == sorted(theirs) and len(set(ours)) == len(ours):
                orders[key] = [theirs.index(name) for name in ours]
        return orders


@dataclass(frozen=True)
class Sample:
    """One input field with its solution, or a run of frames of one trajectory, in physical units.

    A cell that has no value holds NaN.
    """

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
    forcing: np.ndarray | None = None
    """The inputs that vary along a trajectory, shaped (frames, *points, channels)."""
    areas: np.ndarray | None = None
    """The area that each point stands for, shaped (*points, 1), if the errors are weighted by it."""
    has_gaps: bool = False
    """Whether any cell is missing."""
    form: Form | None = None
    """The form that names the channels."""
    file: ArrayFile | None = None
    frames: Sequence[int] = ()
    """The numbers that the frames have in `file`."""
    index: int | None = None
    """The sample's id in its source, if only some of its points were drawn."""

    def in_order_of(self, form: Form) -> "Sample":
        """Returns the sample with its channels in the order that they have in `form`."""
        if self.form is None or self.form is form or not (orders := form.orders_in(self.form)):
            return self
        arrays = {key: getattr(self, key)[..., order] for key, order in orders.items()}
        return replace(self, form=form, **arrays)


class FieldSource(Source):
    """A source whose samples are `Sample`s of one `Form`."""

    form: Form
    has_whole_meshes = False
    """Whether each sample has all points of a solver's mesh, so that predictions can be written onto it."""

    @property
    def whole(self) -> "FieldSource":
        """The source that has all points of these samples."""
        return self

    def sizes(self) -> np.ndarray:
        return np.broadcast_to(math.prod(self.form.grid), len(self))

    def content_of(self, sample: Any) -> Any:
        return sample.x, sample.forcing, sample.y, sample.pos, sample.time

    def move_to(self, location: Any) -> None:
        """Reads a solver's meshes at their `points` or `cells` from now on. Other data stays as it is."""

    def stored_as(self) -> dict[str, list[str]]:
        """Returns the names of the arrays that each channel is read from."""
        return {}

    def quantities(self, ids: Sequence[int]) -> list[Quantity]:
        samples, found = dict(zip(ids, self.read(ids), strict=True)), []

        def place(arrays_of: Mapping[int, np.ndarray], index: int, entry: int) -> str:
            point = np.unravel_index(entry, arrays_of[index].shape[:-1])
            return f"{samples[index].origin}, point {', '.join(map(str, point))}"

        roles = {"x": "input", "forcing": "input", "y": "solution", "pos": "position", "time": "time"}
        for key, role in roles.items():
            given = {index: getattr(sample, key) for index, sample in samples.items()}
            arrays = {index: np.atleast_1d(array) for index, array in given.items() if array is not None}
            width = max((array.shape[-1] for array in arrays.values()), default=0)
            names = getattr(self.form, CHANNEL_NAMES[key]) if key in CHANNEL_NAMES else range(width)
            found += [
                Quantity(
                    name=f"{role} {name}" if width > 1 or key == "forcing" else role,
                    values={index: array[..., channel] for index, array in arrays.items()},
                    stored_as=self.stored_as().get(str(name), ()),
                    place=partial(place, arrays),
                )
                for channel, name in zip(range(width), names, strict=False)
            ]
        return found

    def describe(self) -> str:
        return f"{counted(len(self), 'sample')} on {self.form}"

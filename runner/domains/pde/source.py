"""What all field data has in common."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from runner.contracts import Data, InputError, Quantity, Source, Task
from runner.domains.pde.options import FieldDataOptions, SteppingOptions
from runner.domains.pde.rollout import TrajectoryTask
from runner.domains.pde.task import FieldTask


@dataclass(frozen=True)
class Sample:
    x: np.ndarray
    """(*grid, channels), or (points, channels) on a mesh."""
    y: np.ndarray
    """Likewise, with no channel if it is unknown. A trajectory has its frames along a further, first axis."""
    origin: str
    """Where it comes from, for messages."""
    pos: np.ndarray | None = None
    """(*points, coordinates), on a mesh or a curved grid."""
    time: float | None = None
    ticks: Mapping[str, np.ndarray] = field(default_factory=dict)
    """The coordinates along x, y, z and t, as far as the file gives them."""
    mesh_file: Path | None = None


@dataclass(frozen=True)
class Form:
    """What the samples of a source look like."""

    grid: tuple[int, ...]
    """Empty on a mesh."""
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
        return self.is_curved or not self.grid

    def __str__(self) -> str:
        grid = f"a {'curved ' * self.is_curved}grid of {' x '.join(map(str, self.grid))}"
        domain = grid if self.grid else f"{self.coordinates}-D meshes"
        return (
            f"{domain}, {self.input_channels} -> {self.output_channels} channels{', timed' * self.has_time}"
        )

    def refuse_other_order(self, other: "Form", where: str) -> None:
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
        """Whether one model serves both."""
        return len(self.grid) == len(other.grid) and replace(self, grid=other.grid) == other


class FieldSource(Source):
    form: Form

    def sizes(self) -> np.ndarray:
        return np.broadcast_to(math.prod(self.form.grid), len(self))

    def stored_as(self) -> dict[str, list[str]]:
        """The files' names for `x`, `y`, `pos` and `time`."""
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


class FieldData(Data):
    train: FieldSource
    val: FieldSource | None = None
    test: FieldSource | None = None
    options: FieldDataOptions

    @property
    def sources(self) -> list[FieldSource]:
        return [source for source in (self.train, self.val, self.test) if source is not None]

    @property
    def form(self) -> Form:
        return self.sources[0].form

    @property
    def for_model(self) -> dict[str, Any]:
        """The options that shape the model, and so must be the same in all sources."""
        keys = ["channels_first", *SteppingOptions.declared()]
        return {key: getattr(self.options, key, None) for key in keys}

    def task(self, loss: Any, datasets: Mapping[str, Any]) -> Task:
        for name, data in datasets.items():
            if not isinstance(data, FieldData):
                raise InputError(
                    f"data.sources.{name} holds no fields, so it cannot be mixed with those that do."
                )
            for key, value in self.for_model.items():
                if data.for_model[key] != value:
                    raise InputError(
                        f"data.sources.{name}: one model serves all sources. Give them the same {key}."
                    )
            for source in data.sources:
                self.form.refuse_other_order(source.form, source.describe())
                if not source.form.fits(self.form):
                    raise InputError(f"data: one model cannot serve both {self.form} and {source.form}.")
        kind = TrajectoryTask if isinstance(self.options, SteppingOptions) else FieldTask
        return loss if isinstance(loss, Task) else kind(loss, datasets)

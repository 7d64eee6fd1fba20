"""What all field data has in common."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from runner.contracts import Data, InputError, Quantity, Source, Task
from runner.domains.pde.task import FieldTask


@dataclass(frozen=True)
class Sample:
    x: np.ndarray
    """(*grid, channels), or (points, channels) on a mesh; `y` likewise."""
    y: np.ndarray
    origin: str
    """Where it comes from, for messages."""
    pos: np.ndarray | None = None
    """(points, coordinates), on a mesh."""
    time: float | None = None


@dataclass(frozen=True)
class Form:
    """What the samples of a source look like."""

    grid: tuple[int, ...]
    """Empty on a mesh."""
    input_channels: int
    output_channels: int
    coordinates: int
    has_time: bool = False

    def __str__(self) -> str:
        domain = (
            f"a grid of {' x '.join(map(str, self.grid))}" if self.grid else f"{self.coordinates}-D meshes"
        )
        return (
            f"{domain}, {self.input_channels} -> {self.output_channels} channels{', timed' * self.has_time}"
        )

    def fits(self, other: "Form") -> bool:
        """Whether one model serves both."""
        return {**vars(self), "grid": len(self.grid)} == {**vars(other), "grid": len(other.grid)}


class FieldSource(Source):
    form: Form

    def sizes(self) -> np.ndarray:
        return np.broadcast_to(math.prod(self.form.grid), len(self))

    def stored_as(self) -> dict[str, list[str]]:
        """The files' names for `x`, `y`, `pos` and `time`."""
        return {}

    def quantities(self, ids: Sequence[int]) -> list[Quantity]:
        samples, found = dict(zip(ids, self.read(ids), strict=True)), []

        def place(index: int, entry: int) -> str:
            point = np.unravel_index(entry, samples[index].y.shape[:-1])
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
                    place=place,
                )
                for channel in range(width)
            ]
        return found

    def describe(self) -> str:
        return f"{len(self)} samples on {self.form}"


class FieldData(Data):
    train: FieldSource
    val: FieldSource
    test: FieldSource | None = None

    @property
    def sources(self) -> list[FieldSource]:
        return [source for source in (self.train, self.val, self.test) if source is not None]

    def task(self, loss: Any, datasets: Mapping[str, Any]) -> Task:
        for name, data in datasets.items():
            if not isinstance(data, FieldData):
                raise InputError(
                    f"data.sources.{name} holds no fields, so it cannot be mixed with those that do."
                )
            for source in data.sources:
                if not source.form.fits(self.train.form):
                    raise InputError(
                        f"data: one model cannot serve both {self.train.form} and {source.form}."
                    )
        return loss if isinstance(loss, Task) else FieldTask(loss, datasets)

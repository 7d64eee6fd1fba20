"""What the arrays of a source mean: which fields they stack, on which grid."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from runner.domains.weather.grid import Grid


def field_name(variable: str, level: float | None) -> str:
    return variable if level is None else f"{variable}_{level:g}"


@dataclass(frozen=True)
class Variables:
    """A stack of F two-dimensional fields: the surface variables, then each atmospheric one at each level."""

    surf: tuple[str, ...] = ()
    atmos: tuple[str, ...] = ()
    levels: tuple[float, ...] = ()
    """In hPa."""

    @cached_property
    def members(self) -> list[tuple[str, float | None]]:
        """The variable and the level of each field."""
        return [(name, None) for name in self.surf] + [
            (n, level) for n in self.atmos for level in self.levels
        ]

    @cached_property
    def fields(self) -> list[str]:
        """Names such as `2t` and `t_850`."""
        return [field_name(*member) for member in self.members]

    @cached_property
    def spans(self) -> dict[str, slice]:
        """Each variable's place in the stack."""
        sizes = [1] * len(self.surf) + [len(self.levels)] * len(self.atmos)
        ends = np.cumsum(sizes).tolist()
        return {n: slice(e - s, e) for n, s, e in zip(self.surf + self.atmos, sizes, ends, strict=True)}

    def places_in(self, other: "Variables") -> list[int]:
        return [other.fields.index(field) for field in self.fields]


@dataclass(frozen=True)
class Form:
    """One source as the model sees it. Variables have the model's names."""

    inputs: Variables
    outputs: Variables
    static: tuple[str, ...]
    grid: Grid
    lead_hours: float
    history: int

    def to_json(self) -> dict[str, Any]:
        return {
            "inputs": {group: list(names) for group, names in asdict(self.inputs).items()},
            "outputs": {group: list(names) for group, names in asdict(self.outputs).items()},
            "static": list(self.static),
            "lat": self.grid.file_lat.tolist(),
            "lon": self.grid.file_lon.tolist(),
            "stations": self.grid.is_stations,
            "lead_hours": self.lead_hours,
            "history": self.history,
        }

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        inputs, outputs = (
            Variables(**{group: tuple(names) for group, names in saved[key].items()})
            for key in ("inputs", "outputs")
        )
        grid = Grid(saved["lat"], saved["lon"], saved["stations"])
        return cls(inputs, outputs, tuple(saved["static"]), grid, saved["lead_hours"], saved["history"])

    @cached_property
    def fields(self) -> list[str]:
        """The inputs and outputs, each once."""
        return sorted({*self.inputs.fields, *self.outputs.fields})

    @cached_property
    def static_fields(self) -> list[str]:
        """Set apart, since a static `z` is not the variable of that name."""
        return [f"static_{name}" for name in self.static]

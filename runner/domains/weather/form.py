"""What the arrays of a source mean: which fields they stack, on which grid."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from runner.domains.weather.clock import HOUR, mid_month
from runner.domains.weather.grid import Grid


def field_name(variable: str, level: float | None) -> str:
    """Returns the name of a variable at one level, such as `t_850`. A surface variable keeps its name."""
    return variable if level is None else f"{variable}_{level:g}"


@dataclass(frozen=True)
class Variables:
    """A stack of F two-dimensional fields: the surface variables, then each upper-air one at each level."""

    surf: tuple[str, ...] = ()
    atmos: tuple[str, ...] = ()
    levels: tuple[float, ...] = ()
    """The pressure levels, in hPa."""

    @cached_property
    def members(self) -> list[tuple[str, float | None]]:
        """The variable and the level of each field."""
        upper_air = [(name, level) for name in self.atmos for level in self.levels]
        return [*((name, None) for name in self.surf), *upper_air]

    @cached_property
    def fields(self) -> list[str]:
        """The name of each field, such as `2t` and `t_850`."""
        return [field_name(*member) for member in self.members]

    @cached_property
    def spans(self) -> dict[str, slice]:
        """Each variable's place in the stack."""
        sizes = [1] * len(self.surf) + [len(self.levels)] * len(self.atmos)
        ends = np.cumsum(sizes).tolist()
        return {n: slice(e - s, e) for n, s, e in zip(self.surf + self.atmos, sizes, ends, strict=True)}

    def places_in(self, other: "Variables") -> list[int]:
        """Returns the index of each of these fields in the stack `other`."""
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
    lead_months: int = 0
    """If set, steps are calendar months, of which `lead_hours` is the mean length."""
    level_units: str = "hPa"
    """The units of the levels. Only pressures have `hPa`."""

    def times_around(self, latest: np.ndarray, steps: int, calendar: str) -> np.ndarray:
        """Maps the times (...) of the latest input to all times of a sample, (..., history + steps)."""
        counts = np.arange(1 - self.history, steps + 1)
        if self.lead_months:
            return mid_month(latest[..., None], calendar, counts * self.lead_months)
        return latest[..., None] + counts * round(self.lead_hours * HOUR)

    def describe_lead(self, steps: int = 1) -> str:
        """Returns the lead time of `steps` steps as text, such as `12 h` or `1 mo`."""
        return f"{steps * self.lead_months} mo" if self.lead_months else f"{steps * self.lead_hours:g} h"

    @cached_property
    def forcings(self) -> Variables:
        """The inputs that are not predicted, and so are read at each step of a roll-out."""
        surf, atmos = (
            tuple(name for name in names if name not in self.outputs.spans)
            for names in (self.inputs.surf, self.inputs.atmos)
        )
        return Variables(surf, atmos, self.inputs.levels if atmos else ())

    def to_json(self) -> dict[str, Any]:
        """Returns the form as JSON data, for a model's recipe."""
        saved = {
            "inputs": {group: list(names) for group, names in asdict(self.inputs).items()},
            "outputs": {group: list(names) for group, names in asdict(self.outputs).items()},
            "static": list(self.static),
            "lat": self.grid.file_lat.tolist(),
            "lon": self.grid.file_lon.tolist(),
            "stations": self.grid.is_stations,
            "lead_hours": self.lead_hours,
            "history": self.history,
        }
        if self.lead_months:
            saved["lead_months"] = self.lead_months
        if self.level_units != "hPa":
            saved["level_units"] = self.level_units
        return saved

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        """Restores a form from the result of `to_json`."""
        inputs, outputs = (
            Variables(**{group: tuple(names) for group, names in saved[key].items()})
            for key in ("inputs", "outputs")
        )
        grid = Grid(saved["lat"], saved["lon"], saved["stations"])
        timing = saved["lead_hours"], saved["history"], saved.get("lead_months", 0)
        return cls(inputs, outputs, tuple(saved["static"]), grid, *timing, saved.get("level_units", "hPa"))

    @cached_property
    def fields(self) -> list[str]:
        """The names of the input and output fields, sorted and each once."""
        return sorted({*self.inputs.fields, *self.outputs.fields})

    @cached_property
    def static_fields(self) -> list[str]:
        """The names of the static fields. The prefix tells a static `z` from the variable `z`."""
        return [f"static_{name}" for name in self.static]

"""Describes the arrays of a source: which fields they stack, and on which grid.

A variable, such as `t`, has one field for each of its levels, such as `t_850`. Throughout this domain, shapes
count B samples, T input states, E ensemble members, F fields, S static fields, and H rows of W cells.
"""

from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from runner.domains.weather.clock import HOUR, mid_month
from runner.domains.weather.grid import Grid

COMPONENTS = ("_sin", "_cos")
"""The suffixes of the two variables that stand for a direction."""
COMPUTED_FORCINGS = {
    "solar_zenith": ("cos_solar_zenith",),
    "day_of_year": ("sin_day_of_year", "cos_day_of_year"),
    "local_time": ("sin_local_time", "cos_local_time"),
}
"""The input fields that each entry of `data.computed_forcings` gives."""
_BEYOND_PRESSURES = 30_000
"""Added to a depth, height or model level, so that a depth of 500 m is not taken for 500 hPa."""


def field_name(variable: str, level: float | None) -> str:
    """Returns the name of a variable at one level, such as `t_850`. A surface variable keeps its name."""
    return variable if level is None else f"{variable}_{level:g}"


@dataclass(frozen=True)
class Variables:
    """A stack of F two-dimensional fields: the surface variables, then each upper-air one at each level."""

    surf: tuple[str, ...] = ()
    atmos: tuple[str, ...] = ()
    levels: tuple[float, ...] = ()
    """The levels, in rising order. Pressures are in hPa."""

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


def join_variables(variables: Variables, directions: Collection[str]) -> Variables:
    """Returns `variables` with the two components of each of these directions replaced by the direction."""
    owners = {name + end: name for name in directions for end in COMPONENTS}
    surf, atmos = (
        tuple(dict.fromkeys(owners.get(name, name) for name in names))
        for names in (variables.surf, variables.atmos)
    )
    return Variables(surf, atmos, variables.levels)


@dataclass(frozen=True)
class Form:
    """The variables, grid and time step of one source. Variables have the model's names for them."""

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
    computed: tuple[str, ...] = ()
    """The forcings that the model computes for the time of each forecast."""
    boundary_cells: int = 0
    """The width of the outer ring, whose values are given at each step."""
    directions: tuple[tuple[str, float], ...] = ()
    """Each direction with its full turn. `inputs` and `outputs` have its `COMPONENTS` in its place."""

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

    @cached_property
    def driven(self) -> Variables:
        """The fields that a boundary gives: those that are both inputs and outputs."""
        surf, atmos, levels = (
            tuple(each for each in getattr(self.inputs, group) if each in getattr(self.outputs, group))
            for group in ("surf", "atmos", "levels")
        )
        return Variables(surf, atmos, levels) if atmos and levels else Variables(surf)

    @cached_property
    def ring(self) -> np.ndarray:
        """Marks the cells of the boundary, (H, W). A grid around the globe has none in the east and west."""
        rows, columns = (np.minimum(np.arange(size), np.arange(size)[::-1]) for size in self.grid.shape)
        side_cells = 0 if self.grid.is_periodic else self.boundary_cells
        return (rows[:, None] < self.boundary_cells) | (columns < side_cells)

    @cached_property
    def with_angles(self) -> "Form":
        """The form as users see it, in which each direction is one variable."""
        inputs, outputs = (
            join_variables(each, dict(self.directions)) for each in (self.inputs, self.outputs)
        )
        return replace(self, inputs=inputs, outputs=outputs, directions=())

    def level_codes(self, variables: Variables) -> tuple[float, ...]:
        """Returns the numbers by which the model knows these levels. Only a pressure is its own number."""
        offset = 0 if self.level_units == "hPa" else _BEYOND_PRESSURES
        return tuple(level + offset for level in variables.levels)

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
        optional = {
            "lead_months": self.lead_months,
            "level_units": "" if self.level_units == "hPa" else self.level_units,
            "computed": list(self.computed),
            "boundary_cells": self.boundary_cells,
            "directions": dict(self.directions),
        }
        return saved | {key: value for key, value in optional.items() if value}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        """Restores a form from the result of `to_json`."""
        inputs, outputs = (
            Variables(**{group: tuple(names) for group, names in saved[key].items()})
            for key in ("inputs", "outputs")
        )
        grid = Grid(saved["lat"], saved["lon"], saved["stations"])
        return cls(
            *(inputs, outputs, tuple(saved["static"]), grid, saved["lead_hours"], saved["history"]),
            lead_months=saved.get("lead_months", 0),
            level_units=saved.get("level_units", "hPa"),
            computed=tuple(saved.get("computed", ())),
            boundary_cells=saved.get("boundary_cells", 0),
            directions=tuple(sorted(saved.get("directions", {}).items())),
        )

    @cached_property
    def fields(self) -> list[str]:
        """The names of the input and output fields, sorted and each once."""
        return sorted({*self.inputs.fields, *self.outputs.fields})

    @cached_property
    def static_fields(self) -> list[str]:
        """The names of the static fields. The prefix tells a static `z` from the variable `z`."""
        return [f"static_{name}" for name in self.static]

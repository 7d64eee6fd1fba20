"""Transposes and reflections of a sample on a regular grid."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from runner.base.errors import suggest
from runner.contracts import OptionError
from runner.domains.pde.options import FieldDataOptions

if TYPE_CHECKING:
    from runner.domains.pde.source import Form, Sample

_AXES = {"transpose": (0, 1), "transpose_yz": (1, 2)}


class Symmetries:
    """Each is applied with a chance of one half."""

    def __init__(self, options: FieldDataOptions, form: "Form") -> None:
        self._names, self._num_axes = options.symmetries, len(form.grid)
        channels = [list(form.input_names), list(form.output_names)]
        known = [name for side in channels for name in side]
        for name in self._names:
            axes = _axes(name)
            if form.has_positions or max(axes) >= len(form.grid) or len({form.grid[a] for a in axes}) > 1:
                raise OptionError("data.symmetries", self._names, f"{name} does not map {form} onto itself.")
        groups: Any = (
            options.vectors or [own for own in form.vectors if set(own) & set(known)] if self._names else []
        )
        for group in groups:
            is_whole = any(set(group) <= set(side) for side in channels)
            if not is_whole or len(group) not in (len(form.grid), len(form.grid) ** 2):
                problem = f"{list(group)} must be a channel for each axis, or each pair of axes."
                raise OptionError("data.vectors", options.vectors, f"{problem} {suggest(group[0], known)}")
        self._groups = [
            [[side.index(n) for n in own] for own in groups if own[0] in side] for side in channels
        ]

    def __call__(self, sample: "Sample", key: int) -> "Sample":
        x, y = sample.x, sample.y
        for bit, name in enumerate(self._names):
            if key >> bit & 1:
                x, y = (self._apply(name, *pair) for pair in zip((x, y), self._groups, strict=True))
        return sample if y is sample.y else replace(sample, x=x, y=y)

    def _apply(self, name: str, field: np.ndarray, groups: list[list[int]]) -> np.ndarray:
        turn, axes = np.eye(self._num_axes), _axes(name)
        places = tuple(axis - self._num_axes - 1 for axis in axes)
        if len(axes) == 2:
            field, turn[list(axes)] = field.swapaxes(*places).copy(), turn[list(axes[::-1])]
        else:
            field = np.roll(np.flip(field, places), int(name.startswith("mirror")), places)
            turn[axes] = -turn[axes]
        for group in groups:
            field[..., group] = (
                field[..., group] @ (turn if len(group) == len(turn) else np.kron(turn, turn)).T
            )
        return field


def _axes(name: str) -> tuple[int, ...]:
    return _AXES.get(name) or ("xyz".index(name[-1]),)

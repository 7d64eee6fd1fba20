"""Augments samples on a regular grid by transposes and reflections."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from runner.base.errors import suggest
from runner.contracts import OptionError
from runner.domains.pde.source import CHANNEL_NAMES, Form, Sample

_AXES = {"transpose": (0, 1), "transpose_yz": (1, 2)}


class Symmetries:
    """Applies each of the named symmetries to a sample, with a chance of one half.

    `vectors` lists the groups of channels that turn with the axes. If it is empty, the form's are taken.
    """

    def __init__(self, names: Sequence[str], vectors: Sequence[Sequence[str]], form: Form) -> None:
        self._names, self._num_axes = names, len(form.grid)
        channels = [list(getattr(form, attribute)) for attribute in CHANNEL_NAMES.values()]
        known = [name for side in channels for name in side]
        for name in self._names:
            axes = _axes(name)
            if form.has_positions or max(axes) >= len(form.grid) or len({form.grid[a] for a in axes}) > 1:
                raise OptionError(
                    "data.symmetries",
                    self._names,
                    f"{name} does not map the data onto itself. It needs a regular grid with that axis, and "
                    f"a transpose needs axes of equal length. The data has {form}.",
                )
        groups: Sequence[Sequence[str]] = []
        if names:
            groups = vectors or [group for group in form.vectors if set(group) & set(known)]
        for group in groups:
            is_whole = any(set(group) <= set(side) for side in channels)
            if not is_whole or len(group) not in (len(form.grid), len(form.grid) ** 2):
                problem = (
                    f"{list(group)} must name one channel for each axis (a vector), or one for each pair of "
                    "axes (a tensor)."
                )
                raise OptionError("data.vectors", vectors, f"{problem} {suggest(group[0], known)}")
        self._groups = [
            [[side.index(n) for n in group] for group in groups if group[0] in side] for side in channels
        ]

    def __call__(self, sample: Sample, seed: int) -> Sample:
        """Returns the transformed sample. Bit n of `seed` decides whether symmetry n is applied."""
        for bit, name in enumerate(self._names):
            if seed >> bit & 1:
                turned: dict[str, Any] = {
                    key: self._apply(name, field, groups)
                    for key, groups in zip(CHANNEL_NAMES, self._groups, strict=True)
                    if (field := getattr(sample, key)) is not None
                }
                sample = replace(sample, **turned)
        return sample

    def _apply(self, name: str, field: np.ndarray, groups: list[list[int]]) -> np.ndarray:
        turn, axes = np.eye(self._num_axes), _axes(name)
        places = tuple(axis - self._num_axes - 1 for axis in axes)
        if len(axes) == 2:
            field = field.swapaxes(*places).copy()
            turn[list(axes)] = turn[list(axes[::-1])]
        else:
            field = np.roll(np.flip(field, places), int(name.startswith("mirror")), places)
            turn[axes] = -turn[axes]
        for group in groups:
            # A product with the matrix would spread the NaN of a missing component to the others.
            matrix = turn if len(group) == len(turn) else np.kron(turn, turn)
            field[..., group] = field[..., np.take(group, abs(matrix).argmax(1))] * matrix.sum(1)
        return field


def _axes(name: str) -> tuple[int, ...]:
    return _AXES.get(name) or ("xyz".index(name[-1]),)

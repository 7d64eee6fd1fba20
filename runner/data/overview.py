"""The ranges, gaps and outliers of a source's quantities, in bounded memory."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from runner.base.heartbeat import beat
from runner.contracts import Quantity, Source
from runner.data.statistics import split_into_chunks

_KEPT_VALUES = 200_000
_EXTREMES = 3
_GAP = 10
"""An outlier lies this many times as far from the median as any ordinary value."""
_ORDINARY_SHARE, _FEWEST_DISTINCT = 0.7, 10


@dataclass
class QuantitySummary:
    """One quantity over many samples."""

    quantity: Quantity
    num_samples: int = 0
    num_values: int = 0
    num_missing: int = 0
    stored_as: dict[str, None] = field(default_factory=dict)
    categories: Counter[str] = field(default_factory=Counter)
    extremes: list[tuple[float, str]] = field(default_factory=list)
    """The lowest and highest values of each piece, with their places."""
    _kept: list[np.ndarray] = field(default_factory=list)

    def add(self, quantity: Quantity, num_kept: int) -> None:
        ids, parts = list(quantity.values), [np.ravel(part) for part in quantity.values.values()]
        values, ends = np.concatenate(parts), np.cumsum([len(part) for part in parts])
        self.num_samples, self.num_values = self.num_samples + len(ids), self.num_values + len(values)
        self.stored_as |= dict.fromkeys(filter(None, quantity.stored_as))
        if values.dtype.kind == "U":
            names, counts = np.unique(values, return_counts=True)
            self.categories.update(dict(zip(names.tolist(), counts.tolist(), strict=True)))
            return
        (places,) = np.isfinite(values).nonzero()
        self.num_missing += len(values) - len(places)
        present = values[places]
        if len(present) > num_kept:
            self._kept.append(np.random.default_rng(len(self._kept)).choice(present, num_kept))
        else:
            self._kept.append(present)
        if len(places) > 2 * _EXTREMES:
            order = present.argpartition([_EXTREMES, -_EXTREMES])
            places = places[[*order[:_EXTREMES], *order[-_EXTREMES:]]]
        for place, number in zip(places.tolist(), ends.searchsorted(places, "right").tolist(), strict=True):
            within = int(place - ends[number] + len(parts[number]))
            self.extremes.append((float(values[place]), quantity.place(ids[number], within)))

    @cached_property
    def values(self) -> np.ndarray:
        """All of them, or a random part."""
        return np.concatenate([np.empty(0), *self._kept])

    @cached_property
    def outliers(self) -> list[tuple[float, str]]:
        """Those beyond a wide gap, farthest first. A long tail has no gap, and a mask too few values."""
        if not self.quantity.is_screened or not len(self.values):
            return []
        median = np.median(self.values)
        distances = np.sort(np.abs(np.r_[self.values, [value for value, _ in self.extremes]] - median))
        is_edge = distances[1:] > _GAP * distances[:-1]
        is_edge &= np.cumsum(np.diff(distances, prepend=-1) > 0)[:-1] >= _FEWEST_DISTINCT
        is_edge[: int(_ORDINARY_SHARE * len(self.values))] = False
        reach = distances[is_edge.argmax()] if is_edge.any() else math.inf
        beyond = [extreme for extreme in self.extremes if abs(extreme[0] - median) > reach]
        return sorted(beyond, key=lambda extreme: -abs(extreme[0] - median))

    def describe_outlier(self, value: float, place: str) -> str:
        amount = f"{value:.6g} {self.quantity.unit}".strip()
        median = np.median(self.values)
        return f"{self.quantity.name} is {amount} at {place}, far from the rest (median {median:.4g})."


def survey(
    source: Source, ids: Sequence[int], read: Callable[[list[int]], list[Quantity]]
) -> list[QuantitySummary]:
    columns: dict[str, QuantitySummary] = {}
    pieces = list(split_into_chunks(source, ids))
    for piece in pieces:
        beat()
        for quantity in read(piece):
            if quantity.values:
                column = columns.setdefault(quantity.name, QuantitySummary(quantity))
                column.add(quantity, math.ceil(_KEPT_VALUES / len(pieces)))
    return list(columns.values())

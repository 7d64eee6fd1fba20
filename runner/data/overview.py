"""Summarises a source's inputs and labels in bounded memory: their ranges, missing values and outliers.

The `inspect` command prints these summaries, and a new run warns of the outliers.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from runner.base.heartbeat import beat
from runner.contracts import Quantity, Source
from runner.data.statistics import split_into_chunks

_MAX_KEPT_VALUES = 200_000
_NUM_EXTREMES = 3
"""How many of the lowest and of the highest values of each chunk are kept with their places."""
_GAP_FACTOR = 10
"""An outlier lies more than this many times as far from the median as any ordinary value."""
_MIN_ORDINARY_FRACTION = 0.7
_MIN_DISTINCT_VALUES = 10


@dataclass
class QuantitySummary:
    """Accumulates the statistics of one quantity, such as the forces, over many samples."""

    quantity: Quantity
    """The first chunk that was added. It supplies the name and the unit."""
    num_samples: int = 0
    num_values: int = 0
    num_missing: int = 0
    stored_as: dict[str, None] = field(default_factory=dict)
    """The quantity's names in the files, as an ordered set."""
    categories: Counter[str] = field(default_factory=Counter)
    """How often each value occurs, if the values are strings."""
    extremes: list[tuple[float, str]] = field(default_factory=list)
    """The lowest and highest values of each chunk, each with a description of where it lies."""
    _kept: list[np.ndarray] = field(default_factory=list)

    def add(self, quantity: Quantity, num_kept: int) -> None:
        """Adds the values of one chunk of samples, and keeps a random selection of at most `num_kept`."""
        ids = list(quantity.values)
        arrays = [np.ravel(array) for array in quantity.values.values()]
        values = np.concatenate(arrays)
        self.num_samples += len(ids)
        self.num_values += len(values)
        self.stored_as |= dict.fromkeys(filter(None, quantity.stored_as))
        if values.dtype.kind == "U":
            names, counts = np.unique(values, return_counts=True)
            self.categories.update(dict(zip(names.tolist(), counts.tolist(), strict=True)))
            return

        (indices,) = np.isfinite(values).nonzero()
        self.num_missing += len(values) - len(indices)
        finite = values[indices]
        if len(finite) > num_kept:
            self._kept.append(np.random.default_rng(len(self._kept)).choice(finite, num_kept))
        else:
            self._kept.append(finite)

        if len(indices) > 2 * _NUM_EXTREMES:
            order = finite.argpartition([_NUM_EXTREMES, -_NUM_EXTREMES])
            indices = indices[[*order[:_NUM_EXTREMES], *order[-_NUM_EXTREMES:]]]
        ends = np.cumsum([len(array) for array in arrays])
        for index, sample in zip(indices.tolist(), ends.searchsorted(indices, "right").tolist(), strict=True):
            index_in_sample = int(index - ends[sample] + len(arrays[sample]))
            self.extremes.append((float(values[index]), quantity.place(ids[sample], index_in_sample)))

    @cached_property
    def values(self) -> np.ndarray:
        """All finite values, or a random selection if there are many. Read it only after the last `add`."""
        return np.concatenate([np.empty(0), *self._kept])

    @cached_property
    def outliers(self) -> list[tuple[float, str]]:
        """The extremes that a wide gap separates from the ordinary values, the farthest first.

        A long tail has no such gap, so it gives no outliers. Neither does a quantity with only a few distinct
        values, such as a mask.
        """
        if not self.quantity.is_screened or not len(self.values):
            return []
        median = np.median(self.values)
        distances = np.sort(np.abs(np.r_[self.values, [value for value, _ in self.extremes]] - median))
        precedes_gap = distances[1:] > _GAP_FACTOR * distances[:-1]
        precedes_gap &= np.cumsum(np.diff(distances, prepend=-1) > 0)[:-1] >= _MIN_DISTINCT_VALUES
        precedes_gap[: int(_MIN_ORDINARY_FRACTION * len(self.values))] = False
        limit = distances[precedes_gap.argmax()] if precedes_gap.any() else math.inf
        outliers = [extreme for extreme in self.extremes if abs(extreme[0] - median) > limit]
        return sorted(outliers, key=lambda extreme: -abs(extreme[0] - median))

    def describe_outlier(self, value: float, place: str) -> str:
        """Returns a sentence about one entry of `outliers`."""
        amount = f"{value:.6g} {self.quantity.unit}".strip()
        median = np.median(self.values)
        return f"{self.quantity.name} is {amount} at {place}, far from the rest (median {median:.4g})."


def survey(
    source: Source, ids: Sequence[int], read: Callable[[list[int]], list[Quantity]]
) -> list[QuantitySummary]:
    """Returns a summary of each quantity in the samples `ids`. `read` gives the quantities of one chunk."""
    summaries: dict[str, QuantitySummary] = {}
    chunks = list(split_into_chunks(source, ids))
    for chunk in chunks:
        beat()
        for quantity in read(chunk):
            if quantity.values:
                summary = summaries.setdefault(quantity.name, QuantitySummary(quantity))
                summary.add(quantity, math.ceil(_MAX_KEPT_VALUES / len(chunks)))
    return list(summaries.values())

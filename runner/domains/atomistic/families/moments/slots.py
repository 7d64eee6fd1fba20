"""Lays each centre's pairs out in one row of a table, so that the sums over pairs are matrix products."""

from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from runner.contracts import Arrays
from runner.domains.atomistic.graph import GraphRules, PairIndex, PairRuns, Pairs, starts_of


class MomentSlots(NamedTuple):
    """Tells which pair lies in which slot. A row is as long as the batch's largest count of neighbours."""

    pairs: Tensor
    """(centres, slots): the pair in each slot, or the number of pairs in an empty one."""
    places: Tensor
    """(pairs,): the flat index of each pair's slot, or the number of slots for a pair that pads the batch."""


class MomentSlotShape(NamedTuple):
    """The `PairIndex` that expands to `MomentSlots`."""

    num_centres: int
    width: int

    def expand(self, rows: Tensor, numbers: Tensor, dtype: torch.dtype) -> MomentSlots:
        """Fills the table. `rows` has each pair's slot less its number."""
        size = self.num_centres * self.width
        places = (rows[0] + numbers).clamp_max_(size)
        table = numbers.new_full((size + 1,), len(numbers)).scatter_(0, places, numbers)
        return MomentSlots(table[:-1].view(-1, self.width), places)


class MomentRules(GraphRules):
    """Keeps all pairs of every centre, except those with the companion of an atom that has no spin."""

    merges: ClassVar = GraphRules.merges | {"most_neighbours": np.maximum, "shortest": np.minimum}
    trains_with_wall = True

    def select_pairs(self, pairs: Pairs) -> tuple[Pairs, np.ndarray, np.ndarray]:
        is_idle = np.zeros(self.num_node_types, dtype=bool)
        if self.spin_scale is not None:
            is_idle[len(self.type_map) :] = self.spin_scale == 0
        return super().select_pairs(pairs.without(~self.has_output[:, None] | is_idle))

    def index_pairs(self, runs: PairRuns) -> tuple[np.ndarray, np.ndarray, PairIndex]:
        """Appends a row with the slots, and one run for the pairs that pad the batch."""
        rank, width = runs.rows[2], max(int(runs.widths[0]), 1)
        spare = [len(rank) - 1, runs.far_image, rank[-1], len(runs.centres) * width]
        rows = np.column_stack([[*runs.rows, rank * width], spare])
        lengths = np.append(runs.counts, runs.num_spare_pairs)
        rows[3] -= starts_of(lengths)
        return lengths, rows, MomentSlotShape(len(runs.centres), width)

    def measure(self, pairs: Pairs) -> Arrays:
        most = np.bincount(pairs.centre, minlength=1).max(keepdims=True)
        shortest = pairs.shortest(self.num_node_types).clip(max=self.rcut)
        return super().measure(pairs) | {"most_neighbours": most, "shortest": shortest}

    def cache_key(self) -> dict[str, Any]:
        return super().cache_key() | {"family": "moments"}

"""The pairs of one frame, as NumPy arrays on the host."""

from typing import NamedTuple, Self

import numpy as np


class Pairs(NamedTuple):
    """Ordered pairs of nodes, sorted by centre and then by the neighbour's type."""

    types: np.ndarray
    """(nodes,)"""
    centre: np.ndarray
    neighbour: np.ndarray
    vectors: np.ndarray
    """(3, pairs) from centre to neighbour in Å, float64: exact however far the atoms lie from the cell."""
    image: np.ndarray
    """(pairs,) the neighbour's column of `shifts`."""
    shifts: np.ndarray
    """(3, images) in cells."""

    def distances(self) -> np.ndarray:
        return np.sqrt(np.einsum("ap,ap->p", self.vectors, self.vectors))

    def select(self, keep: np.ndarray) -> Self:
        """Returns the pairs that a mask or a list of indices picks."""
        kept = {name: getattr(self, name)[..., keep] for name in ("centre", "neighbour", "vectors", "image")}
        return self._replace(**kept)

    def without(self, table: np.ndarray) -> Self:
        """Returns the pairs that a (centre type, neighbour type) table of flags does not mark."""
        if not table.any():
            return self
        return self.select(~table[self.types[self.centre], self.types[self.neighbour]])


class PairRuns(NamedTuple):
    """The pairs of a whole batch, as `build_graph` hands them to `GraphRules.index_pairs`.

    The pairs of one centre in one block are consecutive, and are called a run. Nodes are in the order of the
    frames here, followed by those that only pad the batch.
    """

    rows: np.ndarray
    """(3, nodes × blocks): each run's first neighbour, first image and centre."""
    counts: np.ndarray
    """(nodes, blocks): the length of each run."""
    tallies: np.ndarray
    """(nodes, any): what `GraphRules.select_pairs` has counted besides, without the padding nodes."""
    order: np.ndarray
    """(nodes,): the nodes in the model's order."""
    centres: np.ndarray
    """(centres,): the nodes that have an output, in that order."""
    far_image: int
    """The number of an image beyond the cut-off, for pairs that must contribute nothing."""
    num_spare_pairs: int
    """How many pairs the model's `Padding` asks to have added."""
    widths: np.ndarray
    """(blocks,): room for the longest run in each block."""

"""Records the range of a model's training data, and measures how far an atom lies outside it."""

import logging
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from runner.contracts import Arrays
from runner.domains.atomistic.graph import GraphRules, Pairs

log = logging.getLogger(__name__)

DISTANCE_MARGIN = 0.05
"""A pair is flagged if it is shorter than all in the data by more than this fraction."""
COUNT_MARGIN = 0.1
"""An atom is flagged if its number of neighbours leaves the data's by this fraction, plus one neighbour."""
FADE = 0.25
"""Neighbours fade out over this last fraction of the cut-off, so that a crystal's shell causes no jump."""
NO_ATOMS = 1e6
"""The fewest neighbours of a type that the data lacks. Any real count replaces it."""

SHORTEST, FEWEST, MOST = (f"training_range.{name}" for name in ("shortest", "fewest", "most"))
RANGE_MERGES = {SHORTEST: np.minimum, FEWEST: np.minimum, MOST: np.maximum}
"""For each of a model's buffers that `measure_range` returns, how two sets of frames are joined."""


class AtomPairs(NamedTuple):
    """The atoms of a frame and all their ordered pairs. Pairs beyond the cut-off do no harm."""

    types: np.ndarray
    """(atoms,)"""
    centre: np.ndarray
    """(pairs,)"""
    neighbour: np.ndarray
    distances: np.ndarray
    """(pairs,) in Å."""

    @classmethod
    def of(cls, pairs: Pairs, num_atoms: int) -> Self:
        """Returns the pairs between the first `num_atoms` nodes, which leaves out the spins' companions."""
        if num_atoms < len(pairs.types):
            pairs = pairs.select((pairs.centre < num_atoms) & (pairs.neighbour < num_atoms))
        return cls(pairs.types[:num_atoms], pairs.centre, pairs.neighbour, pairs.distances())

    def kinds(self, num_types: int) -> np.ndarray:
        """Returns each pair's place in a flattened (types, types) table."""
        types = self.types.astype(np.intp, copy=False)
        return (types * num_types).take(self.centre) + types.take(self.neighbour)

    def counts(self, rcut: float) -> np.ndarray:
        """Returns the (atoms,) numbers of neighbours, of which those near the cut-off count in part."""
        weights = ((rcut - self.distances) * (1 / (FADE * rcut))).clip(0, 1)
        return np.bincount(self.centre, weights, len(self.types))


def measure_range(pairs: AtomPairs, rules: GraphRules) -> Arrays:
    """Returns one frame's values of the buffers in `RANGE_MERGES`."""
    size = len(rules.type_map)
    shortest, fewest, most = np.full(size * size, rules.rcut), np.full(size, NO_ATOMS), np.zeros(size)
    counts = pairs.counts(rules.rcut)
    np.minimum.at(shortest, pairs.kinds(size), pairs.distances)
    np.minimum.at(fewest, pairs.types, counts)
    np.maximum.at(most, pairs.types, counts)
    return {SHORTEST: shortest.reshape(size, size), FEWEST: fewest, MOST: most}


class TrainingRange(nn.Module):
    """Holds the shortest distances and the numbers of neighbours that the training data had."""

    shortest: Tensor
    """(types, types) in Å. A pair that the data lacks has the cut-off."""
    fewest: Tensor
    """(types,): the fewest neighbours of any atom, as `AtomPairs.counts` counts them. `most` has the most."""
    most: Tensor
    is_complete: Tensor
    """1 if the buffers cover all data that the weights have learnt from, and 0 after a foreign model."""

    def __init__(self, rules: GraphRules) -> None:
        super().__init__()
        self.type_map, self.rcut = rules.type_map, rules.rcut
        self._interacting = rules.interacting()
        self._has_reported = False
        size = len(self.type_map)
        self.register_buffer("shortest", torch.zeros(size, size, dtype=torch.float64))
        self.register_buffer("fewest", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("most", torch.full((size,), NO_ATOMS, dtype=torch.float64))
        self.register_buffer("is_complete", torch.zeros((), dtype=torch.int64))

    def extrapolation(
        self,
        types: np.ndarray,
        centre: np.ndarray,
        neighbour: np.ndarray,
        distances: np.ndarray,
        owned: np.ndarray | None = None,
    ) -> np.ndarray:
        """Returns (atoms,) numbers that are 0 inside the training data, and grow outside it.

        The number is the fraction by which a pair is too short, or by which the atom has too many or too few
        neighbours, beyond the margins. The first four arguments are those of `AtomPairs`. If only the pairs
        of some atoms are listed, `owned` has their indices, and the result has their numbers alone.

        The first call that finds an atom outside logs a warning.
        """
        pairs = AtomPairs(types, centre, neighbour, distances)
        by_cause = np.stack([self._by_distance(pairs), self._by_count(pairs)])
        atoms = np.arange(len(types)) if owned is None else owned
        found = by_cause.max(0)[atoms]
        if not self._has_reported and found.any():
            self._has_reported = True
            worst = atoms[found.argmax()]
            log.warning(
                "%d of %d atoms are outside the training data, so the model extrapolates. %s "
                "Add such frames to the data. This warning appears only once.",
                *(np.count_nonzero(found), len(found), self._describe(pairs, worst, by_cause[:, worst])),
            )
        return found

    def covers(self, pairs: Pairs, num_atoms: int) -> bool:
        """Returns whether all atoms of a frame are inside the range, given all its pairs. It logs nothing."""
        own = AtomPairs.of(pairs, num_atoms)
        return not (self._by_count(own).any() or self._by_distance(own).any())

    def _least_distances(self, pairs: AtomPairs) -> np.ndarray:
        """Returns the (pairs,) distances below which each pair is flagged."""
        table = self.shortest.cpu().numpy() * self._interacting * (1 - DISTANCE_MARGIN)
        return table.take(pairs.kinds(len(self.type_map)))

    def _by_distance(self, pairs: AtomPairs) -> np.ndarray:
        least, found = self._least_distances(pairs), np.zeros(len(pairs.types))
        short = np.flatnonzero(pairs.distances < least)
        np.maximum.at(found, pairs.centre[short], 1 - pairs.distances[short] / least[short])
        return found

    def _by_count(self, pairs: AtomPairs) -> np.ndarray:
        counts = pairs.counts(self.rcut)
        low = (self.fewest.cpu().numpy() * (1 - COUNT_MARGIN) - 1)[pairs.types]
        high = (self.most.cpu().numpy() * (1 + COUNT_MARGIN) + 1)[pairs.types]
        return np.maximum((low - counts) / low.clip(min=1), counts / high - 1).clip(min=0)

    def _describe(self, pairs: AtomPairs, atom: int, by_cause: np.ndarray) -> str:
        """Says why one atom is outside the data, given its two numbers."""
        kind = pairs.types[atom]
        name = self.type_map[kind]
        if self.fewest[kind] == NO_ATOMS:
            return f"The data has no {name} atom, though a pretrained model's data may have had some."
        if by_cause[1] > by_cause[0]:
            count, fewest, most = pairs.counts(self.rcut)[atom], self.fewest[kind], self.most[kind]
            return f"One {name} atom has {count:.1f} neighbours; the data has {fewest:.1f} to {most:.1f}."
        own = np.flatnonzero(pairs.centre == atom)
        pair = own[np.argmax(self._least_distances(pairs)[own] / pairs.distances[own].clip(min=1e-6))]
        other = pairs.types[pairs.neighbour[pair]]
        return (
            f"One {name}-{self.type_map[other]} pair is {pairs.distances[pair]:.2f} Å apart, and the data "
            f"has none below {self.shortest[kind, other]:.2f} Å."
        )

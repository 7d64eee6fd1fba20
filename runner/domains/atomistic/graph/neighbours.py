"""Finds the pairs of one frame within the cut-off, periodic images included."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from runner.base.errors import import_extra
from runner.contracts import InputError
from runner.domains.atomistic.data import Frame
from runner.domains.atomistic.graph.rules import GraphRules, Pairs

COINCIDENCE = 1e-6  # Å
DENSEST_MATTER = 5  # Atoms per Å³; diamond has 0.18.
MOST_NEIGHBOURS = 1000
CACHE_ENTRY_BYTES = 900  # What Python's own objects add.


class SelectedPairs(NamedTuple):
    """The pairs of a frame that a model takes, in its order and in the smallest integers that hold them."""

    counts: np.ndarray
    """(nodes, blocks): the number of pairs of each centre."""
    ends: np.ndarray
    """(2, pairs): the neighbour, and its column of `shifts`."""
    shifts: np.ndarray
    tallies: np.ndarray
    """(nodes, any): what `GraphRules.select_pairs` has counted besides."""
    closest: np.ndarray
    """(2, kinds): see `BatchGraph.closest`."""


class NeighbourFinder:
    """Searches neighbours, and caches them until `cache_mb` is spent.

    Frames come in random order, so nothing is ever evicted.
    """

    def __init__(self, rules: GraphRules, cache_mb: float = 0) -> None:
        self.rules = rules
        self._free_bytes = cache_mb * 1e6
        self._found: dict[Hashable, tuple[np.ndarray, ...]] = {}
        self._selected: dict[Hashable, SelectedPairs] = {}

    def nodes(self, frame: Frame) -> tuple[np.ndarray, np.ndarray]:
        """Returns the (nodes,) types and the (nodes, 3) positions. Companions follow the atoms."""
        if (scale := self.rules.spin_scale) is None:
            return frame.types, frame.coord
        types = np.concatenate([frame.types, frame.types + len(self.rules.type_map)])
        companions = frame.coord + scale[frame.types, None] * frame.arrays["spin"]
        return types, np.concatenate([frame.coord, companions])

    def pairs(self, frame: Frame) -> Pairs:
        """Returns all pairs within the cut-off."""
        types, positions = self.nodes(frame)
        if (found := self._found.get(frame.key)) is None:
            found = self._search(frame, types, positions)
            self._keep(self._found, frame, found)
        centre, neighbour, image = (indices.astype(np.int64) for indices in found[:3])
        vectors = positions.T.take(neighbour, axis=1) - positions.T.take(centre, axis=1)
        vectors += (frame.box.T @ found[3]).take(image, axis=1)
        return Pairs(types, centre, neighbour, vectors, image, found[3])

    def selected(self, frame: Frame) -> SelectedPairs:
        """Returns the pairs that the rules select, which then replace all pairs in the cache.

        The rules must be final by the first call.
        """
        if (selected := self._selected.get(frame.key)) is None:
            pairs, counts, tallies = self.rules.select_pairs(self.pairs(frame))
            ends = _compact(np.stack([pairs.neighbour, pairs.image]))
            closest = _closest(pairs, self.rules.num_node_types)
            selected = SelectedPairs(_compact(counts), ends, pairs.shifts, _compact(tallies), closest)
            if frame.key in self._found:
                self._free_bytes += _size(self._found.pop(frame.key))
            self._keep(self._selected, frame, selected)
        return selected

    def _keep(self, cache: dict[Hashable, Any], frame: Frame, entry: tuple[Any, ...]) -> None:
        if frame.key is not None and _size(entry) <= self._free_bytes:
            cache[frame.key] = entry
            self._free_bytes -= _size(entry)

    def _search(self, frame: Frame, types: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, ...]:
        """Returns the centre, neighbour, image and shifts of `Pairs`, in the smallest integers."""
        cell = cell_for_search(frame, self.rules.rcut)
        search = import_extra("vesin", "atomistic").NeighborList(
            cutoff=self.rules.rcut, full_list=True, n_threads=1
        )
        nodes, shifts, distances = search.compute(positions, cell, list(frame.periodic), "PSd")
        nodes = nodes.astype(np.int64)
        for first, second in nodes[distances < COINCIDENCE]:
            if max(first, second) < len(frame.types):
                raise InputError(
                    f"{frame.location}: atoms {first} and {second} coincide. Remove one, or the frame."
                )
        keys = nodes[:, 0] * self.rules.num_node_types + types[nodes[:, 1]]
        order = _compact(keys).argsort(kind="stable")
        reach = np.abs(shifts).max(initial=0)
        codes = _compact(np.ravel_multi_index(shifts.T + reach, (2 * reach + 1,) * 3))
        _, firsts, image = np.unique(codes, return_index=True, return_inverse=True)
        return *(_compact(indices).take(order) for indices in (*nodes.T, image)), _compact(shifts[firsts].T)


def cell_for_search(frame: Frame, rcut: float) -> np.ndarray:
    """Returns the (3, 3) cell to give vesin, or raises an `InputError` if the frame cannot be searched."""
    _refuse_crowding(frame, rcut)
    return _complete_cell(frame)


def _closest(pairs: Pairs, num_types: int) -> np.ndarray:
    """Returns the kinds of pair that occur, and the shortest distance of each, as (2, kinds)."""
    table = pairs.shortest(num_types).ravel()
    kinds = np.flatnonzero(table < np.inf)
    return np.stack([kinds, table[kinds]])


def _refuse_crowding(frame: Frame, rcut: float) -> None:
    """Refuses a frame so dense that the search would run out of memory."""
    count, ball = len(frame.types), 4 / 3 * np.pi * rcut**3
    volume = (
        abs(np.linalg.det(frame.box)) if all(frame.periodic) else (np.ptp(frame.coord, axis=0) + 1).prod()
    )
    neighbours = min(count / volume * ball, np.inf if any(frame.periodic) else count)
    if count / volume > DENSEST_MATTER and neighbours > MOST_NEIGHBOURS:
        raise InputError(
            f"{frame.location}: at {count / volume:.3g} atoms per Å³, each has {neighbours:.0f} neighbours. "
            "If the coordinates are in nm, convert them to Å."
        )


def _complete_cell(frame: Frame) -> np.ndarray:
    """Returns the cell with unit normals along the open axes, whose own vectors may be anything."""
    periodic = np.array(frame.periodic)
    box = frame.box * periodic[:, None]
    if not periodic.all():
        box[~periodic] = np.linalg.svd(box)[2][periodic.sum() :] if periodic.any() else np.eye(3)
    return box


def _compact(integers: np.ndarray) -> np.ndarray:
    """Returns the integers in the smallest signed type that holds them."""
    return integers.astype(np.min_scalar_type(-1 - np.abs(integers).max(initial=0)))


def _size(entry: tuple[Any, ...]) -> int:
    """Returns the bytes that an entry of the cache takes."""
    return sum(getattr(part, "nbytes", 0) for part in entry) + CACHE_ENTRY_BYTES

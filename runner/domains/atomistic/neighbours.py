"""The pairs of one frame within the cut-off, periodic images included."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from runner.base.errors import import_extra
from runner.contracts import InputError
from runner.domains.atomistic.data.frames import Frame
from runner.domains.atomistic.type_rules import TypeRules

COINCIDENCE = 1e-6  # Å
CACHE_ENTRY_BYTES = 700  # Python's own share


class Pairs(NamedTuple):
    """Ordered pairs of nodes, sorted by centre and then by the neighbour's type."""

    types: np.ndarray
    """(nodes,)"""
    centre: np.ndarray
    neighbour: np.ndarray
    vectors: np.ndarray
    """(3, pairs) from centre to neighbour in Å, float64: exact however far the atoms lie from the cell."""

    def distances(self) -> np.ndarray:
        return np.sqrt(np.einsum("ap,ap->p", self.vectors, self.vectors))


class NeighbourFinder:
    """Keeps the lists it finds until `cache_mb` is spent. Frames come in random order, so none is evicted."""

    def __init__(self, rules: TypeRules, cache_mb: float = 0) -> None:
        self.rules = rules
        self._free_bytes = cache_mb * 1e6
        self._cache: dict[Hashable, tuple[np.ndarray, np.ndarray]] = {}

    def pairs(self, frame: Frame) -> Pairs:
        types, positions = frame.types, frame.coord
        if self.rules.spin_scale is not None:
            types = np.concatenate([types, types + len(self.rules.type_map)])
            positions = np.concatenate([positions, positions + companion_offsets(frame, self.rules)])
        found = self._cache.get(frame.key)
        if found is None:
            found = self._search(frame, types, positions)
            size = sum(part.nbytes for part in found) + CACHE_ENTRY_BYTES
            if frame.key is not None and size <= self._free_bytes:
                self._cache[frame.key] = found
                self._free_bytes -= size
        centre, neighbour = found[0].astype(np.int64)
        vectors = positions.T.take(neighbour, axis=1) - positions.T.take(centre, axis=1)
        if any(frame.periodic):
            vectors += frame.box.T @ found[1].astype(np.float64)
        return Pairs(types, centre, neighbour, vectors)

    def _search(
        self, frame: Frame, types: np.ndarray, positions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """(2, pairs) node indices and (3, pairs) cell shifts, in the smallest integers that hold them."""
        search = import_extra("vesin", "atomistic").NeighborList(
            cutoff=self.rules.rcut, full_list=True, n_threads=1
        )
        nodes, shifts, distances = search.compute(
            positions, _complete_cell(frame), list(frame.periodic), "PSd"
        )
        nodes = nodes.astype(np.int64)
        for first, second in nodes[distances < COINCIDENCE]:
            if max(first, second) < len(frame.types):
                raise InputError(
                    f"{frame.origin}: atoms {first} and {second} coincide. Remove one, or the frame."
                )
        keys = nodes[:, 0] * self.rules.num_node_types + types[nodes[:, 1]]
        order = _compact(keys).argsort(kind="stable")
        return _compact(nodes).T.take(order, axis=1), _compact(shifts).T.take(order, axis=1)


def companion_offsets(frame: Frame, rules: TypeRules) -> np.ndarray:
    """(atoms, 3) from each atom to its companion, in Å."""
    assert rules.spin_scale is not None
    return rules.spin_scale[frame.types, None] * frame.arrays["spin"]


def _complete_cell(frame: Frame) -> np.ndarray:
    """The cell with unit normals along the open axes, whose own vectors may be anything."""
    periodic = np.array(frame.periodic)
    box = frame.box * periodic[:, None]
    if not periodic.all():
        box[~periodic] = np.linalg.svd(box)[2][periodic.sum() :] if periodic.any() else np.eye(3)
    return box


def _compact(integers: np.ndarray) -> np.ndarray:
    return integers.astype(np.min_scalar_type(-1 - np.abs(integers).max(initial=0)))

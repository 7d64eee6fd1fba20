"""Evaluates a potential on another program's list of pairs, which knows only some atoms of the system.

That program *owns* some atoms and lists, for each, all others within `hops` cut-offs. Those may be copies of
atoms that it does not own. It wants the energy of each owned atom, and the derivative of their sum by each
listed vector.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from runner.domains.atomistic.data import Frame
from runner.domains.atomistic.fused import fuse
from runner.domains.atomistic.graph import NeighbourFinder, Pairs, build_graph

PAIRS_AT_ONCE = {"cpu": 12_000, "accelerator": 2_000_000}
"""The most pairs in one call of the model. On a CPU, the activations of this many fit in the cache."""


class PairList(NamedTuple):
    """Some atoms and their pairs, as another program lists them."""

    types: np.ndarray
    """(atoms,)"""
    owned: np.ndarray
    """The indices of the atoms whose energies are wanted."""
    centre: np.ndarray
    """(pairs,)"""
    neighbour: np.ndarray
    vectors: np.ndarray
    """(pairs, 3) from centre to neighbour, in Å."""


Result = tuple[np.ndarray, np.ndarray]
"""The float64 (owned,) energies, and the (pairs, 3) derivatives of their sum by the vectors."""


class _Given(NeighbourFinder):
    """Hands `build_graph` the given pairs, in place of a search."""

    def __init__(self, rules: Any, pairs: Pairs) -> None:
        super().__init__(rules)
        self._pairs = pairs

    def pairs(self, frame: Frame) -> Pairs:
        return self._pairs


class OnPairList:
    """Evaluates `model`, whose energies reach `hops` cut-offs, with fixed `inputs` such as `fparam`."""

    def __init__(self, model: Any, hops: int, inputs: Mapping[str, Any], exact: bool = False) -> None:
        """Prepares the model. Unless `exact` is set, it goes through tables where it can."""
        self._fused = None if exact else fuse(model)
        self.model, self.hops = model.requires_grad_(False), hops
        self.inputs = {name: np.array([values], dtype=np.float64) for name, values in inputs.items()}
        self._bias = model.folded_bias()[:, 0].cpu().numpy()
        self._gathers_at_centre = model.family.reach(model).gathers_at_centre

    def __call__(self, *arrays: np.ndarray) -> Result:
        """Evaluates the arrays of a `PairList`, whose pairs come in the order of `owned`."""
        *indices, vectors = arrays
        listed = PairList._make([*(each.astype(np.int64) for each in indices), vectors])
        types = listed.types[listed.owned]
        self.model.refuse_unseen_types(np.unique(types).tolist())
        distances = np.sqrt(sum(np.square(vectors).T))
        if (known := self.model.training_range) is not None:  # It warns when an atom first leaves the range.
            known.extrapolation(listed.types, listed.centre, listed.neighbour, distances, listed.owned)
        if self._fused and (result := self._fused(*listed, distances, self.inputs)):
            return result
        method = self._in_chunks if self.hops == 1 and self._gathers_at_centre else self._with_surroundings
        energies, gradients = method(listed)
        return energies + self._bias[types] * self.model.rules.has_output[types], gradients

    def _in_chunks(self, given: PairList) -> Result:
        """Evaluates a few atoms at a time.

        Only a neighbour's type matters, so one node stands for each type.
        """
        types, owned, centre, neighbour, vectors = given
        place = np.zeros(len(types), dtype=np.int64)
        place[owned] = np.arange(len(owned))
        rows = place[centre]
        present, kinds = np.unique(types, return_inverse=True)
        most = PAIRS_AT_ONCE["cpu" if self.model.unit.is_cpu else "accelerator"]
        size = max(most * len(owned) // max(len(centre), 1), 1)
        energies, gradients = np.zeros(len(owned)), np.zeros(vectors.shape)
        for start in range(0, len(owned), size):
            chunk = slice(start, start + size)
            atoms = owned[chunk]
            pairs = slice(*np.searchsorted(rows, [start, start + size]))
            nodes = np.concatenate([types[atoms], present])
            ends = len(atoms) + kinds[neighbour[pairs]]
            energies[chunk], gradients[pairs] = self.evaluate(
                PairList(nodes, np.arange(len(atoms)), rows[pairs] - start, ends, vectors[pairs])
            )
        return energies, gradients

    def _with_surroundings(self, given: PairList) -> Result:
        """Rebuilds the pairs among the copies too, and passes their derivatives on to listed pairs."""
        types, owned, centre, neighbour, vectors = given
        count = len(types)
        listed = csr_array((np.arange(1, len(centre) + 1), (centre, neighbour)), shape=(count, count))
        positions = _positions(listed, centre, neighbour, vectors, 2 * self.model.rules.rcut)
        first, second = KDTree(positions).query_pairs(self.model.rules.rcut, output_type="ndarray").T
        first, second = np.concatenate([first, second]), np.concatenate([second, first])
        anchor = _anchors(count, owned, first, second, self.hops - 1)
        # Whichever end has an anchor, that owned atom lists both.
        anchors = anchor[first]
        if not self._gathers_at_centre:
            anchors = np.where(anchors < 0, anchor[second], anchors)
        first, second, anchors = (each[anchors >= 0] for each in (first, second, anchors))
        nodes = np.unique(np.concatenate([owned, first, second]))
        counted, starts, ends = (np.searchsorted(nodes, each) for each in (owned, first, second))
        edges = (positions[second] - positions[first])[:, :3]
        energies, by_edge = self.evaluate(PairList(types[nodes], counted, starts, ends, edges))
        gradients = np.zeros((len(centre) + 1, 3))  # Row 0 takes an anchor's pair with itself.
        if len(first):
            np.add.at(gradients, listed[anchors, second], by_edge)
            np.add.at(gradients, listed[anchors, first], -by_edge)
        return energies, gradients[1:]

    def evaluate(self, given: PairList) -> Result:
        """Runs the model on exactly these pairs. The energies come without their bias."""
        types, counted, centre, neighbour, vectors = given
        model, rules = self.model, self.model.rules
        keys = centre * rules.num_node_types + types[neighbour]
        order = keys.astype(np.min_scalar_type(keys.max(initial=0))).argsort(kind="stable")
        # All nodes lie at the origin, and each pair has an image of its own, which is its vector.
        pairs = Pairs(types, centre[order], neighbour[order], vectors[order].T, order, vectors.T)
        coord, box = np.zeros((len(types), 3)), np.eye(3)
        frame = Frame(
            location="", types=types, coord=coord, box=box, periodic=(False,) * 3, arrays=self.inputs
        )
        compact = build_graph([frame], _Given(rules, pairs))
        graph = compact.expand(model.unit)
        with torch.enable_grad():
            moved = graph.vectors.requires_grad_()
            fitted = model.outputs(graph, moved, ("force",))[0][:, 0]
            padded = torch.nn.functional.pad(fitted, (0, len(graph.node_type) - len(fitted)))
            energies = padded[graph.atom_node[torch.from_numpy(counted).to(moved.device)]]
            total = energies.sum() + 0 * moved.sum()
            (gradient,) = torch.autograd.grad(total, moved)
        kept = compact.ends[1, : compact.num_real_pairs].numpy()
        gradients = np.zeros(vectors.shape)
        gradients[kept] = gradient[:, : len(kept)].T.cpu().numpy()
        return energies.detach().double().cpu().numpy(), gradients


def _positions(
    listed: Any, centre: np.ndarray, neighbour: np.ndarray, vectors: np.ndarray, gap: float
) -> np.ndarray:
    """Rebuilds (atoms, 4) positions.

    The last axis keeps groups apart that share no pair, and so no origin.
    """
    groups = connected_components(listed, directed=False)[1]
    positions, is_known = np.zeros((len(groups), 3)), np.zeros(len(groups), dtype=bool)
    is_known[np.unique(groups, return_index=True)[1]] = True
    while not is_known.all():
        for known, other, sign in ((centre, neighbour, 1), (neighbour, centre, -1)):
            (new,) = (is_known[known] & ~is_known[other]).nonzero()
            positions[other[new]], is_known[other[new]] = positions[known[new]] + sign * vectors[new], True
    return np.column_stack([positions, gap * groups])


def _anchors(count: int, owned: np.ndarray, first: np.ndarray, second: np.ndarray, hops: int) -> np.ndarray:
    """Returns, for each atom, an owned one that is at most `hops` pairs away, or else −1."""
    anchor = np.full(count, -1)
    anchor[owned] = owned
    for _ in range(hops):
        (new,) = ((anchor[first] >= 0) & (anchor[second] < 0)).nonzero()
        anchor[second[new]] = anchor[first[new]]
    return anchor

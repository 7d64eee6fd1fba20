"""Computes a potential's energies and gradients through tables, a few hundred atoms at a time.

For each chunk of atoms, one loop sums the moments, the form turns them into energies and their gradient by
the moments, and a second loop turns that into the gradient by each pair's vector.
"""

import copy
import math
import threading
import warnings
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from runner.base.errors import import_extra
from runner.contracts import Arrays
from runner.domains.atomistic.data import Frame
from runner.domains.atomistic.fused.loops import Neighbours, add_wall, pull_back, sum_forces, sum_moments
from runner.domains.atomistic.fused.simd import LANES
from runner.domains.atomistic.fused.tables import RadialTables, WallTerms, expand_harmonics
from runner.domains.atomistic.fused.threads import for_each
from runner.domains.atomistic.graph.neighbours import cell_for_search
from runner.domains.atomistic.model.moment_form import Centres

CHUNK_COST, ATOM_COST = 24_000, 20
"""The most work in a chunk, and an atom's own work, both counted in pairs. A chunk takes about 10 ms."""


@lru_cache(maxsize=4)
def _search(rcut: float, threads: int, caller: int) -> Any:
    """Returns vesin's search for one calling thread. Reusing its memory halves the time that it takes."""
    vesin = import_extra("vesin", "atomistic")
    return vesin.NeighborList(cutoff=rcut, full_list=True, sorted=True, n_threads=threads)


class FusedPotential:
    """Evaluates a float32 model through its family's `MomentForm`, with the weights that it has now.

    Its methods return None for atoms that the tables cannot serve. The caller then runs the model itself.
    """

    def __init__(self, model: Any) -> None:
        self.model, self._form = model, model.family.moment_form(model)
        # In float32, the rounding of the functions would drown the error of their splines.
        precise = copy.deepcopy(model, {id(model.compiled): None}).double()
        precise_form = model.family.moment_form(precise)
        self._tables = RadialTables(precise_form, len(model.type_map), model.rules.rcut)
        self._monomials = expand_harmonics(precise_form, self._tables.num_groups)
        self._wall = precise.wall and WallTerms.of(precise.wall)
        # Freeing a large block makes glibc keep the chunks' memory, and not fault it in again at each step.
        np.empty(30 << 20, np.uint8)
        self._bias = model.folded_bias()[:, 0].numpy() * model.rules.has_output

    def predict(self, frame: Frame, atom_virial: bool) -> Arrays | None:
        """Returns what `AtomicModel.predict` does."""
        model, count = self.model, len(frame.types)
        model.refuse_unseen_types(np.unique(frame.types).tolist())
        search = _search(model.rules.rcut, torch.get_num_threads(), threading.get_ident())
        cell = cell_for_search(frame, model.rules.rcut)
        found = search.compute(frame.coord, cell, list(frame.periodic), "ijDd", copy=False)
        centre, neighbour, vectors, distances = map(np.ascontiguousarray, found)
        result = self(frame.types, np.arange(count), centre, neighbour, vectors, distances, frame.arrays)
        if result is None:
            return None
        energies, gradients = result
        outputs = {"energy": energies.sum(keepdims=True), "atom_ener": energies[:, None]}
        outputs["force"], outputs["virial"] = sum_forces(centre, neighbour, vectors, gradients, count)
        if atom_virial:  # The two ends of a pair share its virial equally.
            halves = (gradients.T[:, None] * vectors.T).reshape(9, -1) / -2
            sums = [np.bincount(centre, each, count) + np.bincount(neighbour, each, count) for each in halves]
            outputs["atom_virial"] = np.stack(sums, 1)
        if (known := model.training_range) is not None:
            outputs["extrapolation"] = known.extrapolation(frame.types, centre, neighbour, distances)[:, None]
        return outputs

    def __call__(
        self,
        types: np.ndarray,
        owned: np.ndarray,
        centre: np.ndarray,
        neighbour: np.ndarray,
        vectors: np.ndarray,
        distances: np.ndarray,
        inputs: Arrays,
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Returns the (owned,) energies in eV, and the (pairs, 3) gradient of their sum by the `vectors`.

        The indices are int64, and the pairs come in the order of `owned`. Each of the `inputs`, such as
        `fparam`, has one row, or one for each owned atom.
        """
        place = np.zeros(len(types), dtype=np.int64)
        place[owned] = np.arange(len(owned))
        rows = place.take(centre)
        starts = np.searchsorted(rows, np.arange(len(owned) + 1))
        vectors = np.ascontiguousarray(vectors, dtype=np.float64)
        given = Neighbours(types.take(owned), starts, types.take(neighbour), vectors, distances)
        if not self._serves(given, rows):
            return None
        energies, gradients = self._bias[given.centre_type], np.zeros(vectors.shape)
        for_each(partial(self._add_network, given, inputs, energies, gradients), self._chunks(given))
        if self._wall is not None:
            add_wall(given, self._wall, energies, gradients)
        return energies, gradients

    def _serves(self, given: Neighbours, rows: np.ndarray) -> bool:
        """Returns whether the form and its tables hold for these pairs, and fits any missing table."""
        if not given.distances.min(initial=math.inf) >= self._tables.splines.start**2:  # NaN fails too.
            return False
        size = len(self._bias)
        if (most := self._form.most_neighbours) is not None:
            counts = np.bincount(rows * size + given.neighbour_type, minlength=len(given.centre_type) * size)
            if (counts.reshape(-1, size) > most).any():
                return False
        present = (np.bincount(each).nonzero()[0] for each in (given.centre_type, given.neighbour_type))
        if not (is_accurate := self._tables.cover(*present)):
            warnings.warn(
                "No table follows this model's radial functions closely enough. That happens with an "
                "activation that has a kink, such as relu, or with a very narrow switching function. The "
                "model is evaluated exactly, which is slower.",
                stacklevel=2,
            )
        return is_accurate

    def _chunks(self, given: Neighbours) -> list[np.ndarray]:
        """Splits the centres that have an output, sorted by type. The threads have no say in the sizes."""
        order = given.centre_type.argsort(kind="stable")
        order = order[self.model.rules.has_output[given.centre_type[order]]]
        cost = len(given.distances) + ATOM_COST * len(order)
        count = 1 << (cost // CHUNK_COST).bit_length()  # A power of two keeps 2, 4 or 8 threads equally busy.
        size = LANES * math.ceil(max(len(order), 1) / (count * LANES))
        return [order[start : start + size] for start in range(0, len(order), size)]

    def _add_network(
        self,
        given: Neighbours,
        inputs: Arrays,
        energies: np.ndarray,
        gradients: np.ndarray,
        chunk: np.ndarray,
    ) -> None:
        """Adds the network's share to the `energies` of some centres, and writes their pairs' `gradients`."""
        splines, monomials, types = self._tables.splines, self._monomials, given.centre_type[chunk]
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            moments = torch.from_numpy(sum_moments(given, chunk, splines, monomials))
            rows = {name: values[chunk % len(values)] for name, values in inputs.items()}
            centres = Centres(
                torch.from_numpy(types),
                tuple(np.bincount(types, minlength=len(self._bias)).tolist()),
                {name: torch.from_numpy(values).float() for name, values in rows.items()},
            )
            used = moments[..., : self._tables.num_channels]
            fitted, by_moments = self._form.differentiate(used, centres)
            if used.shape != moments.shape:
                by_moments = functional.pad(by_moments, (0, splines.channels - used.shape[2]))
        energies[chunk] += fitted.numpy()[:, 0]
        pull_back(given, chunk, splines, monomials, by_moments.flatten(1).contiguous().numpy(), gradients)

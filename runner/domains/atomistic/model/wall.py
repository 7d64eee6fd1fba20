"""A repulsive wall: the ZBL pair energy, switched on where the training data ends.

A family may instead train with a wall that starts just outside a bond. The network then learns the
difference from ZBL, which is a far better guess at distances that the data has rarely or never.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.base.errors import import_extra
from runner.contracts import OptionError
from runner.domains.atomistic.graph import BatchGraph, GraphRules
from runner.domains.atomistic.model.layers import HostCopy, lengths, switch

COULOMB = 14.399645478  # eV Å
ZBL_LENGTH = 0.46850  # Å
ZBL_SCREENING = ((0.18175, 3.19980), (0.50986, 0.94229), (0.28022, 0.40290), (0.02817, 0.20162))

FULL_STRENGTH = 0.7
"""The wall is the whole ZBL energy below this fraction of its radius."""
CAP = 0.8
"""A radius is at most this fraction of the sum of covalent radii, so that a pair can still form a bond."""
CAP_OF_UNKNOWN_DATA = 0.6
"""The same, if a model has learnt from unknown data. Even the bond of Cr₂, at 0.604, lies above it."""
TRAINED_RADIUS, TRAINED_FULL_STRENGTH = 1.1, 0.3
"""A wall that is trained with starts at this multiple of the sum of covalent radii, and rises more slowly."""
CLEARANCE = 1e-4
"""The gap in Å between a radius and the shortest training distance. It exceeds float32's rounding."""


def zbl_energies(distances: Tensor, one: Tensor, other: Tensor) -> Tensor:
    """Returns the repulsion of Ziegler, Biersack and Littmark in eV, given distances in Å and two charges."""
    reduced = distances * (one**0.23 + other**0.23) / ZBL_LENGTH
    screening = sum(share * torch.exp(-decay * reduced) for share, decay in ZBL_SCREENING)
    return COULOMB * one * other / distances * screening


def atomic_numbers(names: Sequence[str]) -> list[int]:
    """Returns the atomic number of each type, or 0 where its name is no element."""
    numbers = import_extra("ase.data", "atomistic").atomic_numbers
    return [numbers.get(name, 0) for name in names]


def obstacle_to_zbl(rules: GraphRules) -> str | None:
    """Returns why a model cannot have the ZBL repulsion, or None if it can."""
    if (head := rules.options.fitting.type) not in (None, "ener"):
        return f"the {head} head has no energy to add it to"
    if 0 in (numbers := atomic_numbers(rules.type_map)):
        return f"'{rules.type_map[numbers.index(0)]}' is no element"
    return None


def nuclear_charges(rules: GraphRules) -> Tensor:
    """Returns the (types,) charges for `zbl_energies`, or raises an `OptionError` if it cannot apply."""
    if obstacle := obstacle_to_zbl(rules):
        raise OptionError("model.short_range.zbl", True, f"{obstacle}. Give false.")
    return torch.tensor([float(number) for number in atomic_numbers(rules.type_map)])


def _bond_lengths(rules: GraphRules) -> np.ndarray:
    """Returns the (types, types) sums of covalent radii, in Å."""
    covalent = import_extra("ase.data", "atomistic").covalent_radii[atomic_numbers(rules.type_map)]
    return np.add.outer(covalent, covalent)


def radii_below_data(rules: GraphRules, shortest: np.ndarray, knows_all_data: bool) -> np.ndarray:
    """Returns (types, types) distances in Å below the data, given each pair's `shortest` distance in it."""
    cap = (CAP if knows_all_data else CAP_OF_UNKNOWN_DATA) * _bond_lengths(rules)
    return np.minimum(shortest - CLEARANCE, cap).clip(0, rules.rcut) * rules.interacting()


def wall_radii(rules: GraphRules, shortest: np.ndarray, knows_all_data: bool) -> np.ndarray:
    """Returns the (types, types) radii of a model's wall in Å. The arguments are as in `radii_below_data`."""
    if rules.trains_with_wall:
        return (TRAINED_RADIUS * _bond_lengths(rules)).clip(0, rules.rcut) * rules.interacting()
    return radii_below_data(rules, shortest, knows_all_data)


class Wall(nn.Module):
    """Gives each pair of atoms the energy U_ZBL(r) · s(r), where s falls smoothly from 1 to 0 at r₀."""

    radii: Tensor
    """(types, types): each pair's r₀ in Å, or 0 for a pair without a wall."""
    charges: Tensor

    def __init__(self, rules: GraphRules) -> None:
        super().__init__()
        self.num_types = len(rules.type_map)
        self.full_strength = TRAINED_FULL_STRENGTH if rules.trains_with_wall else FULL_STRENGTH
        self.num_companion_types = rules.num_node_types - self.num_types
        self.register_buffer("charges", nuclear_charges(rules), persistent=False)
        self.register_buffer("radii", torch.zeros(self.num_types, self.num_types))
        self._on_host = HostCopy(np.array)

    def pair_energies(self, distances: Tensor, first: Tensor, second: Tensor) -> Tensor:
        """Returns the (pairs,) energies in eV, given the distances in Å and the types of both ends."""
        table = functional.pad(self.radii, (0, self.num_companion_types) * 2)  # A companion has no wall.
        radii = table.flatten().index_select(0, first * len(table) + second).to(distances.dtype)
        is_inside = distances < radii
        # Harmless values in place of the other pairs keep all derivatives finite.
        distances, radii = distances.where(is_inside, 1.0), radii.where(is_inside, 1.0)
        one, other = (self.charges[types % self.num_types].to(distances.dtype) for types in (first, second))
        return zbl_energies(distances, one, other) * switch(distances / radii, self.full_strength, 1.0)

    def atom_energies(self, types: Tensor, centre: Tensor, neighbour: Tensor, vectors: Tensor) -> Tensor:
        """Returns the (nodes,) energies in eV. Each of the (3, pairs) vectors gives half to its centre."""
        first, second = types.index_select(0, centre), types.index_select(0, neighbour)
        halves = self.pair_energies(lengths(vectors), first, second) / 2
        return halves.new_zeros(types.shape).index_add(0, centre, halves)

    def forward(self, fitted: Tensor, graph: BatchGraph, vectors: Tensor) -> Tensor:
        """Returns the network's (centres, 1) energies `fitted`, plus those of the wall."""
        if graph.closest is not None and not self._is_touched(graph.closest):
            return fitted
        energies = self.atom_energies(graph.node_type, graph.centre, graph.neighbour, vectors)
        return fitted + energies[: len(fitted), None]

    def _is_touched(self, closest: np.ndarray) -> bool:
        """Returns whether any pair is inside the wall. Few batches have one, and the host can tell."""
        radii = np.pad(self._on_host.of(self.radii), (0, self.num_companion_types))
        return bool((closest[1] < radii.take(closest[0].astype(np.intp))).any())

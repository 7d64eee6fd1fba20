"""DeePMD-kit's blend: a pair energy that takes over from the network where atoms come close."""

import warnings
from abc import ABC, abstractmethod
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from runner.contracts import InputError, OptionError
from runner.domains.atomistic.families.deepmd.slots import SlotRules
from runner.domains.atomistic.graph import BatchGraph
from runner.domains.atomistic.model import lengths, switch
from runner.domains.atomistic.model.wall import nuclear_charges, zbl_energies


class ShortRange(nn.Module, ABC):
    """Blends the network's atomic energies with a pair energy, which a subclass defines."""

    def __init__(self, rules: SlotRules) -> None:
        super().__init__()
        self.options, self.rcut = rules.options.short_range, rules.rcut

    @abstractmethod
    def pair_energies(self, distances: Tensor, first: Tensor, second: Tensor) -> Tensor:
        """Returns the (pairs,) energies in eV, given the distances and the types of both ends."""

    def check_distance(self, distance: float) -> None:
        """Raises an `InputError` if the pair energy is not defined at this distance, in Å."""
        if distance < (least := self.options.least_distance):
            raise InputError(
                f"Two atoms are {distance:.3g} Å apart, but the short-range table starts at {least:.3g} Å. "
                "Extend model.short_range.table to shorter distances."
            )

    def forward(self, fitted: Tensor, graph: BatchGraph, vectors: Tensor) -> Tensor:
        """Returns (1 − κ) · fitted + κ · ½ Σ U(r) for each centre, as (centres, 1).

        κ is a switch in the soft minimum of the centre's distances.
        """
        options, real = self.options, slice(graph.num_real_pairs)
        centre, distances = graph.centre[real], lengths(vectors[:, real])
        zeros = distances.new_zeros(len(fitted))
        energies = self.pair_energies(
            distances, graph.node_type[centre], graph.node_type[graph.neighbour[real]]
        )
        # Counting from the nearest neighbour keeps the exponentials of distant atoms from vanishing.
        nearest = (zeros + torch.inf).scatter_reduce(0, centre, distances.detach(), "amin")
        weights = torch.exp((nearest[centre] - distances) / options.smin_alpha)
        total = zeros.index_add(0, centre, weights) + nearest.isinf()
        soft_minimum = zeros.index_add(0, centre, weights * distances) / total
        share = (switch(soft_minimum, *options.switch_range) * nearest.isfinite())[:, None]
        return (1 - share) * fitted + share * zeros.index_add(0, centre, energies / 2)[:, None]


class Zbl(ShortRange):
    """The universal repulsion of Ziegler, Biersack and Littmark, faded out over the cut-off's last fifth."""

    charges: Tensor

    def __init__(self, rules: SlotRules) -> None:
        super().__init__(rules)
        self.register_buffer("charges", nuclear_charges(rules))

    def pair_energies(self, distances: Tensor, first: Tensor, second: Tensor) -> Tensor:
        energies = zbl_energies(distances, self.charges[first], self.charges[second])
        return energies * switch(distances, 0.8 * self.rcut, self.rcut)


class PairTable(ShortRange):
    """A cubic spline with flat ends through tabulated energies, and 0 beyond them."""

    coefficients: Tensor
    """(types, types, intervals, 4) in powers of the position within an interval, highest first."""

    def __init__(self, rules: SlotRules) -> None:
        super().__init__(rules)
        if self.options.grid is None:
            raise OptionError(
                "model.short_range.grid", None, "is needed to build the model without its data."
            )
        self.first, self.last, rows = self.options.grid
        types = len(rules.type_map)
        self.register_buffer("coefficients", torch.zeros(types, types, int(rows) - 1, 4))

    def pair_energies(self, distances: Tensor, first: Tensor, second: Tensor) -> Tensor:
        intervals = self.coefficients.shape[2]
        position = (distances - self.first) * (intervals / (self.last - self.first))
        interval = position.detach().floor().clamp(0, intervals - 1)
        t = (position - interval).clamp_max(2)
        c3, c2, c1, c0 = self.coefficients[first, second, interval.long()].T
        return (c0 + t * (c1 + t * (c2 + t * c3))) * (distances < self.last)


def read_pair_table(path: str, type_map: list[str]) -> np.ndarray:
    """Returns a checked (rows, 1 + type pairs) table: r, then the energies of 0-0, 0-1, …, 1-1, …"""
    try:
        with warnings.catch_warnings(action="ignore"):
            table = np.loadtxt(Path(path).expanduser(), ndmin=2, encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: not a table of numbers separated by white space ({error}).") from None
    pairs = [f"{one}-{other}" for index, one in enumerate(type_map) for other in type_map[index:]]
    if table.shape[1] != 1 + len(pairs) or len(table) < 2 or not np.isfinite(table).all():
        raise InputError(f"{path}: expected two or more rows of finite numbers: r, {', '.join(pairs)}.")
    even, step = np.linspace(table[0, 0], table[-1, 0], len(table), retstep=True)
    departure = np.abs(table[:, 0] - even)
    if step <= 0 or departure.max() > 0.02 * step:
        raise InputError(f"{path}, row {departure.argmax() + 1}: r must rise in equal steps.")
    return table


def spline_coefficients(table: np.ndarray, num_types: int) -> np.ndarray:
    """Returns `PairTable.coefficients` for a table from `read_pair_table`."""
    from scipy.interpolate import CubicSpline  # Slow to import, and few models need it.

    spline = CubicSpline(np.arange(len(table)), table[:, 1:], bc_type="clamped")
    coefficients = np.zeros((num_types, num_types, len(table) - 1, 4))
    first, second = np.triu_indices(num_types)
    coefficients[first, second] = coefficients[second, first] = spline.c.transpose(2, 1, 0)
    return coefficients

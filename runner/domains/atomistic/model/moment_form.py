"""Describes a potential whose energy is a function of sums over each atom's pairs.

A *moment* of an atom is Σ_pairs radial(distance, types) × harmonic(direction). If a family writes its energy
in this form, dynamics looks the radial functions up in tables, and computes the sums in compiled loops.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from runner.domains.atomistic.graph import Tensors


class Centres(NamedTuple):
    """Some atoms that have an output, sorted by type. A `Head` takes this in place of a `BatchGraph`."""

    node_type: Tensor
    centres_of_type: tuple[int, ...]
    inputs: Tensors
    """`fparam` and `aparam`, with a row for each centre."""


class MomentForm(ABC):
    """One model's energy in terms of moments. A new form is made whenever the model's weights change."""

    max_degree: int
    """The highest degree of the harmonics, which is at least 1."""
    shortest: float = 0.0
    """The form holds only while no pair is shorter than this, in Å."""
    joint: float | None = None
    """A distance in Å at which the radial functions' third derivative jumps. The tables put a knot there."""
    most_neighbours: np.ndarray | None = None
    """(types,): the form holds only while no atom has more neighbours of a type. None means no limit."""

    @abstractmethod
    def radial(self, distances: Tensor, centre_type: int, neighbour_type: int) -> Tensor:
        """Returns the (distances, degrees, channels) radial functions at (distances,) in Å.

        The second size is 1 if all degrees share their functions, as they must if `max_degree` exceeds 1.
        Only distances up to the cut-off matter, but the functions must go on smoothly just beyond it.
        """

    @abstractmethod
    def harmonics(self, directions: Tensor) -> Tensor:
        """Returns the (harmonics, directions) values at (3, directions) unit vectors.

        The rows l² to (l + 1)² − 1 must be homogeneous polynomials of degree l, in any order and scale.
        """

    @abstractmethod
    def energies(self, moments: Tensor, centres: Centres) -> Tensor:
        """Returns the (centres, 1) energies in eV, given the (centres, harmonics, channels) moments.

        They equal the model's `atomic_outputs`, and so have no bias.
        """

    def differentiate(self, moments: Tensor, centres: Centres) -> tuple[Tensor, Tensor]:
        """Returns the `energies` and the gradient of their sum by the moments.

        A family may override this with a faster way than autograd, which may overwrite the moments.
        """
        with torch.enable_grad():
            moments = moments.detach().requires_grad_()
            energies = self.energies(moments, centres)
            return energies.detach(), torch.autograd.grad(energies.sum(), moments)[0]

"""Gives dynamics the three parts of the moments network, so that it can look the radial one up in tables."""

from typing import Any

import torch
from torch import Tensor

from runner.domains.atomistic.model.moment_form import Centres, MomentForm


class NetworkMoments(MomentForm):
    """All degrees share the same radial functions."""

    def __init__(self, model: Any) -> None:
        self.descriptor, self.fitting = model.descriptor, model.fitting
        self.max_degree = model.options.max_degree

    def radial(self, distances: Tensor, centre_type: int, neighbour_type: int) -> Tensor:
        types = (torch.full(distances.shape, each) for each in (centre_type, neighbour_type))
        return self.descriptor.radial(distances, *types)[:, None]

    def harmonics(self, directions: Tensor) -> Tensor:
        return self.descriptor.harmonics(directions)

    def energies(self, moments: Tensor, centres: Centres) -> Tensor:
        return self.fitting(self.descriptor.invariants(moments, centres.node_type), centres)

"""Gives dynamics the three parts of the moments network, so that it can look the radial one up in tables."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from runner.domains.atomistic.families.moments.harmonics import solid_harmonics
from runner.domains.atomistic.model.moment_form import Centres, MomentForm


class NetworkMoments(MomentForm):
    """All degrees share the same radial functions."""

    def __init__(self, model: Any) -> None:
        from runner.domains.atomistic.families.moments import loops  # Numba is slow to import.

        self.descriptor, self.fitting = model.descriptor, model.fitting
        self.max_degree = model.options.max_degree
        products = self.descriptor.products
        weights = products.weight.detach() * products.degree_scales[:, None]
        self._table = loops.product_table(weights.numpy())
        self._net = None
        if model.options.fitting.activation_function == "silu":
            self._net = loops.net_table(self.fitting.nets["all"])

    def radial(self, distances: Tensor, centre_type: int, neighbour_type: int) -> Tensor:
        types = (torch.full(distances.shape, each) for each in (centre_type, neighbour_type))
        return self.descriptor.radial(distances, *types)[:, None]

    def harmonics(self, directions: Tensor) -> Tensor:
        return torch.from_numpy(solid_harmonics(directions.numpy(), self.max_degree))

    def energies(self, moments: Tensor, centres: Centres) -> Tensor:
        return self.fitting(self.descriptor.invariants(moments, centres.node_type), centres)

    def differentiate(self, moments: Tensor, centres: Centres) -> tuple[Tensor, Tensor]:
        from runner.domains.atomistic.families.moments import loops

        if self._net is None:
            return super().differentiate(moments, centres)
        count, _, width = moments.shape
        if any(padding := (0, -width % loops.LANES, 0, 0, 0, -count % loops.LANES)):
            moments = functional.pad(moments, padding)
        embedded = self.descriptor.type_embedding(centres.node_type)
        others = functional.pad(self.fitting.with_inputs(embedded, centres), (0, 0, 0, padding[-1]))
        energies = loops.differentiate(moments.numpy(), others.numpy(), self._table, self._net)
        return torch.from_numpy(energies[:count, None]), moments[:count, :, :width]

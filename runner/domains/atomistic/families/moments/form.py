"""Gives dynamics the three parts of the moments network, so that it can look the radial one up in tables."""

from typing import Any

import torch
from torch import Tensor

from runner.domains.atomistic.families.moments.harmonics import degrees_of_rows, solid_harmonics
from runner.domains.atomistic.families.moments.model import SCALAR_SCALE
from runner.domains.atomistic.model import Features
from runner.domains.atomistic.model.moment_form import Centres, MomentForm, with_gradient


class NetworkMoments(MomentForm):
    """All degrees share the same radial functions."""

    def __init__(self, model: Any) -> None:
        from runner.domains.atomistic.families.moments import loops  # Numba is slow to import.

        self.descriptor, self.fitting = model.descriptor, model.fitting
        self.max_degree = model.options.max_degree
        products = self.descriptor.products
        weights = products.weight.detach() * products.degree_scales[:, None]
        self._mixing = weights[degrees_of_rows(self.max_degree)].mT.contiguous()
        self._table = loops.product_table(self.max_degree)

    def radial(self, distances: Tensor, centre_type: int, neighbour_type: int) -> Tensor:
        types = (torch.full(distances.shape, each) for each in (centre_type, neighbour_type))
        return self.descriptor.radial(distances, *types)[:, None]

    def harmonics(self, directions: Tensor) -> Tensor:
        return torch.from_numpy(solid_harmonics(directions.numpy(), self.max_degree))

    def energies(self, moments: Tensor, centres: Centres) -> Tensor:
        return self.fitting(self.descriptor.invariants(moments, centres.node_type), centres)

    def differentiate(self, moments: Tensor, centres: Centres) -> tuple[Tensor, Tensor]:
        from runner.domains.atomistic.families.moments import loops

        _, count, width = moments.shape
        if count * self.descriptor.products.channels < loops.LANES:
            return super().differentiate(moments, centres)
        mixed = (self._mixing @ moments.mT).view(3 * len(moments), -1).numpy()
        overlaps, saved = loops.overlaps(mixed, self._table)
        products = torch.from_numpy(overlaps).view(-1, count).T
        parts = [SCALAR_SCALE * moments[0], products, self.descriptor.type_embedding(centres.node_type)]
        unused = moments.new_empty(count, 3, 0)  # The head of an energy reads no vectors.
        energies, by_features = with_gradient(
            lambda each: self.fitting(Features(each, unused), centres), torch.cat(parts, 1)
        )
        by_overlaps = by_features[:, width : width + products.shape[1]].numpy().T.ravel()
        by_mixed = torch.from_numpy(loops.pull_back(mixed, self._table, saved, by_overlaps))
        by_moments = by_mixed.view(len(moments), -1, count).mT @ self._mixing
        by_moments[0].add_(by_features[:, :width], alpha=SCALAR_SCALE)
        return energies, by_moments

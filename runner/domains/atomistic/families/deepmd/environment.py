"""The environment matrix: a normalised row (1/ρ, d/ρ²)·w for each pair. Pairs lie along the last axis."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.domains.atomistic.families.deepmd.slots import SlotRules
from runner.domains.atomistic.graph import BatchGraph
from runner.domains.atomistic.model import Features, lengths, switch
from runner.domains.precision import full_precision

PullBack = Callable[[Tensor], Tensor]
"""Carries a gradient back through a function: its transposed Jacobian."""


class ForForces(torch.autograd.Function):
    """Attaches `values` to `vectors` for one backward pass, the one for forces.

    The later pass is for the weights, on which the geometry does not depend; it goes on to `values` alone.
    """

    @staticmethod
    def forward(ctx: Any, vectors: Tensor, values: Tensor, pull_back: PullBack) -> Tensor:
        ctx.pull_back = pull_back
        return values.view_as(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, None]:
        pull_back, ctx.pull_back = ctx.pull_back, None
        return pull_back and pull_back(gradient), gradient, None


def to_slots(values: Tensor, graph: BatchGraph) -> Tensor:
    """(centres, slots, width) from (width, pairs), with zeros as padding."""
    rows = functional.pad(values.T, (0, 0, 0, 1))
    return rows.index_select(0, graph.pair_index.table.flatten()).unflatten(0, graph.pair_index.table.shape)


def from_slots(values: Tensor, graph: BatchGraph) -> Tensor:
    """(width, pairs) from (centres, width, slots)."""
    num_pairs, slots = len(graph.centre), graph.pair_index.table.flatten()
    # Each pair that counts has one slot. The padding all lands in one spare entry.
    places = slots.new_zeros(num_pairs + 1).scatter_(0, slots, torch.arange(len(slots), device=slots.device))
    return values.transpose(0, 1).flatten(1).gather(1, places[:-1].expand(values.shape[1], -1))


class Rows(NamedTuple):
    values: Tensor
    """(4, pairs)"""
    switch: Tensor
    distances: Tensor


class Environment(nn.Module):
    mean: Tensor
    """(node types,) of the first column, by the centre's type."""
    std: Tensor
    """(node types, 2) of the first column and of the other three."""

    def __init__(self, rules: SlotRules) -> None:
        super().__init__()
        self.start, self.end, self.protection = rules.options.rcut_smth, rules.rcut, rules.protection
        self.register_buffer("mean", torch.zeros(rules.num_node_types))
        self.register_buffer("std", torch.ones(rules.num_node_types, 2))

    def _statistics(self, graph: BatchGraph) -> Tensor:
        """(3, pairs): the mean and the two inverse deviations."""
        by_node = torch.cat([self.mean[:, None], 1 / self.std], 1).index_select(0, graph.node_type)
        return by_node.T.gather(1, graph.centre.expand(3, -1))

    def forward(self, graph: BatchGraph, vectors: Tensor) -> Rows:
        mean, radial_scale, angular_scale = self._statistics(graph)
        distances = lengths(vectors)
        weights = switch(distances, self.start, self.end)
        inverse = 1 / (distances + self.protection)
        radial = (weights * inverse - mean) * radial_scale
        angular = vectors * (weights * inverse.square() * angular_scale)
        return Rows(torch.cat([radial[None], angular]), weights, distances)

    def linearise(self, graph: BatchGraph, vectors: Tensor) -> tuple[Tensor, PullBack]:
        """The rows as constants, and the map from a (4, pairs) gradient to that of `vectors`."""
        vectors = vectors.detach()
        rows, weights, distances = self(graph, vectors)
        _, radial_scale, angular_scale = self._statistics(graph)
        u = ((distances - self.start) / (self.end - self.start)).clamp(0, 1)
        slopes = (u * (1 - u)).square() * (-30 / (self.end - self.start))
        inverse = 1 / (distances + self.protection)
        angular_scale = angular_scale * inverse.square()
        radial_slope = (slopes - weights * inverse) * inverse * radial_scale
        angular_slope = vectors * ((slopes - 2 * weights * inverse) * angular_scale)
        along_distance = torch.cat([radial_slope[None], angular_slope])
        directions, across = vectors / distances, weights * angular_scale

        def pull_back(gradient: Tensor) -> Tensor:
            return (gradient * along_distance).sum(0) * directions + gradient[1:] * across

        return rows, pull_back

    def radial_range(self, min_distance: float) -> tuple[Tensor, Tensor]:
        """Bounds of the first column over all types and all distances from `min_distance`."""
        largest = 1 / (min_distance + self.protection)
        return (-self.mean / self.std[:, 0]).min(), ((largest - self.mean) / self.std[:, 0]).max()


def contract(moments: Tensor, axis_neuron: int) -> Features:
    """D = Aᵀ A[:, :M′] from the (centres, 4, M) moments A."""
    with full_precision(moments):
        return Features((moments.mT @ moments[..., :axis_neuron]).flatten(1), moments[:, 1:])

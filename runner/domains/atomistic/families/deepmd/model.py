"""What the models of DeePMD-kit share: the environment matrix, and a descriptor joined with a head.

The environment matrix has a normalised row (1/ρ, d/ρ²)·w for each pair. Pairs lie along the last axis.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.domains.atomistic.families.deepmd.options import DeepmdOptions
from runner.domains.atomistic.families.deepmd.short_range import PairTable, ShortRange, Zbl
from runner.domains.atomistic.families.deepmd.slots import SlotRules
from runner.domains.atomistic.graph import BatchGraph
from runner.domains.atomistic.model import AtomicModel, Features, lengths, switch
from runner.domains.atomistic.model.derivatives import PullBack
from runner.domains.atomistic.model.heads import HEADS, Head
from runner.domains.precision import full_precision


def to_slots(values: Tensor, graph: BatchGraph) -> Tensor:
    """Turns (width, pairs) into (centres, slots, width), with zeros as padding."""
    rows = functional.pad(values.T, (0, 0, 0, 1))
    return rows.index_select(0, graph.pair_index.table.flatten()).unflatten(0, graph.pair_index.table.shape)


def from_slots(values: Tensor, graph: BatchGraph) -> Tensor:
    """Turns (centres, width, slots) into (width, pairs)."""
    num_pairs, slots = len(graph.centre), graph.pair_index.table.flatten()
    # Each pair that counts has one slot. The padding all lands in one spare entry.
    places = slots.new_zeros(num_pairs + 1).scatter_(0, slots, torch.arange(len(slots), device=slots.device))
    return values.transpose(0, 1).flatten(1).gather(1, places[:-1].expand(values.shape[1], -1))


class Rows(NamedTuple):
    """The environment matrix, with the (pairs,) switch and distances from which it was made."""

    values: Tensor
    """(4, pairs)"""
    switch: Tensor
    distances: Tensor


class Environment(nn.Module):
    """Computes the environment matrix, normalised by statistics for each type of centre."""

    mean: Tensor
    """(node types,): the mean of the first column."""
    std: Tensor
    """(node types, 2): the standard deviation of the first column, and of the other three."""

    def __init__(self, rules: SlotRules) -> None:
        super().__init__()
        self.start, self.end, self.protection = rules.options.rcut_smth, rules.rcut, rules.protection
        self.register_buffer("mean", torch.zeros(rules.num_node_types))
        self.register_buffer("std", torch.ones(rules.num_node_types, 2))

    def _statistics(self, graph: BatchGraph) -> Tensor:
        """Returns the mean and the two inverse deviations of each pair, as (3, pairs)."""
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
        """Returns the rows as constants, and the map from a (4, pairs) gradient to that of `vectors`."""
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
        """Returns the bounds of the first column over all types and all distances from `min_distance`."""
        largest = 1 / (min_distance + self.protection)
        return (-self.mean / self.std[:, 0]).min(), ((largest - self.mean) / self.std[:, 0]).max()


def contract(moments: Tensor, axis_neuron: int) -> Features:
    """Returns the descriptor D = Aᵀ A[:, :M′], given the (centres, 4, M) moments A."""
    with full_precision(moments):
        return Features((moments.mT @ moments[..., :axis_neuron]).flatten(1), moments[:, 1:])


class DeepmdModel(AtomicModel):
    """Joins a descriptor, built from the rules by `descriptor_class`, with the head that the options name."""

    options: DeepmdOptions
    rules: SlotRules
    fitting: Head

    def __init__(self, options: DeepmdOptions, descriptor_class: Callable[[Any], Any]) -> None:
        super().__init__(options)
        rules = self.rules
        self.descriptor = descriptor_class(rules)
        head_class = HEADS[options.fitting.type or "ener"]
        self.fitting = head_class(rules, self.descriptor.width, options.embedding_width, rules.blocks_by_type)
        hidden_layers = range(len(options.fitting.neuron))
        self.autocast_layers = ["descriptor.blocks", *(f"fitting.nets.*.{index}" for index in hidden_layers)]
        self.short_range: ShortRange | None = None
        if options.short_range.blends:
            self.short_range = Zbl(rules) if options.short_range.zbl else PairTable(rules)

    def outputs(self, graph: BatchGraph, *arguments: Any) -> Any:  # type: ignore[override]
        if self.short_range:  # A compiled pass does not know the shortest distance.
            self.short_range.check_distance(graph.min_distance)
        return super().outputs(graph, *arguments)

    def atomic_outputs(self, graph: BatchGraph, vectors: Tensor, shortcuts: bool) -> Tensor:
        fitted = self.fitting(self.describe(graph, vectors, shortcuts), graph)
        with full_precision(vectors):
            return fitted if self.short_range is None else self.short_range(fitted, graph, vectors)

    def describe(self, graph: BatchGraph, vectors: Tensor, shortcuts: bool) -> Features:
        """Returns the descriptor's features of each centre."""
        return self.descriptor(graph, vectors, shortcuts)

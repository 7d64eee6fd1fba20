"""The embedding table, a faster form of se_a's embedding nets for training.

An embedding net is a function G(s) of the first entry of a pair's row R. Cubic interpolation between knots
gives G(s) ≈ Σ_b φ_b(s) G(s_b), so Σ_pairs R G(s) ≈ Σ_b [Σ_pairs R φ_b(s)] G(s_b). The bracket holds no
weight, and no pair passes through a net. Knots are evenly spaced in asinh(s): densest where most pairs lie.
"""

import functools
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from runner.domains.atomistic.families.deepmd.model import Environment
from runner.domains.atomistic.graph import BatchGraph, CompactGraph, Tensors
from runner.domains.atomistic.model.derivatives import ForForces
from runner.domains.atomistic.model.layers import HostCopy

KNOT_COUNTS = (128, 256, 512, 1024)

TABLE_TOLERANCE = 2.5e-4
"""A quarter of the promised 1e-3, which leaves room for the net to sharpen between two checks."""

LAGRANGE = [
    [0, -1 / 3, 1 / 2, -1 / 6],
    [1, -1 / 2, -1, 1 / 2],
    [0, 1, 1 / 2, -1 / 2],
    [0, -1 / 6, 0, 1 / 6],
]
"""The weights of the knots at −1, 0, 1 and 2, as polynomials in the position t."""


class EmbeddingTable(nn.Module):
    """Decides when the table applies, and computes the bracket.

    It covers all distances from `min_distance`, in Å, and is never used if that is None.
    """

    knots: Tensor
    """(1,): the number of knots, which is 0 while no table is accurate enough."""
    lagrange: Tensor

    def __init__(self, min_distance: float | None) -> None:
        super().__init__()
        self.min_distance = min_distance
        self.register_buffer("knots", torch.tensor(KNOT_COUNTS[:1]))
        self.register_buffer("lagrange", torch.tensor(LAGRANGE), persistent=False)
        self._on_host = HostCopy()
        self.knots_in_use = 0
        """The number of knots in the pass that is running, or 0 if that pass uses the exact nets."""

    def covers(self, graph: BatchGraph | CompactGraph) -> bool:
        """Returns whether the table is on, and can stand in for the nets on all pairs of this graph."""
        is_in_range = self.min_distance is not None and graph.min_distance >= self.min_distance
        return is_in_range and self.lagrange.dtype != torch.float64

    @contextmanager
    def deciding(self, graph: BatchGraph, derivatives: Collection[str]) -> Iterator[None]:
        """Sets `knots_in_use` for one pass. The table serves only training batches without a Hessian.

        The decision is taken outside the pass, so that a compiled pass sees it as a constant.
        """
        if graph.for_training and "hessian" not in derivatives and self.covers(graph):
            (self.knots_in_use,) = self._on_host.of(self.knots)
        try:
            yield
        finally:
            self.knots_in_use = 0

    def calibrate(self, error_of_table: Callable[[], Tensor]) -> Tensors:
        """Picks the fewest knots whose relative error is tolerable, or else none. Returns values to log."""

        @functools.cache
        def error_with(num_knots: int) -> Tensor:
            self.knots.fill_(num_knots)
            return error_of_table()

        before = error_with(int(self.knots))
        chosen = next((count for count in KNOT_COUNTS if error_with(count) <= TABLE_TOLERANCE), 0)
        errors = {"table_error_before": before, "table_error": error_with(chosen)}
        self.knots.fill_(chosen)
        return errors | {"table_knots": self.knots[0].clone()}

    def forward(
        self, graph: BatchGraph, vectors: Tensor, environment: Environment, shortcuts: bool
    ) -> tuple[Tensor, Tensor]:
        """Returns the (knots, 1) values s_b and the (centres, 4, blocks × knots) bracket.

        With `shortcuts` the bracket's gradient is written out, and can be taken by `vectors` only once.
        """
        assert self.min_distance is not None
        num_knots, device = self.knots_in_use, vectors.device
        lowest, highest = map(torch.asinh, environment.radial_range(self.min_distance))
        spacing = (highest - lowest) / (num_knots - 3)
        knots = torch.sinh(lowest + spacing * torch.arange(-1, num_knots - 1, device=device))

        if shortcuts:
            rows, rows_pull_back = environment.linearise(graph, vectors)
        else:
            rows = environment(graph, vectors).values
        root = (rows[0].square() + 1).sqrt()
        position = ((rows[0] + root).log() - lowest) / spacing
        first_knot = position.detach().floor().clamp(0, num_knots - 4)
        t = position - first_knot
        c0, c1, c2, c3 = self.lagrange.T[:, :, None]
        weights = (c0 + t * (c1 + t * (c2 + t * c3))) * graph.pair_index.multiplicity

        width = len(graph.pair_index.block_widths) * num_knots
        four = torch.arange(4, device=device)
        first_entry = graph.centre * (4 * width) + graph.pair_index.block * num_knots + first_knot.long()
        entries = ((four[:, None] * width + four).view(16, 1) + first_entry).flatten()
        bracket = rows.new_zeros(len(graph.pair_index.table) * 4 * width)
        bracket = bracket.scatter_add_(0, entries, (rows[:, None] * weights).flatten()).view(-1, 4, width)
        if not shortcuts:
            return knots[:, None], bracket
        slopes = (c1 + t * (2 * c2 + t * (3 * c3))) * (graph.pair_index.multiplicity / (root * spacing))

        def pull_back(gradient: Tensor) -> Tensor:
            touched = gradient.flatten().index_select(0, entries).view(4, 4, -1)
            through_knots = ((touched * slopes).sum(1) * rows).sum(0, keepdim=True)
            direct = (touched * weights).sum(1)
            return rows_pull_back(direct + nn.functional.pad(through_knots, (0, 0, 0, 3)))

        return knots[:, None], ForForces.apply(vectors, bracket, pull_back)

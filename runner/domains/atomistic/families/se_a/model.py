"""The model se_e2_a, whose descriptor has an embedding net for each type, or for each pair of types."""

from collections.abc import Collection
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.domains.atomistic.families.deepmd.model import (
    DeepmdModel,
    Environment,
    contract,
    from_slots,
    to_slots,
)
from runner.domains.atomistic.families.deepmd.slots import SlotRules
from runner.domains.atomistic.families.se_a.options import SeAOptions
from runner.domains.atomistic.families.se_a.table import EmbeddingTable
from runner.domains.atomistic.graph import BatchGraph, CompactGraph, Tensors
from runner.domains.atomistic.model import EmbeddingNet, Features
from runner.domains.atomistic.model.derivatives import ForForces
from runner.domains.precision import full_precision


def _project(embedded: Tensor, moments: Tensor) -> Tensor:
    """Returns (centres, 4, slots), given (centres, slots, M) and (centres, 4, M).

    In this order the gradient of `embedded` comes out in its own memory layout.
    """
    return (embedded @ moments.mT).mT


class SeADescriptor(nn.Module):
    """Sums each centre's environment rows, weighted by the embedding nets, and contracts the result."""

    def __init__(self, rules: SlotRules) -> None:
        super().__init__()
        options = cast(SeAOptions, rules.options)
        self.axis_neuron, self.one_side = options.axis_neuron, options.type_one_side
        self.num_slots = int(rules.slots.sum())
        self.width = options.neuron[-1] * options.axis_neuron
        self.is_tanh = options.activation_function == "tanh"
        self.environment = Environment(rules)
        self.table = EmbeddingTable(options.tabulate_from if options.tabulate else None)
        # nets[centre type, or 0 for all][neighbour type]. Companions are never centres.
        self.nets = nn.ModuleList(
            nn.ModuleList(
                EmbeddingNet([1, *options.neuron], options.activation_function, options.resnet_dt)
                for _ in range(rules.num_node_types)
            )
            for _ in range(1 if self.one_side else len(rules.type_map))
        )

    def forward(self, graph: BatchGraph, vectors: Tensor, shortcuts: bool = False) -> Features:
        """Returns the features. `shortcuts` allows faster forms of the same sums, without a Hessian."""
        is_autocast = torch.is_autocast_enabled(vectors.device.type)
        if self.table.knots_in_use:
            moments = self._tabulated(graph, vectors, shortcuts)
        elif shortcuts and vectors.requires_grad and self.is_tanh and not is_autocast:
            moments = self._exact_with_slopes(graph, vectors)
        else:
            moments = self._exact(graph, vectors)
        return contract(moments, self.axis_neuron)

    def _by_centre_type(self, values: Tensor, graph: BatchGraph) -> list[tuple[Tensor, nn.ModuleList]]:
        """Splits values along the centres, and pairs each part with the nets of its type."""
        # Types without atoms stay in, so that the same weights get a gradient in every batch.
        parts = [values] if self.one_side else values.split(graph.centres_of_type[: len(self.nets)])
        return list(zip(parts, self.nets, strict=True))  # type: ignore[arg-type]

    def _exact(self, graph: BatchGraph, vectors: Tensor) -> Tensor:
        """Returns the (centres, 4, M) moments A = Σ Rᵀ G(R₀) / S."""
        rows = self.environment(graph, vectors).values
        slots = to_slots(
            torch.cat([rows[:1], rows * (graph.pair_index.multiplicity / self.num_slots)]), graph
        )
        moments = []
        for part, nets in self._by_centre_type(slots, graph):
            terms = []
            for block, net in zip(part.split(graph.pair_index.block_widths, dim=1), nets, strict=True):
                embedded = net(block[..., :1].contiguous())
                with full_precision(block):
                    terms.append(block[..., 1:].mT.contiguous() @ embedded.to(block.dtype))
            moments.append(sum(terms[1:], terms[0]))
        return torch.cat(moments)

    def _exact_with_slopes(self, graph: BatchGraph, vectors: Tensor) -> Tensor:
        """Computes the same moments, and G′ beside G, so that forces need no pass back through G."""
        rows, rows_pull_back = self.environment.linearise(graph, vectors)
        shares = graph.pair_index.multiplicity / self.num_slots
        slots = to_slots(torch.cat([rows[:1], rows * shares]), graph)
        moments, embedded = [], []
        for part, nets in self._by_centre_type(slots, graph):
            terms, blocks = [], []
            for block, net in zip(part.split(graph.pair_index.block_widths, dim=1), nets, strict=True):
                both = cast(EmbeddingNet, net).with_slopes(block[..., :1].flatten(0, 1).contiguous())
                values, slopes = (each.unflatten(0, block.shape[:2]) for each in both)
                weighted = block[..., 1:].mT.contiguous()
                terms.append(weighted @ values)
                blocks.append((weighted, values, slopes))
            moments.append(sum(terms[1:], terms[0]))
            embedded.append(blocks)

        def pull_back(gradient: Tensor) -> Tensor:
            by_slot = []
            for (part, _), blocks in zip(self._by_centre_type(gradient, graph), embedded, strict=True):
                by_block = [
                    torch.cat([(_project(slopes, part) * weighted).sum(1, True), _project(values, part)], 1)
                    for weighted, values, slopes in blocks
                ]
                by_slot.append(torch.cat(by_block, 2))
            through_nets, direct = from_slots(torch.cat(by_slot), graph).split([1, 4])
            return rows_pull_back(direct * shares + functional.pad(through_nets, (0, 0, 0, 3)))

        return ForForces.apply(vectors, torch.cat(moments), pull_back)

    def _tabulated(self, graph: BatchGraph, vectors: Tensor, shortcuts: bool) -> Tensor:
        """Returns the moments through the embedding table."""
        # Forces come from differences between neighbouring knots, which half precision would drown.
        with full_precision(vectors):
            knots, bracket = self.table(graph, vectors, self.environment, shortcuts)
            moments = [
                part @ (torch.cat([net(knots) for net in nets]) / self.num_slots)
                for part, nets in self._by_centre_type(bracket, graph)
            ]
        return moments[0] if self.one_side else torch.cat(moments)


class SeA(DeepmdModel):
    """DeePMD-kit's se_e2_a."""

    def __init__(self, **options: Any) -> None:
        super().__init__(SeAOptions.parse(options), SeADescriptor)

    def forward(
        self, graph: CompactGraph, *arguments: Any, check_table: bool = False, **keywords: Any
    ) -> Any:
        """Evaluates the model or, with `check_table`, only sizes the embedding table and returns its error.

        The check is a call of the model, because sharded weights are gathered only for the time of one.
        """
        if check_table:
            return self._check_table(graph)
        return super().forward(graph, *arguments, **keywords)

    def outputs(self, graph: BatchGraph, vectors: Tensor, derivatives: Collection[str], *rest: Any) -> Any:  # type: ignore[override]
        with self.descriptor.table.deciding(graph, derivatives):
            return super().outputs(graph, vectors, derivatives, *rest)

    def _check_table(self, graph: CompactGraph) -> Tensors:
        """Calibrates the table on the forces or, for another head, on the atomic outputs."""
        if not self.descriptor.table.covers(graph):
            return {}
        name = "force" if self.predicts_energy else self.fitting.atom_output.name
        with torch.no_grad(), full_precision(self.unit):
            exact = self.forward(graph, ("force",))
            size = (exact[name] - exact.get(f"baseline/{name}", 0)).norm().clamp_min(1e-30)
            graph = graph._replace(for_training=True)
            return self.descriptor.table.calibrate(
                lambda: (self.forward(graph, ("force",))[name] - exact[name]).norm() / size
            )

"""DeePMD's models: a descriptor, a head and perhaps a short-range energy, over neighbour slots."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from runner.contracts import OptionError
from runner.domains.atomistic.edges import rules_of
from runner.domains.atomistic.graph import BatchGraph, CompactGraph
from runner.domains.atomistic.model.atomic import AtomicModel
from runner.domains.atomistic.model.dpa1 import Dpa1Descriptor
from runner.domains.atomistic.model.dpa3 import Dpa3Descriptor
from runner.domains.atomistic.model.heads import HEADS, Head
from runner.domains.atomistic.model.se_a import Features, SeADescriptor
from runner.domains.atomistic.model.short_range import PairTable, ShortRange, Zbl
from runner.domains.atomistic.model.table import KNOT_COUNTS, EmbeddingTable
from runner.domains.atomistic.options import Dpa3Options
from runner.domains.atomistic.options.models import DeepmdOptions, Dpa1Options, SeAOptions
from runner.domains.atomistic.slots import SlotRules, Slots
from runner.domains.precision import full_precision

TABLE_TOLERANCE = 2.5e-4
"""A quarter of the promised 1e-3, which leaves room for the net to sharpen between two checks."""


class DeepmdModel(AtomicModel):
    options: DeepmdOptions
    rules: SlotRules
    fitting: Head

    def __init__(self, options: DeepmdOptions, descriptor: Callable[[Any], Any]) -> None:
        super().__init__(rules_of(options))
        self.descriptor = descriptor(self.rules)
        self.fitting = HEADS[options.fitting.type or "ener"](self.rules, self.descriptor.width)
        hidden_layers = range(len(options.fitting.neuron))
        self.autocast_layers = ["descriptor.blocks", *(f"fitting.nets.*.{index}" for index in hidden_layers)]
        self.compiled: Callable[..., tuple[Tensor, Tensor | None] | None] | None = None
        self.short_range: ShortRange | None = None
        if options.short_range.enabled:
            self.short_range = Zbl(self.rules) if options.short_range.zbl else PairTable(self.rules)

    def forward(
        self, graph: CompactGraph, *arguments: Any, check_table: bool = False, **keywords: Any
    ) -> Any:
        """`check_table` only sizes the embedding table, and returns its error."""
        if check_table:
            return self._check_table(graph)
        return super().forward(graph, *arguments, **keywords)

    def outputs(
        self,
        graph: BatchGraph,
        vectors: Tensor,
        derivatives: Collection[str],
        tabulate: bool,
        is_training: bool,
    ) -> tuple[Tensor, Tensor | None]:
        table = self._table_for(graph.slots) if tabulate and "hessian" not in derivatives else None
        tabulate = table is not None and table.num_knots > 0
        compiled = self.compiled if is_training and self.training else None
        traced = compiled(self, graph, derivatives, tabulate) if compiled else None
        return traced or (self.fit(graph, vectors, tabulate, "hessian" not in derivatives), None)

    def fit(self, graph: BatchGraph, vectors: Tensor, tabulate: bool, shortcuts: bool) -> Tensor:
        """(centres, width) outputs without their offsets. With `shortcuts` they have no Hessian."""
        fitted = self.fitting(self.describe(graph, vectors, tabulate, shortcuts), graph)
        with full_precision(vectors):
            return fitted if self.short_range is None else self.short_range(fitted, graph, vectors)

    def describe(self, graph: BatchGraph, vectors: Tensor, tabulate: bool, shortcuts: bool) -> Features:
        return self.descriptor(graph, vectors)

    def compile(self, mode: str = "default") -> None:  # type: ignore[override]
        """Compiles training passes, forces included. Evaluation stays eager."""
        from runner.domains.atomistic.model.compiled import CompiledPass  # The compiler is slow to import.

        self.compiled = CompiledPass(mode)

    def _table_for(self, slots: Slots) -> EmbeddingTable | None:
        descriptor = self.descriptor
        if isinstance(descriptor, SeADescriptor) and descriptor.environment.mean.dtype != torch.float64:
            return descriptor.table if descriptor.table.covers(slots.min_distance) else None
        return None

    def _check_table(self, graph: CompactGraph) -> dict[str, Tensor]:
        """Picks the smallest table whose forces, or a head's atomic outputs, agree with the exact ones."""
        table = self._table_for(graph.slots)
        if table is None:
            return {}
        name = "force" if self.predicts_energy else self.fitting.atom_output.name
        with torch.no_grad(), full_precision(self.unit):
            exact = self.forward(graph, ("force",))
            size = (exact[name] - exact.get(f"baseline/{name}", 0)).norm().clamp_min(1e-30)

            @functools.cache
            def error_with(num_knots: int) -> Tensor:
                table.resize(num_knots)
                return (self.forward(graph, ("force",), tabulate=True)[name] - exact[name]).norm() / size

            before = error_with(table.num_knots)
            chosen = next((count for count in KNOT_COUNTS if error_with(count) <= TABLE_TOLERANCE), 0)
            errors = {"table_error_before": before, "table_error": error_with(chosen)}
        table.resize(chosen)
        return errors | {"table_knots": table.knots[0].clone()}


class SeA(DeepmdModel):
    """DeePMD's se_e2_a."""

    def __init__(self, **options: Any) -> None:
        super().__init__(SeAOptions.parse(options), SeADescriptor)

    def describe(self, graph: BatchGraph, vectors: Tensor, tabulate: bool, shortcuts: bool) -> Features:
        return self.descriptor(graph, vectors, tabulate, shortcuts=shortcuts)


class Dpa1(DeepmdModel):
    """DeePMD's se_atten and se_atten_v2."""

    def __init__(self, **options: Any) -> None:
        super().__init__(Dpa1Options.parse(options), Dpa1Descriptor)


class Dpa3(DeepmdModel):
    """DeePMD's dpa3."""

    def __init__(self, **options: Any) -> None:
        super().__init__(Dpa3Options.parse(options), Dpa3Descriptor)
        self.autocast_layers.remove("descriptor.blocks")  # A bias is also used on its own there.

    def describe(self, graph: BatchGraph, vectors: Tensor, tabulate: bool, shortcuts: bool) -> Features:
        return self.descriptor(graph, vectors, shortcuts, self.fitting.is_scalar)

    def compile(self, mode: str = "default") -> None:  # type: ignore[override]
        raise OptionError("training.compile", "true", "does not serve model=dpa3. Leave it off.")

"""The frame of DeePMD-kit's models: a descriptor, a head and perhaps a short-range energy."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from runner.domains.atomistic.families.deepmd.options import DeepmdOptions
from runner.domains.atomistic.families.deepmd.short_range import PairTable, ShortRange, Zbl
from runner.domains.atomistic.families.deepmd.slots import SlotRules
from runner.domains.atomistic.graph import BatchGraph
from runner.domains.atomistic.model import AtomicModel, Features
from runner.domains.atomistic.model.heads import HEADS, Head
from runner.domains.precision import full_precision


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
        if options.short_range.enabled:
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

"""Runs DeePMD-kit's DPA-4 on our pairs."""

from typing import Any

import torch
from torch import Tensor

from runner.contracts import OptionError
from runner.domains.atomistic.families.dpa4.options import Dpa4Options
from runner.domains.atomistic.families.dpa4.package import build_network
from runner.domains.atomistic.graph import BatchGraph
from runner.domains.atomistic.model import AtomicModel, OutputBias
from runner.domains.precision import full_precision


class Dpa4(AtomicModel):
    """Holds DeePMD-kit's model as `network`. Its own output bias stays 0, and ours takes its place."""

    def __init__(self, **options: Any) -> None:
        parsed = Dpa4Options.parse(options)
        super().__init__(parsed)
        self.network, self.fitting = build_network(parsed, self.unit.dtype), OutputBias(self.rules)

    def atomic_outputs(self, graph: BatchGraph, vectors: Tensor, shortcuts: bool) -> Tensor:
        # Each atom is passed as a frame of its own, since DeePMD-kit's frames must be of one size.
        types = graph.node_type[:, None]
        edges = torch.stack([graph.neighbour, graph.centre])
        with full_precision(vectors):
            outputs = self.network.core_compute(
                coord=vectors.new_zeros(len(types), 1, 3),
                atype=types,
                edge_index=edges,
                edge_vec=vectors.T.contiguous(),
                edge_scatter_index=edges,
                edge_mask=torch.ones_like(graph.centre, dtype=torch.bool),
                charge_spin=graph.inputs.get("charge_spin"),
                conservative=False,
                atomic_output_only=True,
            )
        return outputs["energy"].reshape(-1, 1).to(vectors.dtype)

    def compile(self, mode: str = "default") -> None:  # type: ignore[override]
        raise OptionError("training.compile", "true", "model=dpa4 cannot be compiled. Set it to false.")

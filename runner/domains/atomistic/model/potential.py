"""A descriptor and a head as one model, with the derivatives of its energy."""

import functools
import math
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.domains.atomistic.data.frames import FrameReader, Sample, StoredFrame
from runner.domains.atomistic.data.memory import MemorySet
from runner.domains.atomistic.graph import Graph, build_graph, overflows
from runner.domains.atomistic.model import derivatives as derive
from runner.domains.atomistic.model.dpa1 import Dpa1Descriptor
from runner.domains.atomistic.model.heads import HEADS
from runner.domains.atomistic.model.se_a import SeADescriptor
from runner.domains.atomistic.model.short_range import PairTable, ShortRange, Zbl
from runner.domains.atomistic.model.table import KNOT_COUNTS, EmbeddingTable
from runner.domains.atomistic.neighbours import NeighbourFinder
from runner.domains.atomistic.options.models import Dpa1Options, ModelOptions, SeAOptions
from runner.domains.atomistic.type_rules import TypeRules
from runner.domains.precision import full_precision

TABLE_TOLERANCE = 2.5e-4
"""A quarter of the promised 1e-3, which leaves room for the net to sharpen between two checks."""


class Potential(nn.Module):
    repeated_blocks = None

    def __init__(self, options: ModelOptions, descriptor: type[SeADescriptor | Dpa1Descriptor]) -> None:
        super().__init__()
        self.options = options
        self.rules = TypeRules(options)
        self.descriptor = descriptor(self.rules)
        self.fitting = HEADS[options.fitting.type or "ener"](self.rules, self.descriptor.width)
        self.compiled: Callable[..., tuple[Tensor, Tensor | None] | None] | None = None
        self.short_range: ShortRange | None = None
        if options.short_range.enabled:
            self.short_range = Zbl(self.rules) if options.short_range.zbl else PairTable(self.rules)

    @property
    def type_map(self) -> list[str]:
        return self.rules.type_map

    @property
    def predicts_energy(self) -> bool:
        return self.options.fitting.type in (None, "ener")

    def forward(
        self,
        graph: Graph,
        derivatives: Collection[str] = ("force", "virial"),
        tabulate: bool = False,
        check_table: bool = False,
        baseline_bias: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """Outputs under the names of their labels, as (frames, width) or (atoms, width).

        `derivatives` chooses among force, virial and hessian, for the energy head. `tabulate` allows the
        embedding table. `check_table` only sizes that table and returns its error. The `baseline/` outputs
        are those of a model that has only `baseline_bias`, (types, width), by default this one's bias.
        """
        graph = graph.to(self.descriptor.environment.mean)
        if check_table:
            return self._check_table(graph)
        derivatives = derivatives if self.predicts_energy else ()
        table = self._table_for(graph) if tabulate and "hessian" not in derivatives else None
        tabulate = table is not None and table.num_knots > 0
        is_training = torch.is_grad_enabled()
        if not is_training:
            self._warn_of_unseen_types(graph)
        with torch.set_grad_enabled(is_training or bool(derivatives)):
            vectors = graph.vectors.detach().requires_grad_(bool(derivatives))
            compiled = self.compiled if is_training and self.training else None
            traced = compiled(self, graph, derivatives, tabulate) if compiled else None
            fitted, gradient = traced or (
                self.fit(graph, vectors, tabulate, "hessian" not in derivatives),
                None,
            )
            with full_precision(vectors):
                outputs = self._sum_atoms(fitted, graph, baseline_bias)
                if derivatives:
                    outputs |= self._differentiate(fitted, gradient, vectors, graph, derivatives, is_training)
        return outputs if is_training else {name: values.detach() for name, values in outputs.items()}

    def fit(self, graph: Graph, vectors: Tensor, tabulate: bool, shortcuts: bool) -> Tensor:
        """(centres, width) outputs without their offsets. With `shortcuts` they have no Hessian."""
        allowed = {"shortcuts": shortcuts} if isinstance(self.descriptor, SeADescriptor) else {}
        fitted = self.fitting(self.descriptor(graph, vectors, tabulate, **allowed), graph)
        with full_precision(vectors):
            return fitted if self.short_range is None else self.short_range(fitted, graph, vectors)

    def compile(self) -> None:  # type: ignore[override]
        """Compiles training passes, forces included. Evaluation stays eager."""
        from runner.domains.atomistic.model.compiled import CompiledPass  # The compiler is slow to import.

        self.compiled = CompiledPass()

    def _warn_of_unseen_types(self, graph: Graph) -> None:
        types = graph.node_type[graph.atom_node]
        if unseen := sorted({self.type_map[t] for t in types[self.fitting.observed[types] == 0].tolist()}):
            message = f"The model was not trained on {', '.join(unseen)}, so its predictions mean little."
            warnings.warn(message, stacklevel=2)

    def _sum_atoms(self, fitted: Tensor, graph: Graph, baseline_bias: Tensor | None) -> dict[str, Tensor]:
        """In float64, as a total energy of 10⁴ eV leaves float32 no digits for meV."""
        head, types = self.fitting, graph.node_type[: len(fitted)]
        offsets = head.offsets(head.bias)[types]
        trivial = offsets if baseline_bias is None else head.offsets(baseline_bias.to(head.bias))[types]
        by_centre = torch.stack([offsets + fitted, trivial], 1)
        by_node = functional.pad(by_centre, (0, 0, 0, 0, 0, len(graph.node_type) - len(fitted)))
        by_atom = by_node.index_select(0, graph.atom_node)
        by_frame = by_atom.new_zeros(len(graph.sizes), *by_atom.shape[1:]).index_add(
            0, graph.atom_frame, by_atom
        )
        if head.options.intensive:
            by_frame = by_frame / graph.num_atoms[:, None]
        return {
            head.frame_output.name: by_frame[:, 0],
            head.atom_output.name: by_atom[:, 0],
            f"baseline/{head.frame_output.name}": by_frame[:, 1].detach(),
            f"baseline/{head.atom_output.name}": by_atom[:, 1].detach(),
            "baseline/spread": head.spread.amax(0),
        }

    def _differentiate(
        self,
        energies: Tensor,
        gradient: Tensor | None,
        vectors: Tensor,
        graph: Graph,
        wanted: Collection[str],
        is_training: bool,
    ) -> dict[str, Tensor]:
        if gradient is None:
            (gradient,) = torch.autograd.grad(
                energies.sum(), vectors, create_graph=is_training or "hessian" in wanted
            )
        on_nodes = derive.node_forces(gradient, graph)
        outputs = {"force": derive.atom_forces(on_nodes, graph)}
        if self.rules.spin_scale is not None:
            outputs["force_mag"] = derive.magnetic_forces(on_nodes, graph)
        if "virial" in wanted:
            outputs["virial"] = derive.virials(gradient, vectors, on_nodes, graph)
        if "hessian" in wanted:
            outputs["hessian"] = derive.hessians(outputs["force"], vectors, graph, is_training)
        return outputs

    def _table_for(self, graph: Graph) -> EmbeddingTable | None:
        descriptor = self.descriptor
        if isinstance(descriptor, SeADescriptor) and descriptor.environment.mean.dtype != torch.float64:
            return descriptor.table if descriptor.table.covers(graph) else None
        return None

    def _check_table(self, graph: Graph) -> dict[str, Tensor]:
        """Picks the smallest table whose forces, or a head's atomic outputs, agree with the exact ones."""
        table = self._table_for(graph)
        if table is None:
            return {}
        name = "force" if self.predicts_energy else self.fitting.atom_output.name
        with torch.no_grad(), full_precision(graph.vectors):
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

    @torch.no_grad()
    def predict(
        self,
        symbols: Sequence[str],
        coord: Any,
        box: Any = None,
        pbc: bool | Sequence[bool] = True,
        hessian: bool = False,
        **inputs: Any,
    ) -> dict[str, np.ndarray]:
        """One frame's outputs in Å and eV, as (width,) or (atoms, width); a Hessian is (3N, 3N).

        `symbols` are names of the type map, and `inputs` are `fparam`, `aparam` and `spin` where the model
        takes them. Without a `box` the frame is not periodic.
        """
        fields = self.rules.inputs()
        if unknown := inputs.keys() - {field.name for field in fields}:
            raise TypeError(f"This model does not take {', '.join(sorted(unknown))}.")
        names, types = np.unique(symbols, return_inverse=True)
        periodic = tuple(bool(flag) and box is not None for flag in np.broadcast_to(pbc, 3))
        stored = StoredFrame(types, periodic, {"coord": coord, "box": box, **inputs})
        sample = Sample(MemorySet("The given atoms", names.tolist(), [stored]), 0)
        frame = FrameReader(self.type_map, fields, self.rules.has_output).read(sample)
        finder = NeighbourFinder(self.rules, cache_mb=math.inf)
        if overflows(finder.pairs(frame), self.rules):
            message = f"An atom has more neighbours than sel={self.options.sel}, so the farthest are dropped."
            warnings.warn(message, stacklevel=2)
        graph = build_graph([frame], finder, torch.float64)
        outputs = self(graph, ("force", "virial", "hessian") if hessian else ("force", "virial"))
        arrays = {
            n: values.double().cpu().numpy() for n, values in outputs.items() if not n.startswith("baseline/")
        }
        shapes = {self.fitting.frame_output.name: (-1,), "virial": (3, 3), "hessian": (3 * len(types), -1)}
        return {name: values.reshape(shapes.get(name, values.shape)) for name, values in arrays.items()}


class SeA(Potential):
    """DeePMD's se_e2_a."""

    def __init__(self, **options: Any) -> None:
        super().__init__(SeAOptions.parse(options), SeADescriptor)


class Dpa1(Potential):
    """DeePMD's se_atten and se_atten_v2."""

    def __init__(self, **options: Any) -> None:
        super().__init__(Dpa1Options.parse(options), Dpa1Descriptor)

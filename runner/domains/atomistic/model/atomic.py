"""The base class of all models of atoms."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.contracts import Arrays, InputError, Recipe
from runner.domains.atomistic.config.exports import EXPORT_FORMATS
from runner.domains.atomistic.config.models import ModelOptions
from runner.domains.atomistic.data import Frame, MemorySet, Sample, StoredFrame
from runner.domains.atomistic.graph import (
    BatchGraph,
    CompactGraph,
    GraphRules,
    NeighbourFinder,
    Tensors,
    build_graph,
)
from runner.domains.atomistic.model.derivatives import derive_outputs
from runner.domains.atomistic.model.family import Family, family_named_by
from runner.domains.atomistic.model.heads import OutputBias
from runner.domains.atomistic.model.layers import HostCopy
from runner.domains.atomistic.model.training_range import AtomPairs, TrainingRange
from runner.domains.atomistic.model.wall import Wall
from runner.domains.precision import full_precision

LOSS_OF_HEAD = {"spin": "EnerSpin", "dipole": "Tensor", "polar": "Tensor"}
"""The loss that evaluates a head, where it does not have the head's own name."""


class AtomicModel(nn.Module):
    """The base class of every model of atoms. It adds the wall and the bias, and takes derivatives.

    A subclass sets `fitting`, which is an `OutputBias` or a `Head`, and implements `atomic_outputs`.
    """

    repeated_blocks = None
    route_by_layer = False  # Muon updates the type embeddings too, as in DeePMD-kit.
    export_formats = EXPORT_FORMATS
    fitting: OutputBias
    unit: Tensor
    """A scalar on the model's device and in its precision, which the inputs follow."""

    def __init__(self, options: ModelOptions) -> None:
        super().__init__()
        self.options = options
        self.family: Family = family_named_by(options)
        self.rules = self.family.neighbours(options)
        self.register_buffer("unit", torch.ones(()), persistent=False)
        self.wall = Wall(self.rules) if options.short_range.has_wall else None
        self.training_range = TrainingRange(self.rules) if options.training_range else None
        self.compiled: Any = None
        self._observed = HostCopy()

    @property
    def type_map(self) -> list[str]:
        """The names of the atom types."""
        return self.rules.type_map

    @property
    def predicts_energy(self) -> bool:
        """Whether the model is a potential, and so gives forces."""
        return self.options.fitting.type in (None, "ener")

    def usage(self) -> dict[str, Recipe]:
        """Returns the data and the loss with which a model file is evaluated."""
        head = "spin" if self.rules.spin_scale is not None else self.options.fitting.type or "ener"
        package = "runner.domains.atomistic"
        return {
            "data": {"_target_": f"{package}.Atoms"},
            "loss": {"_target_": f"{package}.{LOSS_OF_HEAD.get(head, head.capitalize())}Loss"},
        }

    def atomic_outputs(self, graph: BatchGraph, vectors: Tensor, shortcuts: bool) -> Tensor:
        """Returns the (centres, width) outputs without the bias and the wall, given the (3, pairs) `vectors`.

        With `shortcuts` the model may use faster forms that give forces and their gradients, but no Hessian.
        """
        raise NotImplementedError

    def outputs_with_wall(self, graph: BatchGraph, vectors: Tensor, shortcuts: bool) -> Tensor:
        """Returns `atomic_outputs`, plus the energies of the wall if the model has one."""
        fitted = self.atomic_outputs(graph, vectors, shortcuts)
        with full_precision(vectors):
            return fitted if self.wall is None else self.wall(fitted, graph, vectors)

    def outputs(
        self, graph: BatchGraph, vectors: Tensor, derivatives: Collection[str], is_training: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """Returns `outputs_with_wall`, and the gradient of their sum by `vectors` if that is at hand already.

        Every evaluation comes through here, so this is the place for a model to choose a faster form.
        """
        may_compile = self.compiled and is_training and self.training
        if may_compile and (traced := self.compiled(self, graph, derivatives)):
            return traced
        return self.outputs_with_wall(graph, vectors, "hessian" not in derivatives), None

    def compile(self, mode: str = "default") -> None:  # type: ignore[override]
        """Compiles the training passes, forces included. Evaluation stays eager."""
        from runner.domains.atomistic.model.compiled import CompiledPass  # The compiler is slow to import.

        self.compiled = CompiledPass(mode)

    def above_vacuum(self, fitted: Tensor, graph: BatchGraph) -> Tensor:
        """Subtracts the output of an isolated atom, for the types that have a vacuum energy."""
        if "lone_node" not in graph.inputs:
            return fitted
        rows = graph.inputs["lone_node"].index_select(0, graph.node_type[: len(fitted)])
        return fitted - functional.pad(fitted, (0, 0, 0, 1)).index_select(0, rows)

    @torch.no_grad()
    def folded_bias(self) -> Tensor:
        """Returns the (types, width) bias for programs that add one to `outputs` and skip `above_vacuum`."""
        bias, lone = self.fitting.bias.clone(), self.rules.lone_types
        if len(lone):
            atom = Frame(
                location="", types=lone[:1], coord=np.zeros((1, 3)), box=np.eye(3), periodic=(False,) * 3
            )
            graph = build_graph([atom], NeighbourFinder(self.rules)).expand(self.unit)
            fitted = self.outputs(graph, graph.vectors, ())[0]
            bias -= functional.pad(fitted, (0, 0, 0, 1))[graph.inputs["lone_node"]]
        return bias

    def forward(
        self,
        graph: CompactGraph,
        derivatives: Collection[str] = ("force", "virial"),
        baseline_bias: Tensor | None = None,
        pairs: AtomPairs | None = None,
    ) -> Tensors:
        """Returns the outputs under the names of their labels, each as (frames, width) or (atoms, width).

        `derivatives` chooses among force, virial, atom_virial and hessian, for the energy head. The
        `baseline/` outputs are those of a model that has only the (types, width) `baseline_bias`, by default
        this one's bias. Given the `pairs` of a single frame, a `training_range` adds `extrapolation`.
        """
        derivatives = derivatives if self.predicts_energy else ()
        is_training = torch.is_grad_enabled()
        if not is_training:
            self.refuse_unseen_types(graph.present_types)
        full = graph.expand(self.unit)
        with torch.set_grad_enabled(is_training or bool(derivatives)):
            vectors = full.vectors.detach().requires_grad_(bool(derivatives))
            fitted, gradient = self.outputs(full, vectors, derivatives, is_training)
            with full_precision(vectors):
                outputs = self._sum_atoms(self.above_vacuum(fitted, full), full, baseline_bias)
                if derivatives:
                    if gradient is None:
                        keeps = is_training or "hessian" in derivatives
                        (gradient,) = torch.autograd.grad(
                            fitted.sum(), vectors, create_graph=keeps, materialize_grads=True
                        )
                    outputs |= derive_outputs(gradient, vectors, full, derivatives, is_training)
        if pairs and self.training_range:
            outputs["extrapolation"] = torch.from_numpy(self.training_range.extrapolation(*pairs)[:, None])
        return outputs if is_training else {name: values.detach() for name, values in outputs.items()}

    def refuse_unseen_types(self, types: Sequence[int]) -> None:
        """Raises an `InputError` if the model was not trained on some of these types."""
        observed = self._observed.of(self.fitting.observed)
        if unseen := sorted(self.type_map[index] for index in types if not observed[index]):
            raise InputError(
                f"The model was not trained on {', '.join(unseen)}, so it cannot predict frames with such "
                "atoms. Add frames with them to the training data, or leave these frames out."
            )

    def _sum_atoms(self, fitted: Tensor, graph: BatchGraph, baseline_bias: Tensor | None) -> Tensors:
        """Adds the bias and sums over frames, in float64: at 10⁴ eV, float32 has no digits left for meV."""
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

    def read_frame(self, symbols: Any, coord: Any, box: Any, pbc: Any, **inputs: Any) -> Frame:
        """Checks the arguments of `predict`, and returns them as a frame in the model's types."""
        fields = self.rules.inputs()
        if unknown := inputs.keys() - {field.name for field in fields}:
            raise TypeError(f"This model does not take {', '.join(sorted(unknown))}.")
        names, types = np.unique(symbols, return_inverse=True)
        periodic = tuple(bool(flag) and box is not None for flag in np.broadcast_to(pbc, 3))
        stored = StoredFrame(types, periodic, {"coord": coord, "box": box, **inputs})
        sample = Sample(MemorySet("The given atoms", names.tolist(), [stored]), 0)
        return self.rules.reader(fields).read(sample)

    @torch.no_grad()
    def predict(
        self,
        symbols: Sequence[str],
        coord: Any,
        box: Any = None,
        pbc: bool | Sequence[bool] = True,
        hessian: bool = False,
        atom_virial: bool = False,
        **inputs: Any,
    ) -> Arrays:
        """Returns one frame's outputs in Å and eV, as (width,) or (atoms, width). A Hessian is (3N, 3N).

        `symbols` are names of the type map, and `inputs` are `fparam`, `aparam` and `spin` where the model
        takes them. Without a `box` the frame is not periodic. A model that knows its `training_range` also
        gives `extrapolation`, which is 0 for each atom inside that range.
        """
        graph, pairs = graph_and_pairs(self.read_frame(symbols, coord, box, pbc, **inputs), self.rules)
        asked = {"force": True, "virial": True, "hessian": hessian, "atom_virial": atom_virial}
        arrays = as_arrays(self(graph, [name for name in asked if asked[name]], pairs=pairs))
        shapes = {self.fitting.frame_output.name: (-1,), "virial": (3, 3), "hessian": (3 * len(symbols), -1)}
        return {name: values.reshape(shapes.get(name, values.shape)) for name, values in arrays.items()}


def graph_and_pairs(frame: Frame, rules: GraphRules) -> tuple[CompactGraph, AtomPairs | None]:
    """Returns the arguments `graph` and `pairs` of `AtomicModel.forward` for one frame, from one search."""
    finder = NeighbourFinder(rules, cache_mb=math.inf)
    pairs = AtomPairs.of(finder.pairs(frame), len(frame.types)) if rules.options.training_range else None
    return build_graph([frame], finder), pairs


def as_arrays(outputs: Tensors) -> Arrays:
    """Returns a model's outputs as float64 arrays on the host, without those of the baseline."""
    return {
        n: values.double().cpu().numpy() for n, values in outputs.items() if not n.startswith("baseline/")
    }

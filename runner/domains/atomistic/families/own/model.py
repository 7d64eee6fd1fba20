"""Makes a potential of any network from a graph to the energy of each atom."""

from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from runner.contracts import InputError, OptionError
from runner.domains.atomistic.config.models import ENERGY_HEAD, parse_section
from runner.domains.atomistic.families.own.options import CustomOptions
from runner.domains.atomistic.graph import BatchGraph, CompactGraph, Graph
from runner.domains.atomistic.model import AtomicModel, OutputBias, family_named_by
from runner.domains.atomistic.model.recompute import recomputing


class Potential(AtomicModel):
    """Wraps a `network` that has a cut-off `rcut` in Å, and maps a `Graph` to (atoms,) energies in eV.

    The wrapper adds the wall and the output bias, and takes the derivatives.
    """

    def __init__(
        self,
        network: Any,
        type_map: list[str],
        vacuum_energies: dict[str, float | None] | None = None,
        short_range: dict[str, Any] | None = None,
        training_range: bool | None = None,
    ) -> None:
        if not isinstance(network, nn.Module) or getattr(network, "rcut", None) is None:
            problem = (
                "a model for atoms must be a module with an attribute rcut, its cut-off in Å. Add that "
                "attribute, or choose a built-in model such as model=moments."
            )
            raise OptionError("model._target_", type(network).__name__, problem)
        options = {
            "type_map": type_map,
            "rcut": float(network.rcut),  # type: ignore[arg-type]
            "fitting": ENERGY_HEAD,
            "vacuum_energies": vacuum_energies,
            "short_range": short_range or {},
            "training_range": training_range,
        }
        super().__init__(parse_section(CustomOptions, options, "model"))
        self.family = family_named_by(getattr(network, "options_class", None)) or self.family
        self.network, self.fitting = network, OutputBias(self.rules)
        patterns = getattr(network, "repeated_blocks", None) or ()
        self._layers = [
            layer
            for path, layer in network.named_modules()
            if any(path.count(".") == each.count(".") and fnmatchcase(path, each) for each in patterns)
        ]
        self.recomputes = False if self._layers else None

    def atomic_outputs(self, graph: BatchGraph, vectors: Tensor, shortcuts: bool) -> Tensor:
        with recomputing(self._layers, self.recomputes and shortcuts):
            energies = self.network(Graph(*graph[:4], vectors.T.contiguous()))
        if (shape := getattr(energies, "shape", None)) != graph.node_type.shape:
            given = type(energies).__name__ if shape is None else tuple(shape)
            raise InputError(
                "model: the network must return one energy for each atom, of shape "
                f"{(len(graph.node_type),)}, not {given}."
            )
        return energies[:, None]

    def compile(self, mode: str = "default") -> None:  # type: ignore[override]
        problem = (
            "a compiled network cannot be differentiated twice, which training on forces needs. Set it to "
            "false."
        )
        raise OptionError("training.compile", "true", problem)

    def as_program(self, compact: CompactGraph, *_: Any) -> tuple[nn.Module, tuple[Tensor, ...]]:
        """Returns the module and the tensors that `export format=program` traces for a call of `forward`."""
        graph = compact.expand(self.unit)
        return _Energies(self), (*graph[:4], graph.vectors.T.contiguous())


class _Energies(nn.Module):
    """Maps the tensors of a `Graph` to float64 (atoms,) energies, with the wall and the bias."""

    bias: Tensor

    def __init__(self, potential: Potential) -> None:
        super().__init__()
        self.network, self.wall = potential.network, potential.wall
        self.register_buffer("bias", potential.folded_bias())

    def forward(
        self, types: Tensor, frame: Tensor, centre: Tensor, neighbour: Tensor, vectors: Tensor
    ) -> Tensor:
        energies = self.bias[types, 0] + self.network(Graph(types, frame, centre, neighbour, vectors))
        if self.wall is None:
            return energies
        return energies + self.wall.atom_energies(types, centre, neighbour, vectors.T)

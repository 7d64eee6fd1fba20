"""The output bias, and the heads that turn features into an energy, tensor, spectrum or property."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from runner.contracts import OptionError
from runner.domains.atomistic.config.models import FittingOptions
from runner.domains.atomistic.data import Field
from runner.domains.atomistic.graph import BatchGraph, GraphRules
from runner.domains.atomistic.model.layers import FittingNet
from runner.domains.precision import full_precision


class Features(NamedTuple):
    """What a descriptor gives to a `Head`."""

    invariant: Tensor
    """(centres, width): the descriptor D."""
    equivariant: Tensor
    """(centres, 3, M): vectors that rotate with the frame."""


def output_fields(fitting: FittingOptions) -> tuple[Field, Field]:
    """Returns what a head predicts for a frame and for each atom, named as the labels are."""
    name, width = {
        "ener": ("energy", 1),
        "dipole": ("dipole", 3),
        "polar": ("polarizability", 9),
        "dos": ("dos", fitting.numb_dos),
        "property": (fitting.property_name, fitting.task_dim),
        "denoise": ("displacement", 3),
    }[fitting.type or "ener"]
    if name is None or width is None:
        raise OptionError(
            "model.fitting.type",
            fitting.type,
            "without data, this head needs its sizes: numb_dos for dos, or property_name and task_dim for "
            "property.",
        )
    return Field(name, False, width), Field("atom_ener" if name == "energy" else f"atom_{name}", True, width)


class Standardise(nn.Module):
    """Shifts and scales an input, such as `fparam`, by its statistics in the training data."""

    mean: Tensor
    std: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("std", torch.ones(width))

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.std


class OutputBias(nn.Module):
    """Holds the bias of each type. An atom's output is what the network gives, plus its type's `offsets`."""

    bias: Tensor
    """(types, width) float64: each atom's share of the labels."""
    spread: Tensor
    """(types, width) float64: the standard deviation of what the bias leaves of the labels."""
    observed: Tensor
    """(types,): 1 for those that the model has been trained on."""

    def __init__(self, rules: GraphRules) -> None:
        super().__init__()
        self.options = rules.options.fitting
        self.frame_output, self.atom_output = output_fields(self.options)
        shape = (len(rules.type_map), self.frame_output.width)
        self.register_buffer("bias", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("spread", torch.ones(shape, dtype=torch.float64))
        self.register_buffer("observed", torch.ones(shape[0], dtype=torch.int64))

    def offsets(self, bias: Tensor) -> Tensor:
        """Returns the (types, width) values that are added to the network's output, given a bias."""
        return bias


class Head(OutputBias):
    """DeePMD-kit's fitting nets. This class passes their output on, as an energy or a density of states."""

    case_code: Tensor
    is_scalar = True
    """Whether the head reads only the invariant features."""

    def __init__(self, rules: GraphRules, descriptor_width: int, embedding_width: int, by_type: bool) -> None:
        """Builds the nets for `Features` of these two widths: one for all types, or one for each `by_type`.

        In the second case, the rules must sort the centres by type.
        """
        super().__init__(rules)
        options = self.options
        self.embedding_width = embedding_width
        extras = [field for field in rules.inputs() if field.name in ("fparam", "aparam")]
        self.inputs = nn.ModuleDict({field.name: Standardise(field.width) for field in extras})
        input_width = descriptor_width + sum(field.width for field in extras) + options.dim_case_embd
        widths = [input_width, *options.neuron, self.net_width()]
        self.net_types = rules.has_output.nonzero()[0].tolist() if by_type else None
        keys = map(str, self.net_types) if self.net_types else ["all"]
        self.nets = nn.ModuleDict(
            {key: FittingNet(widths, options.activation_function, options.resnet_dt) for key in keys}
        )
        case_code = torch.arange(options.dim_case_embd) == options.case_index
        self.register_buffer(
            "case_code", case_code.to(torch.get_default_dtype()), persistent=bool(len(case_code))
        )

    def net_width(self) -> int:
        """Returns the number of outputs of a fitting net."""
        return self.frame_output.width

    def read_out(self, fitted: Tensor, equivariant: Tensor, types: Tensor) -> Tensor:
        """Turns the nets' outputs into those of the centres, whose (centres,) `types` are given."""
        return fitted

    def with_inputs(self, features: Tensor, graph: BatchGraph) -> Tensor:
        """Appends `fparam`, `aparam` and the case code to (centres, width) features."""
        if not (self.inputs or len(self.case_code)):
            return features
        extras = [standardise(graph.inputs[name]) for name, standardise in self.inputs.items()]
        return torch.cat([features, *extras, self.case_code.expand(len(features), -1)], 1)

    def forward(self, features: Features, graph: BatchGraph) -> Tensor:
        """Returns the (centres, width) outputs, without their bias."""
        inputs = self.with_inputs(features.invariant, graph)
        parts: Sequence[Tensor] = [inputs]
        if self.net_types:
            parts = inputs.split([graph.centres_of_type[t] for t in self.net_types])
        fitted = torch.cat([net(part) for net, part in zip(self.nets.values(), parts, strict=True)])
        with full_precision(fitted):
            return self.read_out(fitted, features.equivariant, graph.node_type[: len(fitted)])


class PropertyHead(Head):
    """Predicts any property, in units of its labels' spread."""

    def read_out(self, fitted: Tensor, equivariant: Tensor, types: Tensor) -> Tensor:
        return fitted * self.spread[types].to(fitted.dtype)


class VectorHead(Head):
    """Combines the equivariant features into a dipole, or into the move that undoes noise."""

    is_scalar = False

    def net_width(self) -> int:
        return self.embedding_width

    def offsets(self, bias: Tensor) -> Tensor:
        return torch.zeros_like(bias)

    def read_out(self, fitted: Tensor, equivariant: Tensor, types: Tensor) -> Tensor:
        return (equivariant * fitted[:, None]).sum(-1)


class PolarHead(Head):
    """Predicts scale · Vᵀ O V + β I. The scale leaves β alone, so the first guess is the labels' mean."""

    scale: Tensor
    is_scalar = False

    def __init__(self, rules: GraphRules, *sizes: Any) -> None:
        super().__init__(rules, *sizes)
        self.register_buffer(
            "scale", torch.tensor(rules.per_type("fitting.scale", self.options.scale).tolist())
        )

    def net_width(self) -> int:
        return self.embedding_width if self.options.fit_diag else self.embedding_width**2

    def offsets(self, bias: Tensor) -> Tensor:
        isotropic = bias[:, ::4].mean(1, keepdim=True) * self.options.shift_diag
        return isotropic * torch.eye(3, device=bias.device).flatten()

    def read_out(self, fitted: Tensor, equivariant: Tensor, types: Tensor) -> Tensor:
        if self.options.fit_diag:
            mixed = equivariant * fitted[:, None]
        else:
            matrix = fitted.unflatten(1, (self.embedding_width, -1))
            mixed = equivariant @ ((matrix + matrix.mT) / 2)
        return (mixed @ equivariant.mT).flatten(1) * self.scale[types, None]


HEADS: dict[str, type[Head]] = {
    "ener": Head,
    "dos": Head,
    "property": PropertyHead,
    "dipole": VectorHead,
    "denoise": VectorHead,
    "polar": PolarHead,
}

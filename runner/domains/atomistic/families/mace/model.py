"""Wraps the model of the mace-torch package as a network for `Potential`."""

import os
import sys
from contextlib import redirect_stdout
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from runner.base.errors import import_extra, suggest
from runner.contracts import InputError, OptionError
from runner.domains.atomistic.families.mace.options import MaceOptions
from runner.domains.atomistic.graph import Graph
from runner.domains.precision import full_precision

PLAIN_OPTIONS = (
    "num_bessel",
    "num_polynomial_cutoff",
    "max_ell",
    "num_interactions",
    "correlation",
    "radial_MLP",
    "radial_type",
    "pair_repulsion",
    "distance_transform",
    "apply_cutoff",
    "use_edge_irreps_first",
    "use_reduced_cg",
    "use_so3",
    "use_agnostic_product",
    "use_last_readout_only",
    "heads",
)
"""The options that MACE's constructor takes as they are."""
IRREPS_OPTIONS = ("hidden_irreps", "MLP_irreps", "edge_irreps")
CLASS_OPTIONS = {
    "interaction_first": ("interaction_cls_first", "interaction_classes"),
    "interaction": ("interaction_cls", "interaction_classes"),
    "readout": ("readout_cls", "readout_classes"),
}
"""For each option that names a class: the constructor's argument, and MACE's table of such classes."""


class Mace(nn.Module):
    """Holds a `ScaleShiftMACE` as `model`, which takes MACE's state dicts.

    The energies leave out the model's E0s, since the output bias takes their place.
    """

    options_class = MaceOptions
    repeated_blocks = ("model.interactions.*", "model.products.*")
    numbers: Tensor
    """(types,) atomic numbers."""

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.options = parsed = MaceOptions.parse(options)
        self.rcut = parsed.rcut
        self.head = _head_index(parsed)
        self._is_checked = False
        self.register_buffer("numbers", torch.tensor(_atomic_numbers("type_map", parsed.type_map)), False)
        self.model = build_mace(parsed)

    def forward(self, graph: Graph) -> Tensor:
        """Returns the (atoms,) energies in eV, without the E0s."""
        e0s = self.e0s()
        energies = node_energies(self.model, self.numbers[graph.types], graph, self.head)
        return energies - e0s[graph.types]

    def e0s(self) -> Tensor:
        """Returns the (types,) E0s of the chosen head, in eV."""
        self._check_loaded_buffers()
        columns = (self.numbers[:, None] == self.model.atomic_numbers).int().argmax(1)
        return torch.atleast_2d(self.model.atomic_energies_fn.atomic_energies)[self.head][columns]

    def _check_loaded_buffers(self) -> None:
        """Refuses weights for another cut-off or other elements. It runs once."""
        if self._is_checked:
            return
        if abs(float(self.model.r_max) - self.rcut) > 1e-5:
            raise OptionError(
                "model.rcut",
                self.rcut,
                f"the weights are for {float(self.model.r_max):g} Å. Give that cut-off.",
            )
        if not torch.isin(self.numbers, known := self.model.atomic_numbers).all():
            problem = f"its weights are for the atomic numbers {known.tolist()}"
            raise InputError(
                f"model: {problem}, but the data has {self.options.type_map}. Leave out the frames with "
                "other elements."
            )
        self._is_checked = True


def build_mace(options: MaceOptions) -> Any:
    """Returns a new `ScaleShiftMACE`, whose E0s and shift are 0 and whose scale is 1."""
    elements = sorted(_atomic_numbers("elements", options.elements or options.type_map))
    modules = import_mace()
    irreps = import_extra("e3nn.o3", "mace").Irreps
    arguments = {key: getattr(options, key) for key in PLAIN_OPTIONS}
    arguments |= {key: irreps(text) for key in IRREPS_OPTIONS if (text := getattr(options, key))}
    for key, (argument, table) in CLASS_OPTIONS.items():
        name, classes = getattr(options, key), getattr(modules, table)
        if name not in classes:
            raise OptionError(f"model.{key}", name, suggest(name, classes))
        arguments[argument] = classes[name]
    by_head = (len(options.heads),) if options.heads else ()
    return modules.ScaleShiftMACE(
        **arguments,
        r_max=options.rcut,
        gate=modules.gate_dict[str(options.gate)],
        num_elements=len(elements),
        atomic_numbers=elements,
        atomic_energies=np.zeros((*by_head, len(elements))),
        avg_num_neighbors=options.avg_num_neighbors or 1.0,
        atomic_inter_scale=np.ones(by_head).tolist(),
        atomic_inter_shift=np.zeros(by_head).tolist(),
    )


def node_energies(model: Any, numbers: Tensor, graph: Graph, head: int) -> Tensor:
    """Returns the (atoms,) energies in eV of a `ScaleShiftMACE`'s head, for (atoms,) atomic `numbers`."""
    vectors, count = graph.vectors, len(numbers)
    data = {
        # It takes the pairs' vectors as shifts between positions that are all zero.
        "positions": vectors.new_zeros(count, 3),
        "shifts": vectors,
        "unit_shifts": torch.zeros_like(vectors),
        "edge_index": torch.stack([graph.centre, graph.neighbour]),
        "node_attrs": (numbers[:, None] == model.atomic_numbers).to(vectors.dtype),
        "batch": torch.zeros_like(numbers),
        "head": numbers.new_full((1,), head),
        "ptr": torch.arange(2, device=vectors.device) * count,
        "cell": vectors.new_zeros(3, 3),
    }
    with full_precision(vectors):  # Its contractions fail under autocast.
        return model(data, training=model.training, compute_force=False)["node_energy"]


def _head_index(options: MaceOptions) -> int:
    """Returns the position of `head` among the `heads`. Only a single head need not be named."""
    heads = options.heads or ["Default"]
    if options.head is None and len(heads) == 1:
        return 0
    if options.head not in heads:
        raise OptionError("model.head", options.head, f"choose one of the model's heads: {', '.join(heads)}.")
    return heads.index(options.head)


def _atomic_numbers(key: str, symbols: list[str] | None) -> list[int]:
    numbers = import_extra("ase.data", "mace").atomic_numbers
    if not symbols or not all(numbers.get(symbol) for symbol in symbols):
        raise OptionError(f"model.{key}", symbols, "MACE needs chemical symbols, such as [O, H].")
    return [numbers[symbol] for symbol in symbols]


def import_mace() -> Any:
    """Imports MACE's modules, and restores the safe default of `torch.load`.

    The import turns that default off, which its e3nn needs only at that moment.
    """
    key = "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"
    was_set = key in os.environ
    with redirect_stdout(sys.stderr):  # It prints a remark, and commands' output is read by programs.
        modules = import_extra("mace.modules", "mace")
    if not was_set:
        os.environ.pop(key, None)
    return modules

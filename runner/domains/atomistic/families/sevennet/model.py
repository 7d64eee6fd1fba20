"""Wraps a published model of the sevenn package as a network for `Potential`."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.base.errors import import_extra
from runner.contracts import InputError, OptionError
from runner.domains.atomistic.families.sevennet.options import SevenNetOptions
from runner.domains.atomistic.graph import Graph
from runner.domains.precision import default_dtype, full_precision

UNUSED_MODULES = ("onehot_idx_to_onehot", "reduce_total_enegy", "force_output")
"""SevenNet's one-hot encoding, which is always float32, and its sum over atoms and its forces."""


class SevenNet(nn.Module):
    """Holds the modules of a published SevenNet as `model`, with their published weights."""

    options_class = SevenNetOptions
    repeated_blocks = None
    rows: Tensor
    """(types,): the position of each type among the published elements."""

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.options = parsed = SevenNetOptions.parse(options)
        elements = published_elements(parsed.pretrained)
        type_map = parsed.type_map or elements
        if unknown := [name for name in type_map if name not in elements]:
            problem = f"has no weights for {', '.join(unknown)}. Its elements are {', '.join(elements)}."
            raise OptionError("model.pretrained", parsed.pretrained, problem)
        self.register_buffer("rows", torch.tensor([elements.index(name) for name in type_map]), False)
        checkpoint = _checkpoint(parsed.pretrained)
        self.rcut = float(checkpoint.config["cutoff"])
        if parsed.rcut != self.rcut:
            raise OptionError(
                "model.rcut", parsed.rcut, f"the weights are for {self.rcut:g} Å. Give that cut-off."
            )
        self.num_hops = int(checkpoint.config["num_convolution_layer"])
        self.num_elements = len(elements)
        with default_dtype(torch.float32):  # sevenn loads its checkpoints only in that precision.
            modules = checkpoint.build_model().named_children()
        self.model = nn.ModuleDict({name: each for name, each in modules if name not in UNUSED_MODULES})
        self.model.to(torch.get_default_dtype())

    def forward(self, graph: Graph) -> Tensor:
        """Returns the (atoms,) energies in eV, with the model's own shift for each element."""
        rows = self.rows[graph.types]
        one_hot = functional.one_hot(rows, self.num_elements).to(graph.vectors.dtype)
        data = {
            "x": one_hot,
            "node_attr": one_hot,
            "atom_type": rows,
            "edge_index": torch.stack([graph.centre, graph.neighbour]),
            "edge_vec": graph.vectors,
        }
        with full_precision(graph.vectors):  # The published weights were trained in float32.
            for module in self.model.values():
                data = module(data)
        return data["atomic_energy"][:, 0]


def published_elements(name: str) -> list[str]:
    """Returns the chemical symbols that a published model was trained on, in the order of its weights."""
    row_of_number = _checkpoint(name).config["_type_map"]
    symbols = import_extra("ase.data", "sevennet").chemical_symbols
    return [symbols[number] for number in sorted(row_of_number, key=row_of_number.get)]


@functools.cache
def _checkpoint(name: str) -> Any:
    """Opens a checkpoint inside the installed sevenn package."""
    try:
        util = import_extra("sevenn.util", "sevennet")
    except ValueError as error:  # It refuses the e3nn that MACE needs.
        raise InputError(f"sevenn: {error} Install '.[sevennet]' in an environment without MACE.") from error
    # Given only the name, sevenn would prefer a file of that name in the working directory.
    return util.load_checkpoint(util.pretrained_name_to_path(name))

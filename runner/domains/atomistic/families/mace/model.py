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


class Mace(nn.Module):
    """Holds a `ScaleShiftMACE` as `model`, which takes MACE's state dicts.

    The output bias replaces its E0s.
    """

    options_class = MaceOptions
    repeated_blocks = ("model.interactions.*", "model.products.*")
    numbers: Tensor
    """(types,) atomic numbers."""

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.options = parsed = MaceOptions.parse(options)
        self.rcut = parsed.rcut
        self._is_checked = False

        elements = sorted(_atomic_numbers("elements", parsed.elements or parsed.type_map))
        self.register_buffer("numbers", torch.tensor(_atomic_numbers("type_map", parsed.type_map)), False)
        modules = _import_mace()
        irreps = import_extra("e3nn.o3", "mace").Irreps
        for key in ("interaction_first", "interaction"):
            if (name := getattr(parsed, key)) not in modules.interaction_classes:
                raise OptionError(f"model.{key}", name, suggest(name, modules.interaction_classes))
        same = (
            "num_bessel",
            "num_polynomial_cutoff",
            "max_ell",
            "num_interactions",
            "correlation",
            "radial_MLP",
        )
        self.model = modules.ScaleShiftMACE(
            **{key: getattr(parsed, key) for key in same},
            r_max=parsed.rcut,
            interaction_cls=modules.interaction_classes[parsed.interaction],
            interaction_cls_first=modules.interaction_classes[parsed.interaction_first],
            hidden_irreps=irreps(parsed.hidden_irreps),
            MLP_irreps=irreps(parsed.MLP_irreps),
            gate=nn.functional.silu,
            num_elements=len(elements),
            atomic_numbers=elements,
            atomic_energies=np.zeros(len(elements)),
            avg_num_neighbors=parsed.avg_num_neighbors or 1.0,
            atomic_inter_scale=1.0,
            atomic_inter_shift=0.0,
        )

    def forward(self, graph: Graph) -> Tensor:
        """Returns the (atoms,) energies in eV."""
        self._check_loaded_buffers()
        vectors, count = graph.vectors, len(graph.types)
        data = {
            # It takes the pairs' vectors as shifts between positions that are all zero.
            "positions": vectors.new_zeros(count, 3),
            "shifts": vectors,
            "unit_shifts": torch.zeros_like(vectors),
            "edge_index": torch.stack([graph.centre, graph.neighbour]),
            "node_attrs": (self.numbers[graph.types, None] == self.model.atomic_numbers).to(vectors.dtype),
            "batch": torch.zeros_like(graph.types),
            "ptr": torch.arange(2, device=vectors.device) * count,
            "cell": vectors.new_zeros(3, 3),
        }
        with full_precision(vectors):  # Its contractions fail under autocast.
            return self.model(data, training=self.training, compute_force=False)["node_energy"]

    def _check_loaded_buffers(self) -> None:
        """Refuses weights for another cut-off or other elements, and zeroes their E0s. It runs once."""
        if self._is_checked:
            return
        if abs(float(self.model.r_max) - self.rcut) > 1e-5:
            raise OptionError("model.rcut", self.rcut, f"the weights are for {float(self.model.r_max):g} Å.")
        if not torch.isin(self.numbers, known := self.model.atomic_numbers).all():
            problem = f"its weights are for the atomic numbers {known.tolist()}"
            raise InputError(f"model: {problem}, but the data has {self.options.type_map}.")
        self.model.atomic_energies_fn.atomic_energies.zero_()
        self._is_checked = True


def _atomic_numbers(key: str, symbols: list[str] | None) -> list[int]:
    numbers = import_extra("ase.data", "mace").atomic_numbers
    if not symbols or not all(numbers.get(symbol) for symbol in symbols):
        raise OptionError(f"model.{key}", symbols, "MACE needs chemical symbols.")
    return [numbers[symbol] for symbol in symbols]


def _import_mace() -> Any:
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

"""A trained potential as an ASE calculator."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import nn

import runner
from runner.base.errors import import_extra
from runner.contracts import InputError

if TYPE_CHECKING:
    from ase.calculators import calculator as ase_calculator
else:
    ase_calculator = import_extra("ase.calculators.calculator", "atomistic")

VOIGT = ([0, 1, 2, 1, 0, 0], [0, 1, 2, 2, 2, 1])


class Calculator(ase_calculator.Calculator):
    """Energy, forces and stress from a run directory, a model file or a module, always by the exact net.

    `names` maps chemical symbols to the model's type names where they differ. A model that takes `fparam`
    reads it from `atoms.info`, and `aparam` or `spin` from `atoms.arrays`. `trust` is `runner.load`'s.
    """

    implemented_properties = ["energy", "free_energy", "energies", "forces", "stress"]  # noqa: RUF012

    def __init__(
        self,
        model: str | PathLike[str] | nn.Module,
        device: str | None = None,
        names: dict[str, str] | None = None,
        trust: bool = False,
    ) -> None:
        super().__init__()
        module: Any = model if isinstance(model, nn.Module) else runner.load(Path(model), trust=trust)
        if not getattr(module, "predicts_energy", False):
            raise InputError("A calculator needs an atomistic model with the ener head.")
        self.model = module if device is None else module.to(device)
        self.names = names or {}

    def _inputs(self, atoms: Any) -> dict[str, Any]:
        stores = {
            field.name: atoms.arrays if field.per_atom else atoms.info for field in self.model.rules.inputs()
        }
        return {name: store[name] for name, store in stores.items() if name in store}

    def check_state(self, atoms: Any, tol: float = 1e-15) -> list[str]:
        """ASE would keep its last results after a change of the extra inputs alone."""
        changes = list(super().check_state(atoms, tol))
        if not changes:
            last, now = self._last_inputs, self._inputs(atoms)
            if last.keys() != now.keys() or not all(np.array_equal(last[name], now[name]) for name in now):
                changes.append("inputs")
        return changes

    def calculate(
        self,
        atoms: Any = None,
        properties: Sequence[str] = ("energy",),
        system_changes: Sequence[str] = tuple(ase_calculator.all_changes),
    ) -> None:
        super().calculate(atoms, properties, system_changes)
        atoms = self.atoms
        self._last_inputs: dict[str, Any] = {
            name: np.array(values) for name, values in self._inputs(atoms).items()
        }
        symbols = [self.names.get(symbol, symbol) for symbol in atoms.get_chemical_symbols()]
        outputs = self.model.predict(
            symbols, atoms.positions, atoms.cell.array, atoms.pbc, **self._last_inputs
        )
        energy = float(outputs["energy"][0])
        self.results = {
            "energy": energy,
            "free_energy": energy,
            "energies": outputs["atom_ener"][:, 0],
            "forces": outputs["force"],
        }
        if "force_mag" in outputs:
            self.results["force_mag"] = outputs["force_mag"]
        if atoms.cell.rank == 3:
            self.results["stress"] = -(outputs["virial"] + outputs["virial"].T)[VOIGT] / (
                2 * atoms.get_volume()
            )

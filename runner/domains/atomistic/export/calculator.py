"""A trained potential as an ASE calculator."""

from collections.abc import Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

import runner
from runner.base.errors import import_extra
from runner.contracts import Arrays, InputError
from runner.domains.atomistic.data.charges import with_charge_spin
from runner.domains.atomistic.fused import fuse
from runner.domains.atomistic.model.committee import combine

if TYPE_CHECKING:
    from ase import symbols as ase_symbols
    from ase.calculators import calculator as ase_calculator
else:
    ase_calculator = import_extra("ase.calculators.calculator", "atomistic")
    ase_symbols = import_extra("ase.symbols", "atomistic")

VOIGT = ([0, 1, 2, 1, 0, 0], [0, 1, 2, 2, 2, 1])
Model = str | PathLike[str] | nn.Module


class _Member:
    """Evaluates one model, through tables where it can, and notices when the model's weights change."""

    def __init__(self, model: Any, exact: bool, is_shared: bool) -> None:
        """`is_shared` tells that the caller holds the module too, and so may go on training it."""
        self.model, self._exact, self.is_shared = model, exact, is_shared
        self._prepare()

    def _tensors(self) -> list[torch.Tensor]:
        return [*self.model.parameters(), *self.model.buffers()]

    def _prepare(self) -> None:
        self._fused = None if self._exact else fuse(self.model)
        # Values are compared, since torch does not count the changes that are made through `.data`.
        is_watched = self.is_shared or self._fused
        self._weights = [each.detach().clone() for each in self._tensors()] if is_watched else None

    def has_changed(self) -> bool:
        """Returns whether the weights, their precision or their device differ from those last used."""
        if self._weights is None:
            return False
        tensors = self._tensors()
        return len(tensors) != len(self._weights) or not all(
            (now.dtype, now.device) == (then.dtype, then.device) and now.equal(then)
            for now, then in zip(tensors, self._weights, strict=True)
        )

    def predict(self, *frame: Any, atom_virial: bool, **inputs: Any) -> Arrays:
        """Returns what `AtomicModel.predict` does. Of the `inputs`, it uses those that this model takes."""
        inputs = {each.name: inputs[each.name] for each in self.model.rules.inputs() if each.name in inputs}
        if self.has_changed():
            self._prepare()
        outputs = self._fused and self._fused.predict(self.model.read_frame(*frame, **inputs), atom_virial)
        return outputs or self.model.predict(*frame, atom_virial=atom_virial, **inputs)


class Calculator(ase_calculator.Calculator):
    """Gives ASE the energy, forces and stress of a run directory, a model file or a module.

    A list of them is a committee. It gives their mean, and as further properties `energy_deviation` in eV and
    the (atoms,) `force_deviation` in eV/Å. A model that knows the range of its training data also gives the
    (atoms,) `extrapolation`, which is 0 inside that range.

    On the CPU, a float32 model looks its functions of the distance up in tables if its family allows that.
    `exact` turns the tables off.

    `names` maps chemical symbols to the model's type names where they differ. A model that takes `fparam`
    reads it from `atoms.info`, and `aparam` or `spin` from `atoms.arrays`. The other arguments are those of
    `runner.load`.
    """

    implemented_properties = ["energy", "free_energy", "energies", "forces", "stress", "stresses"]  # noqa: RUF012

    def __init__(
        self,
        model: Model | Sequence[Model],
        device: str | None = None,
        names: dict[str, str] | None = None,
        trust: bool = False,
        weights: str = "last",
        branch: str | None = None,
        exact: bool = False,
    ) -> None:
        super().__init__()
        given: list[Any] = list(model) if isinstance(model, list | tuple) else [model]
        if (weights != "last" or branch) and any(isinstance(each, nn.Module) for each in given):
            raise InputError(
                "weights and branch choose among the models that a run has saved. Give a path, not a module."
            )
        load = partial(runner.load, weights=weights, branch=branch, trust=trust)
        self.models: list[Any] = [each if isinstance(each, nn.Module) else load(Path(each)) for each in given]
        if not given or not all(getattr(module, "predicts_energy", False) for module in self.models):
            raise InputError("A calculator needs an atomistic model with the ener head.")
        if device:
            for module in self.models:
                module.to(device)
        self.model = self.models[0]
        self.names = names or {}
        self._members = [
            _Member(module, exact, module is each) for module, each in zip(self.models, given, strict=True)
        ]
        further = ["energy_deviation", "force_deviation"] if len(self.models) > 1 else []
        if any(module.training_range is not None for module in self.models):
            further.append("extrapolation")
        self.implemented_properties = [*self.implemented_properties, *further]

    def _inputs(self, atoms: Any) -> dict[str, Any]:
        """Returns the extra inputs that `atoms` has and that any member takes."""
        fields = [field for model in self.models for field in model.rules.inputs()]
        keys = with_charge_spin(atoms.info, any(field.name == "charge_spin" for field in fields))
        stores = {field.name: atoms.arrays if field.per_atom else keys for field in fields}
        return {name: store[name] for name, store in stores.items() if name in store}

    def check_state(self, atoms: Any, tol: float = 1e-15) -> list[str]:
        """Also reports a change of the extra inputs or of the weights, which ASE would not notice."""
        changes = list(super().check_state(atoms, tol))
        if not changes:
            last, now = self._last_inputs, self._inputs(atoms)
            if last.keys() != now.keys() or not all(np.array_equal(last[name], now[name]) for name in now):
                changes.append("inputs")
            if any(member.is_shared and member.has_changed() for member in self._members):
                changes.append("weights")
        return changes

    def calculate(
        self,
        atoms: Any = None,
        properties: Sequence[str] = ("energy",),
        system_changes: Sequence[str] = tuple(ase_calculator.all_changes),
    ) -> None:
        """Evaluates all members of the committee, and stores their mean in `results`."""
        super().calculate(atoms, properties, system_changes)
        atoms = self.atoms
        self._last_inputs: dict[str, Any] = {
            name: np.array(values) for name, values in self._inputs(atoms).items()
        }
        numbers, kinds = np.unique(atoms.numbers, return_inverse=True)
        symbols = np.array([self.names.get(each, each) for each in ase_symbols.Symbols(numbers)])[kinds]
        frame = symbols, atoms.positions, atoms.cell.array, atoms.pbc
        by_atom = "stresses" in properties
        outputs = combine(
            [each.predict(*frame, atom_virial=by_atom, **self._last_inputs) for each in self._members]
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
        if "extrapolation" in outputs:
            self.results["extrapolation"] = outputs["extrapolation"][:, 0]
        if "force_deviation" in outputs:
            self.results["energy_deviation"] = outputs["energy_deviation"].item()
            self.results["force_deviation"] = outputs["force_deviation"][:, 0]
        if atoms.cell.rank == 3:
            self.results["stress"] = _stresses(outputs["virial"], atoms.get_volume())[0]
            if by_atom:
                self.results["stresses"] = _stresses(outputs["atom_virial"], atoms.get_volume())


def _stresses(virials: np.ndarray, volume: float) -> np.ndarray:
    """Turns virials into (rows, 6) stresses in eV/Å³, in Voigt order."""
    matrices = virials.reshape(-1, 3, 3)
    return -(matrices + matrices.transpose(0, 2, 1))[:, *VOIGT] / (2 * volume)

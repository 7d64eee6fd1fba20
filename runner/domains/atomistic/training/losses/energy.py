"""The losses on energies and their derivatives."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from runner.domains.atomistic.config.losses import EnerLossOptions, EnerSpinLossOptions
from runner.domains.atomistic.data import HESSIAN, Field
from runner.domains.atomistic.graph import GraphRules, Tensors
from runner.domains.atomistic.training.losses.terms import (
    BatchValues,
    ExtensiveTerm,
    Loss,
    Penalty,
    StoredWidth,
    Term,
    huber,
    smooth_absolute,
)

ENERGY = Field("energy", False, 1)
ATOM_ENERGY = Field("atom_ener", True, 1)
COEFFICIENT = Field("atom_ener_coeff", True, 1, default=1.0)
FORCE = Field("force", True, 3)
MAGNETIC_FORCE = Field("force_mag", True, 3)
VIRIAL = Field("virial", False, 9)
ATOM_PREF = Field("atom_pref", True, 1)


def _sum_frames(values: Tensor, known: BatchValues) -> Tensor:
    """Sums (atoms, width) values over each frame."""
    zeros = values.new_zeros(len(known["num_atoms"]), values.shape[1])
    return zeros.index_add(0, known["atom_frame"], values)


class WeightedEnergyTerm(ExtensiveTerm):
    """Compares the energy with the sum of the atomic energies, weighted by `atom_ener_coeff`."""

    def predicted(self, outputs: Tensors, known: BatchValues) -> Tensor:
        return _sum_frames(outputs[ATOM_ENERGY.name] * known[COEFFICIENT.name], known)


@dataclass(frozen=True, kw_only=True)
class ForceTerm(Term):
    """Compares forces. The penalty may take each error `relative` to the force, or only its norm."""

    relative: float | None = None
    use_norm: bool = False

    def standardise(self, error: Tensor, known: BatchValues) -> Tensor:
        if self.relative is not None:
            error = error / (known[FORCE.name].norm(dim=1, keepdim=True) + self.relative)
        return error.norm(dim=1, keepdim=True) if self.use_norm else error


class WeightedForceTerm(ForceTerm):
    """Compares forces, with each atom weighted by `atom_pref`."""

    def pool(self, values: Tensor, known: BatchValues) -> Tensor:
        return values.mean(1) * known[ATOM_PREF.name][:, 0]


class GeneralisedForceTerm(Term):
    """Compares each frame's forces along the generalised coordinates that `drdq` defines."""

    @property
    def per_atom(self) -> bool:
        return False

    def error(self, difference: Tensor, known: BatchValues) -> Tensor:
        return _sum_frames((known["drdq"].unflatten(1, (3, -1)) * difference[..., None]).sum(1), known)


class HessianTerm(Term):
    """Compares Hessians, averaged over each frame's (3N)² entries."""

    def predicted(self, outputs: Tensors, known: BatchValues) -> Tensor:
        # A batch without this label skips the Hessian. No row of the substitute counts, but it reaches the
        # same weights, as all ranks must.
        substitute = outputs[FORCE.name][:1, :1]
        return outputs.get(HESSIAN.name, substitute).expand_as(known[HESSIAN.name])

    def pool(self, values: Tensor, known: BatchValues) -> Tensor:
        sizes = _sum_frames(torch.ones_like(known["atom_frame"])[:, None], known)[:, 0]
        return values.sum(1) / (3 * sizes) ** 2


class _EnergyLoss(Loss):
    """Has the terms on energies and virials, which both energy losses share."""

    heads = ("ener",)

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.reports = "mae" if self.options.loss_func == "mae" else "rmse"

    def _penalty(self, quantity: int) -> Penalty:
        """Returns the penalty on energies (0), forces (1) or virials (2)."""
        if self.options.loss_func == "smooth_mae":
            return partial(smooth_absolute, beta=self.options.beta[quantity])
        return torch.abs if self.options.loss_func == "mae" else torch.square

    def _term(self, kind: type[Term], name: str, label: Field, unit: str, quantity: int, **more: Any) -> Term:
        """Returns a term with the weights and the penalty that the options give it."""
        more.setdefault("penalty", self._penalty(quantity))
        more |= {"weights": self.options.weights(name), "is_optional": name in self.options.optional_terms}
        return kind(name=name, metric=name, label=label, unit=unit, **more)

    def _energy_terms(self) -> list[Term]:
        power = int(self._penalty(0) is torch.square and not self.options.intensive_ener_virial)
        kind, needs = (
            (WeightedEnergyTerm, (COEFFICIENT,))
            if self.options.enable_atom_ener_coeff
            else (ExtensiveTerm, ())
        )
        return [
            self._term(kind, "e", ENERGY, "eV/atom", 0, needs=needs, size_power=power, is_main=True),
            self._term(ExtensiveTerm, "v", VIRIAL, "eV/atom", 2, size_power=power, is_main=True),
            self._term(Term, "ae", ATOM_ENERGY, "eV", 0),
        ]


class EnerLoss(_EnergyLoss):
    """DeePMD-kit's loss `ener`."""

    _declared = EnerLossOptions

    def _penalty(self, quantity: int) -> Penalty:
        if not self.options.use_huber:
            return super()._penalty(quantity)
        delta = self.options.huber_delta
        return partial(huber, delta=delta[quantity] if isinstance(delta, list) else delta)

    def terms(self, rules: GraphRules, stored_width: StoredWidth) -> list[Term]:
        relative = self.options.relative_f
        num_coordinates = stored_width("drdq", True) // 3 if any(self.options.weights("gf")) else 0
        drdq = Field("drdq", True, 3 * max(num_coordinates, 1))
        return [
            self._term(
                ForceTerm,
                "f",
                FORCE,
                "eV/Å",
                1,
                relative=relative,
                use_norm=self.options.f_use_norm,
                is_main=True,
            ),
            *self._energy_terms(),
            self._term(WeightedForceTerm, "pf", FORCE, "eV/Å", 1, relative=relative, needs=(ATOM_PREF,)),
            self._term(HessianTerm, "h", HESSIAN, "eV/Å²", 1),
            self._term(GeneralisedForceTerm, "gf", FORCE, "", 1, penalty=torch.square, needs=(drdq,)),
        ]


class EnerSpinLoss(_EnergyLoss):
    """DeePMD-kit's loss `ener_spin`."""

    _declared = EnerSpinLossOptions
    needs_spin = True

    def terms(self, rules: GraphRules, stored_width: StoredWidth) -> list[Term]:
        assert rules.spin_scale is not None
        magnetic = tuple(rules.spin_scale.nonzero()[0].tolist())
        return [
            self._term(Term, "fr", FORCE, "eV/Å", 1, is_main=True),
            self._term(Term, "fm", MAGNETIC_FORCE, "eV/μB", 1, atom_types=magnetic, is_main=True),
            *self._energy_terms(),
        ]

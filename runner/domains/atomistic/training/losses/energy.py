"""Losses on energies and their derivatives."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from runner.domains.atomistic.config.losses import EnergyTermsOptions, EnerLossOptions, EnerSpinLossOptions
from runner.domains.atomistic.data.frames import HESSIAN, Field
from runner.domains.atomistic.graph import GraphRules
from runner.domains.atomistic.training.losses.terms import (
    BatchValues,
    ExtensiveTerm,
    Loss,
    Penalty,
    StoredWidth,
    Term,
    huber,
)

ENERGY = Field("energy", False, 1)
ATOM_ENERGY = Field("atom_ener", True, 1)
COEFFICIENT = Field("atom_ener_coeff", True, 1, default=1.0)
FORCE = Field("force", True, 3)
MAGNETIC_FORCE = Field("force_mag", True, 3)
VIRIAL = Field("virial", False, 9)
ATOM_PREF = Field("atom_pref", True, 1)


def _sum_frames(values: Tensor, known: BatchValues) -> Tensor:
    zeros = values.new_zeros(len(known["num_atoms"]), values.shape[1])
    return zeros.index_add(0, known["atom_frame"], values)


@dataclass(frozen=True, kw_only=True)
class WeightedEnergyTerm(ExtensiveTerm):
    def predicted(self, outputs: Mapping[str, Tensor], known: BatchValues) -> Tensor:
        return _sum_frames(outputs[ATOM_ENERGY.name] * known[COEFFICIENT.name], known)


@dataclass(frozen=True, kw_only=True)
class ForceTerm(Term):
    relative: float | None = None
    use_norm: bool = False

    def standardise(self, error: Tensor, known: BatchValues) -> Tensor:
        if self.relative is not None:
            error = error / (known[FORCE.name].norm(dim=1, keepdim=True) + self.relative)
        return error.norm(dim=1, keepdim=True) if self.use_norm else error


@dataclass(frozen=True, kw_only=True)
class WeightedForceTerm(ForceTerm):
    def pool(self, values: Tensor, known: BatchValues) -> Tensor:
        return values.mean(1) * known[ATOM_PREF.name][:, 0]


@dataclass(frozen=True, kw_only=True)
class GeneralisedForceTerm(Term):
    @property
    def per_atom(self) -> bool:
        return False

    def error(self, difference: Tensor, known: BatchValues) -> Tensor:
        return _sum_frames((known["drdq"].unflatten(1, (3, -1)) * difference[..., None]).sum(1), known)


@dataclass(frozen=True, kw_only=True)
class HessianTerm(Term):
    def predicted(self, outputs: Mapping[str, Tensor], known: BatchValues) -> Tensor:
        # A batch without this label skips the Hessian. No row of the substitute counts, but it reaches the
        # same weights, as all ranks must.
        substitute = outputs[FORCE.name][:1, :1]
        return outputs.get(HESSIAN.name, substitute).expand_as(known[HESSIAN.name])

    def pool(self, values: Tensor, known: BatchValues) -> Tensor:
        sizes = _sum_frames(torch.ones_like(known["atom_frame"])[:, None], known)[:, 0]
        return values.sum(1) / (3 * sizes) ** 2


class _EnergyLoss(Loss):
    heads = ("ener",)

    def __init__(self, options: EnergyTermsOptions, huber_deltas: list[float] | None = None) -> None:
        self._options, self._huber_deltas = options, huber_deltas
        self.reports = "mae" if options.loss_func == "mae" else "rmse"

    def _penalty(self, quantity: int) -> Penalty:
        """For energies (0), forces (1) or virials (2)."""
        if self._huber_deltas:
            return partial(huber, delta=self._huber_deltas[quantity])
        return torch.abs if self._options.loss_func == "mae" else torch.square

    def _named(self, name: str, label: Field, unit: str, quantity: int) -> dict[str, Any]:
        weights, penalty = self._options.weights(name), self._penalty(quantity)
        return {
            "name": name,
            "metric": name,
            "label": label,
            "unit": unit,
            "weights": weights,
            "penalty": penalty,
        }

    def _energy_terms(self) -> list[Term]:
        power = int(self._penalty(0) is torch.square and not self._options.intensive_ener_virial)
        is_weighted = self._options.enable_atom_ener_coeff
        return [
            (WeightedEnergyTerm if is_weighted else ExtensiveTerm)(
                **self._named("e", ENERGY, "eV/atom", 0),
                needs=(COEFFICIENT,) if is_weighted else (),
                size_power=power,
                is_main=True,
            ),
            ExtensiveTerm(**self._named("v", VIRIAL, "eV/atom", 2), size_power=power, is_main=True),
            Term(**self._named("ae", ATOM_ENERGY, "eV", 0)),
        ]


class EnerLoss(_EnergyLoss):
    """DeePMD's `ener`."""

    def __init__(self, **options: Any) -> None:
        self.options = EnerLossOptions.parse(options)
        delta = self.options.huber_delta
        deltas = delta if isinstance(delta, list) else [delta] * 3
        super().__init__(self.options, deltas if self.options.use_huber else None)

    def terms(self, rules: GraphRules, stored_width: StoredWidth) -> list[Term]:
        relative, use_norm = self.options.relative_f, self.options.f_use_norm
        generalised: dict[str, Any] = self._named("gf", FORCE, "", 1) | {"penalty": torch.square}
        drdq = Field("drdq", True, 3)
        if any(self.options.weights("gf")):
            drdq = drdq._replace(width=3 * max(stored_width(drdq) // 3, 1))
        return [
            ForceTerm(
                **self._named("f", FORCE, "eV/Å", 1), relative=relative, use_norm=use_norm, is_main=True
            ),
            *self._energy_terms(),
            WeightedForceTerm(**self._named("pf", FORCE, "eV/Å", 1), relative=relative, needs=(ATOM_PREF,)),
            HessianTerm(**self._named("h", HESSIAN, "eV/Å²", 1)),
            GeneralisedForceTerm(**generalised, needs=(drdq,)),
        ]


class EnerSpinLoss(_EnergyLoss):
    """DeePMD's `ener_spin`."""

    needs_spin = True

    def __init__(self, **options: Any) -> None:
        self.options = EnerSpinLossOptions.parse(options)
        super().__init__(self.options)

    def terms(self, rules: GraphRules, stored_width: StoredWidth) -> list[Term]:
        assert rules.spin_scale is not None
        magnetic = tuple(rules.spin_scale.nonzero()[0].tolist())
        return [
            Term(**self._named("fr", FORCE, "eV/Å", 1), is_main=True),
            Term(**self._named("fm", MAGNETIC_FORCE, "eV/μB", 1), atom_types=magnetic, is_main=True),
            *self._energy_terms(),
        ]

"""Losses on dipoles, polarisabilities, densities of states and other properties."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from runner.domains.atomistic.config.losses import DosLossOptions, PropertyLossOptions, TensorLossOptions
from runner.domains.atomistic.data.frames import Field
from runner.domains.atomistic.graph import GraphRules
from runner.domains.atomistic.model import output_fields
from runner.domains.atomistic.training.losses.terms import (
    BatchValues,
    ExtensiveTerm,
    Loss,
    Penalty,
    StoredWidth,
    Term,
    smooth_absolute,
)

ATOM_WEIGHT = Field("atom_weight", True, 1, default=1.0)


@dataclass(frozen=True, kw_only=True)
class WeightedAtomTerm(Term):
    def error(self, difference: Tensor, known: BatchValues) -> Tensor:
        return difference * known[ATOM_WEIGHT.name]


class TensorLoss(Loss):
    """DeePMD's `tensor`."""

    heads = ("dipole", "polar")

    def __init__(self, **options: Any) -> None:
        self.options = TensorLossOptions.parse(options)

    def terms(self, rules: GraphRules, stored_width: StoredWidth) -> list[Term]:
        options, head = self.options, rules.options.fitting.type
        of_frame, of_atom = output_fields(rules.options.fitting)
        return [
            (WeightedAtomTerm if options.enable_atomic_weight else Term)(
                name="local",
                metric=f"local_{head}",
                label=of_atom,
                weights=(options.pref_atomic, options.pref_atomic),
                needs=(ATOM_WEIGHT,) if options.enable_atomic_weight else (),
                is_main=True,
            ),
            ExtensiveTerm(
                name="global",
                metric=f"global_{head}",
                label=of_frame,
                weights=(options.pref, options.pref),
                size_power=2,
                is_main=True,
            ),
        ]


@dataclass(frozen=True, kw_only=True)
class AtomCumulativeTerm(Term):
    def error(self, difference: Tensor, known: BatchValues) -> Tensor:
        return difference.cumsum(1)


@dataclass(frozen=True, kw_only=True)
class FrameCumulativeTerm(ExtensiveTerm):
    def error(self, difference: Tensor, known: BatchValues) -> Tensor:
        return super().error(difference.cumsum(1), known)


class DosLoss(Loss):
    """DeePMD's `dos`."""

    heads = ("dos",)

    def __init__(self, **options: Any) -> None:
        self.options = DosLossOptions.parse(options)

    def terms(self, rules: GraphRules, stored_width: StoredWidth) -> list[Term]:
        of_frame, of_atom = output_fields(rules.options.fitting)

        def named(name: str, metric: str, label: Field) -> dict[str, Any]:
            return {"name": name, "metric": metric, "label": label, "weights": self.options.weights(name)}

        return [
            Term(**named("ados", "local_dos", of_atom), is_main=True),
            ExtensiveTerm(**named("dos", "global_dos", of_frame), size_power=2, is_main=True),
            AtomCumulativeTerm(**named("acdf", "local_cdf", of_atom)),
            FrameCumulativeTerm(**named("cdf", "global_cdf", of_frame), size_power=2),
        ]


@dataclass(frozen=True, kw_only=True)
class PropertyTerm(Term):
    intensive: bool
    is_relative: bool

    def error(self, difference: Tensor, known: BatchValues) -> Tensor:
        return difference if self.intensive else difference / known["num_atoms"]

    def standardise(self, error: Tensor, known: BatchValues) -> Tensor:
        if self.is_relative:
            return error / (self.error(known[self.label.name], known) + 0.001)
        return error / known["spread"]

    def cost(self, error: Tensor, known: BatchValues) -> Tensor:
        return super().cost(error, known) * (1 if self.is_relative else self.label.width)


class PropertyLoss(Loss):
    """DeePMD's `property`, but averaged over the frames of a batch where DeePMD sums."""

    heads = ("property",)
    reports = "mae"

    def __init__(self, **options: Any) -> None:
        self.options = PropertyLossOptions.parse(options)

    def terms(self, rules: GraphRules, stored_width: StoredWidth) -> list[Term]:
        penalties: dict[str, Penalty] = {
            "smooth_mae": partial(smooth_absolute, beta=self.options.beta),
            "mae": torch.abs,
            "mse": torch.square,
            "mape": torch.abs,
        }
        term = PropertyTerm(
            name="property",
            metric="property",
            label=output_fields(rules.options.fitting)[0],
            weights=(1.0, 1.0),
            penalty=penalties[self.options.loss_func],
            intensive=rules.options.fitting.intensive,
            is_relative=self.options.loss_func == "mape",
            is_main=True,
        )
        return [term]

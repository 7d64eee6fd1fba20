"""The losses of the other heads: on dipoles, polarisabilities, densities of states, properties and noise."""

import dataclasses
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.domains.atomistic.config.losses import (
    DenoiseLossOptions,
    DosLossOptions,
    PropertyLossOptions,
    TensorLossOptions,
)
from runner.domains.atomistic.data import Field, Frame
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


class WeightedAtomTerm(Term):
    """Multiplies each atom's error by its `atom_weight`."""

    def error(self, difference: Tensor, known: BatchValues) -> Tensor:
        return difference * known[ATOM_WEIGHT.name]


class TensorLoss(Loss):
    """DeePMD-kit's loss `tensor`, on dipoles or polarisabilities."""

    heads = ("dipole", "polar")
    _declared = TensorLossOptions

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


class AtomCumulativeTerm(Term):
    """Compares the running sum of each atom's density of states."""

    def error(self, difference: Tensor, known: BatchValues) -> Tensor:
        return difference.cumsum(1)


class FrameCumulativeTerm(ExtensiveTerm):
    """Compares the running sum of each frame's density of states."""

    def error(self, difference: Tensor, known: BatchValues) -> Tensor:
        return super().error(difference.cumsum(1), known)


class DosLoss(Loss):
    """DeePMD-kit's loss `dos`, on densities of states."""

    heads = ("dos",)
    _declared = DosLossOptions

    def terms(self, rules: GraphRules, stored_width: StoredWidth) -> list[Term]:
        of_frame, of_atom = output_fields(rules.options.fitting)

        def term(kind: type[Term], name: str, metric: str, label: Field, **more: Any) -> Term:
            return kind(name=name, metric=metric, label=label, weights=self.options.weights(name), **more)

        return [
            term(Term, "ados", "local_dos", of_atom, is_main=True),
            term(ExtensiveTerm, "dos", "global_dos", of_frame, size_power=2, is_main=True),
            term(AtomCumulativeTerm, "acdf", "local_cdf", of_atom),
            term(FrameCumulativeTerm, "cdf", "global_cdf", of_frame, size_power=2),
        ]


@dataclass(frozen=True, kw_only=True)
class PropertyTerm(Term):
    """Compares a property, in units of its spread or relative to its label."""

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
    """DeePMD-kit's loss `property`, but averaged over the frames of a batch where DeePMD-kit sums."""

    heads = ("property",)
    reports = "mae"
    _declared = PropertyLossOptions

    def terms(self, rules: GraphRules, stored_width: StoredWidth) -> list[Term]:
        penalties: dict[str, Penalty] = {
            "smooth_mae": partial(smooth_absolute, beta=self.options.beta),
            "mae": torch.abs,
            "mse": torch.square,
            "mape": torch.abs,
        }
        return [
            PropertyTerm(
                name="property",
                metric="property",
                label=output_fields(rules.options.fitting)[0],
                weights=(1.0, 1.0),
                penalty=penalties[self.options.loss_func],
                intensive=rules.options.fitting.intensive,
                is_relative=self.options.loss_func == "mape",
                is_main=True,
            )
        ]


class DenoiseLoss(Loss):
    """Learns without labels: it displaces atoms at random, and the model predicts the way back."""

    heads = ("denoise",)
    moves_atoms = True
    _declared = DenoiseLossOptions

    def terms(self, rules: GraphRules, stored_width: StoredWidth) -> list[Term]:
        return [
            Term(
                name="coord",
                metric="coord",
                unit="Å",
                label=output_fields(rules.options.fitting)[1],
                weights=(1.0, 1.0),
                penalty=partial(smooth_absolute, beta=self.options.beta),
                is_main=True,
            )
        ]

    def corrupt(self, frame: Frame, seed: int) -> Frame:
        generator = np.random.default_rng(seed)
        is_moved = generator.random((len(frame.types), 1)) < self.options.corrupt_ratio
        noise = generator.normal(0, self.options.noise_std, frame.coord.shape) * is_moved
        arrays = frame.arrays | {"atom_displacement": np.where(is_moved, -noise, np.nan)}
        return dataclasses.replace(frame, coord=frame.coord + noise, arrays=arrays, key=None)

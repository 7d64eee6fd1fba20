"""Defines what the Kalman filter observes of a potential: energies, and forces on all atoms or on groups."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from torch import Tensor

from runner.contracts import Forward, InputError, Measurement, derive_key
from runner.contracts.hooks import pick_rows
from runner.domains.atomistic.training.batch import Batch, Comparison
from runner.domains.atomistic.training.losses.terms import Term

GROUP_KINDS = {"f": "f", "fr": "f", "fm": "f", "coord": "denoise"}
"""The kind of measurement for each term that is observed on groups of atoms."""


def group_measurements(
    terms: Sequence[Term], seed: int, num_groups: int, group_size: int
) -> list[Measurement]:
    """Returns the measurements of DeePMD-kit's rule: first the energy, then each random group of atoms."""
    measurements, force_terms = _split(terms)
    generator = np.random.default_rng(derive_key(seed, "measurements"))
    for fractions in generator.random((num_groups, group_size)):
        measurements += [
            Measurement(GROUP_KINDS[t.name], partial(_residuals, t, fractions)) for t in force_terms
        ]
    return measurements


def whole_measurements(terms: Sequence[Term]) -> list[Measurement]:
    """Returns the measurements of the `scaled` rule: all forces twice, and then the energy."""
    energy, force_terms = _split(terms)
    return 2 * [Measurement(term.name, partial(_residuals, term, None)) for term in force_terms] + energy


def _split(terms: Sequence[Term]) -> tuple[list[Measurement], list[Term]]:
    """Returns the measurement of the energy, if it is trained, and the terms on atoms. Others are refused."""
    energy, force_terms = [], []
    for term in terms:
        if term.name == "e":
            energy.append(Measurement("e", partial(_residuals, term, None)))
        elif term.name in GROUP_KINDS:
            force_terms.append(term)
        else:
            raise InputError(
                f"optimizer=lkf measures only energies and forces, not the loss term '{term.name}'. "
                "Set its prefactors to 0, or use another optimizer."
            )
    return energy, force_terms


def _residuals(term: Term, fractions: np.ndarray | None, model: Forward, batch: Batch) -> list[Tensor]:
    """Returns each frame's residuals: all, or those of the atoms at `fractions` of its labelled ones."""
    graph = batch.graph
    comparison = Comparison(model(graph, ("force",) if term.per_atom else ()), batch)
    residuals = comparison.residuals(term)
    if fractions is None:
        return [rows.flatten() for rows in comparison.by_frame(term, residuals)]
    by_frame = comparison.by_frame(term, residuals / graph.num_atoms[graph.atom_frame])
    return [rows.flatten() for rows in pick_rows(by_frame, fractions)]

"""What the Kalman filter observes of a potential: energies, and forces on all atoms or on small groups."""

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


def atomistic_measurements(
    terms: Sequence[Term], key: int, num_groups: int, group_size: int
) -> list[Measurement]:
    """The energy first, then each group of atoms."""
    _refuse_other_terms(terms)
    generator = np.random.default_rng(derive_key(key, "measurements"))
    measurements = [Measurement("e", partial(_energies, term)) for term in terms if term.name == "e"]
    for fractions in generator.random((num_groups, group_size)):
        measurements += [
            Measurement(GROUP_KINDS[term.name], partial(_group, term, fractions))
            for term in terms
            if term.name in GROUP_KINDS
        ]
    return measurements


def whole_measurements(terms: Sequence[Term]) -> list[Measurement]:
    """All forces twice, and then the energy."""
    _refuse_other_terms(terms)
    forces = [Measurement(term.name, partial(_all_atoms, term)) for term in terms if term.name in GROUP_KINDS]
    return 2 * forces + [Measurement("e", partial(_energies, term)) for term in terms if term.name == "e"]


def _refuse_other_terms(terms: Sequence[Term]) -> None:
    for term in terms:
        if term.name != "e" and term.name not in GROUP_KINDS:
            raise InputError(
                f"optimizer=lkf measures only energies and forces, not the loss term '{term.name}'. "
                "Set its prefactors to 0, or use another optimizer."
            )


def _all_atoms(term: Term, model: Forward, batch: Batch) -> list[Tensor]:
    comparison = Comparison(model(batch.graph, ("force",)), batch)
    return [rows.flatten() for rows in comparison.by_frame(term, comparison.residuals(term))]


def _energies(term: Term, model: Forward, batch: Batch) -> list[Tensor]:
    comparison = Comparison(model(batch.graph, ()), batch)
    return [rows.flatten() for rows in comparison.by_frame(term, comparison.residuals(term))]


def _group(term: Term, fractions: np.ndarray, model: Forward, batch: Batch) -> list[Tensor]:
    """The atoms that lie at `fractions` of each frame's labelled ones."""
    comparison = Comparison(model(batch.graph, ("force",)), batch)
    residuals = comparison.residuals(term) / batch.graph.num_atoms[batch.graph.atom_frame]
    return [rows.flatten() for rows in pick_rows(comparison.by_frame(term, residuals), fractions)]

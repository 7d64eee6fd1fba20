"""Chooses the energies of isolated atoms that a potential must reproduce exactly."""

import logging
from collections.abc import Sequence

import numpy as np

from runner.contracts import InputError, OptionError, Recipe
from runner.domains.atomistic.data import FrameSource
from runner.domains.atomistic.graph import GraphRules
from runner.domains.atomistic.training.losses.energy import ENERGY

log = logging.getLogger(__name__)

VACUUM_TOLERANCE = 1e-4  # eV


def choose_vacuum_energies(
    rules: GraphRules, train: Sequence[FrameSource], pretrained: Recipe
) -> dict[str, float | None] | None:
    """Returns the given vacuum energies, or else those of the data's isolated atoms.

    A type that the `pretrained` recipe pins and this data does not gets null, so that its bias is fitted
    anew.
    """
    obstacles = [field.name for field in rules.inputs()]
    if (head := rules.options.fitting.type) != "ener":
        obstacles.append(f"the {head} head")
    if (given := rules.options.vacuum_energies) is not None:
        if given and obstacles:
            raise OptionError(
                "model.vacuum_energies", given, f"cannot be combined with {obstacles[0]}. Remove this key."
            )
        return given or None
    found = _isolated_atoms(rules, train)
    saved = {name: None for name in pretrained.get("vacuum_energies") or () if name in rules.type_map}
    # Pinning a type would undo what the pretrained model has learnt of it.
    learnt = [name for name in found if name in pretrained.get("type_map", ()) and name not in saved]
    ignored = list(found) if obstacles else learnt
    if ignored:
        cause = (
            f"a model with {obstacles[0]}"
            if obstacles
            else "a pretrained model that was trained without such energies"
        )
        log.warning(
            "The IsolatedAtom frames of %s do not fix the energies in vacuum. They count as ordinary "
            "frames for %s.",
            ", ".join(ignored),
            cause,
        )
    if obstacles:
        return None
    found = {name: energy for name, energy in found.items() if name not in learnt}
    if found:
        listed = ", ".join(f"{name} {energy:.6f}" for name, energy in found.items())
        log.info("IsolatedAtom frames pin the energies in vacuum: %s eV", listed)
    return {**saved, **found} or None


def _isolated_atoms(rules: GraphRules, train: Sequence[FrameSource]) -> dict[str, float]:
    """Returns each type's energy in the frames whose `config_type` is IsolatedAtom."""
    reader = rules.reader([ENERGY._replace(required=True)])
    energies: dict[str, float] = {}
    for source in train:
        for frame in map(reader.read, source.read(np.flatnonzero(source.isolated_atoms()).tolist())):
            name, energy = rules.type_map[frame.types[0]], frame.arrays["energy"].item()
            if abs(energies.setdefault(name, energy) - energy) > VACUUM_TOLERANCE:
                problem = f"this IsolatedAtom gives {name} {energy} eV, and an earlier one {energies[name]}"
                raise InputError(f"{frame.location}: {problem}. Remove one.")
    return energies

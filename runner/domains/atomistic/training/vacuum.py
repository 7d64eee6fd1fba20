"""Which types a model gives their exact energy in vacuum."""

import logging
from collections.abc import Sequence

import numpy as np

from runner.contracts import InputError, OptionError, Recipe
from runner.domains.atomistic.data.frames import FrameReader
from runner.domains.atomistic.data.source import FrameSource
from runner.domains.atomistic.graph import GraphRules
from runner.domains.atomistic.training.losses.energy import ENERGY

log = logging.getLogger(__name__)

AGREEMENT = 1e-4  # eV


def choose_vacuum_energies(
    rules: GraphRules, train: Sequence[FrameSource], pretrained: Recipe
) -> dict[str, float | None] | None:
    """A type that the origin pinned and this data does not has null, so that its bias can be fitted anew."""
    obstacles = [field.name for field in rules.inputs()]
    if (head := rules.options.fitting.type) != "ener":
        obstacles.append(f"the {head} head")
    if (given := rules.options.vacuum_energies) is not None:
        if given and obstacles:
            raise OptionError("model.vacuum_energies", given, f"cannot be combined with {obstacles[0]}.")
        return given or None
    found = _isolated_atoms(rules, train)
    saved = {name: None for name in pretrained.get("vacuum_energies") or () if name in rules.type_map}
    # Pinning a type would undo what the origin has learnt of it.
    learnt = [name for name in found if name in pretrained.get("type_map", ()) and name not in saved]
    if obstacles or learnt:
        if found:
            cause = f"a model with {obstacles[0]}" if obstacles else "init_from, which did not pin them"
            names = ", ".join(found if obstacles else learnt)
            log.warning("The IsolatedAtom frames of %s are ordinary frames to %s.", names, cause)
        found = {name: energy for name, energy in found.items() if name not in learnt and not obstacles}
    if found:
        listed = ", ".join(f"{name} {energy:.6f}" for name, energy in found.items())
        log.info("IsolatedAtom frames pin the energies in vacuum: %s eV", listed)
    return ({} if obstacles else {**saved, **found}) or None


def _isolated_atoms(rules: GraphRules, train: Sequence[FrameSource]) -> dict[str, float]:
    reader = FrameReader(rules.type_map, [ENERGY._replace(required=True)], rules.has_output)
    energies: dict[str, float] = {}
    for source in train:
        for frame in map(reader.read, source.read(np.flatnonzero(source.isolated_atoms()).tolist())):
            name, energy = rules.type_map[frame.types[0]], frame.arrays["energy"].item()
            if abs(energies.setdefault(name, energy) - energy) > AGREEMENT:
                problem = f"this IsolatedAtom gives {name} {energy} eV, and an earlier one {energies[name]}"
                raise InputError(f"{frame.location}: {problem}. Remove one.")
    return energies

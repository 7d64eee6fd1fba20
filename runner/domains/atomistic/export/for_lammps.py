"""Writes the file and the input lines for LAMMPS's `pair_style mliap unified`."""

import math
import pickle
from pathlib import Path
from typing import Any

import numpy as np

from runner.contracts import InputError, OptionError
from runner.domains.atomistic.config.exports import LammpsOptions
from runner.domains.atomistic.export.pair_list import OnPairList, PairList
from runner.domains.atomistic.lammps import Committee, Unified, write_deviation

MOST_HOPS = 16
DENSITY, SKIN = 0.2, 2.0
"""Atoms per Å³, more than diamond has; and LAMMPS's margin on its lists, in Å."""
USUAL_LIST = 2000
"""The neighbours of one atom for which LAMMPS has room by default."""


def export(model: Any, model_file: bytes, path: Path, options: LammpsOptions) -> tuple[bytes, str]:
    """Returns the pickle that LAMMPS loads, and the lines for its input."""
    for key in ("dynamics", "deviation_file"):
        if getattr(options, key) != options.defaults()[key]:
            raise OptionError(
                key, getattr(options, key), "is for a committee. Name several runs, or remove it."
            )
    return _written(_unified(model, model_file, options), path, [])


def export_committee(
    models: list[Any], model_files: list[bytes], path: Path, options: LammpsOptions
) -> tuple[bytes, str]:
    """Returns the same for several models, with the lines that make LAMMPS write their deviation."""
    members = [_unified(*each, options) for each in zip(models, model_files, strict=True)]
    kinds = [f"types {each.element_types} within {2 * each.rcutfac:g} Å" for each in members]
    for number, member in enumerate(members):
        if (member.element_types, member.rcutfac) != (members[0].element_types, members[0].rcutfac):
            raise InputError(
                f"LAMMPS gives all members of a committee the same pairs, but the first sees {kinds[0]}, and "
                f"number {number + 1} sees {kinds[number]}. Train them with the same type map and cut-off."
            )
    committee = Committee(members, len(members) if options.dynamics == "mean" else 1, options.deviation_file)
    lines = [
        f"# Writes the committee's deviation to {options.deviation_file} at every 100th step.",
        f'python source here "from {write_deviation.__module__} import write_deviation"',
        "fix deviation all python/invoke 100 post_force write_deviation",
    ]
    return _written(committee, path, lines)


def _unified(model: Any, model_file: bytes, options: LammpsOptions) -> Unified:
    if not model.predicts_energy:
        raise InputError(
            f"format=lammps needs a potential, and this model has the {model.options.fitting.type} head."
        )
    inputs = _fixed_inputs(model, options.inputs)
    return Unified(model_file, model.type_map, model.rules.rcut, count_hops(model), inputs, options.exact)


def _written(potential: Unified | Committee, path: Path, further: list[str]) -> tuple[bytes, str]:
    """Returns the pickle, and the lines that load it, followed by the `further` lines."""
    longest = 1000 * math.ceil(DENSITY * 4 / 3 * math.pi * (2 * potential.rcutfac + SKIN) ** 3 / 1000)
    lines = [
        "units metal",
        "newton on",
        "# After the atoms are read. Name the element of each of your atom types, in their order.",
    ]
    if longest > USUAL_LIST:
        lines.append(f"neigh_modify one {longest} page {20 * longest}")
    lines += [f'pair_style mliap unified "{path}" 0', f"pair_coeff * * {' '.join(potential.element_types)}"]
    return pickle.dumps(potential, protocol=4), "\n".join(lines + further)


def _fixed_inputs(model: Any, given: dict[str, list[float]]) -> dict[str, list[float]]:
    """Returns the value of each of the model's inputs: the given one, or else its default."""
    fields, inputs = {field.name: field for field in model.rules.inputs()}, {}
    for name in given.keys() - fields.keys():
        raise OptionError(f"inputs.{name}", given[name], "the model does not take it.")
    for name, field in fields.items():
        if field.per_atom:
            raise InputError(f"This model takes {name} for each atom, which pair_style mliap cannot give it.")
        inputs[name] = given.get(name) or list(field.default or ())
        if len(inputs[name]) != field.width:
            problem = (
                f"the model takes {field.width} value(s) of {name}. Give them as 'inputs={{{name}:[…]}}'."
            )
            raise OptionError("inputs", given, problem)
    return inputs


def count_hops(model: Any) -> int:
    """Returns how many pairs away an atom can matter, as the family declares or else as measured.

    The measurement puts NaN on one pair of a chain, from where it spreads whatever the weights are.
    """
    if declared := model.family.reach(model).hops:
        return int(declared)
    inputs = {field.name: [0] * field.width for field in model.rules.inputs()}
    potential = OnPairList(model, 1, inputs, exact=True)
    links, hops = np.arange(MOST_HOPS + 1), 1
    centre, neighbour = np.concatenate([links, links + 1]), np.concatenate([links + 1, links])
    nodes, observed = np.arange(MOST_HOPS + 2), np.flatnonzero(model.fitting.observed.numpy())
    for kind in observed:
        for length in (0.2, 0.6):
            vectors = np.outer(neighbour - centre, [length * model.rules.rcut, 0, 0])
            spoilt = np.where((centre + neighbour == 1)[:, None], np.nan, vectors)
            types = np.full(len(nodes), kind)
            clean, changed = (
                potential.evaluate(PairList(types, nodes, centre, neighbour, v))[0] for v in (vectors, spoilt)
            )
            hops = max(hops, int(np.flatnonzero(clean != changed).max(initial=1)))
    if hops > MOST_HOPS:
        raise InputError(
            f"model: an atom's energy seems to depend on atoms more than {MOST_HOPS} cut-offs away, which "
            "LAMMPS cannot list. If that is not so, give the network an attribute num_hops, with its "
            "number of message-passing layers."
        )
    return hops

"""Formats a model's outputs for a frame as extended XYZ."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from runner.contracts import Arrays
from runner.domains.atomistic.data import Frame, FrameEntries, Sample
from runner.domains.atomistic.data.conventions import usual_spelling
from runner.domains.atomistic.data.extxyz import format_frame
from runner.domains.atomistic.graph import GraphRules, Tensors
from runner.domains.atomistic.model import output_fields
from runner.domains.atomistic.model.atomic import as_arrays
from runner.domains.atomistic.model.committee import combine

WRITTEN_AS = {"force": "forces", "atom_ener": "energies", "virial": "virials"}


def format_prediction(
    sample: Sample, frame: Frame, outputs: Tensors, rules: GraphRules, others: Sequence[Any]
) -> str:
    """Returns a frame's text, with the mean over `outputs` and the models `others` of a committee.

    The predictions take the names of their labels, which get `REF_` before theirs. The sample's other entries
    are kept. Of a committee's `extrapolation`, each atom gets the largest.
    """
    symbols = [rules.type_map[kind] for kind in frame.types]
    members = [as_arrays(outputs)]
    for model in others:
        # Members may take other inputs, such as a charge, or have other defaults for them.
        inputs = rules.reader(model.rules.inputs()).read(sample).arrays
        members.append(model.predict(symbols, frame.coord, frame.box, frame.periodic, **inputs))
    arrays = combine(members)
    of_frame, of_atom = output_fields(rules.options.fitting)
    by_atom = ("force", "force_mag", of_atom.name, "force_deviation", "extrapolation")
    columns = {WRITTEN_AS.get(name, name): arrays[name] for name in by_atom if name in arrays}
    keys = {name: arrays[name] for name in (of_frame.name, "virial") if name in arrays}
    if "virial" in keys and all(frame.periodic):
        keys["stress"] = -keys.pop("virial") / abs(np.linalg.det(frame.box))
    if others:
        spread = arrays["force_deviation"]
        keys["energy_deviation"] = arrays["energy_deviation"]
        keys["max_force_deviation"] = spread.max()
        keys["mean_force_deviation"] = spread.mean()
    given = sample.frames.other_entries(sample.number)
    content = FrameEntries(_beside(keys, given.keys), _beside(columns, given.columns))
    for field in rules.inputs():
        (content.columns if field.per_atom else content.keys)[field.name] = frame.arrays[field.name]
    return format_frame(frame, rules.type_map, content)


def _beside(predicted: Arrays, given: Arrays) -> Arrays:
    """Joins predicted and given entries. Beside a `REF_` label, an earlier prediction becomes `previous_`."""
    taken = set(map(usual_spelling, predicted))
    if taken & {"stress", "virial"}:
        taken |= {"stress", "virial", "free_energy"}
    kept = {}
    for name, values in given.items():
        if (usual := usual_spelling(name)) in taken:
            name = f"REF_{WRITTEN_AS.get(usual, usual)}"
            if name in given or usual.endswith(("deviation", "extrapolation")):
                name = name.replace("REF_", "previous_")
        kept[name] = values
    return predicted | kept

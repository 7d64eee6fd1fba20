"""A model's outputs for a frame, as extended XYZ."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from runner.domains.atomistic.data.conventions import usual_spelling
from runner.domains.atomistic.data.extxyz import format_frame
from runner.domains.atomistic.data.frames import Frame, FrameEntries
from runner.domains.atomistic.graph import GraphRules
from runner.domains.atomistic.model import output_fields
from runner.domains.atomistic.model.committee import combine

WRITTEN_AS = {"force": "forces", "atom_ener": "energies", "virial": "virials"}


def format_prediction(
    frame: Frame,
    given: FrameEntries,
    outputs: Mapping[str, Tensor],
    rules: GraphRules,
    others: Sequence[Any] = (),
) -> str:
    """The predictions have the names of their labels, which get `REF_` before theirs. All else stays."""
    arrays = {
        n: values.double().cpu().numpy() for n, values in outputs.items() if not n.startswith("baseline/")
    }
    symbols, inputs = [rules.type_map[kind] for kind in frame.types], frame.arrays
    arrays = combine(
        [arrays, *(m.predict(symbols, frame.coord, frame.box, frame.periodic, **inputs) for m in others)]
    )
    of_frame, of_atom = output_fields(rules.options.fitting)
    by_atom = ("force", "force_mag", of_atom.name, "force_deviation")
    columns = {WRITTEN_AS.get(name, name): arrays[name] for name in by_atom if name in arrays}
    keys = {name: arrays[name] for name in (of_frame.name, "virial") if name in arrays}
    if "virial" in keys and all(frame.periodic):
        keys["stress"] = -keys.pop("virial") / abs(np.linalg.det(frame.box))
    if others:
        spread = arrays["force_deviation"]
        keys |= {"energy_deviation": arrays["energy_deviation"]}
        keys |= {"max_force_deviation": spread.max(), "mean_force_deviation": spread.mean()}
    content = FrameEntries(_beside(keys, given.keys), _beside(columns, given.columns))
    for field in rules.inputs():
        (content.columns if field.per_atom else content.keys)[field.name] = frame.arrays[field.name]
    return format_frame(frame, rules.type_map, content)


def _beside(predicted: dict[str, np.ndarray], given: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Beside a `REF_` label, one of the plain name is an earlier prediction, and becomes `previous_`."""
    taken = set(map(usual_spelling, predicted))
    taken |= {"stress", "virial", "free_energy"} if taken & {"stress", "virial"} else set()
    kept = {}
    for name, values in given.items():
        if (usual := usual_spelling(name)) in taken:
            name = f"REF_{WRITTEN_AS.get(usual, usual)}"
            is_earlier = name in given or usual.endswith("deviation")
            name = name.replace("REF_", "previous_") if is_earlier else name
        kept[name] = values
    return predicted | kept

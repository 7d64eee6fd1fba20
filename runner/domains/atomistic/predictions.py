"""A model's outputs for a frame, as extended XYZ."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from runner.domains.atomistic.data.extxyz import format_frame
from runner.domains.atomistic.data.frames import Frame
from runner.domains.atomistic.model.heads import output_fields
from runner.domains.atomistic.type_rules import TypeRules


def format_prediction(frame: Frame, outputs: Mapping[str, Tensor], rules: TypeRules) -> str:
    """The frame with its inputs, and with the predictions under the names of their labels."""
    arrays = {name: values.double().cpu().numpy() for name, values in outputs.items()}
    of_frame, of_atom = output_fields(rules.options.fitting)
    per_atom = {name: arrays[name] for name in ("force", "force_mag", of_atom.name) if name in arrays}
    per_frame = {name: arrays[name] for name in (of_frame.name, "virial") if name in arrays}
    if "virial" in per_frame and all(frame.periodic):
        per_frame["stress"] = -per_frame.pop("virial") / abs(np.linalg.det(frame.box))
    for field in rules.inputs():
        (per_atom if field.per_atom else per_frame)[field.name] = frame.arrays[field.name]
    return format_frame(frame, rules.type_map, per_atom, per_frame)

"""The family of DPA-4, whose network comes from DeePMD-kit."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from runner.contracts import Arrays, InputError, Recipe
from runner.domains.atomistic.config.deepmd_input import Section
from runner.domains.atomistic.data import Field, Frame
from runner.domains.atomistic.data.charges import charge_spin_field, embedding_rows
from runner.domains.atomistic.families.dpa4 import deepmd_io, package
from runner.domains.atomistic.families.dpa4.options import Dpa4Options
from runner.domains.atomistic.graph import GraphRules, Tensors
from runner.domains.atomistic.model import Family, Reach
from runner.domains.atomistic.model.family import ImportedModel


class Dpa4Rules(GraphRules):
    """Keeps all pairs, and reads `charge_spin` if the descriptor takes it."""

    options: Dpa4Options

    def inputs(self) -> list[Field]:
        if not self.options.descriptor.get("add_chg_spin_ebd"):
            return []
        return [charge_spin_field(self.options.descriptor.get("default_chg_spin"))]

    def encode_inputs(self, frames: Sequence[Frame], *centres: Any) -> Arrays:  # type: ignore[override]
        if self.inputs():
            for frame in frames:
                embedding_rows(frame)  # This refuses a state that DeePMD-kit's tables lack.
        return super().encode_inputs(frames, *centres)

    def interacting(self) -> np.ndarray:
        table = super().interacting().copy()
        for pair in self.options.descriptor.get("exclude_types", ()):
            first, second = (self.type_index("descriptor.exclude_types", each) for each in pair)
            table[first, second] = table[second, first] = False
        return table


class Dpa4Family(Family):
    """The family of `model=dpa4`."""

    sizes_from_data = ("type_map", "version")
    deepmd_types: ClassVar = dict.fromkeys(deepmd_io.TYPES, "dpa4")

    def configure(self, model: Recipe, type_map: list[str]) -> Any:
        return package.completed(super().configure(model, type_map))

    def neighbours(self, options: Any) -> Dpa4Rules:
        return Dpa4Rules(options)

    def reach(self, model: Any) -> Reach:
        """Counts a hop for each block, one for the first features, and one for the bridging's gate."""
        descriptor = model.options.descriptor
        blocks = len(descriptor["l_schedule"] or ()) or descriptor["n_blocks"]
        return Reach(max(blocks + descriptor["use_env_seed"], 1) + model.options.short_range.blends)

    def from_deepmd(self, target: str, model: Section, tensors: Tensors | None) -> ImportedModel:
        return deepmd_io.read_model(target, model, tensors)

    def to_deepmd(self, model: Any) -> tuple[dict[str, Any], str]:
        raise InputError("model=dpa4 cannot be written for DeePMD-kit's own tools. Use format=lammps.")

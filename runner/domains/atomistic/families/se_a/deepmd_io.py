"""Reads and writes se_a in DeePMD-kit's formats."""

import re
from typing import Any

import numpy as np
import torch

from runner.domains.atomistic.families.deepmd.reader import DeepmdReader
from runner.domains.atomistic.families.deepmd.writer import OF_EMBEDDING, DeepmdWriter, Node, pick
from runner.domains.atomistic.families.se_a.table import KNOT_COUNTS
from runner.domains.atomistic.graph import Tensors


class SeAReader(DeepmdReader):
    """Reads the descriptor se_e2_a."""

    block = "sea"

    def weights(self, tensors: Tensors, rules: Any) -> Tensors:
        return super().weights(tensors, rules) | {"descriptor.table.knots": torch.tensor(KNOT_COUNTS[:1])}

    def our_name(self, name: str, rules: Any) -> str | None:
        if match := re.fullmatch(r"descriptor\.sea\.filter_layers\.networks\.(\d+)\.layers(.*)", name):
            num_centres = 1 if rules.options.type_one_side else len(rules.type_map)
            neighbour, centre = divmod(int(match[1]), num_centres)
            name = f"descriptor.nets.{centre}.{neighbour}{match[2]}"
        return super().our_name(name, rules)


class SeAWriter(DeepmdWriter):
    """Writes the descriptor se_e2_a."""

    def descriptor(self) -> tuple[Node, Node]:
        settings, parts = self.common("se_e2_a")
        nets = self.model.descriptor.nets
        settings |= pick(self.options, OF_EMBEDDING) | {"sel": self.rules.slots.tolist()}
        # A companion is never a centre, so any net may stand in its place.
        centres = [0] if self.options.type_one_side else np.arange(self.num_types) % len(nets)
        ordered = [nets[centre][neighbour] for neighbour in range(self.num_types) for centre in centres]
        parts |= {"embeddings": self.embeddings(ordered, 2 - self.options.type_one_side), "spin": None}
        section = settings | {"sel": settings["sel"][: len(self.model.type_map)]}
        return section, settings | parts | self.environment()

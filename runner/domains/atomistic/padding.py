"""Spare nodes and pairs that bring any batch to one of a few shapes, as each shape needs its own CUDA graph.

The shapes are one ladder, whose rungs are √2 apart. It follows from the training data alone, so that a batch
gets the same shape whatever came before it. No output depends on what is added.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from runner.contracts import Arrays
from runner.domains.atomistic.slots import SlotRules

_PAIR_MARGIN = 1.1


class Spare(NamedTuple):
    types: np.ndarray
    """Of the added nodes."""
    num_pairs: int
    """They all belong to the last of those."""
    widths: np.ndarray | None
    """(blocks,) room for each centre's pairs."""


class Padding:
    def __init__(self, rules: SlotRules, survey: Arrays, num_frames: int) -> None:
        types = np.arange(rules.num_node_types)
        # Where no net belongs to a type, the first type of its kind, centre or not, stands for all.
        firsts = np.where(rules.has_output, rules.has_output.argmax(), rules.has_output.argmin())
        self._kind = types if rules.blocks_by_type else firsts
        self._is_kind = self._kind == types
        self._nodes = np.bincount(self._kind, survey["nodes"], len(types)) / num_frames
        self._pairs = _PAIR_MARGIN * max(survey["radial"][0].sum() / num_frames, 1)
        self._widths = survey["most_neighbours"].astype(np.int64)

    def plan(self, types: np.ndarray, counts: np.ndarray) -> Spare:
        """For (nodes,) types and their (nodes, blocks) counts of pairs."""
        nodes, pairs = np.bincount(self._kind[types], minlength=len(self._kind)), int(counts.sum())
        for rung in itertools.count():
            frames = 2 ** (rung / 2)
            # The margin is for the chance in a batch's composition, and leaves at least one spare node.
            margin = math.sqrt(frames * self._nodes.sum())
            room = np.ceil(frames * self._nodes + margin).astype(np.int64) * self._is_kind
            if (nodes < room)[self._is_kind].all() and pairs <= frames * self._pairs:
                break
        # Only displaced atoms can have more neighbours than the survey saw.
        widths = self._widths + -(-(counts.max(0) - self._widths).clip(min=0) // 16) * 16
        return Spare(np.arange(len(room)).repeat(room - nodes), int(frames * self._pairs) - pairs, widths)

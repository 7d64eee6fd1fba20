"""Adds nodes and pairs that bring any batch to one of a few shapes, as each shape needs its own CUDA graph.

The shapes grow by factors of √2. They follow from the training data alone, so a batch gets the same shape
whatever came before it. No output depends on what is added.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

_PAIR_MARGIN = 1.1


class PaddingPlan(NamedTuple):
    """What is added to one batch."""

    types: np.ndarray
    """The types of the added nodes."""
    num_pairs: int
    """The number of added pairs, which all belong to the last of those nodes."""
    widths: np.ndarray
    """(blocks,): room for each centre's pairs."""


class Padding:
    """Chooses the padded shape of each batch. The family's `index_pairs` must add the planned pairs."""

    def __init__(self, kinds: np.ndarray, nodes: np.ndarray, pairs: float, widths: np.ndarray) -> None:
        """Describes the mean training frame.

        `kinds` gives, for each node type, the type under which its nodes are counted and padded. `nodes` is
        the frame's number of each kind, `pairs` its number of pairs, and `widths` the (blocks,) most
        neighbours of any atom.
        """
        self._kind, self._nodes, self._widths = kinds, nodes, widths
        self._is_kind = kinds == np.arange(len(kinds))
        self._pairs = _PAIR_MARGIN * max(pairs, 1)

    def plan(self, types: np.ndarray, counts: np.ndarray) -> PaddingPlan:
        """Returns what to add to a batch, given its nodes' types and (nodes, blocks) counts of pairs."""
        nodes, pairs = np.bincount(self._kind[types], minlength=len(self._kind)), int(counts.sum())
        for size_class in itertools.count():
            frames = 2 ** (size_class / 2)
            # The margin is for the chance in a batch's composition, and leaves at least one spare node.
            margin = math.sqrt(frames * self._nodes.sum())
            room = np.ceil(frames * self._nodes + margin).astype(np.int64) * self._is_kind
            if (nodes < room)[self._is_kind].all() and pairs <= frames * self._pairs:
                break
        # Only displaced atoms can have more neighbours than the survey saw.
        widths = self._widths + -(-(counts.max(0) - self._widths).clip(min=0) // 16) * 16
        return PaddingPlan(
            np.arange(len(room)).repeat(room - nodes), int(frames * self._pairs) - pairs, widths
        )

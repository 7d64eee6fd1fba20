"""DPA-3's edges, which the host ranks and counts, so that the device can list the angles without a wait."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from runner.contracts import InputError, OptionError
from runner.domains.atomistic.data.frames import Field, Frame
from runner.domains.atomistic.neighbours import Pairs
from runner.domains.atomistic.options import Dpa3Options
from runner.domains.atomistic.options.models import DeepmdOptions
from runner.domains.atomistic.slots import SlotRules, select_pairs

CHARGES, MULTIPLICITIES = range(-100, 100), range(100)


class Edges(NamedTuple):
    """Each node's edges are consecutive, nearest first, so its short ones lead."""

    by_node: Tensor
    """(3, nodes): its first edge, how many it has, and how many of them are short."""
    most_edges: int
    num_short: int
    num_angles: int
    centres_of_type: tuple[int, ...]
    num_real_pairs: int
    min_distance: float

    @classmethod
    def of(cls, counts: np.ndarray, short: np.ndarray, order: np.ndarray, **known: Any) -> "Edges":
        by_node = torch.from_numpy(np.stack([counts.cumsum() - counts, counts, short]).take(order, 1))
        return cls(by_node, int(counts.max()), int(short.sum()), int(np.square(short).sum()), **known)


class EdgeRules(SlotRules):
    """A node without an output keeps its edges, since others read its features."""

    options: Dpa3Options

    def fill(self, pairs: Pairs) -> tuple[Pairs, np.ndarray, np.ndarray]:
        """The last has each node's short edges, in place of empty slots."""
        options, distances = self.options, pairs.distances()
        order = np.lexsort((distances, pairs.centre))
        pairs = select_pairs(pairs, order)
        is_short = (distances[order] < options.a_rcut) & options.update_angle
        is_kept = ~(self.emptied | self.silenced)[pairs.types[pairs.centre], pairs.types[pairs.neighbour]]
        if options.keep_all_neighbours is False:
            rank = np.arange(len(order)) - np.searchsorted(pairs.centre, pairs.centre)
            if (rank >= np.where(is_short, self.short_slots, self.slots[0])).any():
                limits = f"sel={options.sel} or a_sel={options.a_sel}"
                warnings.warn(
                    f"An atom has more neighbours than {limits}: the farthest are dropped.", stacklevel=2
                )
            is_kept, is_short = is_kept & (rank < self.slots[0]), is_short & (rank < self.short_slots)
        counts, short = (
            np.bincount(pairs.centre[m], minlength=len(pairs.types)) for m in (is_kept, is_kept & is_short)
        )
        return select_pairs(pairs, is_kept), counts[:, None], short[:, None]

    @property
    def short_slots(self) -> int:
        if isinstance(count := self.options.a_sel, str):
            raise OptionError("model.a_sel", count, "must be a number to build a model without its data.")
        return count

    def inputs(self) -> list[Field]:
        default = self.options.default_chg_spin
        own = Field("charge_spin", False, 2, required=True, default=tuple(default) if default else None)
        return super().inputs() + [own] * self.options.add_chg_spin_ebd


def charge_and_spin_rows(frames: Sequence[Frame]) -> np.ndarray:
    """(frames, 2) rows of the two tables."""
    for frame in frames:
        charge, multiplicity = frame.arrays["charge_spin"][0].tolist()
        if charge not in CHARGES or multiplicity not in MULTIPLICITIES:
            problem = "it must be a whole charge from -100 to 99, and a multiplicity from 0 to 99"
            raise InputError(f"{frame.origin}: charge_spin is {charge:g}, {multiplicity:g}, but {problem}.")
    return np.concatenate([frame.arrays["charge_spin"] for frame in frames]).astype(np.int64) - [
        CHARGES[0],
        0,
    ]


def rules_of(options: DeepmdOptions) -> SlotRules:
    return EdgeRules(options) if isinstance(options, Dpa3Options) else SlotRules(options)

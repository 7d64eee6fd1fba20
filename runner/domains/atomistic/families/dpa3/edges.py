"""DPA-3's edges, which the host ranks and counts, so that the device can list the angles without a wait."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from runner.contracts import Arrays, OptionError
from runner.domains.atomistic.data import Field, Frame
from runner.domains.atomistic.data.charges import charge_spin_field, embedding_rows
from runner.domains.atomistic.families.deepmd.slots import SlotRules
from runner.domains.atomistic.families.dpa3.options import Dpa3Options
from runner.domains.atomistic.graph import PairRuns, Pairs, starts_of

ANGLES_PER_PAIR = 16
"""About this many angles take the memory that one pair takes in a wide model such as MACE."""


class Edges(NamedTuple):
    """DPA-3's `PairIndex`. Each node's edges are consecutive and nearest first, so its short ones lead."""

    by_node: Tensor
    """(3, nodes): each node's first edge, how many edges it has, and how many of them are short."""
    most_edges: int
    num_short: int
    num_angles: int

    def expand(self, *_: Any) -> Self:
        """Returns itself, since the model lists the angles within its pass."""
        return self


class EdgeRules(SlotRules):
    """Selects DPA-3's edges. A node without an output keeps its edges, since others read its features."""

    options: Dpa3Options

    def select_pairs(self, pairs: Pairs) -> tuple[Pairs, np.ndarray, np.ndarray]:
        """Sorts each node's edges by length. The tallies count its short edges, which form angles."""
        options, distances = self.options, pairs.distances()
        order = np.lexsort((distances, pairs.centre))
        pairs = pairs.select(order)
        is_short = (distances[order] < options.a_rcut) & options.update_angle
        is_kept = ~(self.emptied | self.silenced)[pairs.types[pairs.centre], pairs.types[pairs.neighbour]]
        if options.keep_all_neighbours is False:
            rank = np.arange(len(order)) - np.searchsorted(pairs.centre, pairs.centre)
            if (rank >= np.where(is_short, self.short_slots, self.slots[0])).any():
                limits = f"sel={options.sel} or a_sel={options.a_sel}"
                warnings.warn(
                    f"An atom has more neighbours than {limits}: the farthest are dropped.", stacklevel=2
                )
            is_kept &= rank < self.slots[0]
            is_short &= rank < self.short_slots
        counts = np.bincount(pairs.centre[is_kept], minlength=len(pairs.types))
        short = np.bincount(pairs.centre[is_kept & is_short], minlength=len(pairs.types))
        return pairs.select(is_kept), counts[:, None], short[:, None]

    def index_pairs(self, runs: PairRuns) -> tuple[np.ndarray, np.ndarray, Edges]:
        counts = runs.counts.ravel()
        short = np.pad(runs.tallies[:, 0], (0, len(counts) - len(runs.tallies)))
        by_node = torch.from_numpy(np.stack([starts_of(counts), counts, short]).take(runs.order, 1))
        return counts, runs.rows, Edges(by_node, int(counts.max()), int(short.sum()), int(short @ short))

    def measure(self, pairs: Pairs) -> Arrays:
        """Adds a second entry to `most_neighbours`: the most within `a_rcut`."""
        found = super().measure(pairs)
        most_short = np.bincount(pairs.centre[pairs.distances() < self.options.a_rcut]).max(initial=0)
        return found | {"most_neighbours": np.append(found["most_neighbours"], most_short)}

    def cost(self, pairs: Pairs) -> float:
        """Also counts the angles, whose number grows with the square of the density."""
        short = np.bincount(pairs.centre[pairs.distances() < self.options.a_rcut])
        return len(pairs.centre) + self.options.update_angle * float(short @ short) / ANGLES_PER_PAIR

    def cache_key(self) -> dict[str, Any]:
        return super().cache_key() | {"a_rcut": self.options.a_rcut}

    @property
    def short_slots(self) -> int:
        """The value of `a_sel`, which must be a number by now."""
        if isinstance(count := self.options.a_sel, str):
            raise OptionError("model.a_sel", count, "must be a number to build a model without its data.")
        return count

    def inputs(self) -> list[Field]:
        fields = super().inputs()
        if self.options.add_chg_spin_ebd:
            fields.append(charge_spin_field(self.options.default_chg_spin))
        return fields

    def encode_inputs(self, frames: Sequence[Frame], *centres: Any) -> Arrays:  # type: ignore[override]
        """Gives `charge_spin` as (frames, 2) rows of the two embedding tables."""
        inputs = super().encode_inputs(frames, *centres)
        if self.options.add_chg_spin_ebd:
            inputs["charge_spin"] = np.array([embedding_rows(frame) for frame in frames])
        return inputs

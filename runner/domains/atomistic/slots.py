"""DeePMD's neighbour slots, which the host fills for its models.

Nodes are sorted by type, those with an output (the *centres*) first. DeePMD gives each atom a fixed number of
slots and sends the empty ones through the network too. They are all alike, so here one stand-in pair beyond
the cut-off counts for all empty slots of a block. With `keep_all_neighbours` their number may fall below
zero: a pair that crosses the cut-off still takes the place of one stand-in, so the energy stays continuous.
"""

import warnings
from typing import Any, NamedTuple

import numpy as np

from runner.contracts import OptionError
from runner.domains.atomistic.neighbours import Pairs
from runner.domains.atomistic.options.models import DeepmdOptions, SeAOptions
from runner.domains.atomistic.type_rules import TypeRules

SPIN_PROTECTION = 0.01  # Å; a companion may sit on its atom.


class Slots(NamedTuple):
    """Its arrays become tensors in the graph, whose real pairs come first and then the stand-ins."""

    table: Any
    """(centres, Σ block_widths) each centre's pairs, block by block; padded with the number of pairs."""
    block_widths: tuple[int, ...]
    block: Any
    multiplicity: Any
    """(pairs,) the slots that each fills: 1 for a real pair."""
    centres_of_type: tuple[int, ...]
    """For each node type, how many centres have it."""
    num_real_pairs: int
    min_distance: float


class SlotRules(TypeRules):
    options: DeepmdOptions

    def __init__(self, options: DeepmdOptions) -> None:
        super().__init__(options)
        self.blocks_by_type = isinstance(options, SeAOptions)
        copies = self.num_node_types // len(self.type_map)
        self.protection = options.env_protection or (SPIN_PROTECTION if copies == 2 else 0.0)
        self.emptied = np.tile(self._pair_table("pair_exclude_types"), (copies, copies))
        """(node types, node types): pairs whose slot counts as empty."""
        self.silenced = np.tile(self._pair_table("exclude_types"), (copies, copies))
        """(node types, node types): pairs that fill a slot and add nothing."""
        if self.spin_scale is not None:
            idle = len(self.type_map) + np.flatnonzero(self.spin_scale == 0)
            self.emptied[idle, :] = self.emptied[:, idle] = True

    @property
    def slots(self) -> np.ndarray:
        """(blocks,) slots of each atom: a block for each node type, or one for all."""
        sel = self.options.sel
        if isinstance(sel, str):
            raise OptionError("model.sel", sel, "must be given as numbers to build a model without its data.")
        if not np.sum(sel):
            raise OptionError("model.sel", sel, "leaves no slot for any neighbour.")
        if not self.blocks_by_type:
            return np.array([np.sum(sel)])
        return np.resize(self.per_type("sel", sel), self.num_node_types)

    def arrange(self, pairs: Pairs) -> tuple[np.ndarray, Pairs, Slots]:
        pairs, empty = _fill_slots(pairs, self)
        is_centre = self.has_output[pairs.types]
        order = np.lexsort((pairs.types, ~is_centre))
        rank, centres, block = np.argsort(order), order[: is_centre.sum()], _blocks(pairs, self)
        stand_in_centre, stand_in_block = np.indices(empty[centres].shape).reshape(2, -1)
        slots = Slots(
            *_slot_table(pairs.centre, block, rank, len(centres), len(self.slots)),
            block=np.concatenate([block, stand_in_block]),
            multiplicity=np.concatenate([np.ones(len(block)), empty[centres].ravel()]),
            centres_of_type=tuple(np.bincount(pairs.types[centres], minlength=self.num_node_types).tolist()),
            num_real_pairs=len(block),
            min_distance=float(pairs.distances().min(initial=self.rcut)),
        )
        ends = (np.concatenate([rank[end], stand_in_centre]) for end in (pairs.centre, pairs.neighbour))
        vectors = np.concatenate([pairs.vectors, np.full((3, len(stand_in_centre)), self.rcut)], axis=1)
        return order, Pairs(pairs.types[order], next(ends), next(ends), vectors), slots

    def _pair_table(self, key: str) -> np.ndarray:
        table = np.zeros((len(self.type_map),) * 2, dtype=bool)
        for pair in getattr(self.options, key):
            first, second = (self.type_index(key, name) for name in pair)
            table[first, second] = table[second, first] = True
        return table


def _blocks(pairs: Pairs, rules: SlotRules) -> np.ndarray:
    return pairs.types[pairs.neighbour] if rules.blocks_by_type else np.zeros_like(pairs.neighbour)


def count_neighbours(pairs: Pairs, rules: SlotRules) -> np.ndarray:
    """(nodes, blocks) pairs."""
    num_blocks = rules.num_node_types if rules.blocks_by_type else 1
    groups = pairs.centre * num_blocks + _blocks(pairs, rules)
    return np.bincount(groups, minlength=len(pairs.types) * num_blocks).reshape(-1, num_blocks)


def select_pairs(pairs: Pairs, keep: np.ndarray) -> Pairs:
    return Pairs(pairs.types, pairs.centre[keep], pairs.neighbour[keep], pairs.vectors[:, keep])


def drop_pairs(pairs: Pairs, dropped: np.ndarray) -> Pairs:
    """Without those that the (centre type, neighbour type) table marks."""
    if not dropped.any():
        return pairs
    return select_pairs(pairs, ~dropped[pairs.types[pairs.centre], pairs.types[pairs.neighbour]])


def _fill_slots(pairs: Pairs, rules: SlotRules) -> tuple[Pairs, np.ndarray]:
    """The pairs that contribute, and the (nodes, blocks) empty slots."""
    slots = rules.slots
    if not rules.options.keep_all_neighbours and (count_neighbours(pairs, rules) > slots).any():
        message = f"An atom has more neighbours than sel={rules.options.sel}, so the farthest are dropped."
        warnings.warn(message, stacklevel=2)
        pairs = select_pairs(pairs, _rank_by_distance(pairs.centre, pairs) < slots.sum())
        block = _blocks(pairs, rules)
        pairs = select_pairs(
            pairs, _rank_by_distance(pairs.centre * len(slots) + block, pairs) < slots[block]
        )
    pairs = drop_pairs(pairs, rules.emptied | ~rules.has_output[:, None])
    return drop_pairs(pairs, rules.silenced), slots - count_neighbours(pairs, rules)


def _rank_by_distance(groups: np.ndarray, pairs: Pairs) -> np.ndarray:
    """(pairs,) how many of its group are nearer. `groups` is sorted."""
    return np.argsort(np.lexsort((pairs.distances(), groups))) - np.searchsorted(groups, groups)


def _slot_table(
    centre: np.ndarray, block: np.ndarray, rank: np.ndarray, num_centres: int, num_blocks: int
) -> tuple[np.ndarray, tuple[int, ...]]:
    groups = centre * num_blocks + block
    counts = np.bincount(groups, minlength=len(rank) * num_blocks)
    widths = counts.reshape(-1, num_blocks).max(0) + 1
    stand_in_columns = np.cumsum(widths) - widths
    num_stand_ins = num_centres * num_blocks
    slots = np.full((num_centres, widths.sum()), len(groups) + num_stand_ins)
    slots[:, stand_in_columns] = len(groups) + np.arange(num_stand_ins).reshape(-1, num_blocks)
    # The pairs of a group are adjacent here and in the table, so one offset for each group places them all.
    first_slot = (rank[:, None] * widths.sum() + stand_in_columns + 1).ravel()
    pair_ids = np.arange(len(groups))
    slots.ravel()[pair_ids + np.repeat(first_slot - (np.cumsum(counts) - counts), counts)] = pair_ids
    return slots, tuple(widths.tolist())

"""DeePMD's neighbour slots, which the host counts and the device fills.

Nodes are sorted by type, those with an output (the *centres*) first. DeePMD gives each atom a fixed number of
slots and sends the empty ones through the network too. They are all alike, so here one stand-in pair beyond
the cut-off counts for all empty slots of a block. With `keep_all_neighbours` their number may fall below
zero: a pair that crosses the cut-off still takes the place of one stand-in, so the energy stays continuous.
"""

import warnings
from typing import NamedTuple

import numpy as np
from torch import Tensor

from runner.contracts import OptionError
from runner.domains.atomistic.neighbours import Pairs
from runner.domains.atomistic.options.models import DeepmdOptions, SeAOptions
from runner.domains.atomistic.type_rules import TypeRules

SPIN_PROTECTION = 0.01  # Å; a companion may sit on its atom.


class Slots(NamedTuple):
    """The graph's real pairs come first, and then the stand-ins."""

    table: Tensor
    """(centres, Σ block_widths) each centre's pairs, block by block; padded with the number of pairs."""
    block_widths: tuple[int, ...]
    block: Tensor
    multiplicity: Tensor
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

    def fill(self, pairs: Pairs) -> tuple[Pairs, np.ndarray, np.ndarray]:
        pairs, empty = _fill_slots(pairs, self)
        return pairs, count_neighbours(pairs, self), empty

    def order(self, types: np.ndarray) -> np.ndarray:
        keys = types + self.num_node_types * ~self.has_output[types]
        return keys.astype(np.min_scalar_type(2 * self.num_node_types)).argsort(kind="stable")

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
    kept = {name: getattr(pairs, name)[..., keep] for name in ("centre", "neighbour", "vectors", "image")}
    return pairs._replace(**kept)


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
        cure = (
            "init_from=MODEL init.architecture=true init.bias=keep training.steps=0 makes one that uses all."
        )
        warnings.warn(f"{message} A run with {cure}", stacklevel=2)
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

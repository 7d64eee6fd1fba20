"""DeePMD's neighbour slots, which the host counts and the device fills.

Nodes are sorted by type, those with an output (the *centres*) first. DeePMD gives each atom a fixed number of
slots and sends the empty ones through the network too. They are all alike, so here one stand-in pair beyond
the cut-off counts for all empty slots of a block. Beyond `sel` neighbours their number falls below
zero: a pair that crosses the cut-off still takes the place of one stand-in, so the energy stays continuous.
"""

import warnings
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from runner.contracts import Arrays, OptionError, merge_moments
from runner.domains.atomistic.families.deepmd.options import DeepmdOptions
from runner.domains.atomistic.graph import GraphRules, PairIndex, PairRuns, Pairs, starts_of
from runner.domains.atomistic.model import switch

SPIN_PROTECTION = 0.01  # Å; a companion may sit on its atom.


class NeighbourSlots(NamedTuple):
    """Tells which pair lies in which slot. The graph's real pairs come first, and then the stand-ins."""

    table: Tensor
    """(centres, Σ block_widths): each centre's pairs, block by block, padded with the number of pairs."""
    block_widths: tuple[int, ...]
    block: Tensor
    """(pairs,): the block of each pair."""
    multiplicity: Tensor
    """(pairs,): how many slots each pair fills, which is 1 for a real pair."""


class SlotShape(NamedTuple):
    """The `PairIndex` that expands to `NeighbourSlots`."""

    num_centres: int
    block_widths: tuple[int, ...]

    def expand(self, rows: Tensor, numbers: Tensor, dtype: torch.dtype) -> NeighbourSlots:
        """Fills the table. `rows` has each pair's block, its multiplicity, and its slot less its number."""
        block, multiplicity, shift = rows
        width = sum(self.block_widths)
        size = self.num_centres * width
        # Pairs that only pad the batch all land in one spare entry.
        places = (shift + numbers).clamp_max_(size)
        table = numbers.new_full((size + 1,), len(numbers)).scatter_(0, places, numbers)
        return NeighbourSlots(table[:-1].view(-1, width), self.block_widths, block, multiplicity.to(dtype))


class SlotRules(GraphRules):
    """Assigns pairs to `sel` slots. With `blocks_by_type`, each type of neighbour has its own slots."""

    options: DeepmdOptions
    merges: ClassVar = {
        "most_neighbours": np.maximum,
        "min_distance": np.minimum,
        "nodes": np.add,
        "radial": merge_moments,
        "angular": merge_moments,
    }

    def __init__(self, options: DeepmdOptions, blocks_by_type: bool = False) -> None:
        super().__init__(options)
        self.blocks_by_type = blocks_by_type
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
        """The (blocks,) slots of each atom. There is a block for each node type, or one for all."""
        sel = self.options.sel
        if isinstance(sel, str):
            raise OptionError("model.sel", sel, "must be given as numbers to build a model without its data.")
        if not np.sum(sel):
            raise OptionError("model.sel", sel, "leaves no slot for any neighbour.")
        if not self.blocks_by_type:
            return np.array([np.sum(sel)])
        return np.resize(self.per_type("sel", sel), self.num_node_types)

    def select_pairs(self, pairs: Pairs) -> tuple[Pairs, np.ndarray, np.ndarray]:
        """Keeps the pairs that contribute. The tallies are the (nodes, blocks) empty slots."""
        slots = self.slots
        if self.options.keep_all_neighbours is False and (self._count(pairs) > slots).any():
            warnings.warn(
                f"An atom has more neighbours than sel={self.options.sel}, so the farthest are dropped, as "
                "model.keep_all_neighbours=false asks. To get a model that uses all neighbours, start a "
                "run with init_from=MODEL init.architecture=true init.bias=keep training.steps=0.",
                stacklevel=2,
            )
            pairs = pairs.select(_rank_by_distance(pairs.centre, pairs) < slots.sum())
            block = self._blocks(pairs)
            pairs = pairs.select(_rank_by_distance(pairs.centre * len(slots) + block, pairs) < slots[block])
        pairs = pairs.without(self.emptied | ~self.has_output[:, None])
        empty = slots - self._count(pairs)
        pairs = pairs.without(self.silenced)
        return pairs, self._count(pairs), empty

    def index_pairs(self, runs: PairRuns) -> tuple[np.ndarray, np.ndarray, PairIndex]:
        """Appends one run for the padding pairs, and one stand-in for each block of each centre."""
        counts, centres, rank = runs.counts, runs.centres, runs.rows[2]
        empty = np.concatenate([runs.tallies, np.tile(self.slots, (len(counts) - len(runs.tallies), 1))])
        widths = runs.widths + 1  # The stand-in takes the first slot of its block.
        num_blocks, width, first_slot = len(widths), widths.sum(), starts_of(widths)
        block = np.tile(np.arange(num_blocks), len(counts))
        real = [*runs.rows, block, np.ones_like(block), rank * width + first_slot[block] + 1]
        spare = [len(counts) - 1, runs.far_image, rank[-1], 0, 0, len(centres) * width]
        node = centres.repeat(num_blocks)
        block, rank = block[: len(node)], rank[::num_blocks][node]
        far = np.full_like(node, runs.far_image)
        stand_ins = [node, far, rank, block, empty[centres].ravel(), rank * width + first_slot[block]]
        lengths = np.concatenate([counts.ravel(), [runs.num_spare_pairs], np.ones_like(node)])
        rows = np.column_stack([real, spare, stand_ins])
        rows[5] -= starts_of(lengths)
        return lengths, rows, SlotShape(len(centres), tuple(widths.tolist()))

    def measure(self, pairs: Pairs) -> Arrays:
        """Measures the most neighbours, the shortest distance, and the moments of the environment matrix."""
        num_types = self.num_node_types
        most_neighbours = self._count(pairs).max(0)
        pairs = pairs.without(self.emptied | self.silenced)
        distances, types = pairs.distances(), pairs.types[pairs.centre]
        inverse = 1 / (distances + self.protection)
        radial = switch(distances, self.options.rcut_smth, self.rcut) * inverse
        return {
            "most_neighbours": most_neighbours,
            "min_distance": np.array([distances.min(initial=self.rcut)]),
            "nodes": np.bincount(pairs.types, minlength=num_types),
            "radial": _moments_by_type(radial[None], types, num_types),
            "angular": _moments_by_type(pairs.vectors * (radial * inverse), types, num_types),
        }

    def cache_key(self) -> dict[str, Any]:
        return super().cache_key() | {
            "rcut_smth": self.options.rcut_smth,
            "env_protection": self.protection,
            "blocks_by_type": self.blocks_by_type,
            "emptied": np.argwhere(self.emptied).tolist(),
            "silenced": np.argwhere(self.silenced).tolist(),
        }

    def interacting(self) -> np.ndarray:
        atoms = slice(len(self.type_map))
        return super().interacting() & ~(self.emptied | self.silenced)[atoms, atoms]

    def order(self, types: np.ndarray) -> np.ndarray:
        """Sorts the nodes by type, with the centres first."""
        keys = types + self.num_node_types * ~self.has_output[types]
        return keys.astype(np.min_scalar_type(2 * self.num_node_types)).argsort(kind="stable")

    def _blocks(self, pairs: Pairs) -> np.ndarray:
        """Returns the block of each pair."""
        return pairs.types[pairs.neighbour] if self.blocks_by_type else np.zeros_like(pairs.neighbour)

    def _count(self, pairs: Pairs) -> np.ndarray:
        """Returns the (nodes, blocks) numbers of pairs."""
        num_blocks = self.num_node_types if self.blocks_by_type else 1
        groups = pairs.centre * num_blocks + self._blocks(pairs)
        return np.bincount(groups, minlength=len(pairs.types) * num_blocks).reshape(-1, num_blocks)

    def _pair_table(self, key: str) -> np.ndarray:
        """Returns the symmetric (types, types) flags of the pairs that the option `key` lists."""
        table = np.zeros((len(self.type_map),) * 2, dtype=bool)
        for pair in getattr(self.options, key):
            first, second = (self.type_index(key, name) for name in pair)
            table[first, second] = table[second, first] = True
        return table


def _rank_by_distance(groups: np.ndarray, pairs: Pairs) -> np.ndarray:
    """Returns, for each pair, how many of its group are nearer. `groups` must be sorted."""
    return np.argsort(np.lexsort((pairs.distances(), groups))) - np.searchsorted(groups, groups)


def _moments_by_type(values: np.ndarray, types: np.ndarray, num_types: int) -> np.ndarray:
    """Returns the (3, types) moments of (components, pairs) values, pooling the components."""
    count = np.bincount(types, minlength=num_types) * len(values)
    mean = np.bincount(types, values.sum(0), num_types) / np.maximum(count, 1)
    return np.stack([count, mean, np.bincount(types, np.square(values - mean[types]).sum(0), num_types)])

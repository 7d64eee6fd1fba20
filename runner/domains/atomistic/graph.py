"""Frames of any sizes as one flat list of nodes and pairs: the input of a model.

All index work happens here, on the host, so that a model never waits for its device. Nodes are sorted by
type, those with an output (the *centres*) first. DeePMD gives each atom a fixed number of slots and sends
the empty ones through the network too. They are all alike, so here one stand-in pair beyond the cut-off
counts for all empty slots of a block. With `keep_all_neighbours` their number may fall below zero: a pair
that crosses the cut-off still takes the place of one stand-in, so the energy stays continuous.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from runner.domains.atomistic.data.frames import Frame
from runner.domains.atomistic.neighbours import NeighbourFinder, Pairs, companion_offsets
from runner.domains.atomistic.type_rules import TypeRules


class Graph(NamedTuple):
    node_type: Tensor
    node_frame: Tensor
    centres_of_type: tuple[int, ...]
    """For each node type, how many centres have it."""

    centre: Tensor
    neighbour: Tensor
    block: Tensor
    vectors: Tensor
    """(3, pairs) in Å. The real pairs come first, then the stand-ins."""
    multiplicity: Tensor
    """(pairs,) the slots that each fills: 1 for a real pair."""
    num_real_pairs: int
    min_distance: float

    slots: Tensor
    """(centres, Σ block_widths) each centre's pairs, block by block; padded with the number of pairs."""
    block_widths: tuple[int, ...]

    atom_node: Tensor
    """(atoms,) the node of each atom, in the order of the frames."""
    atom_frame: Tensor
    sizes: tuple[int, ...]
    """Atoms in each frame."""
    num_atoms: Tensor
    """(frames, 1) atoms with an output: the N of the formulas."""
    inputs: dict[str, Tensor]
    """`fparam` and `aparam` for each centre; `companion_node`, `companion_offset`, `spin_scale` by atom."""

    def to(self, like: Tensor) -> "Graph":
        """On the device of `like`, and with real numbers in its precision."""

        def move(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            return value.to(like.device, like.dtype if value.is_floating_point() else value.dtype)

        inputs = {name: move(value) for name, value in self.inputs.items()}
        return Graph(*map(move, self))._replace(inputs=inputs)


def build_graph(frames: Sequence[Frame], finder: NeighbourFinder, dtype: torch.dtype) -> Graph:
    rules = finder.rules
    found = [finder.pairs(frame) for frame in frames]
    node_counts = [len(pairs.types) for pairs in found]
    starts = np.cumsum([0, *node_counts[:-1]])
    pairs, empty = _fill_slots(_join(found, starts), rules)

    is_centre = rules.has_output[pairs.types]
    order = np.lexsort((pairs.types, ~is_centre))
    rank = np.argsort(order)
    centres = order[: is_centre.sum()]
    sizes = [len(frame.types) for frame in frames]
    atoms = np.concatenate([start + np.arange(size) for start, size in zip(starts, sizes, strict=True)])
    node_frame = np.repeat(np.arange(len(frames)), node_counts)
    inputs = _inputs(frames, rules, np.searchsorted(atoms, centres), node_frame[centres])
    if rules.spin_scale is not None:
        inputs["companion_node"] = rank[atoms + np.repeat(sizes, sizes)]

    def tensor(values: np.ndarray) -> Tensor:
        return torch.as_tensor(values, dtype=dtype if values.dtype.kind == "f" else torch.int64)

    block = _blocks(pairs, rules)
    stand_in_centre, stand_in_block = np.indices(empty[centres].shape).reshape(2, -1)
    stand_in_vectors = np.full((3, len(stand_in_centre)), rules.rcut)
    slots, block_widths = _slot_table(pairs.centre, block, rank, len(centres), len(rules.slots))
    return Graph(
        node_type=tensor(pairs.types[order]),
        node_frame=tensor(node_frame[order]),
        centres_of_type=tuple(np.bincount(pairs.types[centres], minlength=rules.num_node_types).tolist()),
        centre=tensor(np.concatenate([rank[pairs.centre], stand_in_centre])),
        neighbour=tensor(np.concatenate([rank[pairs.neighbour], stand_in_centre])),
        block=tensor(np.concatenate([block, stand_in_block])),
        vectors=tensor(np.concatenate([pairs.vectors, stand_in_vectors], axis=1)),
        multiplicity=tensor(np.concatenate([np.ones(len(block)), empty[centres].ravel()])),
        num_real_pairs=len(block),
        min_distance=float(pairs.distances().min(initial=rules.rcut)),
        slots=tensor(slots),
        block_widths=block_widths,
        atom_node=tensor(rank[atoms]),
        atom_frame=tensor(node_frame[atoms]),
        sizes=tuple(sizes),
        num_atoms=tensor(np.bincount(node_frame, is_centre)[:, None]),
        inputs={name: tensor(values) for name, values in inputs.items()},
    )


def _join(found: Sequence[Pairs], starts: np.ndarray) -> Pairs:
    if len(found) == 1:
        return found[0]
    return Pairs(
        np.concatenate([pairs.types for pairs in found]),
        np.concatenate([pairs.centre + start for pairs, start in zip(found, starts, strict=True)]),
        np.concatenate([pairs.neighbour + start for pairs, start in zip(found, starts, strict=True)]),
        np.concatenate([pairs.vectors for pairs in found], axis=1),
    )


def _blocks(pairs: Pairs, rules: TypeRules) -> np.ndarray:
    return pairs.types[pairs.neighbour] if rules.blocks_by_type else np.zeros_like(pairs.neighbour)


def count_neighbours(pairs: Pairs, rules: TypeRules) -> np.ndarray:
    """(nodes, blocks) pairs."""
    num_blocks = rules.num_node_types if rules.blocks_by_type else 1
    groups = pairs.centre * num_blocks + _blocks(pairs, rules)
    return np.bincount(groups, minlength=len(pairs.types) * num_blocks).reshape(-1, num_blocks)


def overflows(pairs: Pairs, rules: TypeRules) -> bool:
    """Whether neighbours must be dropped."""
    if rules.options.keep_all_neighbours:
        return False
    return bool((count_neighbours(pairs, rules) > rules.slots).any())


def select_pairs(pairs: Pairs, keep: np.ndarray) -> Pairs:
    return Pairs(pairs.types, pairs.centre[keep], pairs.neighbour[keep], pairs.vectors[:, keep])


def drop_pairs(pairs: Pairs, dropped: np.ndarray) -> Pairs:
    """Without those that the (centre type, neighbour type) table marks."""
    if not dropped.any():
        return pairs
    return select_pairs(pairs, ~dropped[pairs.types[pairs.centre], pairs.types[pairs.neighbour]])


def _fill_slots(pairs: Pairs, rules: TypeRules) -> tuple[Pairs, np.ndarray]:
    """The pairs that contribute, and the (nodes, blocks) empty slots."""
    slots = rules.slots
    if overflows(pairs, rules):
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


def _inputs(
    frames: Sequence[Frame], rules: TypeRules, centre_atom: np.ndarray, centre_frame: np.ndarray
) -> dict[str, np.ndarray]:
    inputs = {}
    for field in rules.inputs():
        if field.name != "spin":
            rows = np.concatenate([frame.arrays[field.name] for frame in frames])
            inputs[field.name] = rows[centre_atom if field.per_atom else centre_frame]
    if rules.spin_scale is not None:
        inputs["companion_offset"] = np.concatenate([companion_offsets(frame, rules) for frame in frames])
        inputs["spin_scale"] = np.concatenate([rules.spin_scale[frame.types, None] for frame in frames])
    return inputs

"""Frames of any sizes as one flat list of nodes and pairs: the input of a model.

All index work happens here, on the host, so that a model never waits for its device.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from runner.domains.atomistic.data.frames import Frame
from runner.domains.atomistic.neighbours import NeighbourFinder, Pairs, companion_offsets
from runner.domains.atomistic.slots import Slots
from runner.domains.atomistic.type_rules import TypeRules


class Graph(NamedTuple):
    """What a network sees of some frames. Each pair within `rcut` comes in both directions, images too."""

    types: Tensor
    """(atoms,) indices into the type map; `frame` likewise numbers each atom's frame."""
    frame: Tensor
    centre: Tensor
    """(pairs,) atoms, like `neighbour`."""
    neighbour: Tensor
    vectors: Tensor
    """(pairs, 3) from centre to neighbour, in Å."""


class BatchGraph(NamedTuple):
    """A graph over nodes in the model's order, with what leads from them back to atoms and frames."""

    node_type: Tensor
    node_frame: Tensor
    centre: Tensor
    neighbour: Tensor
    vectors: Tensor
    """(3, pairs) in Å."""
    slots: Slots
    """None except for DeePMD's models."""
    atom_node: Tensor
    """(atoms,) the node of each atom, in the order of the frames."""
    atom_frame: Tensor
    sizes: tuple[int, ...]
    """Atoms in each frame."""
    num_atoms: Tensor
    """(frames, 1) atoms with an output: the N of the formulas."""
    inputs: dict[str, Tensor]
    """`fparam` and `aparam` for each centre; `companion_node`, `companion_offset`, `spin_scale` by atom."""

    def to(self, like: Tensor) -> "BatchGraph":
        """On the device of `like`, and with real numbers in its precision."""
        return tree_map_only(Tensor, lambda x: x.to(like if x.is_floating_point() else like.device), self)


def build_graph(frames: Sequence[Frame], finder: NeighbourFinder, dtype: torch.dtype) -> BatchGraph:
    rules, found = finder.rules, [finder.pairs(frame) for frame in frames]
    node_counts, sizes = [len(pairs.types) for pairs in found], [len(frame.types) for frame in frames]
    starts = np.cumsum([0, *node_counts[:-1]])
    order, pairs, slots = rules.arrange(_join(found, starts))
    rank, is_centre = np.argsort(order), rules.has_output[pairs.types]
    atoms = np.concatenate([start + np.arange(size) for start, size in zip(starts, sizes, strict=True)])
    node_frame = np.repeat(np.arange(len(frames)), node_counts)[order]
    inputs = _inputs(frames, rules, np.searchsorted(atoms, order[is_centre]), node_frame[is_centre])
    if rules.spin_scale is not None:
        inputs["companion_node"] = rank[atoms + np.repeat(sizes, sizes)]
    of_atoms = rank[atoms], node_frame[rank[atoms]], tuple(sizes), np.bincount(node_frame, is_centre)[:, None]

    def tensor(values: np.ndarray) -> Tensor:
        return torch.as_tensor(values, dtype=dtype if values.dtype.kind == "f" else torch.int64)

    arrays = (pairs.types, node_frame, *pairs[1:], slots, *of_atoms, inputs)
    return BatchGraph(*tree_map_only(np.ndarray, tensor, arrays))


def _join(found: Sequence[Pairs], starts: np.ndarray) -> Pairs:
    if len(found) == 1:
        return found[0]
    return Pairs(
        np.concatenate([pairs.types for pairs in found]),
        np.concatenate([pairs.centre + start for pairs, start in zip(found, starts, strict=True)]),
        np.concatenate([pairs.neighbour + start for pairs, start in zip(found, starts, strict=True)]),
        np.concatenate([pairs.vectors for pairs in found], axis=1),
    )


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

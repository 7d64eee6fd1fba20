"""The input of a model: frames of any sizes as one flat list of nodes and pairs.

Pairs outnumber nodes a hundredfold. They travel to the device as small integers, and are expanded there.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

Tensors = dict[str, Tensor]


class Graph(NamedTuple):
    """What a custom network sees of some frames.

    Each pair within `rcut` comes in both directions, images too.
    """

    types: Tensor
    """(atoms,): indices into the type map."""
    frame: Tensor
    """(atoms,): the number of each atom's frame."""
    centre: Tensor
    """(pairs,): the index of each pair's centre atom. `neighbour` has that of the other atom."""
    neighbour: Tensor
    vectors: Tensor
    """(pairs, 3) from centre to neighbour, in Å."""


class PairIndex(Protocol):
    """A family's own index of a batch's pairs, as made on the host. It must be a named tuple."""

    def expand(self, rows: Tensor, numbers: Tensor, dtype: torch.dtype) -> Any:
        """Returns `BatchGraph.pair_index`, without waiting for the device.

        `rows` is (any, pairs): the rows that `GraphRules.index_pairs` has appended, repeated for each pair of
        a run. `numbers` counts the pairs from 0, and `dtype` is the model's precision.
        """


class BatchGraph(NamedTuple):
    """What an `AtomicModel` sees: nodes in the model's order, and the way back to atoms and frames."""

    node_type: Tensor
    node_frame: Tensor
    """A node that only pads the batch has the number after the last frame."""
    centre: Tensor
    neighbour: Tensor
    vectors: Tensor
    """(3, pairs) in Å."""
    pair_index: Any
    """What the family's `PairIndex` expands to, or None."""
    atom_node: Tensor
    """(atoms,) the node of each atom, in the order of the frames."""
    atom_frame: Tensor
    sizes: tuple[int, ...]
    """The number of atoms in each frame."""
    num_atoms: Tensor
    """(frames, 1): the number of atoms with an output, which is the N of the formulas."""
    inputs: Tensors
    """The further inputs.

    `fparam` and `aparam` have a row for each centre, and `companion_node`, `companion_offset` and
    `spin_scale` one for each atom. `lone_node` has the isolated atom of each type, or the number of centres
    for a type without one. A family may add others.
    """

    centres_of_type: tuple[int, ...]
    """For each node type, how many of its nodes have an output. Those are the centres, and come first."""
    num_real_pairs: int
    """The number of pairs before the stand-ins that a family may append."""
    min_distance: float
    """The shortest pair of the batch, in Å."""
    closest: np.ndarray | None
    """(2, any) on the host: each kind of pair in each frame, and its shortest distance in Å.

    A kind is the centre's type × the number of node types + the neighbour's type. A compiled pass gets None.
    """
    for_training: bool
    """Whether this is a training batch, for which a model may use a faster, approximate form."""


class CompactGraph(NamedTuple):
    """What the host makes of some frames. Its pairs come in runs that have one centre and one block.

    The fields that it shares with `BatchGraph` mean the same.
    """

    pair_index: PairIndex | None
    node_type: Tensor
    node_frame: Tensor
    atom_node: Tensor
    atom_frame: Tensor
    sizes: tuple[int, ...]
    num_atoms: Tensor
    inputs: Tensors
    centres_of_type: tuple[int, ...]
    num_real_pairs: int
    min_distance: float
    closest: np.ndarray
    for_training: bool
    present_types: tuple[int, ...]
    rank: Tensor
    """(nodes,) the model's number for each node, in the order of the frames."""
    positions: Tensor
    """(3, nodes) float64, in the model's order."""
    offsets: Tensor
    """(3, images) float64: what each frame's images add to a position."""
    ends: Tensor
    """(2, pairs): each pair's neighbour and image, counted from the first of its run."""
    run_ends: Tensor
    """(runs,): the number of the pair after each run's last."""
    runs: Tensor
    """(3 or more, runs) int32: each run's first neighbour, first image and centre, and the family's rows."""

    def expand(self, like: Tensor) -> BatchGraph:
        """Returns the full graph on the device of `like`, with real numbers in its precision."""
        graph, device, dtype = self, like.device, like.dtype
        if device != graph.rank.device:
            graph = tree_map_only(Tensor, lambda tensor: tensor.to(device), graph)
        numbers = torch.arange(graph.ends.shape[1], device=device)
        by_pair = _columns(graph.runs.long(), torch.searchsorted(graph.run_ends, numbers, right=True))
        ends, centre = by_pair[:2] + graph.ends, by_pair[2]
        neighbour = graph.rank.index_select(0, ends[0])
        vectors = _columns(graph.positions, neighbour) - _columns(graph.positions, centre)
        fields = graph._asdict() | {
            "centre": centre,
            "neighbour": neighbour,
            "vectors": (vectors + _columns(graph.offsets, ends[1])).to(dtype),
            "pair_index": graph.pair_index and graph.pair_index.expand(by_pair[3:], numbers, dtype),
            "num_atoms": graph.num_atoms.to(dtype),
            "inputs": {name: x.to(dtype) if x.is_floating_point() else x for name, x in graph.inputs.items()},
        }
        return BatchGraph._make(fields[name] for name in BatchGraph._fields)


def _columns(rows: Tensor, index: Tensor) -> Tensor:
    # On a CPU, several times as fast as index_select.
    return rows.gather(1, index.expand(len(rows), -1))

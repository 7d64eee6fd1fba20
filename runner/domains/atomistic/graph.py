"""Frames of any sizes as one flat list of nodes and pairs: the input of a model.

Pairs outnumber nodes a hundredfold. They cross as small integers, and the device expands them.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from runner.domains.atomistic.slots import Slots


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
    """A node that only pads the batch has the number after the last frame."""
    centre: Tensor
    neighbour: Tensor
    vectors: Tensor
    """(3, pairs) in Å."""
    slots: Slots
    """`Edges` for DPA-3, and None for a model that is not DeePMD's."""
    atom_node: Tensor
    """(atoms,) the node of each atom, in the order of the frames."""
    atom_frame: Tensor
    sizes: tuple[int, ...]
    """Atoms in each frame."""
    num_atoms: Tensor
    """(frames, 1) atoms with an output: the N of the formulas."""
    inputs: dict[str, Tensor]
    """`fparam` and `aparam` for each centre; `companion_node`, `companion_offset`, `spin_scale` by atom;
    `charge_spin` by frame; `lone_node` by type, which is the number of centres for a type that has none."""


class CompactGraph(NamedTuple):
    """What the host makes of some frames. Its pairs come in *runs* that have one centre and one block."""

    node_type: Tensor
    node_frame: Tensor
    atom_node: Tensor
    atom_frame: Tensor
    sizes: tuple[int, ...]
    num_atoms: Tensor
    inputs: dict[str, Tensor]
    present_types: tuple[int, ...]
    rank: Tensor
    """(nodes,) the model's number for each node, in the order of the frames."""
    positions: Tensor
    """(3, nodes) float64, in the model's order."""
    offsets: Tensor
    """(3, images) float64: what each frame's images add to a position."""
    ends: Tensor
    """(2, pairs) each one's neighbour and image, counted from its run's first."""
    run_ends: Tensor
    runs: Tensor
    """(3 or 6, runs) int32: first neighbour and image, centre; block, multiplicity, slot − pair number."""
    slots: Any
    """`Slots` without its tensors, `Edges`, or None."""

    def expand(self, like: Tensor) -> BatchGraph:
        """On the device of `like`, and with real numbers in its precision."""
        own, device = self, like.device
        if device != own.rank.device:
            own = tree_map_only(Tensor, lambda tensor: tensor.to(device), own)
        num_pairs = own.ends.shape[1]
        numbers = torch.arange(num_pairs, device=device)
        by_pair = _columns(own.runs.long(), torch.searchsorted(own.run_ends, numbers, right=True))
        ends, centre = by_pair[:2] + own.ends, by_pair[2]
        neighbour = own.rank.index_select(0, ends[0])
        vectors = _columns(own.positions, neighbour) - _columns(own.positions, centre)
        vectors = (vectors + _columns(own.offsets, ends[1])).to(like.dtype)
        if isinstance(slots := own.slots, Slots):
            shape = (sum(slots.centres_of_type), sum(slots.block_widths))
            # Pairs that only pad the batch all land in one spare entry.
            places = (by_pair[5] + numbers).clamp_max_(shape[0] * shape[1])
            table = numbers.new_full((shape[0] * shape[1] + 1,), num_pairs).scatter_(0, places, numbers)
            multiplicity = by_pair[4].to(like.dtype)
            slots = slots._replace(table=table[:-1].view(shape), block=by_pair[3], multiplicity=multiplicity)
        return BatchGraph(
            node_type=own.node_type,
            node_frame=own.node_frame,
            centre=centre,
            neighbour=neighbour,
            vectors=vectors,
            slots=slots,
            atom_node=own.atom_node,
            atom_frame=own.atom_frame,
            sizes=own.sizes,
            num_atoms=own.num_atoms.to(like.dtype),
            inputs={name: x.to(like.dtype) if x.is_floating_point() else x for name, x in own.inputs.items()},
        )


def _columns(rows: Tensor, index: Tensor) -> Tensor:
    # On a CPU, several times as fast as index_select.
    return rows.gather(1, index.expand(len(rows), -1))

"""Builds the graph of a batch on the host.

The work here grows with the number of nodes, since the pairs are only copied. Every size is settled here, so
that a model never has to read one from the device.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from runner.domains.atomistic.data import Frame
from runner.domains.atomistic.graph.graphs import CompactGraph, Tensors
from runner.domains.atomistic.graph.neighbours import NeighbourFinder, SelectedPairs
from runner.domains.atomistic.graph.padding import Padding, PaddingPlan
from runner.domains.atomistic.graph.rules import GraphRules, PairRuns


class _Nodes(NamedTuple):
    """The nodes of a batch, in the order of the frames.

    The isolated atoms for the vacuum energies and the padding nodes come last, and form one extra frame.
    """

    types: np.ndarray
    """(nodes,)"""
    positions: np.ndarray
    """(nodes, 3) in Å."""
    counts: np.ndarray
    """(nodes, blocks): the number of pairs of each node."""
    frame: np.ndarray
    """(nodes,): the number of each node's frame."""
    starts: np.ndarray
    """(frames + 1,): the first node of each frame, the extra one included."""
    atoms: np.ndarray
    """(atoms,): the node of each atom."""
    order: np.ndarray
    """(nodes,): the nodes in the model's order. `rank` is the inverse permutation."""
    rank: np.ndarray
    centres: np.ndarray
    """(centres,): the nodes that have an output, in the model's order."""
    plan: PaddingPlan


def build_graph(
    frames: Sequence[Frame],
    finder: NeighbourFinder,
    dtype: torch.dtype = torch.float64,
    padding: Padding | None = None,
    for_training: bool = False,
) -> CompactGraph:
    """Joins frames into one graph under the finder's rules. `dtype` is that of the model's extra inputs."""
    rules = finder.rules
    selected = [finder.selected(frame) for frame in frames]
    nodes = _join_nodes(frames, selected, finder, padding)
    types, order, atoms, centres = nodes.types, nodes.order, nodes.atoms, nodes.centres
    closest = np.concatenate([each.closest for each in selected], 1)
    return CompactGraph(
        node_type=torch.from_numpy(types[order]),
        node_frame=torch.from_numpy(nodes.frame[order]),
        atom_node=torch.from_numpy(nodes.rank[atoms]),
        atom_frame=torch.from_numpy(nodes.frame[atoms]),
        sizes=tuple(len(frame.types) for frame in frames),
        num_atoms=torch.as_tensor(np.bincount(nodes.frame[centres])[: len(frames), None], dtype=dtype),
        inputs=_extra_inputs(frames, nodes, rules, dtype),
        centres_of_type=tuple(np.bincount(types[centres], minlength=rules.num_node_types).tolist()),
        min_distance=float(closest[1].min(initial=rules.rcut)),
        closest=closest,
        for_training=for_training,
        present_types=tuple(np.unique(types[atoms]).tolist()),
        rank=torch.from_numpy(nodes.rank),
        positions=torch.from_numpy(nodes.positions.T.take(order, 1)),
        **_join_pairs(frames, selected, nodes, rules),
    )


def _join_nodes(
    frames: Sequence[Frame],
    selected: Sequence[SelectedPairs],
    finder: NeighbourFinder,
    padding: Padding | None,
) -> _Nodes:
    """Joins the nodes of the frames, appends the extra frame, and finds the model's order."""
    rules = finder.rules
    types_by_frame, positions = zip(*map(finder.nodes, frames), strict=True)
    counts = np.concatenate([each.counts for each in selected], dtype=np.int64)
    types = np.concatenate([*types_by_frame, rules.lone_types])
    plan = padding.plan(types, counts) if padding else PaddingPlan(types[:0], 0, counts.max(0))
    types = np.concatenate([types, plan.types])
    num_extra = len(types) - len(counts)
    sizes = [*map(len, types_by_frame), num_extra]
    starts, order = starts_of(sizes), rules.order(types)
    rank = np.empty_like(order)
    rank[order] = np.arange(len(order))
    return _Nodes(
        types=types,
        positions=np.concatenate([*positions, np.zeros((num_extra, 3))]),
        counts=np.pad(counts, [(0, num_extra), (0, 0)]),
        frame=np.repeat(np.arange(len(sizes)), sizes),
        starts=starts,
        atoms=np.concatenate([starts[n] + np.arange(len(frame.types)) for n, frame in enumerate(frames)]),
        order=order,
        rank=rank,
        centres=order[rules.has_output[types[order]]],
        plan=plan,
    )


def _join_pairs(
    frames: Sequence[Frame], selected: Sequence[SelectedPairs], nodes: _Nodes, rules: GraphRules
) -> dict[str, Any]:
    """Returns the fields of `CompactGraph` that describe the pairs."""
    offsets = [frame.box.T @ each.shifts for frame, each in zip(frames, selected, strict=True)]
    offsets.append(np.full((3, 1), rules.rcut))  # The extra frame's only image lies beyond the cut-off.
    first_image = starts_of([each.shape[1] for each in offsets])
    counts, plan = nodes.counts, nodes.plan
    by_node = np.stack([nodes.starts[nodes.frame], first_image[nodes.frame], nodes.rank])
    runs = PairRuns(
        rows=by_node.repeat(counts.shape[1], 1),
        counts=counts,
        tallies=np.concatenate([each.tallies for each in selected], dtype=np.int64),
        order=nodes.order,
        centres=nodes.centres,
        far_image=first_image[-1],
        num_spare_pairs=plan.num_pairs,
        widths=plan.widths,
    )
    lengths, rows, pair_index = rules.index_pairs(runs)
    added_ends = np.zeros((2, lengths.sum() - counts.sum()), np.int8)
    return {
        "pair_index": pair_index,
        "num_real_pairs": int(counts.sum()) + plan.num_pairs,
        "offsets": torch.from_numpy(np.concatenate(offsets, 1)),
        "ends": torch.from_numpy(np.concatenate([*(each.ends for each in selected), added_ends], 1)),
        "run_ends": torch.from_numpy(lengths.cumsum()),
        "runs": torch.from_numpy(rows.astype(np.int32)),
    }


def _extra_inputs(frames: Sequence[Frame], nodes: _Nodes, rules: GraphRules, dtype: torch.dtype) -> Tensors:
    """Returns `BatchGraph.inputs`, with real numbers in `dtype`."""
    atoms, rank = nodes.atoms, nodes.rank
    # A centre in the extra frame borrows the inputs of the last atom.
    centre_atom = np.searchsorted(atoms, nodes.centres).clip(max=len(atoms) - 1)
    inputs = rules.encode_inputs(frames, centre_atom, nodes.frame[atoms][centre_atom])
    if rules.spin_scale is not None:
        sizes = [len(frame.types) for frame in frames]
        inputs["companion_node"] = rank[atoms + np.repeat(sizes, sizes)]
    if len(lone := rules.lone_types):
        inputs["lone_node"] = np.full(rules.num_node_types, len(nodes.centres))
        inputs["lone_node"][lone] = rank[nodes.starts[-1] :][: len(lone)]
    return {n: torch.as_tensor(x, dtype=dtype if x.dtype.kind == "f" else None) for n, x in inputs.items()}


def starts_of(lengths: Any) -> np.ndarray:
    """Returns where each of some consecutive runs starts, given their lengths."""
    return np.cumsum(lengths) - lengths

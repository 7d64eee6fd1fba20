"""Builds a graph on the host. It works on nodes only, and settles every size, so that no model waits."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from runner.domains.atomistic.data import Frame
from runner.domains.atomistic.graph.graphs import CompactGraph
from runner.domains.atomistic.graph.neighbours import NeighbourFinder
from runner.domains.atomistic.graph.padding import Padding, PaddingPlan
from runner.domains.atomistic.graph.rules import PairRuns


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
    types, positions = zip(*map(finder.nodes, frames), strict=True)
    sizes = [len(frame.types) for frame in frames]
    node_counts = list(map(len, types))
    types = np.concatenate(types)
    counts = np.concatenate([each.counts for each in selected], dtype=np.int64)

    # The lone atoms and the padding nodes form one more frame, whose only image lies beyond the cut-off.
    lone, first_spare = rules.lone_types, len(types)
    types = np.concatenate([types, lone])
    plan = padding.plan(types, counts) if padding else PaddingPlan(types[:0], 0, counts.max(0))
    types = np.concatenate([types, plan.types])
    num_spare = len(types) - first_spare
    node_counts.append(num_spare)
    counts = np.pad(counts, [(0, num_spare), (0, 0)])
    positions = np.concatenate([*positions, np.zeros((num_spare, 3))])
    offsets = [frame.box.T @ each.shifts for frame, each in zip(frames, selected, strict=True)]
    offsets.append(np.full((3, 1), rules.rcut))

    first_node = starts_of(node_counts)
    first_image = starts_of([each.shape[1] for each in offsets])
    frame_of = np.repeat(np.arange(len(node_counts)), node_counts)
    order = rules.order(types)
    centres = order[rules.has_output[types[order]]]
    rank = np.empty_like(order)
    rank[order] = np.arange(len(order))

    rows = np.stack([first_node[frame_of], first_image[frame_of], rank]).repeat(counts.shape[1], 1)
    tallies = np.concatenate([each.tallies for each in selected], dtype=np.int64)
    runs = PairRuns(rows, counts, tallies, order, centres, first_image[-1], plan.num_pairs, plan.widths)
    lengths, rows, pair_index = rules.index_pairs(runs)
    added_ends = np.zeros((2, lengths.sum() - counts.sum()), np.int8)

    closest = np.concatenate([each.closest for each in selected], 1)
    atoms = np.concatenate([start + np.arange(size) for start, size in zip(first_node, sizes, strict=False)])
    # A spare centre borrows the inputs of the last atom.
    centre_atom = np.searchsorted(atoms, centres).clip(max=len(atoms) - 1)
    inputs = rules.encode_inputs(frames, centre_atom, frame_of[atoms][centre_atom])
    if rules.spin_scale is not None:
        inputs["companion_node"] = rank[atoms + np.repeat(sizes, sizes)]
    if len(lone):
        inputs["lone_node"] = np.full(rules.num_node_types, len(centres))
        inputs["lone_node"][lone] = rank[first_spare : first_spare + len(lone)]
    return CompactGraph(
        pair_index=pair_index,
        node_type=torch.from_numpy(types[order]),
        node_frame=torch.from_numpy(frame_of[order]),
        atom_node=torch.from_numpy(rank[atoms]),
        atom_frame=torch.from_numpy(frame_of[atoms]),
        sizes=tuple(sizes),
        num_atoms=torch.as_tensor(np.bincount(frame_of[centres])[: len(frames), None], dtype=dtype),
        inputs={
            n: torch.as_tensor(x, dtype=dtype if x.dtype.kind == "f" else None) for n, x in inputs.items()
        },
        centres_of_type=tuple(np.bincount(types[centres], minlength=rules.num_node_types).tolist()),
        num_real_pairs=int(counts.sum()) + plan.num_pairs,
        min_distance=float(closest[1].min(initial=rules.rcut)),
        closest=closest,
        for_training=for_training,
        present_types=tuple(np.unique(types[atoms]).tolist()),
        rank=torch.from_numpy(rank),
        positions=torch.from_numpy(positions.T.take(order, 1)),
        offsets=torch.from_numpy(np.concatenate(offsets, 1)),
        ends=torch.from_numpy(np.concatenate([*(each.ends for each in selected), added_ends], 1)),
        run_ends=torch.from_numpy(lengths.cumsum()),
        runs=torch.from_numpy(rows.astype(np.int32)),
    )


def starts_of(lengths: Any) -> np.ndarray:
    """Returns where each of some consecutive runs starts, given their lengths."""
    return np.cumsum(lengths) - lengths

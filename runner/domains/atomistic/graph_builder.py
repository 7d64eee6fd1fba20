"""The host's part of a graph: it works on nodes only, and settles every size, so that no model waits."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from runner.domains.atomistic.data.frames import Frame
from runner.domains.atomistic.edges import EdgeRules, Edges, charge_and_spin_rows
from runner.domains.atomistic.graph import CompactGraph
from runner.domains.atomistic.neighbours import NeighbourFinder, companion_offsets
from runner.domains.atomistic.padding import Padding, Spare
from runner.domains.atomistic.slots import SlotRules, Slots
from runner.domains.atomistic.type_rules import TypeRules


def build_graph(
    frames: Sequence[Frame], finder: NeighbourFinder, dtype: torch.dtype, padding: Padding | None = None
) -> CompactGraph:
    rules, links = finder.rules, [finder.links(frame) for frame in frames]
    types, positions = zip(*map(finder.nodes, frames), strict=True)
    sizes, node_counts = [len(frame.types) for frame in frames], [len(each) for each in types]
    types, counts = np.concatenate(types), np.concatenate([each.counts for each in links], dtype=np.int64)
    lone, first_lone = rules.lone_types, len(types)
    spare = padding.plan(np.concatenate([types, lone]), counts) if padding else Spare(types[:0], 0, None)
    spare = spare._replace(types=np.concatenate([lone, spare.types]))
    # From here on the spare nodes are one more frame, whose only image lies beyond the cut-off.
    node_counts.append(num_spare := len(spare.types))
    types, counts = np.concatenate([types, spare.types]), np.pad(counts, [(0, num_spare), (0, 0)])
    offsets = [frame.box.T @ each.shifts for frame, each in zip(frames, links, strict=True)]
    offsets.append(np.full((3, 1), rules.rcut))
    first_node, first_image = (_starts(n) for n in (node_counts, [each.shape[1] for each in offsets]))
    frame_of, order = np.repeat(np.arange(len(node_counts)), node_counts), rules.order(types)
    rank, centres = np.empty_like(order), order[rules.has_output[types[order]]]
    rank[order] = np.arange(len(order))

    run_lengths, ends = counts.ravel(), [each.ends for each in links]
    runs = np.stack([first_node[frame_of], first_image[frame_of], rank]).repeat(counts.shape[1], 1)
    slots: Slots | Edges | None = None
    known = {
        "centres_of_type": tuple(np.bincount(types[centres], minlength=rules.num_node_types).tolist()),
        "num_real_pairs": int(counts.sum()) + spare.num_pairs,
        "min_distance": min(each.min_distance for each in links),
    }
    if isinstance(rules, EdgeRules):
        short = np.pad(np.concatenate([each.empty[:, 0] for each in links], dtype=np.int64), (0, num_spare))
        slots = Edges.of(run_lengths, short, order, **known)
    elif isinstance(rules, SlotRules):
        empty = np.concatenate([*(each.empty for each in links), np.tile(rules.slots, (num_spare, 1))])
        widths = (counts.max(0) if spare.widths is None else spare.widths) + 1
        run_lengths, runs = _with_slots(
            runs, counts, empty, widths, centres, first_image[-1], spare.num_pairs
        )
        ends.append(np.zeros((2, spare.num_pairs + len(centres) * len(widths)), np.int8))
        slots = Slots(None, tuple(widths.tolist()), None, None, **known)  # type: ignore[arg-type]

    atoms = np.concatenate([start + np.arange(size) for start, size in zip(first_node, sizes, strict=False)])
    # A spare centre borrows the inputs of the last atom.
    centre_atom = np.searchsorted(atoms, centres).clip(max=len(atoms) - 1)
    inputs = _inputs(frames, rules, centre_atom, frame_of[atoms][centre_atom])
    if rules.spin_scale is not None:
        inputs["companion_node"] = rank[atoms + np.repeat(sizes, sizes)]
    if len(lone):
        inputs["lone_node"] = np.full(rules.num_node_types, len(centres))
        inputs["lone_node"][lone] = rank[first_lone : first_lone + len(lone)]
    num_atoms = np.bincount(frame_of[centres])[: len(frames), None]
    positions = np.concatenate([*positions, np.zeros((num_spare, 3))])
    return CompactGraph(
        node_type=torch.from_numpy(types[order]),
        node_frame=torch.from_numpy(frame_of[order]),
        atom_node=torch.from_numpy(rank[atoms]),
        atom_frame=torch.from_numpy(frame_of[atoms]),
        sizes=tuple(sizes),
        num_atoms=torch.as_tensor(num_atoms, dtype=dtype),
        inputs={
            n: torch.as_tensor(x, dtype=dtype if x.dtype.kind == "f" else None) for n, x in inputs.items()
        },
        present_types=tuple(np.flatnonzero(np.bincount(types[atoms])).tolist()),
        rank=torch.from_numpy(rank),
        positions=torch.from_numpy(positions.T.take(order, 1)),
        offsets=torch.from_numpy(np.concatenate(offsets, 1)),
        ends=torch.from_numpy(np.concatenate(ends, 1)),
        run_ends=torch.from_numpy(run_lengths.cumsum()),
        runs=torch.from_numpy(runs.astype(np.int32)),
        slots=slots,
    )


def _starts(lengths: Any) -> np.ndarray:
    return np.cumsum(lengths) - lengths


def _with_slots(
    runs: np.ndarray,
    counts: np.ndarray,
    empty: np.ndarray,
    widths: np.ndarray,
    centres: np.ndarray,
    far_image: int,
    num_spare_pairs: int,
) -> tuple[np.ndarray, np.ndarray]:
    """The lengths and rows of the real runs, of one for the spare pairs, and of one for each stand-in."""
    num_blocks, first_slot = len(widths), _starts(widths)
    block, rank = np.tile(np.arange(num_blocks), len(counts)), runs[2]
    real = [*runs, block, np.ones_like(block), rank * widths.sum() + first_slot[block] + 1]
    spare = [len(counts) - 1, far_image, rank[-1], 0, 0, len(centres) * widths.sum()]
    node, block = centres.repeat(num_blocks), block[: len(centres) * num_blocks]
    rank = rank[::num_blocks][node]
    far = np.full_like(node, far_image)
    stand_ins = [node, far, rank, block, empty[centres].ravel(), rank * widths.sum() + first_slot[block]]
    lengths = np.concatenate([counts.ravel(), [num_spare_pairs], np.ones_like(node)])
    rows = np.stack([np.concatenate([a, [b], c]) for a, b, c in zip(real, spare, stand_ins, strict=True)])
    rows[5] -= _starts(lengths)
    return lengths, rows


def _inputs(
    frames: Sequence[Frame], rules: TypeRules, centre_atom: np.ndarray, centre_frame: np.ndarray
) -> dict[str, np.ndarray]:
    inputs = {}
    for field in rules.inputs():
        if field.name == "charge_spin":
            inputs[field.name] = charge_and_spin_rows(frames)
        elif field.name != "spin":
            rows = np.concatenate([frame.arrays[field.name] for frame in frames])
            inputs[field.name] = rows[centre_atom if field.per_atom else centre_frame]
    if rules.spin_scale is not None:
        inputs["companion_offset"] = np.concatenate([companion_offsets(frame, rules) for frame in frames])
        inputs["spin_scale"] = np.concatenate([rules.spin_scale[frame.types, None] for frame in frames])
    return inputs

"""Chooses among the blocks and pieces of a frame, and joins them into one mesh."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from runner.base.errors import suggest
from runner.contracts import InputError, beat
from runner.domains.pde.arrays import guarded
from runner.domains.pde.meshes import geometry as measure
from runner.domains.pde.meshes.formats import Block, Part, read_blocks
from runner.domains.pde.meshes.frames import BOOKKEEPING, OTHER, Frame
from runner.domains.pde.meshes.toolkit import Arrays, checked, filtered, new, to_vtk, with_arrays

BLOCK_MEAN = re.compile(r"([^@]+)@([^:]+)")
"""The name ARRAY@BLOCK, which stands for the mean of an array over a block, such as a boundary patch."""
_ID_TYPE = 12
"""VTK's number of the type that global ids must have."""
_ABSENT = {"vtkGhostType": np.uint8(0), "vtkValidPointMask": np.int8(1)}
"""What an array is in the blocks that lack it, if not NaN."""

Copy = tuple[Frame, np.ndarray, np.ndarray]
"""A block, some of its points or cells, and their numbers in the joined mesh."""


def read_frame(parts: Sequence[Part], names: Sequence[str], means: Sequence[str] = ()) -> Frame:
    """Reads the named blocks as one mesh. Without names, it takes the blocks of the highest dimension.

    Each ARRAY@BLOCK in `means` is added as field data, unless the mesh has an array of that name.
    """
    path, blocks = parts[0].path, list[Block]()
    for part in parts:
        beat()
        blocks += [((part.name, *own), data) for own, data in read_blocks(part, with_sets=bool(names))]
    frame = _chosen(blocks, names, path, "data.blocks", "set data.blocks=[]")
    for name in means:
        if not any(name in own for own in frame.arrays.values()):
            frame.arrays["field"][name] = _mean(blocks, name, path)
    return frame


def _mean(blocks: list[Block], name: str, path: Path) -> np.ndarray:
    """Returns the mean that ARRAY@BLOCK names, shaped (1, components). A surface is weighted by area."""
    array, block = name.split("@", 1)
    frame = _chosen(blocks, [block], path, name, f"store the value as field data named {name}")
    location = "cells" if array in frame.arrays["cells"] else "points"
    if array not in frame.arrays[location]:
        valid = {*frame.arrays["cells"], *frame.arrays["points"]}
        raise InputError(
            f"{name}: the block {block} of {path} has no '{array}'. {suggest(array, sorted(valid))}"
        )
    values, areas = frame.arrays[location][array].astype(float), None
    with guarded(path), checked():
        if measure.cell_dimensions(frame.geometry) == {2}:
            areas = measure.areas_and_normals(frame.geometry, location)[0]
        return np.average(values.reshape(len(values), -1), 0, areas)[None]


def _chosen(blocks: list[Block], names: Sequence[str], path: Path, key: str, cure: str) -> Frame:
    """Joins the named blocks. An error names the user's `key`, and the `cure` if no block has a name."""
    known = [{*own, *("/".join(own[start:]) for start in range(len(own)))} for own, _ in blocks]
    if unknown := [name for name in names if not any(name in own for own in known)]:
        valid = dict.fromkeys(name for own, _ in blocks for name in own if name)
        advice = suggest(unknown[0], valid) if valid else f"It has no named blocks: {cure}."
        raise InputError(f"{key}: {path} has no block '{unknown[0]}'. {advice}")
    with guarded(path), checked():
        chosen = [data for (_, data), own in zip(blocks, known, strict=True) if not names or own & {*names}]
        if not (frames := [Frame.of(data) for data in chosen if data.GetNumberOfPoints()]):
            raise ValueError("it has no points")
        if not names and len(frames) > 1:
            dimensions = [max(measure.cell_dimensions(frame.geometry), default=0) for frame in frames]
            frames = [frame for frame, own in zip(frames, dimensions, strict=True) if own == max(dimensions)]
        frame, *others = _overlaid(frames, path) if len(frames) > 1 else frames
        # Where the pieces of a grid overlap, the grid that VTK makes of them still flags some cells.
        if others or (not measure.grid_shape(frame.geometry) and frame.ghosts("cells").any()):
            frame = _merged([frame, *others])
        frame.blank()
    return frame


def _overlaid(frames: list[Frame], path: Path) -> list[Frame]:
    """Joins the arrays of blocks that have the same mesh, as FEniCS writes a block for each field."""
    distinct: dict[object, Frame] = {}
    for frame in frames:
        points = measure.positions(frame.geometry, "points")
        key = (*frame.topology, points.tobytes(), frame.ghosts("cells").tobytes())
        first = distinct.setdefault(key, frame)
        if first is frame:
            continue
        for location in OTHER:
            for name, values in frame.arrays[location].items():
                kept = first.arrays[location].setdefault(name, values)
                if not (BOOKKEEPING.fullmatch(name) or np.array_equal(kept, values, equal_nan=True)):
                    raise InputError(
                        f"{path}: two blocks have the same mesh, but different values of '{name}'. "
                        "Choose one with data.blocks, or list them with their times in a .pvd."
                    )
    return list(distinct.values())


def _node_numbers(frames: list[Frame], points: np.ndarray) -> np.ndarray:
    """Numbers the points of all blocks, so that a node that several blocks share has one number.

    Exodus states the numbers. Otherwise nodes are shared if they coincide, unless one block has the position
    twice, as at a crack or in a discontinuous Galerkin method.
    """
    if all("ImplicitNodeId" in frame.arrays["points"] for frame in frames):
        keys = np.concatenate([frame.arrays["points"]["ImplicitNodeId"] for frame in frames])
    else:
        order = np.lexsort(points.T)
        block = np.repeat(range(len(frames)), [frame.topology[0] for frame in frames])[order]
        is_first = np.r_[True, np.diff(points[order], axis=0).any(axis=1)]
        place = is_first.cumsum() - 1
        is_split = np.isin(place, place[1:][~is_first[1:] & (np.diff(block) == 0)])
        keys = np.empty_like(order)
        keys[order] = np.where(is_split, order, order[is_first][place])
    return np.unique(keys, return_inverse=True)[1]


def _merged(frames: list[Frame]) -> Frame:
    """Joins blocks into one mesh without ghost cells. A shared node has the values of its first owner."""
    points = np.concatenate([measure.positions(frame.geometry, "points") for frame in frames])
    numbers = _node_numbers(frames, points)
    # The filter merges points by their global ids, in the order in which it meets them. So all come first.
    nodes = new("CommonCore.Points", Data=to_vtk(points[np.unique(numbers, return_index=True)[1]]))
    inputs = [new("CommonDataModel.UnstructuredGrid", Points=nodes)]
    inputs[0].GetPointData().SetGlobalIds(to_vtk(np.arange(numbers.max() + 1), "ids", _ID_TYPE))
    owned, ghosts, cells, count = list[Copy](), list[Copy](), list[Copy](), 0
    for frame in frames:
        own, numbers = np.split(numbers, frame.topology[:1])
        is_ghost, real = frame.ghosts("points"), np.flatnonzero(~frame.ghosts("cells"))
        owned.append((frame, ~is_ghost, own[~is_ghost]))
        ghosts.append((frame, is_ghost, own[is_ghost]))
        cells.append((frame, real, count + np.arange(len(real))))
        count += len(real)
        inputs.append(block := with_arrays(frame.geometry, {}))
        block.GetPointData().SetGlobalIds(to_vtk(own, "ids", _ID_TYPE))
        if len(real) < block.GetNumberOfCells():
            extract = new("FiltersCore.ExtractCells", InputData=block)
            extract.SetCellIds(real, len(real))
            extract.Update()
            inputs[-1] = extract.GetOutput()
    geometry = with_arrays(filtered("FiltersCore.AppendFilter", *inputs, MergePoints=True), {})
    arrays = {
        "points": _gathered(owned + ghosts, "points", nodes.GetNumberOfPoints()),
        "cells": _gathered(cells, "cells", count),
        "field": {name: values for frame in frames[::-1] for name, values in frame.arrays["field"].items()},
    }
    return Frame(geometry, arrays, all(frame.is_polydata for frame in frames))


def _gathered(copies: list[Copy], location: str, count: int) -> Arrays:
    """Returns the arrays of the joined mesh. Of two copies to one place, the earlier counts."""
    arrays = {}
    for name in dict.fromkeys(name for frame, _, _ in copies for name in frame.arrays[location]):
        found = [(f.arrays[location][name], rows, to) for f, rows, to in copies if name in f.arrays[location]]
        gap = _ABSENT.get(name, np.float32("nan")) if len(found) < len(copies) else np.False_
        if len(shapes := {values.shape[1:] for values, _, _ in found}) > 1:
            raise ValueError(f"its blocks differ in the number of components of '{name}'")
        dtype = np.result_type(gap.dtype, *{values.dtype for values, _, _ in found})
        arrays[name] = np.full((count, *shapes.pop()), gap, dtype)
        for values, rows, to in found[::-1]:
            arrays[name][to] = values[rows]
    return arrays

"""Assembles one frame from its blocks and pieces, and keeps the latest frames in memory."""

import re
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from runner.base.errors import suggest
from runner.contracts import InputError, beat
from runner.domains.pde.arrays import guarded
from runner.domains.pde.meshes import geometry as measure
from runner.domains.pde.meshes.formats import Block, read_blocks
from runner.domains.pde.meshes.series import Part
from runner.domains.pde.meshes.toolkit import (
    LOCK,
    Arrays,
    arrays_of,
    checked,
    data_at,
    filtered,
    new,
    to_vtk,
    with_arrays,
)

OTHER = {"points": "cells", "cells": "points"}
BOOKKEEPING = re.compile(
    r"vtk[A-Z]\w+|(Object|(Global|Pedigree|Implicit|Source)(Node|Element))Id|SourceElementSide"
    r"|(?i:(global|original)?_?(cell|point|node|element|patch|proc|process|block)_?ids?)"
)
"""The names of the ids and flags that readers and solvers add to the fields."""
_DUPLICATE, _HIDDEN, _ID_TYPE = 1, {"points": 2, "cells": 32}, 12
"""VTK's bits in `vtkGhostType`, and its number of the type of ids."""
_CACHE_BYTES = 256 * 2**20


@dataclass
class Frame:
    """A VTK data set without data, and its arrays at `points`, `cells` and `field`, in VTK's order."""

    geometry: Any
    arrays: dict[str, Arrays]
    topology: list[int]
    is_polydata: bool
    computed: Arrays = field(default_factory=dict)
    """The positions, areas and averages that have been asked for."""

    def ghosts(self, location: str, bit: int) -> np.ndarray:
        """Returns for each point or cell whether it has a bit of `vtkGhostType` set."""
        flags = self.arrays[location].get(
            "vtkGhostType", np.zeros(measure.count(self.geometry, location), "u1")
        )
        return flags.astype("u1") & bit > 0

    def size(self) -> int:
        """Returns the bytes that the frame holds, and an allowance for its objects."""
        arrays = [array for own in (*self.arrays.values(), self.computed) for array in own.values()]
        return 1024 * (self.geometry.GetActualMemorySize() + 16) + sum(array.nbytes for array in arrays)


class FrameCache:
    """The frames that were used last, up to a number of bytes. The latest one stays, whatever its size."""

    def __init__(self) -> None:
        self._frames: OrderedDict[object, tuple[Frame, int]] = OrderedDict()
        self.size = 0

    def get(self, parts: tuple[Part, ...], blocks: Sequence[str]) -> Frame:
        """Returns the frame that consists of the named blocks of `parts`, or by default of the interior."""
        key = (parts, *blocks)
        with LOCK:
            frame, before = self._frames.pop(key, None) or (_read(parts, blocks), 0)
            self._frames[key] = frame, (size := frame.size())
            self.size += size - before
            while self.size > _CACHE_BYTES and len(self._frames) > 1:
                self.size -= self._frames.popitem(last=False)[1][1]
        return frame


def _read(parts: tuple[Part, ...], names: Sequence[str]) -> Frame:
    blocks: list[Block] = []
    for part in parts:
        beat()
        found = read_blocks(part.path, list(part.files), part.step, with_sets=bool(names))
        blocks += [((part.name, *own) if len(parts) > 1 else own, data) for own, data in found]
    path = parts[0].path
    known = [{*own, *("/".join(own[start:]) for start in range(len(own)))} for own, _ in blocks]
    if unknown := [name for name in names if not any(name in own for own in known)]:
        valid = dict.fromkeys(name for own, _ in blocks for name in own if name)
        advice = suggest(unknown[0], valid) if valid else "It has no named blocks: set data.blocks=[]."
        raise InputError(f"data.blocks: {path} has no block '{unknown[0]}'. {advice}")
    with guarded(path), checked():
        chosen = [data for (_, data), own in zip(blocks, known, strict=True) if not names or own & {*names}]
        if not (frames := [_frame(data) for data in chosen if data.GetNumberOfPoints()]):
            raise ValueError("it has no points")
        if not names and len(frames) > 1:
            dimensions = [max(measure.cell_dimensions(frame.geometry), default=0) for frame in frames]
            frames = [frame for frame, own in zip(frames, dimensions, strict=True) if own == max(dimensions)]
        frame, *others = frames = _overlaid(frames, parts[0])
        if others or (not measure.grid_shape(frame.geometry) and frame.ghosts("cells", _DUPLICATE).any()):
            frame = _merged(frames)
        _blank(frame)
    return frame


def _frame(data: Any) -> Frame:
    arrays = {location: arrays_of(data_at(data, location)) for location in (*OTHER, "field")}
    for location in OTHER:
        for name, values in arrays[location].items():
            if len(values) != (count := measure.count(data, location)):
                raise ValueError(f"'{name}' has {len(values)} values for {count} {location}")
    geometry = with_arrays(data, {})
    geometry.GetPointData().Initialize()  # A grid's structure includes its blanking.
    geometry.GetCellData().Initialize()
    return Frame(geometry, arrays, measure.topology(geometry), data.IsA("vtkPolyData"))


def _overlaid(frames: list[Frame], part: Part) -> list[Frame]:
    """Joins the blocks that have the same mesh, as FEniCS writes one for each field."""
    distinct: dict[object, Frame] = {}
    for frame in frames:
        points = measure.positions(frame.geometry, "points").tobytes() if len(frames) > 1 else b""
        first = distinct.setdefault((*frame.topology, points), frame)
        for location in OTHER if first is not frame else ():
            for name, values in frame.arrays[location].items():
                kept = first.arrays[location].setdefault(name, values)
                if not (BOOKKEEPING.fullmatch(name) or np.array_equal(kept, values, equal_nan=True)):
                    raise InputError(
                        f"{part.path}: two blocks have the same mesh, but different values of '{name}'. "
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
    """Joins blocks into one mesh without ghost cells. An array is NaN in the blocks that lack it."""
    points = [measure.positions(frame.geometry, "points") for frame in frames]
    numbers = _node_numbers(frames, joined := np.concatenate(points))
    nodes = np.split(numbers, np.cumsum([len(own) for own in points])[:-1])
    real = [np.flatnonzero(~frame.ghosts("cells", _DUPLICATE)) for frame in frames]
    # The filter merges points by their global ids, in the order in which it meets them. So all come first.
    cloud = new("CommonDataModel.UnstructuredGrid")
    cloud.SetPoints(new("CommonCore.Points", Data=to_vtk(joined[np.unique(numbers, return_index=True)[1]])))
    cloud.GetPointData().SetGlobalIds(to_vtk(np.arange(numbers.max() + 1), "ids", _ID_TYPE))
    inputs = [cloud]
    for frame, own, cells in zip(frames, nodes, real, strict=True):
        block = with_arrays(frame.geometry, {})
        block.GetPointData().SetGlobalIds(to_vtk(own, "ids", _ID_TYPE))
        if len(cells) < block.GetNumberOfCells():
            extract = new("FiltersCore.ExtractCells", InputData=block)
            extract.SetCellIds(cells, len(cells))
            extract.Update()
            block = extract.GetOutput()
        inputs.append(block)
    geometry = with_arrays(filtered("FiltersCore.AppendFilter", *inputs, MergePoints=True), {})
    starts = np.cumsum([0, *map(len, real)])
    # Each entry has a frame, some of its rows and their rows in the result. Later entries overwrite earlier.
    copies = {
        "cells": [
            (f, rows, start + np.arange(len(rows)))
            for f, rows, start in zip(frames, real, starts, strict=False)
        ]
    }
    ghosts = [frame.ghosts("points", _DUPLICATE) for frame in frames]
    copies["points"] = [
        (frame, rows := np.flatnonzero(flags == is_ghost), own[rows])
        for is_ghost in (True, False)
        for frame, own, flags in reversed(list(zip(frames, nodes, ghosts, strict=True)))
    ]
    arrays = {
        location: _gathered(copies[location], location, measure.count(geometry, location))
        for location in OTHER
    }
    arrays["field"] = {
        name: values for frame in frames[::-1] for name, values in frame.arrays["field"].items()
    }
    return Frame(geometry, arrays, measure.topology(geometry), all(frame.is_polydata for frame in frames))


def _gathered(copies: list[tuple[Frame, np.ndarray, np.ndarray]], location: str, count: int) -> Arrays:
    arrays = {}
    for name in dict.fromkeys(name for frame, _, _ in copies for name in frame.arrays[location]):
        found = [(f.arrays[location][name], rows, to) for f, rows, to in copies if name in f.arrays[location]]
        gap = {"vtkGhostType": np.uint8(0), "vtkValidPointMask": np.int8(1)}.get(name, np.float32("nan"))
        dtype = np.result_type(
            *{values.dtype for values, _, _ in found}, gap if len(found) < len(copies) else bool
        )
        if len(shapes := {values.shape[1:] for values, _, _ in found}) > 1:
            raise ValueError(f"its blocks differ in the number of components of '{name}'")
        arrays[name] = np.full((count, *shapes.pop()), gap if len(found) < len(copies) else 0, dtype)
        for values, rows, to in found:
            arrays[name][to] = values[rows]
    return arrays


def _blank(frame: Frame) -> None:
    """Sets the fields to NaN where the file hides them.

    A cell is also hidden if one of its points is, and a point if all its cells are.
    """
    points, cells = (frame.ghosts(location, _HIDDEN[location]) for location in OTHER)
    points |= frame.arrays["points"].get("vtkValidPointMask", 1) == 0
    hidden = {"points": points, "cells": cells}
    if points.any() and len(cells):
        hidden["cells"] = cells | (measure.averaged(frame.geometry, points, "points", "cells") > 0)
    if cells.any():
        hidden["points"] = points | (measure.averaged(frame.geometry, cells, "cells", "points") > 0.9999)
    for location, arrays in frame.arrays.items():
        for name, values in arrays.items() if location in hidden and hidden[location].any() else ():
            if not BOOKKEEPING.fullmatch(name):
                arrays[name] = values.astype(np.result_type(values, np.float32))
                arrays[name][hidden[location]] = np.nan

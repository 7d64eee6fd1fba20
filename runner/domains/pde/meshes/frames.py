"""Holds a mesh and its arrays at one time, and keeps the latest such frames in memory."""

import re
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from runner.domains.pde.meshes import geometry as measure
from runner.domains.pde.meshes.toolkit import LOCK, Arrays, arrays_of, data_at, with_arrays

OTHER = {"points": "cells", "cells": "points"}
BOOKKEEPING = re.compile(
    r"vtk[A-Z]\w+|(Object|(Pedigree|Implicit|Source)(Node|Element))Id|SourceElementSide"
    r"|(?i:(global|original)?_?(cell|point|node|element|patch|proc|process|block)_?ids?)"
)
"""The names of the ids and flags that readers and solvers add to the fields."""
_HIDDEN = {"points": 2, "cells": 32}
"""The bits of `vtkGhostType` that blank a point and a cell."""
_CACHE_BYTES = 256 * 2**20


@dataclass
class Frame:
    """A VTK data set without data, and its arrays at `points`, `cells` and `field`, in VTK's order."""

    geometry: Any
    arrays: dict[str, Arrays]
    is_polydata: bool
    computed: Arrays = field(default_factory=dict)
    """The positions, areas and averages that have been asked for."""

    def __post_init__(self) -> None:
        self.topology = measure.topology(self.geometry)
        for location in OTHER:
            for name, values in self.arrays[location].items():
                if len(values) != (count := measure.count(self.geometry, location)):
                    raise ValueError(f"'{name}' has {len(values)} values for {count} {location}")

    @classmethod
    def of(cls, data: Any) -> "Frame":
        """Takes a VTK data set apart."""
        arrays = {location: arrays_of(data_at(data, location)) for location in (*OTHER, "field")}
        geometry = with_arrays(data, {})
        for location in OTHER:  # The structure of a grid includes its blanking.
            data_at(geometry, location).Initialize()
        return cls(geometry, arrays, data.IsA("vtkPolyData"))

    def ghosts(self, location: str, bit: int = 1) -> np.ndarray:
        """Returns a bit of `vtkGhostType` for each point or cell. The first marks another piece's copy."""
        none = np.zeros(measure.count(self.geometry, location), np.uint8)
        return self.arrays[location].get("vtkGhostType", none).astype(np.uint8) & bit > 0

    def blank(self) -> None:
        """Sets the fields to NaN where the file hides them.

        A cell is also hidden if one of its points is, and a point if all its cells are.
        """
        points, cells = (self.ghosts(location, _HIDDEN[location]) for location in OTHER)
        points |= self.arrays["points"].get("vtkValidPointMask", 1) == 0
        hidden = {"points": points, "cells": cells}
        if points.any() and len(cells):
            hidden["cells"] = cells | (measure.averaged(self.geometry, points, "points", "cells") > 0)
        if cells.any():
            hidden["points"] = points | (measure.averaged(self.geometry, cells, "cells", "points") > 0.9999)
        for location, mask in hidden.items():
            for name, values in self.arrays[location].items():
                if mask.any() and not BOOKKEEPING.fullmatch(name):
                    self.arrays[location][name] = blanked = values.astype(np.result_type(values, np.float32))
                    blanked[mask] = np.nan

    def size(self) -> int:
        """Returns the bytes that the frame holds, with an allowance for its objects."""
        arrays = [array for own in (*self.arrays.values(), self.computed) for array in own.values()]
        return 1024 * (self.geometry.GetActualMemorySize() + 16) + sum(array.nbytes for array in arrays)


class FrameCache:
    """The frames that were used last, up to a number of bytes. The latest one stays, whatever its size."""

    def __init__(self) -> None:
        self._frames: OrderedDict[object, tuple[Frame, int]] = OrderedDict()
        self._size = 0

    def get(self, key: object, read: Callable[[], Frame]) -> Frame:
        """Returns the frame of a key, and counts its bytes anew. A frame that is not held is read."""
        with LOCK:
            frame, before = self._frames.pop(key) if key in self._frames else (read(), 0)
            self._frames[key] = frame, (size := frame.size())
            self._size += size - before
            while self._size > _CACHE_BYTES and len(self._frames) > 1:
                self._size -= self._frames.popitem(last=False)[1][1]
        return frame

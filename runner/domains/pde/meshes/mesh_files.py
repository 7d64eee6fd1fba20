"""Offers a mesh or a series of meshes as named arrays, and writes it back with arrays added."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal
from urllib.parse import unquote

import numpy as np

from runner.base.errors import InputError, RunError
from runner.base.stamps import cached_for_files
from runner.domains.pde.arrays import ArrayFile, LazyArray, guarded
from runner.domains.pde.meshes import geometry as measure
from runner.domains.pde.meshes.frames import BOOKKEEPING, OTHER, Frame, FrameCache
from runner.domains.pde.meshes.series import TIME_NAMES, Series, find_series
from runner.domains.pde.meshes.toolkit import checked, data_at, new, to_vtk, with_arrays
from runner.domains.pde.options import FilesOptions

_PREFIXES = {"points": "point_data/", "cells": "cell_data/", "field": "field_data/"}
_RESERVED = {"points", "time", "areas", "normals", "x-coordinate", "y-coordinate", "z-coordinate"}
_CACHE = FrameCache()


def open_meshes(files: Sequence[Path], options: FilesOptions, *, joins_numbered: bool) -> list[ArrayFile]:
    """Opens each single mesh and each series in `files`, but no file that another of them lists.

    With `joins_numbered`, single meshes whose names differ only in their last number are one series.
    """
    return [MeshFile(series, options).arrays() for series in find_series(files, joins_numbered)]


def _names(key: str | Sequence[str] | None) -> set[str]:
    """Returns the names of the arrays that a key may mean: with and without channels and `%20`."""
    entries = [key] if isinstance(key, str) else key or []
    names = {name for entry in entries for name in (entry, re.sub(r"(:-?\d*){1,2}$", "", entry))}
    return names | set(map(unquote, names))


class MeshFile:
    """A mesh or a series of meshes, at its points or at its cells. It holds no data."""

    location: Literal["points", "cells"]

    def __init__(self, series: Series, options: FilesOptions) -> None:
        self._series, self._options, first = series, options, series.frames[0]
        settings = ["mesh listing", [(part.step, part.name) for part in first], list(options.blocks)]
        self._listing = cached_for_files(
            settings, [file for part in first for file in part.files], self._list
        )
        self.is_surface: bool = self._listing["is_surface"]
        self.location = options.location or self._choose_location()
        points, cells, _, *grid = self._listing["topology"]
        if self.location == "cells" and not cells:
            raise InputError(f"data.location: {series.path} has no cells. Set data.location=points.")
        self._grid = [size if self.location == "points" else max(size - 1, 1) for size in grid]
        self._shape = [] if options.as_mesh else [size for size in self._grid if size > 1]
        self._axes = "xyz"[: len(self._shape)] or "p"
        if not self._shape:
            self._grid = self._shape = [points if self.location == "points" else cells]

    def _list(self) -> dict[str, Any]:
        """Describes the first frame as JSON data."""
        frame = _CACHE.get(self._series.frames[0], self._options.blocks)
        with guarded(self._series.path), checked():
            ticks, is_2d = (
                measure.uniform_ticks(frame.geometry),
                measure.cell_dimensions(frame.geometry) == {2},
            )
            return {
                "topology": frame.topology,
                "ticks": ticks,
                "is_2d": is_2d,
                "is_surface": is_2d
                and not ticks
                and (frame.is_polydata or not measure.is_flat(frame.geometry)),
                "points_dtype": measure.positions(frame.geometry, "points").dtype.str if not ticks else "<f8",
            } | {
                location: [[name, list(a.shape), a.dtype.str] for name, a in arrays.items() if a.size]
                for location, arrays in frame.arrays.items()
            }

    def _choose_location(self) -> Literal["points", "cells"]:
        points, cells = ({name for name, _, _ in self._listing[location]} for location in OTHER)
        for wanted in map(_names, (self._options.target_key, self._options.input_key)):
            if wanted & (points | cells):
                return "cells" if len(wanted & cells) >= len(wanted & points) else "points"
        has_points, has_cells = (not all(map(BOOKKEEPING.fullmatch, names)) for names in (points, cells))
        return "cells" if has_cells and not has_points else "points"

    def arrays(self) -> ArrayFile:
        """Returns the solver's arrays, and the positions, times and areas that go with them."""
        listing, location, options, times = self._listing, self.location, self._options, self._series.times
        t = "t" * (len(self._series.frames) > 1)
        entries: dict[str, tuple[str, Any]] = {}  # The axes and the array, by name.
        auxiliary = set()
        # A stored array that a key asks for keeps its name, unless the samples need ours.
        keys = (
            options.target_key,
            options.input_key,
            options.position_key,
            getattr(options, "time_key", None),
        )
        claimed = set().union(*map(_names, keys)) & (
            {"areas", "normals"} if t else {"areas", "normals", "time"}
        )
        for source in (location, OTHER[location], "field"):
            for name, shape, dtype in listing[source]:
                is_taken = source == OTHER[location] or name in entries or name in _RESERVED - claimed
                key, read = _PREFIXES[source] * is_taken + name, partial(self._stored, source, name, shape)
                if source == "field":
                    entries[key] = t + "c", self._lazy([int(np.prod(shape))], dtype, read)
                else:
                    dtype = dtype if source == location else np.result_type(dtype, np.float32)
                    entries[key] = (
                        t + self._axes + "c" * len(shape[1:]),
                        self._lazy(self._shape + shape[1:], dtype, read),
                    )
                auxiliary |= {key} if source == "field" or BOOKKEEPING.fullmatch(name) else set()
        ours = {"time": ("t", np.array(times))} if t else {}
        if listing["ticks"] and self._axes != "p":
            kept = [
                (*ends, size) for ends, size in zip(listing["ticks"], self._grid, strict=True) if size > 1
            ]
            for axis, (first, last, size) in zip(self._axes, kept, strict=True):
                ticks = np.linspace(first, last, size + (location == "cells"))
                ours[f"{axis}-coordinate"] = (
                    axis,
                    ticks if location == "points" else (ticks[1:] + ticks[:-1]) / 2,
                )
        else:
            computed = {"points": [3]} | ({"areas": [], "normals": [3]} if listing["is_2d"] else {})
            for name, tail in computed.items():
                dtype = listing["points_dtype"] if name == location else float
                array: Any = self._lazy(self._shape + tail, dtype, partial(self._computed, name))
                ours[name] = t + self._axes + "c" * len(tail), array
        ours = {"mesh/" * (name in entries) + name: entry for name, entry in ours.items()}
        entries |= ours
        return ArrayFile(
            self._series.path,
            {name: partial(lambda array: array, array) for name, (_, array) in entries.items()},
            files=self._series.files(),
            number=0,
            axes={name: axes for name, (axes, _) in entries.items()},
            auxiliary=auxiliary | set(ours),
            mesh=self,
        )

    def _lazy(self, shape: list[int], dtype: Any, read: Callable[[int], np.ndarray]) -> LazyArray:
        """Returns an array with the given shape in each frame, from a function that reads one frame."""

        def frame(number: int) -> np.ndarray:
            values = read(number).reshape(shape)
            values.flags.writeable = False  # It is a view of the cache.
            return values

        def frames(index: tuple[Any, ...]) -> np.ndarray:
            if isinstance(numbers := range(count)[index[0]], int):
                return frame(numbers)[index[1:]]
            # Each part is copied at once, since a view would keep its whole frame in memory.
            return np.array([np.array(frame(number)[index[1:]]) for number in numbers])

        if (count := len(self._series.frames)) == 1:
            return LazyArray(tuple(shape), np.dtype(dtype), lambda index: frame(0)[index])
        return LazyArray((count, *shape), np.dtype(dtype), frames)

    def _frame(self, number: int) -> Frame:
        frame, first = (
            _CACHE.get(self._series.frames[number], self._options.blocks),
            self._listing["topology"],
        )
        if frame.topology[:2] != first[:2]:
            sizes = "{} points and {} cells".format
            raise self._differs(number, f"has {sizes(*frame.topology)} in place of {sizes(*first)}")
        if frame.topology != first:
            raise self._differs(number, "connects its points in another way")
        if self._axes != "p" and self._listing["ticks"] not in ([], measure.uniform_ticks(frame.geometry)):
            raise self._differs(number, "has moved its uniform grid, which needs data.as_mesh=true")
        return frame

    def _differs(self, number: int, problem: str) -> InputError:
        return InputError(
            f"{self._series.frames[number][0].path}, frame {number} of {self._series.path.name}, {problem}. "
            "All frames must have the mesh and the arrays of the first. Resample the frame, or remove it."
        )

    def _stored(self, source: str, name: str, shape: list[int], number: int) -> np.ndarray:
        frame = self._frame(number)
        values, key = frame.arrays[source].get(name), _PREFIXES[source] + name
        if values is None or list(values.shape) != shape:
            raise self._differs(number, f"has no array '{name}' of shape {tuple(shape)}")
        if source == OTHER[self.location] and key not in frame.computed:
            with guarded(self._series.frames[number][0].path), checked():
                frame.computed[key] = measure.averaged(frame.geometry, values, source, self.location)
        return (
            values
            if source == "field"
            else self._on_axes(values if source == self.location else frame.computed[key])
        )

    def _computed(self, name: str, number: int) -> np.ndarray:
        frame, at = self._frame(number), self.location
        if f"{name} of {at}" not in frame.computed:
            with guarded(self._series.frames[number][0].path), checked():
                if name == "points":
                    frame.computed[f"points of {at}"] = measure.positions(frame.geometry, at)
                else:
                    areas, normals = measure.areas_and_normals(frame.geometry, at)
                    frame.computed |= {f"areas of {at}": areas, f"normals of {at}": normals}
        return self._on_axes(frame.computed[f"{name} of {at}"])

    def _on_axes(self, values: np.ndarray) -> np.ndarray:
        """Turns VTK's order, in which the first index runs fastest, into the axes of the grid."""
        return values.reshape((*self._shape, -1), order="F")

    def write(
        self,
        path: Path,
        frame: int | None,
        arrays: Mapping[str, np.ndarray],
        channels: Sequence[str],
        time: float | None = None,
    ) -> None:
        """Writes a `.vtu` file, as `Mesh.write` describes."""
        stored = self._frame(frame or 0)
        data = {} if frame is None else dict(stored.arrays)
        if time is not None:
            fields = {
                name: values for name, values in data.get("field", {}).items() if name not in TIME_NAMES
            }
            data["field"] = fields | {"TimeValue": np.array([time], float)}
        try:
            with checked():
                mesh = with_arrays(measure.unstructured(stored.geometry), data)
                for name, values in arrays.items():
                    rows = values.reshape((measure.count(mesh, self.location), values.shape[-1]), order="F")
                    data_at(mesh, self.location).AddArray(array := to_vtk(rows, name))
                    for index, channel in enumerate(channels[: rows.shape[1]]):
                        array.SetComponentName(index, channel)
                writer = new("IOXML.XMLUnstructuredGridWriter", InputData=mesh, FileName=os.fsencode(path))
                writer.SetHeaderTypeToUInt64()
                if not writer.Write() or writer.GetErrorCode():
                    raise ValueError("VTK has stopped")
        except ValueError as error:
            raise RunError(
                f"{path} cannot be written: {error}. Check the folder and its free space."
            ) from error

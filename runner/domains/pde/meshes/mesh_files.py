"""Offers a mesh or a series of meshes as named arrays, and writes it back with arrays added."""

import html
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal
from urllib.parse import unquote

import numpy as np

from runner.base.stamps import cached_for_files
from runner.contracts import InputError, OptionError
from runner.domains.pde.arrays import ArrayFile, LazyArray, guarded
from runner.domains.pde.meshes import geometry as measure
from runner.domains.pde.meshes.blocks import BLOCK_MEAN, read_frame
from runner.domains.pde.meshes.frames import BOOKKEEPING, OTHER, Frame, FrameCache
from runner.domains.pde.meshes.series import TIME_NAMES, Series, find_series, stated_time, with_wildcard
from runner.domains.pde.meshes.toolkit import Arrays, checked, data_at, new, to_vtk, with_arrays
from runner.domains.pde.options import FilesOptions, TrajectoriesOptions

Entry = tuple[str, Any]
"""The axes of an array, and the array."""
Read = Callable[[int], np.ndarray]
"""Returns an array of the frame with the given number, in VTK's order."""

_PREFIXES = {"points": "point_data/", "cells": "cell_data/", "field": "field_data/"}
_RESERVED = {"points", "time", "areas", "normals", "x-coordinate", "y-coordinate", "z-coordinate"}
_CACHE = FrameCache()


def open_meshes(files: Sequence[Path], options: FilesOptions, *, joins_numbered: bool) -> list[ArrayFile]:
    """Opens each single mesh and each series in `files`, but no file that another of them lists.

    With `joins_numbered`, single meshes whose names differ only in their last number are one series.
    """
    meshes = [MeshFile(series, options) for series in find_series(files, joins_numbered)]
    paths = {mesh.dimension: mesh.path for mesh in meshes if mesh.dimension}
    if len(paths) > 1 and options.refuse_ambiguous:
        low, high = min(paths), max(paths)
        raise InputError(
            f"{paths[low]} has {low}-D cells, but {paths[high]} has {high}-D cells. One may be the boundary "
            f"of the other. Name one kind, by a pattern that ends in /{with_wildcard(paths[high])} for "
            "example. To take both, give data.refuse_ambiguous=false."
        )
    return [mesh.arrays() for mesh in meshes]


def _names(*keys: str | Sequence[str] | None) -> set[str]:
    """Returns the names of the arrays that the keys may mean: with and without channels and `%20`."""
    entries = [entry for key in keys for entry in ([key] if isinstance(key, str) else key or [])]
    names = {name for entry in entries for name in (entry, re.sub(r"(:-?\d*){1,2}$", "", entry))}
    return names | set(map(unquote, names))


class MeshFile:
    """A mesh or a series of meshes, at its points or at its cells. It holds no data."""

    def __init__(self, series: Series, options: FilesOptions) -> None:
        self._series, self._options, self.path = series, options, series.path
        self._evolves = isinstance(options, TrajectoriesOptions)
        first = series.frames[0]
        names = _names(options.parameter_key, options.input_key) - set(options.rename.values())
        self._means = tuple(sorted(filter(BLOCK_MEAN.fullmatch, names)))
        settings = ["first frame", [(p.step, p.name) for p in first], list(options.blocks), *self._means]
        self._listing = cached_for_files(settings, [f for part in first for f in part.files], self._list)
        self.dimension: int = self._listing["dimension"]
        """The highest dimension among the cells."""
        self.is_surface: bool = self._listing["is_surface"]
        self.location: Literal["points", "cells"] = options.location or self._choose_location()
        points, cells, _, *grid = self._listing["topology"]
        if self.location == "cells" and not cells:
            raise InputError(f"data.location: {series.path} has no cells. Set data.location=points.")
        self._grid = grid if self.location == "points" else [size - 1 for size in grid]
        shape = [] if options.as_mesh else [size for size in self._grid if size > 1]
        self._shape = shape or [points if self.location == "points" else cells]
        self._axes = "xyz"[: len(shape)] or "p"
        self._is_series = len(series.frames) > 1
        self._parameters = self._find_parameters() if self._evolves else []
        self._compared = {0}
        """The frames whose parameters have been compared with those of the first."""

    def _list(self) -> dict[str, Any]:
        """Describes the first frame as JSON data."""
        frame = self._cached(0)
        with guarded(self.path), checked():
            mesh, ticks = frame.geometry, measure.uniform_ticks(frame.geometry)
            dimensions = measure.cell_dimensions(mesh)
            is_2d = dimensions == {2}
            listing = {
                "topology": frame.topology,
                "ticks": ticks,
                "dimension": max(dimensions, default=0),
                "is_2d": is_2d,
                "is_surface": is_2d and not ticks and (frame.is_polydata or not measure.is_flat(mesh)),
                "points_dtype": "f8" if ticks else measure.positions(mesh, "points").dtype.str,
            }
        for location, arrays in frame.arrays.items():
            listing[location] = [[name, list(a.shape), a.dtype.str] for name, a in arrays.items() if a.size]
        return listing

    def _choose_location(self) -> Literal["points", "cells"]:
        points, cells = ({name for name, _, _ in self._listing[location]} for location in OTHER)
        for wanted in map(_names, (self._options.target_key, self._options.input_key)):
            if wanted & (points | cells):
                return "cells" if len(wanted & cells) >= len(wanted & points) else "points"
        has_points, has_cells = (not all(map(BOOKKEEPING.fullmatch, names)) for names in (points, cells))
        return "cells" if has_cells and not has_points else "points"

    def _find_parameters(self) -> list[tuple[str, str]]:
        """Returns the location and the name of each stored array that only `data.parameter_key` selects."""
        options, found = self._options, []
        parameters, others = _names(options.parameter_key), _names(options.target_key, options.input_key)
        for source, prefix in _PREFIXES.items():
            for name, _, _ in self._listing[source]:
                spellings = {name, prefix + name, options.rename.get(name)}
                if spellings & parameters and not spellings & others:
                    found.append((source, name))
        return found

    def arrays(self) -> ArrayFile:
        """Returns the solver's arrays, and the positions, times and areas that go with them."""
        entries, auxiliary, reserved = dict[str, Entry](), set(), self._reserved()
        for source in (self.location, OTHER[self.location], "field"):
            for name, shape, dtype in self._listing[source]:
                is_averaged = source == OTHER[self.location]
                key = _PREFIXES[source] + name if is_averaged or name in entries or name in reserved else name
                read = partial(self._stored, source, name, shape)
                varies = (source, name) not in self._parameters
                if source == "field":
                    entries[key] = self._entry("c", [math.prod(shape)], dtype, read, varies)
                else:
                    dtype = np.result_type(dtype, "f4") if is_averaged else dtype
                    entries[key] = self._field(shape[1:], dtype, read, varies)
                if source == "field" or BOOKKEEPING.fullmatch(name):
                    auxiliary.add(key)
        derived = {f"mesh/{name}" if name in entries else name: entry for name, entry in self._derived()}
        entries |= derived
        return ArrayFile(
            self.path,
            {name: partial(lambda array: array, array) for name, (_, array) in entries.items()},
            files=self._series.files(),
            number=0,
            axes={name: axes for name, (axes, _) in entries.items()},
            auxiliary=auxiliary | set(derived),
            mesh=self,
        )

    def at(self, location: Literal["points", "cells"]) -> ArrayFile:
        """Returns the same file, read at the given location."""
        return MeshFile(self._series, replace(self._options, location=location)).arrays()

    def _reserved(self) -> set[str]:
        """Returns the names that no stored array gets. A key may claim one that the samples do not need."""
        options, free = self._options, {"normals"}
        if not self._is_series:
            free.add("time")
        if not self._listing["is_2d"] or options.area_weights is False:
            free.add("areas")
        time_key = getattr(options, "time_key", None)
        return _RESERVED - (
            free & _names(options.target_key, options.input_key, options.position_key, time_key)
        )

    def _derived(self) -> Iterator[tuple[str, Entry]]:
        """Yields the arrays that the solver did not store as fields: times, positions, areas and normals."""
        listing, at_points = self._listing, self.location == "points"
        if self._is_series:
            yield "time", ("t", np.array(self._series.times))
        elif self._evolves and (start := stated_time(self._series)) is not None:
            yield "time", ("t", np.array([start]))
        if listing["ticks"] and self._axes != "p":
            ends = [own for own, size in zip(listing["ticks"], self._grid, strict=True) if size > 1]
            for axis, (first, last), size in zip(self._axes, ends, self._shape, strict=True):
                ticks = np.linspace(first, last, size if at_points else 2 * size + 1)
                yield f"{axis}-coordinate", (axis, ticks if at_points else ticks[1::2])
            return
        dtype = listing["points_dtype"] if at_points else float
        yield "points", self._field([3], dtype, partial(self._computed, "points", self._positions))
        if listing["is_2d"]:
            # A roll-out knows the later geometry only if the motion is prescribed.
            varies = not self._evolves or "points" in _names(self._options.input_key)
            for name, components in (("areas", []), ("normals", [3])):
                yield name, self._field(components, float, partial(self._computed, name, self._areas), varies)

    def _field(self, components: list[int], dtype: Any, read: Read, varies: bool = True) -> Entry:
        """Returns an array with a value, or with so many components, at each point or cell."""
        return self._entry(self._axes + "c" * len(components), self._shape + components, dtype, read, varies)

    def _entry(self, axes: str, shape: list[int], dtype: Any, read: Read, varies: bool) -> Entry:
        """Returns an array with these axes in each frame. Unless it `varies`, it has only the first frame."""

        def frame(number: int) -> np.ndarray:
            # On a grid, VTK's first index runs fastest.
            values = read(number).reshape(shape, order="C" if axes == "c" else "F")
            values.flags.writeable = False  # It is a view of the cache.
            return values

        def frames(index: tuple[Any, ...]) -> np.ndarray:
            if isinstance(numbers := range(count)[index[0]], int):
                return frame(numbers)[index[1:]]
            # Each part is copied at once, since a view would keep its whole frame in memory.
            return np.array([np.array(frame(number)[index[1:]]) for number in numbers])

        count = len(self._series.frames)
        if self._is_series and varies:
            return "t" + axes, LazyArray((count, *shape), np.dtype(dtype), frames)
        return axes, LazyArray(tuple(shape), np.dtype(dtype), lambda index: frame(0)[index])

    def _cached(self, number: int) -> Frame:
        parts, blocks = self._series.frames[number], self._options.blocks
        return _CACHE.get((parts, self._means, *blocks), partial(read_frame, parts, blocks, self._means))

    def _frame(self, number: int) -> Frame:
        """Returns a frame, if it has the mesh of the first."""
        frame, first, ticks = self._cached(number), self._listing["topology"], self._listing["ticks"]
        if frame.topology[:2] != first[:2]:
            sizes = "{} points and {} cells".format
            raise self._differs(number, f"has {sizes(*frame.topology)} in place of {sizes(*first)}")
        if frame.topology != first:
            raise self._differs(number, "connects its points in another way")
        if self._axes != "p" and ticks and ticks != measure.uniform_ticks(frame.geometry):
            raise self._differs(number, "has moved its uniform grid, which needs data.as_mesh=true")
        if self._parameters and number not in self._compared:
            self._refuse_changed_parameters(frame, number)
            self._compared.add(number)
        return frame

    def _refuse_changed_parameters(self, frame: Frame, number: int) -> None:
        for source, name in self._parameters:
            first = self._cached(0).arrays[source][name]
            if not np.array_equal(frame.arrays[source].get(name, first), first, equal_nan=True):
                problem = (
                    f"'{name}' changes in frame {number} of {self.path}. Name it in data.input_key, which is "
                    "read at each step."
                )
                raise OptionError("data.parameter_key", self._options.parameter_key, problem)

    def _differs(self, number: int, problem: str) -> InputError:
        return InputError(
            f"{self._series.frames[number][0].path}, frame {number} of {self.path.name}, {problem}. "
            "All frames must have the mesh and the arrays of the first. Resample the frame, or remove it."
        )

    def _stored(self, source: str, name: str, shape: list[int], number: int) -> np.ndarray:
        values, key = self._frame(number).arrays[source].get(name), _PREFIXES[source] + name
        if values is None or list(values.shape) != shape:
            raise self._differs(number, f"has no array '{name}' of shape {tuple(shape)}")
        if source != OTHER[self.location]:
            return values
        return self._computed(
            key, lambda mesh: {key: measure.averaged(mesh, values, source, self.location)}, number
        )

    def _positions(self, mesh: Any) -> Arrays:
        return {"points": measure.positions(mesh, self.location)}

    def _areas(self, mesh: Any) -> Arrays:
        return dict(zip(("areas", "normals"), measure.areas_and_normals(mesh, self.location), strict=True))

    def _computed(self, name: str, compute: Callable[[Any], Arrays], number: int) -> np.ndarray:
        """Returns one of the arrays that `compute` makes of a frame's geometry. They stay with the frame."""
        frame, at = self._frame(number), self.location
        if f"{at}: {name}" not in frame.computed:
            with guarded(self._series.frames[number][0].path), checked():
                frame.computed |= {f"{at}: {key}": values for key, values in compute(frame.geometry).items()}
            self._cached(number)  # The cache counts the new bytes.
        return frame.computed[f"{at}: {name}"]

    def write(
        self,
        path: Path,
        frame: int | None,
        arrays: Mapping[str, np.ndarray],
        channels: Mapping[str, Sequence[str]],
        time: float | None = None,
    ) -> None:
        """Writes a `.vtu` file, as `Mesh.write` describes. VTK's writer escapes no names for XML."""
        stored = self._frame(frame or 0)
        data = {
            location: {html.escape(name): values for name, values in own.items() if frame is not None}
            for location, own in stored.arrays.items()
        }
        if time is not None:
            data["field"] = {name: values for name, values in data["field"].items() if name not in TIME_NAMES}
            data["field"]["TimeValue"] = np.array([time], float)
        with checked():
            mesh = with_arrays(measure.unstructured(stored.geometry), data)
            for name, values in arrays.items():
                rows = values.reshape((measure.count(mesh, self.location), values.shape[-1]), order="F")
                data_at(mesh, self.location).AddArray(array := to_vtk(rows, html.escape(name)))
                for index, channel in enumerate(channels.get(name, ())):
                    array.SetComponentName(index, html.escape(channel))
            writer = new("IOXML.XMLUnstructuredGridWriter", InputData=mesh, WriteToOutputString=True)
            writer.SetHeaderTypeToUInt64()
            writer.Write()
        path.write_text(writer.GetOutputString(), "utf-8")  # Unlike VTK, Python says why a write fails.

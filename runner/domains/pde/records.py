"""Reads the records of a file. A record is one sample or one trajectory."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np

from runner.contracts import InputError
from runner.domains.pde.arrays import guarded
from runner.domains.pde.gaps import mark_missing
from runner.domains.pde.layout import ArrayLayout
from runner.domains.pde.source import Form, Sample
from runner.domains.pde.ticks import Ticks
from runner.domains.pde.variables import ALL, Variable, as_real

_FIELDS = ("x", "forcing", "y")

Reader = Callable[[Variable, range], np.ndarray]
"""Returns the given stored frames of a variable of one record, shaped (frames, *points, channels)."""


class Records:
    """The records of one file, subsampled in space and time."""

    def __init__(self, layout: ArrayLayout) -> None:
        self.layout, self.path, self._options = layout, layout.path, layout.options
        options, file, sizes = layout.options, layout.file, layout.sizes
        self.count = sizes.get("n", 1)
        self.frames = self._all_frames = range(0, sizes.get("t", 1), getattr(options, "time_subsample", 1))
        """The numbers of the stored frames that are read."""
        self._points = [len(range(0, sizes[axis], options.subsample)) for axis in layout.points]
        self._is_mesh, self._times = layout.points == "p", Ticks(layout, "t")
        inputs = layout.variables["input_key"] + layout.variables["parameter_key"]
        forcing = [each for each in inputs if layout.evolves and each.size("t") > 1]
        has_areas = options.area_weights
        if has_areas is None:
            has_areas = bool(file.mesh and file.mesh.is_surface)
        self.variables = {
            "x": [each for each in inputs if each not in forcing],
            "forcing": forcing,
            "y": layout.variables["target_key"],
            "pos": layout.variables["position_key"],
            "areas": [Variable("areas", file.open("areas"), file.axes["areas"])] if has_areas else [],
        }
        """The variables that make each array of a `Sample`."""
        self._names = {
            key: [n for v in each for n in v.channel_names] for key, each in self.variables.items()
        }
        self._mask = next(iter(layout.variables["mask_key"]), None)
        self.form = self._form()

    def _form(self) -> Form:
        layout, names, dimensions = self.layout, self._names, self.layout.dimensions()
        return Form(
            grid=() if self._is_mesh else tuple(self._points),
            input_channels=len(names["x"]),
            output_channels=len(names["y"]),
            coordinates=len(names["pos"]) or len(self._points),
            has_time=bool(layout.variables["time_key"]) or ("t" in layout.sizes and not layout.evolves),
            is_curved=not self._is_mesh and bool(names["pos"]),
            forcing_channels=len(names["forcing"]),
            input_names=names["x"],
            output_names=names["y"],
            forcing_names=names["forcing"],
            axis_names=[dimensions[axis] for axis in "xyz" if axis in dimensions],
            vectors=layout.convention.vectors,
            time_step=self._time_step(0) if layout.evolves else None,
            location=layout.file.mesh.location if layout.file.mesh else None,
            has_areas=bool(names["areas"]),
            has_mask=bool(self._mask) and not self._is_mesh,
        )

    def _time_step(self, index: int) -> float | None:
        with guarded(self.path):
            frames = slice(None, None, self.frames.step)
            return self._times.step(index, frames, getattr(self._options, "time_tolerance", None))

    @property
    def num_frames(self) -> int:
        return len(self.frames)

    @property
    def has_all_frames(self) -> bool:
        """Whether the records have all their frames, and are no side of a split in time."""
        return self.frames == self._all_frames

    @property
    def has_whole_mesh(self) -> bool:
        """Whether the file is a solver's mesh, of which no point is left out."""
        if not self.layout.file.mesh or self._options.subsample > 1:
            return False
        return not self._is_mesh or len(self.real_points(0)) == self.layout.sizes["p"]

    def part(self, frames: slice) -> "Records":
        """Returns the same records with only some of their frames."""
        part = copy.copy(self)
        part.frames = self.frames[frames]
        return part

    def sizes(self) -> np.ndarray:
        """Returns the number of points in each record, without the padding."""
        if not (self._mask and self._is_mesh):
            return np.broadcast_to(math.prod(self._points), self.count)
        return np.array([len(self.real_points(index)) for index in range(self.count)])

    def real_points(self, index: int) -> Sequence[int] | np.ndarray:
        """Returns the stored numbers of the points of a mesh that are read."""
        if not self._mask:
            return range(0, self.layout.sizes["p"], self._options.subsample)
        mask = self._mask.read(index, {"t": slice(1), "p": ALL})
        return np.flatnonzero(mask)[:: self._options.subsample]

    @cached_property
    def _grid_ticks(self) -> dict[str, np.ndarray]:
        """The coordinates along each axis of a grid. Where the file has none, the grid fills the unit box."""
        found = {}
        for axis in self.layout.points.replace("p", ""):
            ticks = Ticks(self.layout, axis)
            values = ticks.read().astype(float) if ticks else np.linspace(0, 1, self.layout.sizes[axis])
            found[axis] = values[:: self._options.subsample]
        return found

    @cached_property
    def _shared_times(self) -> np.ndarray:
        return self._times.read().astype(float)

    def _times_of(self, index: int, frames: range) -> np.ndarray:
        """Returns the times of stored frames of a record. Where the file has none, they count the frames."""
        if not self._times:
            return np.array(frames, float)
        if self._times.is_shared:
            return self._shared_times[as_slice(frames)]
        tolerance = getattr(self._options, "time_tolerance", None)
        step, first = (self._time_step(index), self.form.time_step) if tolerance is not None else (None, None)
        if step and first and not math.isclose(step, first, rel_tol=tolerance or 1e-6):
            raise InputError(
                f"{self.path}: the frames of sample {index} are {step:g} apart, and those of sample 0 "
                f"{first:g}. A model learns one step. Remove the sample, or raise data.time_tolerance."
            )
        return self._times.read(index)[as_slice(frames)].astype(float)

    def sample(self, index: int, frames: range, read: Reader | None = None, points: int = 0) -> Sample:
        """Returns the given frames of one record.

        With `read`, the values come from that function, which returns so many `points` of a mesh.
        """
        stored = self.frames[as_slice(frames)]
        origin = f"{self.path}, sample {self.layout.file.number or index}"
        if "t" in self.layout.sizes:
            origin += f", from frame {stored.start}"
        with guarded(self.path):
            shape = [points] if read else [len(self.real_points(index))] if self._is_mesh else self._points
            arrays = self._arrays(stored, shape, read or self._reader(index))
            times = self._times_of(index, stored)
            time = self._time(index, stored, times) if self.form.has_time else None
        if not math.prod(shape):
            raise InputError(f"{origin} has no points. Remove it.")
        if not all(np.isfinite(each).all() for each in (arrays["pos"], arrays["areas"], time or 0)):
            raise InputError(
                f"{origin}: its positions or its time hold NaN or infinity. Repair or remove it."
            )
        gaps = [mark_missing(arrays[k], self._names[k], self._options.fill_values, origin) for k in _FIELDS]
        return Sample(
            x=arrays["x"][0],
            y=arrays["y"] if self.layout.evolves else arrays["y"][0],
            origin=origin,
            pos=arrays["pos"][0] if self.variables["pos"] else None,
            time=time,
            ticks=self._grid_ticks | {"t": times},
            forcing=arrays["forcing"] if self.variables["forcing"] else None,
            areas=arrays["areas"][0] if self.variables["areas"] else None,
            has_gaps=any(gaps),
            form=self.form,
            file=self.layout.file,
            frames=stored,
        )

    def _reader(self, index: int) -> Reader:
        is_padded = self._mask and self._is_mesh
        cuts: Mapping[str, slice] = dict.fromkeys(
            self.layout.points, slice(None, None, self._options.subsample)
        )
        points = self.real_points(index) if is_padded else None

        def read(variable: Variable, frames: range) -> np.ndarray:
            if points is None:
                return variable.read(index, {"t": as_slice(frames), **cuts})
            values = variable.read(index, {"t": as_slice(frames), "p": ALL})
            return values[:, points] if variable.size("p") > 1 else values

        return read

    def _arrays(self, frames: range, shape: Sequence[int], read: Reader) -> dict[str, np.ndarray]:
        """Returns each array of a sample, shaped (frames, *points, channels). Masked cells are NaN."""
        solved = frames
        if self.layout.evolves and not self.layout.needs_solution:
            solved = range(frames.start, min(frames.stop, self.variables["y"][0].size("t")), frames.step)
        # A mesh that moves keeps the positions of its first frame, so that a roll-out needs no later ones.
        geometry = range(1) if self.layout.evolves else frames
        wanted = {"x": frames[:1], "forcing": frames, "y": solved, "pos": geometry, "areas": geometry}
        arrays = {}
        for key, own in wanted.items():
            arrays[key], start = np.empty((len(own), *shape, len(self._names[key]))), 0
            for part in (as_real(read(variable, own)) for variable in self.variables[key]):
                arrays[key][..., start : start + part.shape[-1]] = part
                start += part.shape[-1]
        if self._mask and not self._is_mesh:
            # A mask that moves says nothing of the inputs that are constant in time.
            for key in _FIELDS if not self.layout.evolves or self._mask.size("t") == 1 else _FIELDS[1:]:
                np.copyto(arrays[key], np.nan, where=~(read(self._mask, wanted[key]) > 0))
        if self.layout.evolves and not self.layout.needs_solution:  # The frames to predict may be left empty.
            is_given = ~np.isnan(arrays["y"]).reshape(len(solved), -1).all(1)
            arrays["y"] = arrays["y"][: max(np.flatnonzero(is_given), default=0) + 1]
        return arrays

    def _time(self, index: int, frames: range, times: np.ndarray) -> float:
        """Returns the one time of a sample of `data=fields`."""
        if variables := self.layout.variables["time_key"]:
            return variables[0].read(index, {"t": as_slice(frames)}).item()
        return float(times[0]) if self._times else frames.start / max(len(self._all_frames) - 1, 1)


def as_slice(numbers: range) -> slice:
    """Returns the slice that selects `numbers`, and ends with the last of them."""
    return slice(numbers.start, numbers[-1] + 1, numbers.step)

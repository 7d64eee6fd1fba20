"""Reads the records of a file, and cuts them into samples. A record is one sample or one trajectory."""

import bisect
import contextlib
import itertools
import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from runner.contracts import InputError, fingerprint
from runner.domains.pde import conventions
from runner.domains.pde.array_files import MESH_SUFFIXES
from runner.domains.pde.arrays import guarded
from runner.domains.pde.layout import ArrayLayout
from runner.domains.pde.source import FieldSource, Form, Sample
from runner.domains.pde.variables import ALL, Variable


class Records:
    """The records of one file, subsampled in space and time."""

    def __init__(self, layout: ArrayLayout, subsample: int, time_subsample: int) -> None:
        self.layout, self.path, self._variables = layout, layout.path, layout.variables
        self._steps = {"t": time_subsample} | dict.fromkeys(layout.points, subsample)
        sizes = layout.sizes
        self.count = sizes.get("n", 1)
        self.num_frames, *self._points = (len(range(0, sizes.get(a, 1), s)) for a, s in self._steps.items())
        names = {key: [n for v in each for n in v.channel_names] for key, each in layout.variables.items()}
        inputs = names["input_key"] + names["parameter_key"]
        is_grid = layout.points != "p"
        self.form = Form(
            grid=tuple(self._points) if is_grid else (),
            input_channels=len(inputs),
            output_channels=len(names["target_key"]),
            coordinates=len(names["position_key"]) or len(self._points),
            has_time=bool(names["time_key"]) or ("t" in sizes and not layout.evolves),
            is_curved=is_grid and bool(names["position_key"]),
            input_names=inputs,
            output_names=names["target_key"],
            vectors=layout.convention.vectors,
        )

    def sizes(self) -> np.ndarray:
        """Returns the number of points in each record, without the padding."""
        if not self._variables["mask_key"]:
            return np.broadcast_to(math.prod(self._points), self.count)
        return np.array([len(self._real_points(index)) for index in range(self.count)])

    def _real_points(self, index: int) -> np.ndarray:
        return np.flatnonzero(self._variables["mask_key"][0].read(index, {"p": ALL}))[:: self._steps["p"]]

    @cached_property
    def _ticks(self) -> dict[str, np.ndarray]:
        """The coordinates along each axis. Where the file has none, a grid fills the unit box.

        The time axis may have one more coordinate than frames, as in PDEBench.
        """
        ticks, file = dict[str, np.ndarray](), self.layout.file
        for axis, step in self._steps.items():
            if not (size := self.layout.sizes.get(axis)) or axis == "p":
                continue
            values = None if axis == "t" else np.linspace(0, 1, size)
            for name in conventions.tick_names(file, axis):
                with contextlib.suppress(InputError):  # It may be a date, or any other note.
                    array = file.open(name)
                    shape = array.shape
                    along = 0 if shape[1:] == (1,) else len(shape) - 1
                    if shape and 0 <= shape[along] - size <= (1 if axis == "t" else 0):
                        line = tuple(ALL if number == along else 0 for number in range(len(shape)))
                        values = np.array(array[line], float)
            if values is not None:
                ticks[axis] = values[:size:step]
        return ticks

    def sample(self, index: int, frames: range) -> Sample:
        """Returns the given frames of one record. It refuses a record that is empty or not finite."""
        with guarded(self.path):
            sample = self._read(index, frames)
        values = {"input": sample.x, "solution": sample.y, "position": sample.pos, "time": sample.time}
        for what, array in values.items():
            if array is not None and not np.isfinite(array).all():
                raise InputError(f"{sample.origin}: its {what} holds NaN or infinity. Repair or remove it.")
        if not len(sample.x):
            raise InputError(f"{sample.origin} has no points. Remove it.")
        return sample

    def _read(self, index: int, frames: range) -> Sample:
        layout, variables, step = self.layout, self._variables, self._steps["t"]
        cuts = {axis: slice(None, None, each) for axis, each in self._steps.items()}
        cuts["t"] = slice(frames.start * step, (frames.stop - 1) * step + 1, step)
        points = self._points
        if variables["mask_key"]:
            cuts["p"], points = ALL, [layout.sizes["p"]]

        def joined(chosen: Sequence[Variable], length: int = 1) -> np.ndarray:
            parts = [variable.read(index, cuts) for variable in chosen]
            values, start = np.empty((length, *points, sum(part.shape[-1] for part in parts))), 0
            for part in parts:
                values[..., start : start + part.shape[-1]] = part
                start += part.shape[-1]
            return values[:, self._real_points(index)] if variables["mask_key"] else values

        y, time = joined(variables["target_key"], len(frames)), None
        if variables["time_key"]:
            time = variables["time_key"][0].read(index, cuts).item()
        elif self.form.has_time and "t" in self._ticks:
            time = float(self._ticks["t"][frames.start])
        elif self.form.has_time:
            time = frames.start / max(self.num_frames - 1, 1)
        if "t" in self._ticks:
            times = self._ticks["t"][frames.start : frames.stop]
        else:
            times = np.array(frames, np.float64) * step
        origin = f"{self.path}, sample {layout.file.number or index}"
        if "t" in layout.sizes:
            origin += f", from frame {frames.start * step}"
        return Sample(
            x=joined(variables["input_key"] + variables["parameter_key"])[0],
            y=y if layout.evolves else y[0],
            origin=origin,
            pos=joined(variables["position_key"])[0] if variables["position_key"] else None,
            time=time,
            ticks=self._ticks | {"t": times},
            mesh_file=self.path if self.path.suffix.lower() in MESH_SUFFIXES else None,
        )


class FrameWindows(FieldSource):
    """A source whose samples are all runs of `length` consecutive frames in some records.

    `files` are `Records`, and `span` selects among their records, numbered through all files. Without a
    length, each record is one sample, cut to the frames that all records have. `identity` is everything
    besides the files' content that the samples depend on.
    """

    def __init__(self, files: Sequence[Any], span: range, length: int | None, identity: Any) -> None:
        self._files, self._span, self._identity, self.form = files, span, identity, files[0].form
        starts = [0, *itertools.accumulate(file.count for file in files)]
        self._spans = [
            range(max(span.start - s, 0), min(span.stop - s, f.count))
            for f, s in zip(files, starts, strict=False)
        ]
        self.length = length or min(file.num_frames for file in files)
        self._per_record = [max(file.num_frames - length + 1, 0) if length else 1 for file in files]
        counts = (len(records) * n for records, n in zip(self._spans, self._per_record, strict=True))
        self._starts = [0, *itertools.accumulate(counts)]
        for file in files:
            self.form.refuse_other_order(file.form, str(file.path))
            if file.form != self.form:
                raise InputError(
                    f"{file.path} holds {file.form}, but {files[0].path} {self.form}. "
                    "Grids of different sizes go into separate sources of data=mix."
                )

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, ids: Sequence[int]) -> list[Sample]:
        samples = []
        for index in ids:
            number = bisect.bisect_right(self._starts, index) - 1
            record, start = divmod(int(index) - self._starts[number], self._per_record[number])
            samples.append(
                self._files[number].sample(self._spans[number][record], range(start, start + self.length))
            )
        return samples

    def sizes(self) -> np.ndarray:
        if self.form.grid:
            return super().sizes()
        parts = zip(self._files, self._spans, self._per_record, strict=True)
        return np.concatenate([file.sizes()[list(span)].repeat(count) for file, span, count in parts])

    def fingerprint(self) -> str:
        return fingerprint([self._identity, self._span.start, self._span.stop], self.files())

    def describe(self) -> str:
        if self.length <= 1:
            return super().describe()
        return f"{super().describe()}, each {self.length} frames of one of {len(self._span)} trajectories"


class FileWindows(FrameWindows):
    """`FrameWindows` over files on disk, which can say where their samples come from."""

    def sample_spans(self) -> list[tuple[str, range]]:
        spans = []
        for file, span in zip(self._files, self._spans, strict=True):
            path, number = file.path.resolve(), file.layout.file.number
            spans.append((f"{path}, sample {number}" if number else str(path), span))
        return spans

    def files(self) -> list[Path]:
        """Returns each file once. Of a folder of `.npy` arrays, it returns only those that are read."""
        opened = [file.layout for file in self._files if not file.layout.file.number]
        return [
            path
            for layout in opened
            for path in layout.file.files
            if path == layout.path or path.stem not in layout.unread
        ]

    def stored_as(self) -> dict[str, list[str]]:
        keys = {"x": "input_key", "y": "target_key", "pos": "position_key", "time": "time_key"}
        return {
            name: [v.name for f in self._files for v in f.layout.variables[key]] for name, key in keys.items()
        }

    def describe(self) -> str:
        first, others = self._files[0], len({file.path for file in self._files}) - 1
        names = f"{first.path.name} and {others} more" if others else first.path.name
        return (
            f"{super().describe()} ({self._span.start} to {self._span.stop - 1} of {names}): {first.layout}"
        )

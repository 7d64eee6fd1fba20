"""A file's samples or trajectories, its *records*, and a source over those of several files."""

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
from runner.domains.pde.array_files import MESH_SUFFIXES, guarded
from runner.domains.pde.layout import Layout
from runner.domains.pde.source import FieldSource, Form, Sample
from runner.domains.pde.variables import ALL, Variable


class Records:
    def __init__(self, layout: Layout, subsample: int, time_subsample: int) -> None:
        self.layout, self.path, self._own = layout, layout.path, layout.variables
        sizes, self._steps = layout.sizes, {"t": time_subsample} | dict.fromkeys(layout.points, subsample)
        self.count = sizes.get("n", 1)
        self.num_frames, *self._points = (len(range(0, sizes.get(a, 1), s)) for a, s in self._steps.items())
        names = {key: [name for v in own for name in v.channel_names] for key, own in self._own.items()}
        inputs, is_grid = names["input_key"] + names["parameter_key"], layout.points != "p"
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
        """(records,) points."""
        if not self._own["mask_key"]:
            return np.broadcast_to(math.prod(self._points), self.count)
        return np.array([len(self._real_points(index)) for index in range(self.count)])

    def _real_points(self, index: int) -> np.ndarray:
        return np.flatnonzero(self._own["mask_key"][0].read(index, {"p": ALL}))[:: self._steps["p"]]

    @cached_property
    def _ticks(self) -> dict[str, np.ndarray]:
        """PDEBench has one more time than frames. Without any, a grid fills the unit box."""
        ticks, file = dict[str, np.ndarray](), self.layout.file
        for axis, step in self._steps.items():
            if not (size := self.layout.sizes.get(axis)) or axis == "p":
                continue
            values = None if axis == "t" else np.linspace(0, 1, size)
            for name in conventions.tick_names(file, axis):
                with contextlib.suppress(InputError):  # It may be a date, or any other note.
                    shape = (array := file.open(name)).shape
                    along = len(shape) - 1 - (len(shape) == 2 and shape[1] == 1)
                    if shape and 0 <= shape[along] - size <= (axis == "t"):
                        values = np.array(
                            array[tuple(ALL if n == along else 0 for n in range(len(shape)))], float
                        )
            ticks |= {} if values is None else {axis: values[:size:step]}
        return ticks

    def sample(self, index: int, frames: range) -> Sample:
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
        layout, own, step = self.layout, self._own, self._steps["t"]
        cuts = {axis: slice(None, None, each) for axis, each in self._steps.items()}
        cuts["t"], points = slice(frames.start * step, (frames.stop - 1) * step + 1, step), self._points
        if own["mask_key"]:
            cuts["p"], points = ALL, [layout.sizes["p"]]

        def joined(variables: Sequence[Variable], length: int = 1) -> np.ndarray:
            parts = [variable.read(index, cuts) for variable in variables]
            values, start = np.empty((length, *points, sum(part.shape[-1] for part in parts))), 0
            for part in parts:
                values[..., start : (start := start + part.shape[-1])] = part
            return values[:, self._real_points(index)] if own["mask_key"] else values

        y, time, number = joined(own["target_key"], len(frames)), None, layout.file.number or index
        if own["time_key"]:
            time = own["time_key"][0].read(index, cuts).item()
        elif self.form.has_time and "t" in self._ticks:
            time = float(self._ticks["t"][frames.start])
        elif self.form.has_time:
            time = frames.start / max(self.num_frames - 1, 1)
        ticks = self._ticks | (
            {"t": self._ticks["t"][frames.start : frames.stop]} if "t" in self._ticks else {}
        )
        return Sample(
            x=joined(own["input_key"] + own["parameter_key"])[0],
            y=y if layout.evolves else y[0],
            origin=f"{self.path}, sample {number}"
            + f", from frame {frames.start * step}" * ("t" in layout.sizes),
            pos=joined(own["position_key"])[0] if own["position_key"] else None,
            time=time,
            ticks={"t": np.array(frames, np.float64) * step} | ticks,
            mesh_file=self.path if self.path.suffix.lower() in MESH_SUFFIXES else None,
        )


class Windows(FieldSource):
    """Each run of `length` frames in the records `span` of several files in a row.

    Without a length, each record is one sample, cut to the frames that all have.
    """

    def __init__(self, files: Sequence[Any], span: range, length: int | None, identity: Any) -> None:
        """`files` are `Records`. With their content, `identity` is all that the samples depend on."""
        self._files, self._span, self._identity, self.form = files, span, identity, files[0].form
        starts = [0, *itertools.accumulate(file.count for file in files)]
        self._spans = [
            range(max(span.start - s, 0), min(span.stop - s, f.count))
            for f, s in zip(files, starts, strict=False)
        ]
        self.length = length or min(file.num_frames for file in files)
        self._per_record = [max(file.num_frames - length + 1, 0) if length else 1 for file in files]
        self._starts = [
            0,
            *itertools.accumulate(map(lambda own, n: len(own) * n, self._spans, self._per_record)),
        ]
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
        frames = f", each {self.length} frames of one of {len(self._span)} trajectories"
        return super().describe() + frames * (self.length > 1)


class FileWindows(Windows):
    def sample_spans(self) -> list[tuple[str, range]]:
        places = [
            f"{f.path.resolve()}{f', sample {n}' if (n := f.layout.file.number) else ''}" for f in self._files
        ]
        return list(zip(places, self._spans, strict=True))

    def files(self) -> list[Path]:
        """Of a folder of arrays, only those that are read."""
        opened = [file.layout for file in self._files if not file.layout.file.number]
        return [
            path
            for own in opened
            for path in own.file.files
            if path == own.path or path.stem not in own.unread
        ]

    def stored_as(self) -> dict[str, list[str]]:
        keys = {"x": "input_key", "y": "target_key", "pos": "position_key", "time": "time_key"}
        return {
            name: [v.name for f in self._files for v in f.layout.variables[key]] for name, key in keys.items()
        }

    def describe(self) -> str:
        first, others = self._files[0], len({file.path for file in self._files}) - 1
        names = first.path.name + f" and {others} more" * bool(others)
        return (
            f"{super().describe()} ({self._span.start} to {self._span.stop - 1} of {names}): {first.layout}"
        )

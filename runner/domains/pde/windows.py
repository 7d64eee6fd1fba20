"""Cuts records into samples: single frames, windows of a few frames, or whole trajectories."""

import bisect
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from runner.contracts import InputError, fingerprint
from runner.domains.pde.layout import ArrayLayout
from runner.domains.pde.records import Records
from runner.domains.pde.source import FieldSource, Sample
from runner.domains.pde.variables import counted

_MOST_NAMES = 3


class FrameWindows(FieldSource):
    """A source whose samples are all runs of `length` consecutive frames in some records.

    `files` are `Records`, and `span` selects among their records, numbered through all files. Without a
    length, each record is one sample, cut to the frames that all records have. `identity` is everything
    besides the files' content that the samples depend on.
    """

    def __init__(self, files: Sequence[Any], span: range, length: int | None, identity: Any) -> None:
        self.records, self._span, self._identity, self.form = files, span, identity, files[0].form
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
            if file.form != self.form:
                raise InputError(
                    f"{file.path} holds {file.form}, but {files[0].path} holds {self.form}. "
                    "Grids of different sizes go into separate sources of data=mix."
                )

    def __len__(self) -> int:
        return self._starts[-1]

    def locate(self, index: int) -> tuple[Any, int, range]:
        """Returns the `Records` that hold a sample, the number of its record there, and its frames."""
        number = bisect.bisect_right(self._starts, index) - 1
        record, start = divmod(int(index) - self._starts[number], self._per_record[number])
        return self.records[number], self._spans[number][record], range(start, start + self.length)

    def read(self, ids: Sequence[int]) -> list[Sample]:
        places = map(self.locate, ids)
        return [records.sample(index, frames).in_order_of(self.form) for records, index, frames in places]

    def sizes(self) -> np.ndarray:
        if self.form.grid:
            return super().sizes()
        parts = zip(self.records, self._spans, self._per_record, strict=True)
        return np.concatenate([file.sizes()[list(span)].repeat(count) for file, span, count in parts])

    def fingerprint(self) -> str:
        return fingerprint([self._identity, self._span.start, self._span.stop], self.files())

    def describe(self) -> str:
        return super().describe() + self._describe_windows()

    def _describe_windows(self) -> str:
        trajectories = counted(len(self._span), "trajectory", "trajectories")
        return f", {self.length} frames per sample, {trajectories}" if self.length > 1 else ""


class FileWindows(FrameWindows):
    """`FrameWindows` over files on disk, which can say where their samples come from."""

    def __init__(self, files: Sequence[Any], span: range, length: int | None, identity: Any) -> None:
        super().__init__(files, span, length, identity)
        self.has_whole_meshes = all(file.has_whole_mesh for file in files)

    def sample_spans(self) -> list[tuple[str, range]]:
        spans = []
        for file, span in zip(self.records, self._spans, strict=True):
            place, number = str(file.path.resolve()), file.layout.file.number
            place += f", sample {number}" if number else ""
            if not file.frames.start:
                spans.append((place, span))
            if not file.has_all_frames:  # The sides of a split in time share records, but no predicted frame.
                first = file.frames[getattr(file.layout.options, "history", 0)] if file.frames.start else 0
                spans.append((f"the frames of {place}", range(first, file.frames[-1] + 1)))
        return spans

    def files(self) -> list[Path]:
        """Returns each file once. Of a folder of `.npy` arrays, it returns only those that are read."""
        opened = [file.layout for file in self.records if not file.layout.file.number]
        return [
            path
            for layout in opened
            for path in layout.file.files
            if path.suffix.lower() != ".npy" or path.stem not in layout.unread
        ]

    def stored_as(self) -> dict[str, list[str]]:
        return {
            channel: [variable.name]
            for variables in self.records[0].layout.variables.values()
            for variable in variables
            for channel in variable.channel_names
        }

    def move_to(self, location: Any) -> None:
        def moved(layout: ArrayLayout) -> Records:
            file = layout.file.mesh.at(location) if layout.file.mesh else layout.file
            return Records(ArrayLayout(file, layout.options, needs_solution=False, is_strict=False))

        self.records = [
            each if each.form.location in (None, location) else moved(each.layout) for each in self.records
        ]
        self.form = self.records[0].form

    def doubts(self, ids: Sequence[int]) -> list[str]:
        """Warns if these samples differ only in their solutions. It stops at the first other input."""
        history = getattr(self.records[0].layout.options, "history", 0)
        (first,), solutions_differ = self.read(ids[:1]), False
        for index in ids[1:]:
            (sample,) = self.read([index])
            inputs = ((s.x, s.pos, s.time, s.forcing, s.y[:history]) for s in (first, sample))
            if not all(map(_are_equal, *inputs)):
                return []
            solutions_differ |= not _are_equal(first.y, sample.y)
        doubt = (
            f"all {len(ids)} samples that were compared have the same positions and inputs, but different "
            "solutions, so a model can learn only their mean. Name what differs between the cases, such as "
            "an inlet velocity, in data.parameter_key (see docs/meshes.md)."
        )
        return [doubt] if solutions_differ else []

    def describe(self) -> str:
        first = self.records[0]
        frames = "" if first.has_all_frames else f"frames {first.frames[0]} to {first.frames[-1]} of "
        samples = f"{counted(len(self), 'sample')} on {self.form.describe()}{self._describe_windows()}"
        return f"{samples}, from {frames}{self._describe_files()}; {first.layout}"

    def _describe_files(self) -> str:
        """Names the files that the samples come from, with the folders that tell them apart."""
        paths = [file.path.absolute() for file in self.records]
        root, span, part = os.path.commonpath([path.parent for path in paths]), self._span, ""
        used = {path for path, own in zip(paths, self._spans, strict=True) if own}
        if len(span) < sum(
            file.count for path, file in zip(paths, self.records, strict=True) if path in used
        ):
            noun = "entry" if len(span) == 1 else f"entries {span[0]} to"
            used, part = set(paths), f"{noun} {span[-1]} of "
        names = [str(path.relative_to(root)) for path in dict.fromkeys(paths) if path in used]
        if len(names) > _MOST_NAMES:
            return f"{part}{len(names)} files ({names[0]} to {names[-1]})"
        return part + ", ".join(names)


def _are_equal(first: Any, second: Any) -> bool:
    return first is second or np.array_equal(first, second, equal_nan=True)

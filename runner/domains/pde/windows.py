"""Cuts records into samples: single frames, windows of a few frames, or whole trajectories."""

import bisect
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from runner.contracts import InputError, fingerprint
from runner.domains.pde.source import FieldSource, Sample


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
        if self.length <= 1:
            return super().describe()
        return f"{super().describe()}, each {self.length} frames of one of {len(self._span)} trajectories"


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

    def describe(self) -> str:
        first, others = self.records[0], len({file.path for file in self.records}) - 1
        names = f"{first.path.name} and {others} more" if others else first.path.name
        if not first.has_all_frames:
            names += f", frames {first.frames[0]} to {first.frames[-1]}"
        return (
            f"{super().describe()} ({self._span.start} to {self._span.stop - 1} of {names}): {first.layout}"
        )

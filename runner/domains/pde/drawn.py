"""Draws fresh points from large meshes at each step, at a cost that does not grow with the mesh."""

import logging
import mmap
import os
import tempfile
import weakref
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from runner.base.scratch import unpacking_to_scratch
from runner.contracts import Quantity
from runner.domains.pde.records import Records, as_slice
from runner.domains.pde.source import FieldSource, Sample
from runner.domains.pde.variables import ALL, Variable
from runner.domains.pde.windows import FileWindows

log = logging.getLogger(__name__)

_HEADER_BYTES = 64
_IS_WRITTEN = b"\x01"


class _Scratch:
    """Keeps the frames of arrays uncompressed in a temporary file, from which single points can be read.

    Each frame has a fixed place in the file, which is filled when the frame is first read. So loader workers
    share the file, and it has no name that a killed run could leave behind.
    """

    def __init__(self, files: Sequence[Records], max_bytes: float) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._starts: dict[Variable, int] = {}
        needed = 0
        for variable in (each for file in files for group in file.variables.values() for each in group):
            if variable.size("p") > 1 and not isinstance(variable.array, np.ndarray):
                start = needed
                needed += variable.size("n") * variable.size("t") * (_HEADER_BYTES + _frame_bytes(variable))
                if needed <= max_bytes:
                    self._starts[variable] = start
        if needed > max_bytes:
            log.warning(
                "The meshes take up to %.3g GB when unpacked. Those beyond data.scratch_gb=%g are read whole "
                "at each step, which is slow.",
                *(needed / 1e9, max_bytes / 1e9),
            )

    def read(self, variable: Variable, index: int, frames: range, points: np.ndarray) -> np.ndarray:
        """Returns some points of a record's variable, shaped (frames, points, channels)."""
        if variable not in self._starts:
            values = variable.read(index, {"t": as_slice(frames), "p": ALL})
            return values[:, points] if variable.size("p") > 1 else values
        frames = frames if variable.size("t") > 1 else range(1)
        return np.stack([self._frame(variable, index, frame)[points] for frame in frames])

    def _frame(self, variable: Variable, index: int, frame: int) -> np.ndarray:
        descriptor, size = self._file.fileno(), _frame_bytes(variable)
        number = (index if variable.size("n") > 1 else 0) * variable.size("t") + frame
        start = self._starts[variable] + number * (_HEADER_BYTES + size)
        if os.pread(descriptor, 1, start) != _IS_WRITTEN:
            values = variable.read(index, {"t": slice(frame, frame + 1), "p": ALL})[0]
            self._write(np.ascontiguousarray(values, variable.array.dtype).tobytes(), start + _HEADER_BYTES)
            self._write(_IS_WRITTEN, start)
            return values
        page, skipped = divmod(start + _HEADER_BYTES, mmap.ALLOCATIONGRANULARITY)
        offset = page * mmap.ALLOCATIONGRANULARITY
        mapped = mmap.mmap(descriptor, skipped + size, access=mmap.ACCESS_READ, offset=offset)
        return np.frombuffer(mapped, variable.array.dtype, offset=skipped).reshape(-1, variable.width)

    def _write(self, content: bytes, start: int) -> None:
        written = 0
        with unpacking_to_scratch():
            while written < len(content):
                written += os.pwrite(self._file.fileno(), memoryview(content)[written:], start + written)


def _frame_bytes(variable: Variable) -> int:
    return variable.size("p") * variable.width * variable.array.dtype.itemsize


class DrawnPoints(FieldSource):
    """The samples of `whole`, each with at most `count` of its points.

    The engine seeds the draw by the step and the sample, so it is the same at any layout.
    """

    uses_global_rng = True

    def __init__(self, whole: FileWindows, count: int, scratch_gb: float) -> None:
        self._whole, self._count, self.form = whole, count, whole.form
        self._scratch = _Scratch(whole.records, scratch_gb * 1e9)

    @property
    def whole(self) -> FieldSource:
        return self._whole

    def __len__(self) -> int:
        return len(self._whole)

    def read(self, ids: Sequence[int]) -> list[Sample]:
        return [self._draw(index) for index in ids]

    def _draw(self, index: int) -> Sample:
        records, record, frames = self._whole.locate(index)
        real, generator = records.real_points(record), np.random.default_rng(np.random.randint(2**63))
        drawn = np.sort(generator.choice(len(real), min(self._count, len(real)), replace=False))
        points = drawn * real.step if isinstance(real, range) else np.asarray(real)[drawn]

        def read(variable: Variable, stored: range) -> np.ndarray:
            return self._scratch.read(variable, record, stored, points)

        return replace(records.sample(record, frames, read, len(points)).in_order_of(self.form), index=index)

    def sizes(self) -> np.ndarray:
        return np.minimum(self._whole.sizes(), self._count)

    def content_of(self, sample: Any) -> Any:
        return self._whole.content_of(*self._whole.read([sample.index]))

    def fingerprint(self) -> str:
        return self._whole.fingerprint()

    def sample_spans(self) -> list[tuple[str, range]]:
        return self._whole.sample_spans()

    def stored_as(self) -> dict[str, list[str]]:
        return self._whole.stored_as()

    def files(self) -> list[Path]:
        return self._whole.files()

    def quantities(self, ids: Sequence[int]) -> list[Quantity]:
        return self._whole.quantities(ids)

    def doubts(self, ids: Sequence[int]) -> list[str]:
        return self._whole.doubts(ids)

    def describe(self) -> str:
        return f"{self._whole.describe()}; {self._count} points are drawn at each step"

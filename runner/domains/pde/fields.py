"""Fields and trajectories from a user's files."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runner.contracts import OptionError
from runner.domains.pde.array_files import open_all
from runner.domains.pde.layout import Layout
from runner.domains.pde.options import FieldsOptions, FilesOptions, TrajectoriesOptions
from runner.domains.pde.records import FileWindows, Records
from runner.domains.pde.source import FieldData

log = logging.getLogger(__name__)

_FIRST_KEYS = (
    *("input_key", "target_key", "position_key", "mask_key", "time_key"),
    *("subsample", "grid_axes", "channel_axis"),
)
_LATER_KEYS = ("parameter_key", "axes", "time_subsample")
"""These keys enter the fingerprint only if they are set: an unset option stays out of a digest."""


class _FromFiles(FieldData):
    def __init__(self, options: FilesOptions) -> None:
        self.options = self._options = options
        self.train = None  # type: ignore[assignment]
        if options.val is not None:
            self.val = self._source("val", self._open("val"), options.num_val)
        if options.test is not None:
            self.test = self._source("test", self._open("test"), None)
        if options.train is not None:
            self._split(files := self._open("train"))
            files[0].layout.warn_of_missed_input()

    def _length(self, split: str, files: Sequence[Records]) -> int | None:
        """The frames of a sample; None for all."""
        return 1

    def _open(self, key: str) -> list[Records]:
        options = self._options
        if not (paths := getattr(options, key)):
            raise OptionError(f"data.{key}", paths, "name at least one file.")
        files = open_all([Path(path) for path in ([paths] if isinstance(paths, str) else paths)])
        steps = options.subsample, getattr(options, "time_subsample", 1)
        return [Records(Layout(file, options, options.train is not None), *steps) for file in files]

    def _source(self, split: str, files: Sequence[Records], count: int | None, start: int = 0) -> FileWindows:
        span = range(start, start + _how_many(f"num_{split}", count, sum(f.count for f in files) - start))
        options, length = self._options.as_dict(), self._length(split, files)
        identity = {key: options.get(key) for key in _FIRST_KEYS}
        identity |= {key: options[key] for key in _LATER_KEYS if options.get(key)}
        return FileWindows(files, span, length, identity | ({} if length == 1 else {"frames": length}))

    def _split(self, files: Sequence[Records]) -> None:
        options, total = self._options, sum(file.count for file in files)
        has_own = options.val is not None or (total == 1 and options.num_val is None)
        num_val = 0 if has_own else _how_many("num_val", options.num_val or max(total // 10, 1), total - 1)
        num_train = _how_many("num_train", options.num_train, total - num_val)
        place = options.held_out or files[0].layout.convention.held_out
        self.train = self._source("train", files, num_train, num_val * (place == "first"))
        if num_val:
            self.val = self._source(
                "val", files, num_val, {"first": 0, "next": num_train}.get(place, total - num_val)
            )


class Fields(_FromFiles):
    """Pairs of an input and its solution. Along a time axis, each frame is a sample that takes its time."""

    def __init__(self, **options: Any) -> None:
        super().__init__(FieldsOptions.parse(options))


class Trajectories(_FromFiles):
    """Training takes every window of a trajectory, and the other splits each trajectory whole."""

    _options: TrajectoriesOptions

    def __init__(self, **options: Any) -> None:
        super().__init__(TrajectoriesOptions.parse(options))

    def _length(self, split: str, files: Sequence[Records]) -> int | None:
        options, shortest = self._options, min(files, key=lambda file: file.num_frames)
        ahead = options.rollout_steps if split == "train" else int(options.train is not None)
        if shortest.num_frames < options.history + ahead:
            problem = (
                f"with {ahead} to predict, that exceeds the {shortest.num_frames} frames of {shortest.path}."
            )
            raise OptionError("data.history", options.history, problem)
        if split != "train" and any(file.num_frames > shortest.num_frames for file in files):
            log.warning(
                "data.%s: all roll-outs end after the %d frames of %s.",
                split,
                shortest.num_frames,
                shortest.path,
            )
        return options.history + ahead if split == "train" else None


def _how_many(key: str, wanted: int | None, available: int) -> int:
    if wanted is not None and wanted > available:
        raise OptionError(f"data.{key}", wanted, f"the files leave only {max(available, 0)} samples for it.")
    return available if wanted is None else wanted

"""The data objects that read fields and trajectories from a user's files."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runner.contracts import OptionError, Purpose
from runner.domains.pde.array_files import open_all
from runner.domains.pde.data import FieldData
from runner.domains.pde.layout import ArrayLayout
from runner.domains.pde.options import FieldsOptions, FilesOptions, TrajectoriesOptions
from runner.domains.pde.records import FileWindows, Records

log = logging.getLogger(__name__)

_ALWAYS_IN_DIGEST = (
    *("input_key", "target_key", "position_key", "mask_key", "time_key"),
    *("subsample", "grid_axes", "channel_axis"),
)
_IN_DIGEST_IF_SET = ("parameter_key", "axes", "time_subsample")
"""An unset option stays out of a digest, so a new key listed here keeps stored fingerprints valid."""


class _FromFiles(FieldData):
    """Opens the files of each split, and holds out validation samples if `data.val` names no files."""

    takes_purpose = True
    options: FilesOptions

    def __init__(self, options: FilesOptions, purpose: Purpose) -> None:
        self.options = options
        self._has_training = options.train is not None
        # Only predictions do without a solution. Even then, files must have the form of any training files.
        self._needs_solution = purpose != "predicting" or self._has_training
        self.train = None  # type: ignore[assignment]
        if options.val is not None:
            self.val = self._source("val", self._open("val"), options.num_val)
        if options.test is not None:
            self.test = self._source("test", self._open("test"), None)
        if self._has_training:
            files = self._open("train")
            self._split_training_files(files)
            files[0].layout.warn_of_missed_input()

    def _frames_per_sample(self, split: str, files: Sequence[Records]) -> int | None:
        """Returns the number of frames in a sample, or None if a sample is a whole trajectory."""
        return 1

    def _open(self, split: str) -> list[Records]:
        options = self.options
        if not (paths := getattr(options, split)):
            raise OptionError(f"data.{split}", paths, "name at least one file.")
        listed = [paths] if isinstance(paths, str) else paths
        files = open_all(list(map(Path, listed)), options.numeric_order)
        layouts = (
            ArrayLayout(file, options, needs_solution=self._needs_solution, is_strict=self._has_training)
            for file in files
        )
        return [Records(each, options.subsample, getattr(options, "time_subsample", 1)) for each in layouts]

    def _source(self, split: str, files: Sequence[Records], count: int | None, start: int = 0) -> FileWindows:
        """Makes a split of `count` records from number `start` on. A count of None takes all the rest."""
        count = _how_many(f"num_{split}", count, sum(file.count for file in files) - start)
        length = self._frames_per_sample(split, files)
        options = self.options.as_dict()
        identity = {key: options.get(key) for key in _ALWAYS_IN_DIGEST}
        identity |= {key: options[key] for key in _IN_DIGEST_IF_SET if options.get(key)}
        if length != 1:
            identity["frames"] = length
        return FileWindows(files, range(start, start + count), length, identity)

    def _split_training_files(self, files: Sequence[Records]) -> None:
        options, total = self.options, sum(file.count for file in files)
        num_val = 0
        if options.val is None and (total != 1 or options.num_val is not None):
            num_val = _how_many("num_val", options.num_val or max(total // 10, 1), total - 1)
        num_train = _how_many("num_train", options.num_train, total - num_val)
        held_out = options.held_out or files[0].layout.convention.held_out
        self.train = self._source("train", files, num_train, num_val if held_out == "first" else 0)
        if num_val:
            start = {"first": 0, "next": num_train, "last": total - num_val}[held_out]
            self.val = self._source("val", files, num_val, start)


class Fields(_FromFiles):
    """Pairs of an input and its solution, read from files (`data=fields`).

    If the arrays have a time axis, each frame is a sample, and the model is given the frame's time.
    """

    def __init__(self, *, purpose: Purpose = "training", **options: Any) -> None:
        super().__init__(FieldsOptions.parse(options), purpose)


class Trajectories(_FromFiles):
    """Fields that evolve in time, read from files (`data=trajectories`).

    Training takes every window of a trajectory as a sample. The other splits take each trajectory whole.
    """

    options: TrajectoriesOptions

    def __init__(self, *, purpose: Purpose = "training", **options: Any) -> None:
        super().__init__(TrajectoriesOptions.parse(options), purpose)

    def _frames_per_sample(self, split: str, files: Sequence[Records]) -> int | None:
        options, shortest = self.options, min(files, key=lambda file: file.num_frames)
        ahead = options.rollout_steps if split == "train" else int(self._needs_solution)
        frames = f"the {shortest.num_frames} frames of {shortest.path}"
        if shortest.num_frames < options.history + ahead:
            problem = f"with {ahead} to predict, that exceeds {frames}."
            raise OptionError("data.history", options.history, problem)
        if split == "train":
            return options.history + ahead
        if any(file.num_frames > shortest.num_frames for file in files):
            log.warning("data.%s: all roll-outs end after %s.", split, frames)
        return None


def _how_many(key: str, wanted: int | None, available: int) -> int:
    if wanted is not None and wanted > available:
        raise OptionError(f"data.{key}", wanted, f"the files leave only {max(available, 0)} samples for it.")
    return available if wanted is None else wanted

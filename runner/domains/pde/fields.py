"""The data objects that read fields and trajectories from a user's files."""

import itertools
import logging
from collections.abc import Sequence
from typing import Any

from runner.base.errors import suggest
from runner.contracts import OptionError, Purpose
from runner.domains.pde.array_files import open_all
from runner.domains.pde.data import FieldData
from runner.domains.pde.drawn import DrawnPoints
from runner.domains.pde.layout import ArrayLayout
from runner.domains.pde.options import FieldsOptions, FilesOptions, TrajectoriesOptions
from runner.domains.pde.records import Records
from runner.domains.pde.windows import FileWindows

log = logging.getLogger(__name__)

_ALWAYS_IN_DIGEST = (
    *("input_key", "target_key", "position_key", "mask_key", "time_key"),
    *("subsample", "grid_axes", "channel_axis"),
)
_IN_DIGEST_IF_SET = ("parameter_key", "axes", "time_subsample", "blocks", "fill_values")
"""An unset option stays out of a digest, so a new key listed here keeps stored fingerprints valid."""


class _FromFiles(FieldData):
    """Opens the files of each split, and holds out validation samples if `data.val` names no files."""

    takes_purpose = True
    options: FilesOptions

    def __init__(self, options: FilesOptions, purpose: Purpose) -> None:
        self.options = options
        self._history = getattr(options, "history", 0)
        self._least_training_frames = self._history + getattr(options, "rollout_steps", 1)
        self._has_training = options.train is not None
        # Only predictions do without a solution. Even then, files must have the form of any training files.
        self._needs_solution = purpose != "predicting" or self._has_training
        self.train = None  # type: ignore[assignment]
        files = {
            split: self._open(split)
            for split in ("train", "val", "test")
            if getattr(options, split) is not None
        }
        opened = [file for each in files.values() for file in each]
        self.matcher.check_all([(str(file.path), file.form) for file in opened])
        if "val" in files:
            self.val = self._source("val", files["val"], options.num_val)
        if "test" in files:
            self.test = self._source("test", files["test"], None)
        if "train" in files:
            self._split_training_files(files["train"])
            self._refuse_unknown_names(opened)
            if options.refuse_ambiguous:
                files["train"][0].layout.refuse_missed_input()

    def _frames_per_sample(self, split: str, files: Sequence[Records]) -> int | None:
        """Returns the number of frames in a sample, or None if a sample is a whole trajectory."""
        return 1

    def _open(self, split: str) -> list[Records]:
        options = self.options
        if not (paths := getattr(options, split)):
            raise OptionError(f"data.{split}", paths, "name at least one file.")
        return [
            Records(
                ArrayLayout(file, options, needs_solution=self._needs_solution, is_strict=self._has_training)
            )
            for file in open_all([paths] if isinstance(paths, str) else paths, options)
        ]

    def _refuse_unknown_names(self, files: Sequence[Records]) -> None:
        """Refuses an entry of `data.rename` that renames nothing that is read."""
        names = {name for file in files for name in file.form.channel_names}
        for old, new in self.options.rename.items():
            if not any(name == new or name.startswith(f"{new}_") for name in names):
                raise OptionError(
                    f"data.rename.{old}", new, f"no such field is read. {suggest(old, sorted(names))}"
                )

    def _source(self, split: str, files: Sequence[Records], count: int | None, start: int = 0) -> FileWindows:
        """Makes a split of `count` records from number `start` on. A count of None takes all the rest."""
        count = _how_many(f"num_{split}", count, sum(file.count for file in files) - start)
        length = self._frames_per_sample(split, files)
        options = self.options.as_dict()
        identity = {key: options.get(key) for key in _ALWAYS_IN_DIGEST}
        identity |= {key: options[key] for key in _IN_DIGEST_IF_SET if options.get(key)}
        if length != 1:
            identity["frames"] = length
        if readings := sorted({each for file in files for each in _readings(file)}):
            identity["readings"] = readings
        source = FileWindows(files, range(start, start + count), length, identity)
        if self.options.points_per_sample:
            source.evaluation_batch_size = 1
        return source

    def _split_training_files(self, files: Sequence[Records]) -> None:
        options, total = self.options, sum(file.count for file in files)
        in_time = options.split_in_time
        if in_time is None:
            in_time = total == 1 and files[0].num_frames > self._least_training_frames
        if in_time and options.val is None:
            train = self._split_in_time(files)
        else:
            train = self._split_by_record(files, total)
        self.train = train
        if count := options.points_per_sample:
            if train.form.grid:
                problem = (
                    "points are drawn from meshes. For a grid, give data.subsample, or data.as_mesh=true."
                )
                raise OptionError("data.points_per_sample", count, problem)
            self.train = DrawnPoints(train, count, options.scratch_gb)

    def _split_by_record(self, files: Sequence[Records], total: int) -> FileWindows:
        options, num_val = self.options, 0
        if options.val is None and (total != 1 or options.num_val is not None):
            num_val = _how_many("num_val", options.num_val or max(total // 10, 1), total - 1)
        num_train = _how_many("num_train", options.num_train, total - num_val)
        held_out = options.held_out or files[0].layout.convention.held_out
        if num_val:
            start = {"first": 0, "next": num_train, "last": total - num_val}[held_out]
            self.val = self._source("val", files, num_val, start)
        return self._source("train", files, num_train, num_val if held_out == "first" else 0)

    def _split_in_time(self, files: Sequence[Records]) -> FileWindows:
        """Holds out the last frames. The roll-out over them starts from the end of the training part."""
        options, shortest = self.options, min(files, key=lambda file: file.num_frames)
        if options.held_out not in (None, "last"):
            raise OptionError("data.held_out", options.held_out, "a split in time holds out the last frames.")
        most = shortest.num_frames - self._least_training_frames
        held = options.num_val or max(min(shortest.num_frames // 10, most), 1)
        if held > most:
            problem = f"{shortest.path} leaves only {max(most, 0)} frames for a split in time."
            raise OptionError("data.num_val", options.num_val, problem)
        self.val = self._source(
            "val", [file.part(slice(-held - self._history, None)) for file in files], None
        )
        return self._source("train", [file.part(slice(-held)) for file in files], options.num_train)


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
            problem = f"with {ahead} more to predict, that exceeds {frames}."
            if shortest.num_frames == 1:
                problem += " If each file holds one time, join the files along the time axis."
            raise OptionError("data.history", options.history, problem)
        if split == "train":
            return options.history + ahead
        if any(file.num_frames > shortest.num_frames for file in files):
            log.warning(
                "data.%s: the trajectories differ in length, so all roll-outs end after %s.", split, frames
            )
        return None


def _readings(records: Records) -> list[str]:
    """Names the choices in reading a file that change its samples, and that no option alone decides."""
    file, form, options = records.layout.file, records.form, records.layout.options
    choices = {
        "netcdf": bool(file.dimensions),
        "cells": form.location == "cells",
        # Statistics that were cached before meshes were read with VTK may be those of another field.
        "vtk": bool(file.mesh) and not (options.as_mesh and options.location == "points"),
        "structured": bool(file.mesh and form.grid),
        "own times": records.has_own_times,
        "forcing": bool(form.forcing_channels),
        f"frames {records.frames}": not records.has_all_frames,
    }
    for variable in itertools.chain(*records.variables.values()):
        choices |= {f"{old} as {new}": old != new for old, new in variable.new_names.items()}
    return [name for name, is_made in choices.items() if is_made]


def _how_many(key: str, wanted: int | None, available: int) -> int:
    if wanted is not None and wanted > available:
        raise OptionError(f"data.{key}", wanted, f"the files leave only {max(available, 0)} samples for it.")
    return available if wanted is None else wanted

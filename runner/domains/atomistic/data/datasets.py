"""What the `data` config builds."""

from collections.abc import Mapping
from typing import Any

from runner.base.errors import import_extra, suggest
from runner.contracts import Data, InputError, OptionError, Task
from runner.domains.atomistic.data.emt import EmtSet
from runner.domains.atomistic.data.extxyz import ONLY_IN_XYZ, XyzSet, usual_spelling
from runner.domains.atomistic.data.frames import standard_name
from runner.domains.atomistic.data.source import FrameSource, System, find_systems
from runner.domains.atomistic.losses.terms import Loss
from runner.domains.atomistic.options import AtomsOptions, EmtOptions
from runner.domains.atomistic.task import AtomisticTask


class FrameData(Data):
    train: FrameSource
    val: FrameSource | None
    test: FrameSource | None

    def __init__(
        self, train: FrameSource, val: FrameSource | None, test: FrameSource | None, neighbour_cache_mb: float
    ) -> None:
        self.train, self.val, self.test, self.neighbour_cache_mb = train, val, test, neighbour_cache_mb

    def task(self, loss: Any, datasets: Mapping[str, Any]) -> Task:
        if not isinstance(loss, Loss):
            raise InputError(f"{type(loss).__name__} is not a loss for atoms. Choose one such as loss=ener.")
        if others := [name for name, data in datasets.items() if not isinstance(data, FrameData)]:
            raise InputError(
                f"data.sources.{others[0]} holds no atoms, so it cannot be mixed with those that do."
            )
        train = {name: data.train for name, data in datasets.items()}
        val = {name: data.val for name, data in datasets.items() if data.val is not None}
        test = [data.test for data in datasets.values() if data.test is not None]
        return AtomisticTask(
            loss, train, val, max(data.neighbour_cache_mb for data in datasets.values()), test
        )


class Atoms(FrameData):
    """Frames from DeePMD folders, HDF5 or extended XYZ."""

    def __init__(self, **options: Any) -> None:
        self.options = AtomsOptions.parse(options)
        self._stored_as = _with_standard_keys(self.options.stored_as)
        super().__init__(
            FrameSource(self._systems(self.options.train), self.options.auto_prob, self.options.sys_probs),
            FrameSource(self._systems(self.options.val)) if self.options.val else None,
            FrameSource(self._systems(self.options.test)) if self.options.test else None,
            self.options.neighbour_cache_mb,
        )
        self._check_stored_as()

    def _systems(self, paths: str | list[str]) -> list[System]:
        paths = [paths] if isinstance(paths, str) else paths
        return [system for path in paths for system in find_systems(path, self._stored_as)]

    def _check_stored_as(self) -> None:
        """One file of any split suffices, as each frame may have its own set of labels."""
        sets = [frames for source in (self.train, self.val, self.test) if source for frames in source.sets]
        for key, (name, stored) in zip(self.options.stored_as, self._stored_as.items(), strict=True):
            holders = [frames for frames in sets if name in frames.stored_names.values()]
            if not holders:
                held = sorted({each for frames in sets for each in frames.stored_names})
                raise OptionError(f"data.stored_as.{key}", stored, f"no file has it. {suggest(stored, held)}")
            if name in ONLY_IN_XYZ and not all(isinstance(frames, XyzSet) for frames in holders):
                raise OptionError(f"data.stored_as.{key}", stored, f"'{name}' is read from XYZ files only.")


def _with_standard_keys(stored_as: Mapping[str, str]) -> dict[str, str]:
    result: dict[str, str] = {}
    for key, stored in stored_as.items():
        name = standard_name(usual_spelling(key), {}) or key
        for other, taken in result.items():
            if other == name or taken == stored:
                raise OptionError(
                    f"data.stored_as.{key}", stored, f"'{other}' is already read from '{taken}'."
                )
        result[name] = stored
    return result


class Emt(FrameData):
    """Generated alloys, labelled with ASE's EMT."""

    def __init__(self, **options: Any) -> None:
        self.options = EmtOptions.parse(options)
        super().__init__(
            self._source("train", self.options.num_train),
            self._source("val", self.options.num_val) if self.options.num_val else None,
            self._source("test", self.options.num_test) if self.options.num_test else None,
            self.options.neighbour_cache_mb,
        )

    def _source(self, split: str, num_frames: int) -> FrameSource:
        settings = [getattr(self.options, name) for name in ("elements", "cells", "rattle", "strain", "seed")]
        identity = ["emt", import_extra("ase", "atomistic").__version__, split, num_frames, settings]
        return FrameSource([System([EmtSet(self.options, split, num_frames)], identity)])

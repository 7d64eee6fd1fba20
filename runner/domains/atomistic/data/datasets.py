"""What the `data` config builds."""

from collections.abc import Mapping
from typing import Any

from runner.base.errors import InputError, import_extra
from runner.contracts import Data, Task
from runner.domains.atomistic.data.emt import EmtSet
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
        train = {name: data.train for name, data in datasets.items()}
        val = {name: data.val for name, data in datasets.items() if data.val is not None}
        test = [data.test for data in datasets.values() if data.test is not None]
        return AtomisticTask(loss, train, val, self.neighbour_cache_mb, test)


class Atoms(FrameData):
    """Frames from DeePMD folders, HDF5 or extended XYZ."""

    def __init__(self, **options: Any) -> None:
        self.options = AtomsOptions.parse(options)
        super().__init__(
            FrameSource(self._systems(self.options.train), self.options.auto_prob, self.options.sys_probs),
            FrameSource(self._systems(self.options.val)) if self.options.val else None,
            FrameSource(self._systems(self.options.test)) if self.options.test else None,
            self.options.neighbour_cache_mb,
        )

    def _systems(self, paths: str | list[str]) -> list[System]:
        paths = [paths] if isinstance(paths, str) else paths
        return [system for path in paths for system in find_systems(path, self.options.stored_as)]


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

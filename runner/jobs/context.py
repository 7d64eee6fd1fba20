"""Defines the context that every job gets on each rank."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from runner.base.signals import SignalWatch
from runner.config.settings import Settings
from runner.engine.stopping import Stopper
from runner.parallel.world import World
from runner.store.index_file import IndexFile
from runner.store.run_directory import RunDirectory


@dataclass(frozen=True)
class Context:
    """A job's settings, its place among the ranks, and the signals that it has received."""

    settings: Settings
    world: World
    signals: SignalWatch
    started_at: float
    """When the job was launched, in seconds since 1970."""

    @cached_property
    def index(self) -> IndexFile:
        """The cache of the data files' indexes: the run's own, or the one beside a shared `stats.file`."""
        shared = self.settings.stats.file
        return IndexFile(Path(f"{shared}.index.json") if shared else self.directory.index_file)

    @cached_property
    def directory(self) -> RunDirectory:
        assert self.settings.run_dir is not None
        return RunDirectory(self.settings.run_dir)

    @property
    def dtype(self) -> torch.dtype:
        """The type of the weights. Half precision is autocast, and leaves them in float32."""
        return torch.float64 if self.settings.training.precision == "fp64" else torch.float32

    def stopper(self) -> Stopper:
        """Returns a new object that tells all ranks alike when to save or stop."""
        training, save_minutes = self.settings.training, self.settings.checkpoint.every_minutes
        return Stopper(training, self.signals, self.world.host, self.started_at, save_minutes)

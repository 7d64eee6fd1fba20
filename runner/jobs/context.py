"""What a job is given besides its settings."""

from dataclasses import dataclass

import torch

from runner.base.settings import Settings
from runner.base.signals import SignalWatch
from runner.engine.stopping import Stopper
from runner.parallel.world import World
from runner.store.run_directory import RunDirectory


@dataclass(frozen=True)
class Context:
    settings: Settings
    world: World
    signals: SignalWatch
    started_at: float
    """Seconds since 1970."""

    @property
    def directory(self) -> RunDirectory:
        assert self.settings.run_dir is not None
        return RunDirectory(self.settings.run_dir)

    @property
    def dtype(self) -> torch.dtype:
        return torch.float64 if self.settings.training.precision == "fp64" else torch.float32

    def stopper(self) -> Stopper:
        return Stopper(self.settings.training, self.signals, self.world.host, self.started_at)

"""Runs a resolved config, without Hydra: in this process, in workers that it starts, or under `torchrun`."""

import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from runner.base.errors import InputError, RunError
from runner.base.options import OptionError
from runner.base.settings import Settings
from runner.base.signals import SignalWatch, stopped_by
from runner.config import check_config, refuse_changes
from runner.parallel.launch import launch, under_launcher
from runner.store.provenance import record_failure
from runner.store.run_directory import RunDirectory

if TYPE_CHECKING:
    from runner.parallel.cluster import Cluster


def unique_name() -> str:
    return f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(3)}"


@dataclass
class Launcher:
    """Starts jobs. Under `torchrun`, rank 0 does, and the other ranks `follow`."""

    signals: SignalWatch
    cluster: "Cluster | None" = None
    started_at: float | None = field(default=None, kw_only=True)
    """When the first job counts as started, if that was before this call."""
    owns_process: bool = True
    """False inside a user's program, whose memory allocator must stay as it is."""

    def train(self, settings: Settings) -> dict[str, Any]:
        assert settings.run_dir is not None
        directory = RunDirectory(settings.run_dir)
        if directory.config_file.exists():
            refuse_changes(directory.read_config(), settings)
        try:
            return self.start("train", settings)
        except RunError as error:
            if error.exit_status == 1:
                _record_if_abandoned(directory, str(error))
            raise

    def start(self, name: str, settings: Settings, **arguments: Any) -> Any:
        if self.signals.received and not self.cluster:
            raise stopped_by(self.signals.received, "Nothing was started.")
        started_at, self.started_at = self.started_at or time.time(), None
        job = {"name": name, "config": settings.as_dict(), "arguments": arguments, "started_at": started_at}
        job |= {"owns_process": self.owns_process}
        count = self._count_processes(settings)
        if self.cluster:
            self.cluster.channel.broadcast(job)
        elif count > 1:
            return launch("runner.jobs.worker", job, count, self.signals)
        return self._run_here(job, settings)

    def follow(self) -> int:
        """Runs each job that rank 0 announces, and returns the exit status that it announces last."""
        assert self.cluster is not None
        while isinstance(job := self.cluster.channel.broadcast(None), dict):
            try:
                self._run_here(job)
            except RunError as error:
                if not error.on_all_ranks:
                    raise
        return int(job or 0)

    def _run_here(self, job: Mapping[str, Any], settings: Settings | None = None) -> Any:
        from runner.jobs.dispatch import run_on_rank

        try:
            return run_on_rank(job, self.cluster, self.signals, settings)
        except Exception as error:
            if self.cluster and not getattr(error, "on_all_ranks", False):
                raise RanksOutOfStep from error
            raise

    def _count_processes(self, settings: Settings) -> int:
        training = settings.training
        if self.cluster:
            count = self.cluster.size
            if training.processes not in ("auto", count):
                problem = f"the launcher started {count}. Use training.processes=auto under torchrun."
                raise OptionError("training.processes", training.processes, problem)
        elif training.processes == "auto":
            from runner.parallel.devices import count_devices

            count = settings.usable_processes(count_devices(training.device))
        else:
            count = training.processes
        try:
            training.check_processes(count)
        except OptionError as error:
            raise error.within("training") from None
        return count


class RanksOutOfStep(BaseException):
    """Under `torchrun`, a failure of some ranks only. No further job can run, so no sweep may catch it."""


def _record_if_abandoned(directory: RunDirectory, message: str) -> None:
    """Rank 0 may have been killed, or have seen no more than a lost connection."""
    if directory.config_file.exists():
        with suppress(InputError), directory.locked():
            if directory.read_summary().get("error") != message:
                record_failure(directory, message)


def run(config: Mapping[str, Any]) -> dict[str, Any]:
    """Trains, or continues, the run that a resolved config describes, and returns its summary.

    `config` is plain data with the keys of a run's `config.yaml`; those left out take their defaults.
    A mistake in it, or in the data, raises `runner.InputError`; any other foreseen failure `runner.RunError`.
    """
    if under_launcher():
        raise InputError(
            "runner.run starts its own processes: use training.processes, or torchrun -m runner."
        )
    settings = check_config({**config, "run_dir": config.get("run_dir") or f"outputs/{unique_name()}"})
    with SignalWatch() as signals:
        return Launcher(signals, owns_process=False).train(settings)

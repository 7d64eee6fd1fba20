"""Runs a checked config: in this process, in worker processes that it starts, or under `torchrun`."""

import os
import secrets
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from runner.base.errors import InputError, RunError
from runner.base.fingerprint import fingerprint
from runner.base.signals import SignalWatch, stopped_by
from runner.config.binding import model_keys, with_changes_allowed
from runner.config.check import check_config, refuse_changes
from runner.config.options import OptionError
from runner.config.settings import Settings
from runner.experiment import device_errors, requeue
from runner.experiment.run_code import Choice, CodeChoice, code_for_first_command
from runner.launch.processes import TORCH_DEFAULTS, launch, under_launcher
from runner.store.code_import import code_in_use
from runner.store.provenance import record_failure
from runner.store.run_directory import RunDirectory
from runner.store.stored_run import StoredRun
from runner.store.upgrade import upgraded_if_saved

if TYPE_CHECKING:
    from runner.parallel.cluster import Cluster


def unique_name() -> str:
    """Returns a name for a new run directory: the date, the time and a random suffix."""
    return f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(3)}"


def folder_name() -> str:
    """Returns the name of a command's new folder. A requeued SLURM job gets the name that it had."""
    if not (job := os.environ.get("SLURM_JOB_ID")):
        return unique_name()
    name = f"slurm_{job}_{fingerprint(sys.argv[1:])[:6]}"
    # Within one allocation, a command may well be typed twice.
    is_repeat = "SLURM_RESTART_COUNT" not in os.environ and StoredRun(f"outputs/{name}").is_finished
    return unique_name() if is_repeat else name


def reopen(run: StoredRun) -> dict[str, Any]:
    """Returns a run's config for another job on it, with `run_dir` set to where the run lies now.

    It also lets the user's modules be found in the folder in which the run was started.
    """
    config = run.config
    if started_in := run.provenance.get("working_directory"):
        sys.path.append(started_in)
    return config | {"run_dir": str(run.path)}


@dataclass
class Launcher:
    """Starts jobs on as many ranks as their configs ask for.

    Under `torchrun` or `srun` the ranks exist already. Rank 0 then starts the jobs, and the others `follow`.
    """

    signals: SignalWatch
    cluster: "Cluster | None" = None
    """The ranks of `torchrun` or `srun`, once this process has joined them."""
    started_at: float | None = field(default=None, kw_only=True)
    """When the first job counts as started, in seconds since 1970, if that was before it is launched."""
    owns_process: bool = True
    """False inside a user's program, whose memory allocator must stay as it is."""
    command: list[str] = field(default_factory=lambda: list(sys.orig_argv), kw_only=True)
    """The command line that the user typed, which a run records."""
    defers_requeue: bool = field(default=False, kw_only=True)
    """True for the jobs of a sweep that requeues its SLURM job itself, once all of them have saved."""
    isolates_jobs: bool = field(default=False, kw_only=True)
    """Whether a job on one rank gets a process of its own too, so that this one holds no device memory."""

    def train(self, settings: Settings) -> dict[str, Any]:
        """Trains or continues the run in `settings.run_dir`, and returns its summary.

        It runs the code that is in use. If none is, it chooses the code as for a run's first command.
        """
        assert settings.run_dir is not None
        if not code_in_use():
            with code_for_first_command(settings.run_dir, settings.as_dict()).in_use():
                return self.train(settings)
        directory = RunDirectory(settings.run_dir)
        if directory.config_file.exists():
            refuse_changes(directory.config, settings)
        first_step = directory.summary.get("step", 0)
        has_started = not self.signals.received
        device_errors.forget(directory)
        try:
            summary = self.start("train", settings, command=self.command)
        except RunError as error:
            if error.exit_status == 1:
                _record_if_abandoned(directory, str(error))
            requeue.after_run(settings, first_step, error.exit_status - 128, self.defers_requeue, has_started)
            raise
        requeue.after_run(settings, first_step, 0, self.defers_requeue)
        return summary

    def join(self, minutes: float) -> "Cluster":
        """Connects to the other ranks of `torchrun` or `srun`, and waits at most `minutes` for them."""
        os.environ.update(TORCH_DEFAULTS | dict(os.environ))
        from runner.parallel.rendezvous import join_cluster

        self.cluster = join_cluster(minutes)
        return self.cluster

    def start(self, name: str, settings: Settings, **arguments: Any) -> Any:
        """Runs the job `name` of `jobs/dispatch.py` on all ranks, and returns its result.

        The `arguments` and the result travel between processes, so they must be JSON data.
        """
        if self.signals.received and not self.cluster:
            raise stopped_by(self.signals.received, "Nothing was started.")
        job = {
            "name": name,
            "config": settings.as_dict(),
            "arguments": arguments,
            "started_at": self.started_at or time.time(),
            "owns_process": self.owns_process,
        }
        self.started_at = None
        count = self.count_processes(settings)
        if (code := code_in_use()) and (self.cluster or count > 1 or self.isolates_jobs):
            job["code"] = code.to_json()
        if self.cluster:
            self.cluster.channel.broadcast(job)
        elif count > 1 or self.isolates_jobs:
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
            device_errors.note_failure(job, error, self.cluster)
            if self.cluster and not (isinstance(error, RunError) and error.on_all_ranks):
                raise RanksOutOfStep from error
            raise

    def count_processes(self, settings: Settings) -> int:
        """Returns the number of ranks that a job with these settings runs on, and refuses an unfit one."""
        training = settings.training
        if self.cluster:
            count = self.cluster.size
            if training.processes not in ("auto", count):
                problem = (
                    f"the launcher started {count} processes. Under torchrun or srun, give "
                    "training.processes=auto."
                )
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
    """Says that only some ranks of `torchrun` have failed, so that their collectives no longer match.

    No further job can run. It is no `Exception`, so that a sweep does not catch it and go on.
    """


def _record_if_abandoned(directory: RunDirectory, message: str) -> None:
    """Records a failure that rank 0 could not: it may have been killed, or seen only a lost connection."""
    if directory.config_file.exists() or directory.summary_file.exists():
        with suppress(InputError), directory.locked():
            if directory.summary.get("error") != message:
                record_failure(directory, message)


def from_caller(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the config that a Python program has given, in today's format and with a `run_dir`."""
    if requeue.is_wanted(config) and not config.get("run_dir"):
        raise OptionError("training.requeue", True, "give a run_dir, or each restart would begin a new run.")
    init = config.get("init")
    is_composed = isinstance(init, Mapping) and init.get("may_change") is not None and "format" not in config
    config = upgraded_if_saved(config)
    # `compose` lists the keys that were typed. Otherwise the caller has written them all.
    if not is_composed:
        config = with_changes_allowed(config, model_keys(config))
    return {**config, "run_dir": config.get("run_dir") or f"outputs/{unique_name()}"}


def code_choice(code: object) -> Choice | None:
    """Checks the keyword `code` of a Python entry."""
    return None if code is None else CodeChoice.parse({"code": code}).code


def run(config: Mapping[str, Any], *, code: Choice | None = None) -> dict[str, Any]:
    """Trains a run to its end, as `python -m runner` does. If `run_dir` holds the run already, it continues.

    The function starts as many processes as `training.processes` asks for. Under `torchrun`, use
    `runner.start` instead.

    Args:
        config: The result of `runner.compose`, or a dict with the keys of a run's `config.yaml`. Keys that
            you leave out take their defaults. Without a `run_dir`, the run gets a new folder in `outputs/`.
        code: Which version of your own modules continues the run, if you have edited them since it began:
            `"saved"` for the run's copy, or `"current"` for the files as they are now.

    Returns:
        The content of the run's `summary.json`, with its `status`, its `step` and the metrics under `val`.

    Raises:
        InputError: If the config or the data has a mistake.
        RunError: If the run fails for another known reason, such as a non-finite loss, or a signal stops it.

    Example:
        ```python
        import runner

        summary = runner.run(runner.compose("training.steps=20", "best.keep=1", "run_dir=runs/a"))
        print(summary["val"]["rel_l2"])
        ```
    """
    if under_launcher():
        raise InputError(
            "runner.run starts its own processes: use training.processes. Under torchrun, use runner.start."
        )
    config = from_caller(config)
    with code_for_first_command(config["run_dir"], config, code_choice(code)).in_use():
        settings = check_config(config)
        with SignalWatch() as signals:
            return Launcher(signals, owns_process=False).train(settings)

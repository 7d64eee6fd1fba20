"""Runs the jobs of a sweep. Each job is a run directory, and `sweep.json` says how to finish them all."""

import gc
import os
import secrets
import signal
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from runner.base.errors import InputError, RunError, explain, report
from runner.base.fingerprint import fingerprint
from runner.base.signals import SignalWatch, stopped_by
from runner.config.check import check_config, experiment_values
from runner.config.options import OptionError
from runner.config.overrides import keys_of
from runner.config.settings import Settings
from runner.experiment.launcher import Launcher, RanksOutOfStep, Requeued
from runner.experiment.run_code import SWEEP_FILE, Choice, code_for_job
from runner.launch import slurm
from runner.store.files import read_json, write_json
from runner.store.provenance import record_failure
from runner.store.run_directory import RunDirectory
from runner.store.stored_run import StoredRun, runs_in
from runner.store.user_modules import modules_named

Adjust = Callable[[dict[str, Any]], dict[str, Any]]
"""Turns a job's saved config into the config that `resume` continues it with."""


class JobFailed(RunError):
    """A job's failure that is already reported and recorded. Hydra raises it again once all jobs have run."""


def read_sweep(folder: Path) -> dict[str, Any] | None:
    """Returns the content of a sweep's `sweep.json`, or None if `folder` holds no sweep."""
    path = folder / SWEEP_FILE
    return read_json(path, "sweep") if path.exists() else None


def open_sweep(folder: Path, arguments: Sequence[str], is_planned: bool) -> dict[str, Any]:
    """Returns the content of a sweep's `sweep.json`, which it writes first if the sweep is new.

    `arguments` are the sweep's command line. `is_planned` says that every job's config is saved beforehand,
    and that the jobs run on this machine, so that `finish` can do without Hydra.
    """
    if sweep := read_sweep(folder):
        return sweep
    sweep = {
        "arguments": list(arguments),
        "working_directory": str(Path.cwd()),
        "is_planned": is_planned,
        "seed": secrets.randbelow(2**31),
    }
    write_json(folder / SWEEP_FILE, sweep)
    return sweep


def stop_if_moved(folder: Path) -> None:
    """Ends the command if the sweep has left `folder`, where its next job would begin a second sweep."""
    if not (folder / SWEEP_FILE).exists():
        problem = f"{folder} was renamed or removed, so the sweep has stopped."
        raise SystemExit(report(InputError(f"{problem} If you have the folder elsewhere, resume it there.")))


def with_run_dir(config: dict[str, Any], job: StoredRun) -> dict[str, Any]:
    """Returns a job's composed config with the job's own folder as `run_dir`."""
    if config.get("run_dir") is not None:
        raise OptionError(
            "run_dir", config["run_dir"], "a sweep has many. Give its folder as hydra.sweep.dir."
        )
    return config | {"run_dir": str(job.path)}


def plan_job(directory: RunDirectory, config: dict[str, Any]) -> None:
    """Saves a job's checked config before the sweep starts, so that `resume` finds the job.

    A saved config stays, unless its job failed before its first start: that one takes the corrected command.
    """
    never_ran = directory.summary.get("status") == "failed" and not directory.provenance_file.exists()
    amends_a_run = any(config["resume"].values())
    if (never_ran or not directory.config_file.exists()) and not amends_a_run:
        directory.write_config(config)


def run_job(
    folder: Path | str,
    compose: Callable[[], dict[str, Any]],
    launcher: Launcher | None,
    adjust: Adjust | None,
    given: Sequence[str] = (),
    is_trial: bool = False,
    choice: Choice | None = None,
    command: Sequence[str] = (),
) -> float | None:
    """Trains one job of a sweep in `folder`, and returns its objective.

    `compose` returns the job's config, and `given` are its overrides. `launcher` is None in a process that a
    cluster launcher has started. `adjust` is given by `resume`, which prefers a job's saved config. A trial
    is a job whose values a search has chosen. `choice` is the key `code` of the user's `command`.

    A failure raises `JobFailed`, which leaves the other jobs to run. A signal ends the whole sweep.
    """
    directory = RunDirectory(folder)
    try:
        with code_for_job(directory, choice).in_use() as code:
            is_saved = directory.config_file.exists()
            if is_trial and is_saved:
                _check_repeated_trial(directory, with_run_dir(compose(), directory), given)
            config = directory.config if adjust and is_saved else with_run_dir(compose(), directory)
            if adjust:
                config = adjust(config) | {"run_dir": str(directory.path)}
                if directory.is_finished and not config.get("resume", {}).get("extend_to"):
                    return directory.summary.get("objective")
            code.include(modules_named(config))
            settings = check_config(config)
            summary = launcher.train(settings) if launcher else _train_remotely(settings, command)
            return summary.get("objective")
    except JobFailed:
        raise
    except Exception as error:
        message, status = explain(error)
        report(error)
        if status > 128:
            raise SystemExit(status) from None
        if not directory.summary_file.exists():
            record_failure(directory, message)
    # Hydra keeps what is raised. If that were chained to the error, the job's memory would stay in use.
    gc.collect()
    raise JobFailed(f"The sweep has failed jobs, the first in {directory.path}: see its run.log.")


def _check_repeated_trial(trial: StoredRun, config: dict[str, Any], given: Sequence[str]) -> None:
    """Ends the sweep if a search now asks for other values than this trial was run with.

    A search that is begun again draws the same trials only if each gives the answer that it gave before. So a
    trial that failed in training is not run again, and fails again.
    """
    then = experiment_values(check_config(trial.config).as_dict())
    now = experiment_values(check_config(config).as_dict())
    named = keys_of(given)
    for key in sorted(then.keys() & now.keys()):
        if then[key] != now[key] and (key in named or key.removesuffix("._target_") in named):
            problem = f"{trial.path} was run with {key}={then[key]}, but the sweeper now asks for {now[key]}."
            cure = "Start the search in a new folder; `resume` of a job's own folder finishes that job."
            raise SystemExit(report(InputError(f"{problem} {cure}")))
    if trial.summary.get("status") == "failed" and trial.provenance_file.exists():
        raise JobFailed(f"{trial.path} has failed before: see its run.log.")


def _train_remotely(settings: Settings, command: Sequence[str]) -> dict[str, Any]:
    """Trains in a process that submitit has started, where no launcher exists yet."""
    signals = SignalWatch()
    try:
        with signals:
            return _train_with_other_tasks(Launcher(signals, command=list(command)), settings)
    except RunError as error:
        if error.exit_status == 128 + signal.SIGUSR2 and not isinstance(error, Requeued):
            # submitit warns of the time limit with this signal. Now that all is saved, its handler requeues.
            signal.raise_signal(signal.SIGUSR2)
        raise


def _train_with_other_tasks(launcher: Launcher, settings: Settings) -> dict[str, Any]:
    """Makes the tasks of a SLURM job the ranks of one run. submitit returns what the first task returns."""
    if not (variables := slurm.rank_variables()):
        return launcher.train(settings)
    os.environ.update(variables)
    cluster = launcher.join(settings.training.timeout_minutes)
    status = 0
    try:
        if cluster.rank == 0:
            return launcher.train(settings)
        if (status := launcher.follow()) > 128:
            time.sleep(10)  # SLURM may end all tasks with the first, which has yet to requeue the job.
            raise SystemExit(status)
        return {}
    except RunError as error:
        status = error.exit_status
        raise
    except RanksOutOfStep as failure:
        os._exit(report(failure.__cause__ or failure))
    finally:
        if cluster.rank == 0:
            cluster.channel.broadcast(status)
        cluster.leave()


def finish(folder: Path, launcher: Launcher, adjust: Adjust, choice: Choice) -> None:
    """Continues each planned job that is not finished. Several commands that do so at once share the jobs."""
    failures = []
    queue = [(job, 0) for job in runs_in(folder)]
    for job, seconds_to_wait in queue:
        stop_if_moved(folder)
        lock_file = folder / f".turn_{fingerprint(str(job.path.relative_to(folder)))}"
        try:
            with FileLock(lock_file, seconds_to_wait):
                run_job(job.path, lambda: job.config, launcher, adjust, choice=choice)  # noqa: B023
        except Timeout:
            if launcher.signals.received:
                raise stopped_by(launcher.signals.received, "Another command is running the rest.") from None
            # Another command has this job. Come back to it, in case that command is stopped.
            queue.append((job, 1))
        except JobFailed as failure:
            failures.append(failure)
    if failures:
        raise failures[0]

"""Runs one job of a sweep, and keeps `sweep.json`, which says how to finish them all."""

import gc
import os
import secrets
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

from runner.base import slurm_job
from runner.base.errors import InputError, RunError, explain, report
from runner.base.signals import SignalWatch
from runner.config.check import check_config, experiment_values, resume_command
from runner.config.options import OptionError
from runner.config.overrides import keys_of
from runner.config.settings import Settings
from runner.experiment import device_errors
from runner.experiment.halving import train_to_rung
from runner.experiment.launcher import Launcher, RanksOutOfStep
from runner.experiment.requeue import Requeued
from runner.experiment.run_code import Choice, code_for_job
from runner.launch import slurm
from runner.store.files import read_json, write_json
from runner.store.labels import LABEL_KEYS
from runner.store.provenance import record_failure
from runner.store.run_directory import RunDirectory
from runner.store.stored_run import SWEEP_FILE, StoredRun, runs_in
from runner.store.user_modules import modules_named

Adjust = Callable[[dict[str, Any]], dict[str, Any]]
"""Turns a job's saved config into the config that `resume` continues it with."""


class JobFailed(RunError):
    """A job's failure that is already reported and recorded. It is raised again once all jobs have run."""

    reason = ""
    """The message that was reported."""

    @classmethod
    def of(cls, job: StoredRun, reason: str) -> Self:
        failure = cls(f"The sweep has failed jobs, the first in {job.path}: see its run.log.")
        failure.reason = reason
        return failure


class JobStopped(SystemExit):
    """Ends a sweep whose job a signal has stopped. It is no `Exception`, after which Hydra would go on."""


def read_sweep(folder: Path) -> dict[str, Any] | None:
    """Returns the content of a sweep's `sweep.json`, or None if `folder` holds no sweep."""
    path = folder / SWEEP_FILE
    return read_json(path, "sweep") if path.exists() else None


def open_sweep(folder: Path, arguments: Sequence[str], **entries: Any) -> dict[str, Any]:
    """Records a command in a sweep's `sweep.json`, which it creates if need be, and returns the content.

    `arguments` are the command line. With the entry `is_planned`, the jobs' configs are saved and the jobs
    run on this machine, so that `resume` can do without Hydra.
    """
    command = {"arguments": list(arguments), "working_directory": str(Path.cwd())}
    if not read_sweep(folder):
        entries = {"is_planned": False, "seed": secrets.randbelow(2**31)} | entries
    return update_sweep(folder, **command, **entries)


def update_sweep(folder: Path, **entries: Any) -> dict[str, Any]:
    """Changes these entries of a sweep's `sweep.json`, and returns its content."""
    sweep = (read_sweep(folder) or {}) | entries
    write_json(folder / SWEEP_FILE, sweep)
    return sweep


def saved_configs(folder: Path) -> list[dict[str, Any]]:
    """Returns the saved configs of a sweep's jobs."""
    configs = []
    for job in runs_in(folder):
        with suppress(InputError):  # That job fails by itself, and the others go on.
            configs.append(job.config)
    return configs


def stop_if_moved(folder: Path) -> None:
    """Ends the command if the sweep has left `folder`, where its next job would begin a second sweep."""
    if not (folder / SWEEP_FILE).exists():
        problem = f"{folder} was renamed or removed, so the sweep has stopped."
        raise SystemExit(report(InputError(f"{problem} If you have the folder elsewhere, resume it there.")))


def with_run_dir(config: dict[str, Any], job: StoredRun) -> dict[str, Any]:
    """Returns a job's composed config with its own folder as `run_dir`, and without the sweep's keys."""
    if config.get("run_dir") not in (None, str(job.path)):
        raise OptionError(
            "run_dir",
            config["run_dir"],
            (
                "each job of a sweep has its own run directory. Name the folder for all of them with "
                "hydra.sweep.dir."
            ),
        )
    return config | {"run_dir": str(job.path), "sweep": {}}


def never_ran(job: StoredRun) -> bool:
    """Tells whether a job has failed before its first start, so that a corrected command may replace it."""
    return job.summary.get("status") == "failed" and not job.provenance_file.exists()


def plan_job(directory: RunDirectory, config: dict[str, Any] | InputError) -> None:
    """Saves a job's checked config, or what is wrong with it, unless it has one that may have run."""
    directory.path.mkdir(parents=True, exist_ok=True)
    if directory.config_file.exists() and not never_ran(directory):
        return
    if isinstance(config, InputError):
        directory.config_file.unlink(missing_ok=True)
        record_failure(directory, str(config))
    elif not any(config["resume"].values()):
        directory.write_config(config | {"run_dir": str(directory.path)})


def saved_config(job: StoredRun) -> dict[str, Any]:
    """Returns a planned job's config. If its command had a mistake, it raises an `InputError` with that."""
    if never_ran(job) and not job.config_file.exists():
        raise InputError(f"{job.summary.get('error')}\nGive the sweep's command again, corrected.")
    return job.config


def config_to_run(
    job: StoredRun, compose: Callable[[], dict[str, Any]], adjust: Adjust | None
) -> dict[str, Any] | None:
    """Returns the config that a job starts with, or None if `resume` has nothing to do for it."""
    if not adjust:
        return with_run_dir(compose(), job)
    config = adjust(saved := saved_config(job))
    has_new_labels = any(config.get(key) != saved.get(key) for key in LABEL_KEYS)
    is_done = job.is_finished and not (config.get("resume", {}).get("extend_to") or has_new_labels)
    return None if is_done else config | {"run_dir": str(job.path)}


def run_job(
    folder: Path | str,
    compose: Callable[[], dict[str, Any]],
    launcher: Launcher | None,
    adjust: Adjust | None,
    given: Sequence[str] = (),
    is_trial: bool = False,
    choice: Choice | None = None,
    command: Sequence[str] = (),
    divisor: int | None = None,
    is_isolated: bool = False,
) -> float | None:
    """Trains one job of a sweep in `folder`, and returns its objective.

    A failure raises `JobFailed`, which leaves the other jobs to run. A signal ends the whole sweep.

    Args:
        folder: The job's run directory.
        compose: Returns the job's config.
        launcher: None in a process that a cluster launcher has started.
        adjust: Given by `resume`, which continues with the job's saved config.
        given: The job's overrides.
        is_trial: Whether a search has chosen the job's values.
        choice: The value of the option `code`, if the user gave one.
        command: The command line that the user typed.
        divisor: Trains the job only to this rung of successive halving.
        is_isolated: Whether this process is replaced if the job makes its GPU unusable.
    """
    directory = RunDirectory(folder)
    try:
        with code_for_job(directory, choice).in_use() as code:
            if is_trial and directory.config_file.exists():
                _check_repeated_trial(directory, with_run_dir(compose(), directory), given)
            elif is_trial and adjust:  # A resumed search has come to a new trial.
                compose, adjust = partial(adjust, compose()), None
            if not (config := config_to_run(directory, compose, adjust)):
                return directory.summary.get("objective")
            _protect_the_process(directory, is_shared=bool(launcher) and not is_isolated)
            code.include(modules_named(config))
            settings = check_config(config)
            if not launcher:
                return _train_remotely(settings, command).get("objective")
            summary = train_to_rung(launcher, settings, divisor) if divisor else launcher.train(settings)
            return summary.get("objective")
    except JobFailed:
        raise
    except RanksOutOfStep:
        sweep = directory.sweep_folder or directory.path
        report(RunError(f"A rank has failed, which stops the sweep. Continue with: {resume_command(sweep)}"))
        raise
    except Exception as error:
        message, status = explain(error)
        report(error)
        if status > 128:
            raise JobStopped(status) from None
        if not directory.summary_file.exists():
            record_failure(directory, message)
    # Hydra keeps what is raised. If that were chained to the error, the job's memory would stay in use.
    gc.collect()
    raise JobFailed.of(directory, message)


def _protect_the_process(job: RunDirectory, is_shared: bool) -> None:
    """Ends the sweep if this process has lost its GPU, and leaves out a job that would lose it again."""
    if device_errors.culprit:
        raise SystemExit(report(device_errors.sweep_must_stop(job.sweep_folder or job.path)))
    if is_shared and device_errors.had_sticky_error(job):
        message = device_errors.why_not_repeated(job)
        report(RunError(message))
        if job.summary.get("status") != "failed":  # Its rank 0 was ended before it could record that.
            with suppress(InputError), job.locked():
                record_failure(job, message)
        raise JobFailed.of(job, message)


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
        number = error.exit_status - 128
        if not isinstance(error, Requeued) and (number == signal.SIGUSR2 or _is_in_grace_time(number)):
            # submitit warns of the time limit with this signal. Now that all is saved, its handler requeues.
            signal.raise_signal(signal.SIGUSR2)
        raise


def _is_in_grace_time(signal_number: int) -> bool:
    """Tells whether a stop by this signal is SLURM's notice of a pre-emption, which submitit ignores."""
    return (
        signal_number == signal.SIGTERM and bool(slurm_job.job_id()) and slurm.why_it_ends() == "pre-emption"
    )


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

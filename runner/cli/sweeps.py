"""Sweeps: each job is a run directory, and the sweep's own folder remembers how to finish them."""

import gc
import os
import signal
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from runner.base.errors import InputError, RunError, explain, report
from runner.base.fingerprint import fingerprint
from runner.base.signals import SignalWatch, stopped_by
from runner.cli.overrides import keys_of
from runner.config.check import check_config, experiment_values
from runner.config.options import OptionError
from runner.config.settings import Settings
from runner.experiment import Launcher, RanksOutOfStep, Requeued
from runner.launch import slurm
from runner.store.files import read_json
from runner.store.provenance import record_failure
from runner.store.run_directory import RunDirectory

SWEEP_FILE = "sweep.json"
Adjust = Callable[[dict[str, Any]], dict[str, Any]]


class JobFailed(RunError):
    """Already told, and recorded in the job's directory. Hydra raises it again once all jobs have run."""


def is_grid(hydra_config: Any) -> bool:
    """Other sweepers choose their jobs as they go."""
    return bool(hydra_config.sweeper._target_.endswith("BasicSweeper"))


def placed(config: dict[str, Any], directory: RunDirectory) -> dict[str, Any]:
    if config.get("run_dir") is not None:
        raise OptionError(
            "run_dir", config["run_dir"], "a sweep has many. Give its folder as hydra.sweep.dir."
        )
    return config | {"run_dir": str(directory.path)}


def run_job(
    folder: Path | str,
    compose: Callable[[], dict[str, Any]],
    launcher: Launcher | None,
    adjust: Adjust | None,
    given: Sequence[str] = (),
    is_trial: bool = False,
) -> float | None:
    """Returns the job's objective. A failure leaves the other jobs to run; a signal ends the sweep."""
    directory = RunDirectory(folder)
    try:
        if is_trial and directory.config_file.exists():
            _replay(directory, placed(compose(), directory), given)
        config = (
            directory.read_config()
            if adjust and directory.config_file.exists()
            else placed(compose(), directory)
        )
        config = (adjust(config) if adjust else config) | {"run_dir": str(directory.path)}
        if adjust and directory.is_finished and not config.get("resume", {}).get("extend_to"):
            return directory.read_summary().get("objective")
        settings = check_config(config)
        return (launcher.train(settings) if launcher else _train_remotely(settings)).get("objective")
    except JobFailed:
        raise
    except Exception as error:
        message, status = explain(error)
        report(error)
        if status > 128:
            raise SystemExit(status) from None
        if not directory.summary_file.exists():
            record_failure(directory, message)
    # Hydra keeps what is raised. Chained to the error, it would keep the job's memory from the next ones.
    gc.collect()
    raise JobFailed(f"The sweep has failed jobs, the first in {directory.path}: see its run.log.")


def _replay(directory: RunDirectory, config: dict[str, Any], given: Sequence[str]) -> None:
    """A search that is begun again draws the same trials, as long as each gives the answer that it gave."""
    then, now = (
        experiment_values(check_config(each).as_dict()) for each in (directory.read_config(), config)
    )
    named = keys_of(given)
    for key in sorted(then.keys() & now.keys()):
        if then[key] != now[key] and (key in named or key.removesuffix("._target_") in named):
            problem = (
                f"{directory.path} was run with {key}={then[key]}, but the sweeper now asks for {now[key]}."
            )
            cure = "Start the search in a new folder; `resume` of a job's own folder finishes that job."
            raise SystemExit(report(InputError(f"{problem} {cure}")))
    if directory.read_summary().get("status") == "failed" and directory.provenance_file.exists():
        raise JobFailed(f"{directory.path} has failed before: see its run.log.")


def _train_remotely(settings: Settings) -> dict[str, Any]:
    signals = SignalWatch()
    try:
        with signals:
            return _train_with_other_tasks(Launcher(signals), settings)
    except RunError as error:
        if error.exit_status == 128 + signal.SIGUSR2 and not isinstance(error, Requeued):
            # submitit warns of the time limit with this signal. Now that all is saved, its handler requeues.
            signal.raise_signal(signal.SIGUSR2)
        raise


def _train_with_other_tasks(launcher: Launcher, settings: Settings) -> dict[str, Any]:
    """submitit calls the job in each task, and returns what the first one gives."""
    if not (variables := slurm.rank_variables()):
        return launcher.train(settings)
    os.environ.update(variables)
    cluster, status = launcher.join(settings.training.timeout_minutes), 0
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


def job_directories(folder: Path) -> list[RunDirectory]:
    """In the order of their numbers."""
    paths = {file.parent for name in ("config.yaml", "summary.json") for file in folder.rglob(name)}
    return [RunDirectory(path) for path in sorted(paths, key=lambda path: (len(str(path)), path))]


def read_sweep(folder: Path) -> dict[str, Any] | None:
    return read_json(folder / SWEEP_FILE, "sweep") if (folder / SWEEP_FILE).exists() else None


def finish(folder: Path, launcher: Launcher, adjust: Adjust) -> int:
    """Continues each planned job that is not finished. Several such commands share the jobs."""
    failures, jobs = [], [(directory, 0) for directory in job_directories(folder)]
    for directory, seconds in jobs:
        try:
            with FileLock(folder / f".turn_{fingerprint(str(directory.path.relative_to(folder)))}", seconds):
                run_job(directory.path, directory.read_config, launcher, adjust)
        except Timeout:
            if launcher.signals.received:
                raise stopped_by(launcher.signals.received, "Another command is running the rest.") from None
            jobs.append((directory, 1))
        except JobFailed as failure:
            failures.append(failure)
    if failures:
        raise failures[0]
    return 0

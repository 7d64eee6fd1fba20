"""Sweeps: each job is a run directory, and the sweep's own folder remembers how to finish them."""

import gc
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, open_dict

from runner.base.errors import InputError, RunError, explain, report
from runner.base.options import OptionError
from runner.base.settings import Settings
from runner.base.signals import SignalWatch
from runner.cli import presets
from runner.cli.overrides import as_started
from runner.config import check_config
from runner.experiment import Launcher
from runner.store.files import read_json, write_json
from runner.store.provenance import record_failure
from runner.store.run_directory import RunDirectory

SWEEP_FILE = "sweep.json"
Adjust = Callable[[dict[str, Any]], dict[str, Any]]


class JobFailed(RunError):
    """Already told, and recorded in the job's directory. Hydra raises it again once all jobs have run."""


class SweepPlanner(Callback):
    """Saves each job's config before the first one starts, so that `resume` does not depend on `conf/`."""

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        folder = Path(config.hydra.sweep.dir).resolve()
        # Other sweepers choose their jobs as they go.
        is_grid = config.hydra.sweeper._target_.endswith("BasicSweeper")
        jobs = list(_planned_jobs(config, folder)) if is_grid else []
        if jobs and all(isinstance(job, InputError) for _, job in jobs):
            # Hydra turns an exception in a callback into a warning.
            raise SystemExit(report(jobs[0][1]))
        folder.mkdir(parents=True, exist_ok=True)
        for directory, job in jobs:
            directory.path.mkdir(parents=True, exist_ok=True)
            if isinstance(job, dict) and _is_vacant(directory) and not any(job["resume"].values()):
                directory.write_config(job)
        if not (folder / SWEEP_FILE).exists():
            command = {"arguments": sys.argv[1:], "working_directory": str(Path.cwd())}
            write_json(folder / SWEEP_FILE, {**command, "is_planned": is_grid and _is_local(config)})


def _is_vacant(directory: RunDirectory) -> bool:
    """A job that failed before its first start gives way to the corrected command."""
    never_ran = directory.read_summary().get("status") == "failed" and not directory.provenance_file.exists()
    return never_ran or not directory.config_file.exists()


def _is_local(config: DictConfig) -> bool:
    return bool(config.hydra.launcher._target_.endswith("BasicLauncher"))


def _planned_jobs(config: DictConfig, folder: Path) -> Iterator[tuple[RunDirectory, Any]]:
    """Each job's directory, with its checked config or what is wrong with it."""
    loader = GlobalHydra.instance().config_loader()
    axes = [f"{key}={values}" for key, values in (config.hydra.sweeper.params or {}).items()]
    with suppress(HydraException):  # Hydra reports these itself, in a moment.
        overrides = OverridesParser.create(loader).parse_overrides([*axes, *config.hydra.overrides.task])
        grid = [
            loader.load_sweep_config(config, job) for job in BasicSweeper.split_arguments(overrides, None)[0]
        ]
        for number, composed in enumerate(grid):
            with open_dict(composed):
                composed.hydra.job.id = composed.hydra.job.num = number
            directory = RunDirectory(folder / str(composed.hydra.sweep.subdir))
            try:
                yield directory, check_config(_placed(presets.resolved(composed), directory)).as_dict()
            except InputError as error:
                yield directory, error


def _placed(config: dict[str, Any], directory: RunDirectory) -> dict[str, Any]:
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
) -> float | None:
    """Returns the job's objective. A failure leaves the other jobs to run; a signal ends the sweep."""
    directory = RunDirectory(folder)
    try:
        config = (
            directory.read_config()
            if adjust and directory.config_file.exists()
            else as_started(_placed(compose(), directory), given)
        )
        config = (adjust(config) if adjust else config) | {"run_dir": str(directory.path)}
        if adjust and directory.is_finished and not config.get("resume", {}).get("extend_to"):
            return directory.read_summary().get("objective")
        settings = check_config(config)
        return (launcher.train(settings) if launcher else _train_remotely(settings)).get("objective")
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


def _train_remotely(settings: Settings) -> dict[str, Any]:
    signals = SignalWatch()
    try:
        with signals:
            return Launcher(signals).train(settings)
    except RunError as error:
        if error.exit_status == 128 + signal.SIGUSR2:
            # submitit warns of the time limit with this signal. Now that all is saved, its handler requeues.
            signal.raise_signal(signal.SIGUSR2)
        raise


def job_directories(folder: Path) -> list[RunDirectory]:
    """In the order of their numbers."""
    paths = {file.parent for name in ("config.yaml", "summary.json") for file in folder.rglob(name)}
    return [RunDirectory(path) for path in sorted(paths, key=lambda path: (len(str(path)), path))]


def read_sweep(folder: Path) -> dict[str, Any] | None:
    return read_json(folder / SWEEP_FILE) if (folder / SWEEP_FILE).exists() else None


def finish(folder: Path, launcher: Launcher, adjust: Adjust) -> int:
    """Continues each planned job that is not finished."""
    failures = []
    for directory in job_directories(folder):
        try:
            run_job(directory.path, directory.read_config, launcher, adjust)
        except JobFailed as failure:
            failures.append(failure)
    if failures:
        raise failures[0]
    return 0

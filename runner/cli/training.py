"""Trains for `python -m runner [key=value ...]`: Hydra composes each config, and the launcher runs it."""

import argparse
import os
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from runner.base.errors import InputError, RunError, report
from runner.cli import mistakes, overrides, presets, search
from runner.cli.arguments import adapted
from runner.cli.commands import COMMANDS
from runner.cli.given import with_given_options
from runner.cli.planner import NO_SWEEP, SweepCommand, is_grid, planning_with
from runner.config.options import convert
from runner.config.settings import Settings
from runner.config.sweep import Sweep
from runner.experiment import sweeps
from runner.experiment.launcher import Launcher, folder_name, reopen
from runner.experiment.run_code import Choice, CodeChoice, code_for_first_command
from runner.store.stored_run import StoredRun

Action = Callable[[Settings], None]
_MULTIRUN_FLAGS = ("-m", "--multirun")


class Job:
    """Serves as Hydra's task function. A cluster launcher pickles it, and calls it in another process."""

    def __init__(
        self,
        launcher: Launcher | None,
        adjust: sweeps.Adjust | None,
        choice: Choice | None,
        command: list[str],
        instead: Action | None = None,
    ):
        self._launcher, self._adjust, self._instead = launcher, adjust, instead
        self._choice, self._command = choice, command
        self.failure: Exception | None = None
        """The error that a single run ended with, which Hydra itself does not pass on."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Job, (None, self._adjust, self._choice, self._command)

    def __call__(self, composed: DictConfig) -> float | None:
        """Runs the job of a composed config, and returns its objective to the sweeper."""
        hydra_config = HydraConfig.get()
        if hydra_config.mode == RunMode.MULTIRUN:
            return self._run_in_sweep(composed, hydra_config)
        try:
            return self._run_alone(composed, hydra_config)
        except Exception as error:
            self.failure = error
            raise

    def _run_in_sweep(self, composed: DictConfig, hydra_config: Any) -> float | None:
        if self._instead:
            raise SystemExit(report(InputError(NO_SWEEP)))
        objective = sweeps.run_job(
            hydra_config.runtime.output_dir,
            lambda: _job_config(composed, hydra_config),
            self._launcher,
            self._adjust,
            given=hydra_config.overrides.task,
            is_trial=not is_grid(hydra_config),
            choice=self._choice,
            command=self._command,
        )
        return search.for_sweeper(objective, StoredRun(hydra_config.runtime.output_dir), hydra_config)

    def _run_alone(self, composed: DictConfig, hydra_config: Any) -> float | None:
        assert self._launcher is not None
        config = with_given_options(presets.resolved(composed), hydra_config)
        if config.get("run_dir") is None:
            if hydra_config.run.dir == ".":
                config["run_dir"] = f"outputs/{folder_name()}"
            else:  # The user has chosen a folder in Hydra's own way.
                config["run_dir"] = hydra_config.runtime.output_dir
        if self._instead:
            return self._instead(mistakes.check_composed(config, hydra_config.runtime.choices))
        with code_for_first_command(config["run_dir"], config, self._choice).in_use():
            settings = mistakes.check_composed(config, hydra_config.runtime.choices)
            return self._launcher.train(settings).get("objective")


def _job_config(composed: DictConfig, hydra_config: Any) -> dict[str, Any]:
    """Returns the config of a job that Hydra's own launcher runs, which knows no `sweep.*` keys."""
    config = with_given_options(presets.resolved(composed), hydra_config)
    convert("sweep", config.get("sweep", {}), Sweep).refuse_any(
        "this key needs the callback hydra.callbacks.plan_sweep, which your primary config lacks. Copy the "
        "callback from runner's conf/config.yaml, or leave the key out."
    )
    return config


def run_hydra(
    arguments: list[str],
    launcher: Launcher,
    adjust: sweeps.Adjust | None = None,
    instead: Action | None = None,
    own_keys: Collection[str] = (),
) -> int:
    """Hands a command line to Hydra, which runs one job or a sweep.

    `adjust` turns a sweep job's saved config into the one to resume with. `instead` replaces the training.
    `own_keys` are those of the command itself, which the message about a misspelt key also offers.
    """
    mistakes.refuse_flags(arguments)
    presets.register({name: command.summary for name, command in COMMANDS.items()})
    options, others = overrides.split_options(CodeChoice, arguments)
    choice, arguments = None if others == arguments else options.code, others
    job = Job(launcher, adjust, choice, launcher.command, instead)

    def task(composed: DictConfig) -> float | None:
        return job(composed)

    arguments = adapted(_with_config_path(arguments))
    # Hydra takes -m only before or after all overrides.
    arguments.sort(key=lambda argument: argument not in _MULTIRUN_FLAGS)
    sys.argv[1:] = arguments
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Without it, Hydra prints an error itself and exits.
    try:
        with planning_with(SweepCommand(launcher, adjust, choice, may_sweep=not instead)):
            hydra.main(str(presets.CONF), "config", version_base="1.3")(task)()
    except (Exception, SystemExit) as error:
        if job.failure:
            raise job.failure from job.failure.__cause__
        if isinstance(error, mistakes.HYDRA_ERRORS):
            raise InputError(mistakes.explain_hydra_error(error, arguments, own_keys)) from error
        if "No trials are completed" in str(error):
            raise RunError("Every trial of the search has failed: see their run.log.") from error
        raise
    return 0


def with_overrides(arguments: list[str], added: list[str]) -> list[str]:
    """Inserts the `added` overrides before a command line's own, since Hydra wants all in one stretch."""
    places = (index for index, each in enumerate(arguments) if "=" in each and not each.startswith("-"))
    place = next(places, len(arguments))
    return [*arguments[:place], *added, *arguments[place:]]


def _with_config_path(arguments: list[str]) -> list[str]:
    """Makes `--config-path` absolute, since Hydra would look for a relative one inside this package.

    If the path is a run directory, it also adds the `hydra` settings of `conf/config.yaml`, which a saved
    config lacks.
    """
    if not any(argument.startswith(("--config-path", "-cp")) for argument in arguments):
        return arguments
    flags = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    flags.add_argument("--config-path", "-cp", type=Path)
    known, others = flags.parse_known_args(arguments)
    run = StoredRun(known.config_path)
    if run.provenance_file.exists():
        reopen(run)
        usual = ["hydra.run.dir=.", "hydra.output_subdir=null", "hydra/job_logging=none"]
        usual.append("+hydra.callbacks.plan_sweep._target_=runner.cli.SweepPlanner")
        if set(_MULTIRUN_FLAGS) & set(others):
            usual.append("run_dir=null")
        given = {argument.partition("=")[0] for argument in others}
        others = with_overrides(others, [each for each in usual if each.partition("=")[0] not in given])
    return ["--config-path", str(run.path), *others]

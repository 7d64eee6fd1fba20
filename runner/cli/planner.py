"""Saves what `resume` needs of a sweep before its first job starts, so that it finds the same jobs."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf, read_write
from omegaconf.errors import OmegaConfBaseException

from runner.base.errors import InputError, report
from runner.base.variables import holding
from runner.cli import grid, presets, search
from runner.cli.grid_launcher import GridLauncher
from runner.experiment import scheduler, sweeps
from runner.experiment.launcher import Launcher
from runner.experiment.run_code import Choice, plan_sweep

NO_SWEEP = "This command takes one config, not a sweep. Leave out -m and multirun_sweeps."


@dataclass(frozen=True)
class SweepCommand:
    """Holds what the planner must know of the user's command, beyond its config."""

    launcher: Launcher
    adjust: sweeps.Adjust | None
    """Changes each job's saved config. It is None unless the command is `resume`."""
    choice: Choice | None
    """The value of the option `code`, if the user gave one."""
    may_sweep: bool
    """False for the commands that take a single config, such as `inspect`."""


_command: ContextVar[SweepCommand] = ContextVar("command")


def planning_with(command: SweepCommand) -> AbstractContextManager[None]:
    """Gives the `command` to the planner, which Hydra itself builds."""
    return holding(_command, command)


def is_grid(hydra_config: Any) -> bool:
    """Tells whether a sweep's jobs are known beforehand. Other sweepers choose theirs as they go."""
    return bool(hydra_config["sweeper"]["_target_"].endswith("BasicSweeper"))


class SweepPlanner(Callback):
    """The Hydra callback that `conf/config.yaml` installs."""

    _local_folder: Path | None = None
    """The folder of a search whose trials run in this process, one after the other."""

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        """Saves each job's config or, for a sweeper that chooses its jobs as it goes, that sweeper's seed."""
        folder, command = Path(config.hydra.sweep.dir).resolve(), _command.get()
        is_local = config.hydra.launcher._target_.endswith("BasicLauncher")
        try:
            if not command.may_sweep:
                raise InputError(NO_SWEEP)
            if not command.adjust:
                presets.refuse_secrets_in_sweep(config)
            with suppress(HydraException):  # Hydra reports these itself, in a moment.
                if is_grid(config.hydra):
                    _plan_grid(config, folder, command, is_local)
                else:
                    _plan_search(config, folder, command)
                    self._local_folder = folder if is_local else None
        except (InputError, OSError) as error:
            # Hydra turns an exception in a callback into a warning.
            raise SystemExit(report(error)) from None

    def on_job_end(self, config: DictConfig, *_: Any, **__: Any) -> None:
        """Stops a search whose folder is gone, before Hydra creates the next job's folder at the old path."""
        if self._local_folder:
            sweeps.stop_if_moved(self._local_folder)

    def on_multirun_end(self, config: DictConfig, **_: Any) -> None:
        """Gives the result of a search its true sign."""
        search.correct_results(config.hydra)

    def on_run_end(self, config: DictConfig, job_return: JobReturn | None = None, **_: Any) -> None:
        """Leaves Hydra after a failed run, before it prints a line of its own above our message."""
        if job_return and job_return.status == JobStatus.FAILED:
            raise SystemExit(1)


def _plan_grid(config: DictConfig, folder: Path, command: SweepCommand, is_local: bool) -> None:
    """Saves the jobs of a grid, and takes their launch over from Hydra."""
    options = grid.options_of(config)
    if not is_local:
        options.refuse_any(
            "this key runs the jobs on this machine, not with a cluster launcher. Leave out the key or the "
            "launcher."
        )
    scheduler.refuse_parallel_ranks(options, command.launcher)
    _refuse_folder_of_search(folder)
    entries = {"is_planned": is_local, "options": options.as_dict()}
    jobs = grid.plan_grid(config, folder, command.choice, bool(command.adjust), **entries)
    arguments: dict[str, Any] = {
        "launcher": command.launcher,
        "adjust": command.adjust,
        "choice": command.choice,
    }
    run_here = partial(scheduler.run_jobs, folder, options=options, **arguments)
    GridLauncher(folder, jobs, run_here if is_local else None).install(config)


def _refuse_folder_of_search(folder: Path) -> None:
    with suppress(OSError, yaml.YAMLError, LookupError, TypeError):
        if not is_grid(yaml.safe_load((folder / "multirun.yaml").read_bytes())["hydra"]):
            raise InputError(
                f"{folder} holds a hyperparameter search, and a grid cannot add jobs to it. Use another "
                "hydra.sweep.dir."
            )


def _plan_search(config: DictConfig, folder: Path, command: SweepCommand) -> None:
    """Saves a search's code and command, and gives its sampler the seed that the sweep keeps."""
    grid.options_of(config).refuse_any(
        "this key needs a grid, whose jobs are known beforehand. Leave it out, or replace the search by a "
        "list of values, such as key=1,2,3."
    )
    search.refuse_other_direction(OmegaConf.select(config, "best.mode"), config.hydra)
    plan_sweep(folder, list(_possible_trials(config)), command.choice)
    sweep = sweeps.read_sweep(folder) or sweeps.open_sweep(folder, sys.argv[1:])
    sampler = config.hydra.sweeper.get("sampler") or {}
    if isinstance(sampler, DictConfig) and "seed" in sampler and sampler.seed is None:
        with read_write(sampler):
            sampler.seed = sweep.get("seed")


def _possible_trials(config: DictConfig) -> Iterator[Any]:
    """Yields unresolved configs that together name every `_target_` that a search may choose."""
    loader = GlobalHydra.instance().config_loader()
    given = OverridesParser.create(loader).parse_overrides(grid.overrides_of(config))
    fixed = [str(each.input_line) for each in given if not each.is_sweep_override()]
    variants: list[list[str]] = [[]]
    for each in given:
        names_parts = loader.get_group_options(each.key_or_group) or "_target_" in str(each.input_line)
        if each.is_choice_sweep() and names_parts:
            variants += [[f"{each.get_key_element()}={value}"] for value in each.sweep_string_iterator()]
    for variant in variants:
        with suppress(HydraException, OmegaConfBaseException):
            composed = loader.load_sweep_config(config, [*fixed, *variant])
            yield OmegaConf.to_container(
                OmegaConf.masked_copy(composed, [str(k) for k in composed if k != "hydra"])
            )

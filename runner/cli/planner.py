"""Saves what `resume` needs of a sweep before its first job starts, so that it finds the same jobs."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from hydra.utils import get_class
from omegaconf import DictConfig, OmegaConf, open_dict, read_write
from omegaconf.errors import OmegaConfBaseException

from runner.base.errors import InputError, report
from runner.cli import presets, search
from runner.cli.given import with_given_options
from runner.config.check import check_config
from runner.experiment import sweeps
from runner.experiment.run_code import Choice, plan_sweep
from runner.store.run_directory import RunDirectory

_choice: ContextVar[Choice | None] = ContextVar("choice", default=None)


@contextmanager
def planning_with(choice: Choice | None) -> Iterator[None]:
    """Gives the command's key `code` to the planner, which Hydra itself builds."""
    token = _choice.set(choice)
    try:
        yield
    finally:
        _choice.reset(token)


def is_grid(hydra_config: Any) -> bool:
    """Tells whether a sweep's jobs are known beforehand. Other sweepers choose theirs as they go."""
    return bool(hydra_config.sweeper._target_.endswith("BasicSweeper"))


class SweepPlanner(Callback):
    """The Hydra callback that `conf/config.yaml` installs."""

    _local_folder: Path | None = None
    """The folder of a sweep whose jobs run in this process, one after the other."""

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        """Saves each job's config or, for a sweeper that chooses its jobs as it goes, that sweeper's seed."""
        folder = Path(config.hydra.sweep.dir).resolve()
        try:
            if not sweeps.read_sweep(folder):
                presets.refuse_secrets_in_sweep(config)
            with suppress(HydraException):  # Hydra reports these itself, in a moment.
                if is_grid(config.hydra):
                    _plan_grid(config, folder)
                else:
                    search.refuse_other_direction(OmegaConf.select(config, "best.mode"), config.hydra)
                    plan_sweep(folder, list(_possible_trials(config)), _choice.get())
        except (InputError, OSError) as error:
            # Hydra turns an exception in a callback into a warning.
            raise SystemExit(report(error)) from None
        is_local = config.hydra.launcher._target_.endswith("BasicLauncher")
        sweep = sweeps.open_sweep(folder, sys.argv[1:], is_planned=is_grid(config.hydra) and is_local)
        self._local_folder = folder if is_local else None
        sampler = config.hydra.sweeper.get("sampler") or {}
        if isinstance(sampler, DictConfig) and "seed" in sampler and sampler.seed is None:
            with read_write(sampler):
                sampler.seed = sweep.get("seed")

    def on_job_end(self, config: DictConfig, *_: Any, **__: Any) -> None:
        """Stops a sweep whose folder is gone, before Hydra creates the next job's folder at the old path."""
        if self._local_folder:
            sweeps.stop_if_moved(self._local_folder)

    def on_multirun_end(self, config: DictConfig, **_: Any) -> None:
        """Gives the result of a search its true sign."""
        search.correct_results(config.hydra)

    def on_run_end(self, config: DictConfig, job_return: JobReturn | None = None, **_: Any) -> None:
        """Leaves Hydra after a failed run, before it prints a line of its own above our message."""
        if job_return and job_return.status == JobStatus.FAILED:
            raise SystemExit(1)


def _plan_grid(config: DictConfig, folder: Path) -> None:
    """Checks and saves the config of each job. A mistake that all jobs have ends the command."""
    jobs = list(_checked_jobs(config, folder))
    if not jobs:
        return
    if all(isinstance(job, InputError) for _, job in jobs):
        raise jobs[0][1]
    plan_sweep(folder, [job for _, job in jobs], _choice.get())
    for directory, job in jobs:
        directory.path.mkdir(parents=True, exist_ok=True)
        if not isinstance(job, InputError):
            sweeps.plan_job(directory, job)
    # Hydra's scan for plugins loads their modules again, so the sweeper's class is looked up now.
    sweeper: Any = get_class(config.hydra.sweeper._target_)
    sweeper.validate_batch_is_legal = _skip_validation_once


def _overrides_of(config: DictConfig) -> list[str]:
    """Returns the sweeper's axes and the command's overrides. Resolved, they would hold secrets."""
    unresolved: Any = OmegaConf.to_container(config.hydra)
    axes = [f"{key}={values}" for key, values in (unresolved["sweeper"].get("params") or {}).items()]
    return [*axes, *unresolved["overrides"]["task"]]


def _possible_trials(config: DictConfig) -> Iterator[Any]:
    """Yields unresolved configs that together name every `_target_` that a search may choose."""
    loader = GlobalHydra.instance().config_loader()
    given = OverridesParser.create(loader).parse_overrides(_overrides_of(config))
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


def _skip_validation_once(sweeper: Any, batch: object) -> None:
    """Replaces Hydra's check that each job composes, which would compose them all again, and undoes that."""
    del type(sweeper).validate_batch_is_legal


def _checked_jobs(config: DictConfig, folder: Path) -> Iterator[tuple[RunDirectory, Any]]:
    """Yields each job's directory, with its checked config or the `InputError` that the check raised."""
    for number, composed in enumerate(_compositions(config)):
        with open_dict(composed):
            composed.hydra.job.id = composed.hydra.job.num = number
        directory = RunDirectory(folder / str(composed.hydra.sweep.subdir))
        try:
            job = with_given_options(presets.resolved(composed), composed.hydra)
            yield directory, check_config(sweeps.with_run_dir(job, directory)).as_dict()
        except InputError as error:
            yield directory, error


def _compositions(config: DictConfig) -> Iterator[DictConfig]:
    """Yields the composed config of each job, which is valid until the next one is asked for.

    Composing is slow. Jobs that differ only in plain values, and not in their choice of a group's option,
    therefore share one composition, in which those values are overwritten.
    """
    loader = GlobalHydra.instance().config_loader()
    parser = OverridesParser.create(loader)
    naming = config.hydra.job.config.override_dirname
    given = parser.parse_overrides(_overrides_of(config))
    swept_keys = {each.key_or_group for each in given if each.is_sweep_override() and not each.is_delete()}
    plain_keys = {key for key in swept_keys if not loader.get_group_options(key)}
    compositions: dict[tuple[str, ...], DictConfig] = {}
    for lines in BasicSweeper.split_arguments(given, None)[0]:
        job = dict(zip(lines, parser.parse_overrides(list(lines)), strict=True))
        plain = {
            line: each
            for line, each in job.items()
            if each.key_or_group in plain_keys and not isinstance(each.value(), dict)
        }
        other_lines = tuple(line for line in lines if line not in plain)
        if other_lines not in compositions:
            compositions[other_lines] = loader.load_sweep_config(config, list(lines))
        composed = compositions[other_lines]
        for each in plain.values():
            OmegaConf.update(composed, each.key_or_group, each.value(), merge=False)
        named = sorted(line for line, each in job.items() if each.key_or_group not in naming.exclude_keys)
        composed.hydra.job.override_dirname = naming.item_sep.join(named).replace("=", naming.kv_sep)
        yield composed

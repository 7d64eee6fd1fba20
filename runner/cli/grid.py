"""Plans a grid: composes its jobs, finds those that the sweep's folder has already, and saves the others."""

import itertools
import json
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf, open_dict

from runner.base.errors import InputError
from runner.cli import presets
from runner.cli.given import with_given_options
from runner.config.check import check_config, resume_command
from runner.config.options import OptionError, convert
from runner.config.overrides import apply
from runner.config.sweep import Sweep
from runner.experiment import growth, sweeps
from runner.experiment.growth import JobValues
from runner.experiment.run_code import Choice, plan_sweep
from runner.store.run_directory import RunDirectory
from runner.store.run_record import as_text
from runner.store.stored_run import StoredRun, runs_in


def overrides_of(config: DictConfig) -> list[str]:
    """Returns the sweeper's axes and the command's overrides. Resolved, they would hold secrets."""
    unresolved: Any = OmegaConf.to_container(config.hydra)
    axes = [f"{key}={values}" for key, values in (unresolved["sweeper"].get("params") or {}).items()]
    return [*axes, *unresolved["overrides"]["task"]]


def options_of(config: DictConfig) -> Sweep:
    """Returns the `sweep.*` keys of a command. They belong to the sweep, so none can be an axis."""
    loader = GlobalHydra.instance().config_loader()
    values = presets.resolved(OmegaConf.masked_copy(config, ["sweep"])).get("sweep", {})
    for each in OverridesParser.create(loader).parse_overrides(overrides_of(config)):
        if each.is_sweep_override() and each.key_or_group.partition(".")[0] == "sweep":
            raise InputError(f"{each.input_line}: this key is for the whole sweep. Give it one value.")
    return convert("sweep", values, Sweep)


@dataclass
class _Composition:
    """One job's composed config.

    Composing is slow. Jobs that differ only in plain values, and not in their choice of a group's option,
    therefore share one composition, in which those values are overwritten.
    """

    lines: Sequence[str]
    """The job's overrides."""
    shared: DictConfig
    plain: Sequence[Override]
    override_dirname: str

    def config(self, number: int) -> DictConfig:
        """Returns the config of this job as job `number`. The next call overwrites the result."""
        for each in self.plain:
            OmegaConf.update(self.shared, each.key_or_group, each.value(), merge=False)
        with open_dict(self.shared):
            job = self.shared.hydra.job
            job.id, job.num, job.override_dirname = number, number, self.override_dirname
        return self.shared

    def folder(self, sweep: Path, number: int) -> Path:
        """Returns the folder that `hydra.sweep.subdir` names for this job under a `number`."""
        return StoredRun(sweep / str(self.config(number).hydra.sweep.subdir)).path

    def job(self, sweep: Path, values: Mapping[str, Any]) -> "GridJob":
        """Returns this job with further `values`, by dotted key, and checks its config."""
        directory = StoredRun(self.folder(sweep, 0))
        overrides = [*self.lines, *(f"++{key}={json.dumps(value)}" for key, value in values.items())]
        try:
            config = apply(with_given_options(presets.resolved(self.shared), self.shared.hydra), values)
            return GridJob(overrides, check_config(sweeps.with_run_dir(config, directory)).as_dict())
        except InputError as error:
            return GridJob(overrides, error)


def _compositions(config: DictConfig) -> Iterator[_Composition]:
    loader = GlobalHydra.instance().config_loader()
    parser = OverridesParser.create(loader)
    naming = config.hydra.job.config.override_dirname
    given = parser.parse_overrides(overrides_of(config))
    swept_keys = {each.key_or_group for each in given if each.is_sweep_override() and not each.is_delete()}
    plain_keys = {key for key in swept_keys if not loader.get_group_options(key)}
    shared: dict[tuple[str, ...], DictConfig] = {}
    for lines in BasicSweeper.split_arguments(given, None)[0]:
        job = dict(zip(lines, parser.parse_overrides(list(lines)), strict=True))
        plain = {
            line: each
            for line, each in job.items()
            if each.key_or_group in plain_keys and not isinstance(each.value(), dict)
        }
        other_lines = tuple(line for line in lines if line not in plain)
        if other_lines not in shared:
            shared[other_lines] = loader.load_sweep_config(config, list(lines))
        named = sorted(line for line, each in job.items() if each.key_or_group not in naming.exclude_keys)
        dirname = naming.item_sep.join(named).replace("=", naming.kv_sep)
        yield _Composition(lines, shared[other_lines], list(plain.values()), dirname)


@dataclass(frozen=True)
class GridJob:
    """Describes one job of a grid: its overrides, its config and its folder."""

    overrides: Sequence[str]
    config: dict[str, Any] | InputError
    """The checked config, or what is wrong with it."""
    folder: Path = Path()
    """The job's folder, once it has been found or chosen."""

    @cached_property
    def values(self) -> JobValues | None:
        return None if isinstance(self.config, InputError) else JobValues.of(self.config)


def plan_grid(
    config: DictConfig, folder: Path, choice: Choice | None, is_resumed: bool, **entries: Any
) -> list[GridJob]:
    """Returns the jobs to run, after it has saved their code and configs, and `entries` in `sweep.json`.

    A mistake that all jobs have ends the command, before anything is written. If the command `is_resumed`,
    the result has all of the folder's jobs, and no new ones unless the planning was cut short.
    """
    compositions, given = list(_compositions(config)), _given(config)
    record, stored_jobs = sweeps.read_sweep(folder) or {}, runs_in(folder)
    stored = growth.stored_values(stored_jobs)
    jobs = _jobs_of(folder, compositions, stored, given)
    if isinstance(error := jobs[0].config, InputError) and not any(job.values for job in jobs):
        raise error
    axes = growth.axes_of_sweep(record, stored) | growth.machine_axes(
        job.values for job in jobs if job.values
    )
    found = growth.find_jobs([job.values for job in jobs], stored, axes)
    # A job that has failed before its first start gives way to a new one.
    kept = {job.path for job in stored_jobs if job.path not in found and not sweeps.never_ran(job)}

    if is_resumed and not record.get("is_planning"):
        planned = [replace(job, folder=path) for job, path in zip(jobs, found, strict=True) if path]
        plan_sweep(folder, sweeps.saved_configs(folder), choice)
    else:
        new = [job.values for job, path in zip(jobs, found, strict=True) if job.values and not path]
        growth.refuse_drift(folder, new, {path: job for path, job in stored.items() if path in kept}, given)
        folders = _with_new_folders(folder, compositions, found, kept)
        planned = [replace(job, folder=path) for job, path in zip(jobs, folders, strict=True)]
        plan_sweep(folder, [job.config for job in jobs], choice)
        arguments = record["arguments"] if is_resumed else sys.argv[1:]
        _save(folder, planned, arguments, machine_axes=sorted(axes), **entries)

    taken = {job.folder for job in planned}
    others = [job.path for job in stored_jobs if job.path not in taken]
    if is_resumed:  # These run with their saved configs, so any overrides serve.
        problem = InputError(
            "This job has no saved config, and the sweep's last command does not include it."
        )
        return planned + [GridJob(jobs[0].overrides, problem, path) for path in others]
    if stored:
        _tell_growth(folder, len(jobs), found.count(None), others)
    return planned


def _jobs_of(
    folder: Path,
    compositions: Sequence[_Composition],
    stored: Mapping[Path, JobValues],
    given: Collection[str],
) -> list[GridJob]:
    """Returns a command's jobs, each with its `growth.values_to_inherit`."""
    newer, jobs, kept = growth.newer_options(stored), [], set()
    for composition in compositions:
        job = composition.job(folder, {})
        values = (
            {} if isinstance(job.config, InputError) else growth.values_to_inherit(job.config, newer, given)
        )
        jobs.append(composition.job(folder, values) if values else job)
        kept |= {f"{key}={as_text(value)}" for key, value in values.items()}
    if kept:
        print(f"The sweep keeps the values that it began with: {' '.join(sorted(kept))}", flush=True)
    return jobs


def _save(folder: Path, jobs: Sequence[GridJob], arguments: Sequence[str], **entries: Any) -> None:
    # Until all configs are saved, `resume` has to give the command again.
    sweeps.open_sweep(folder, arguments, is_planning=True, **entries)
    for job in jobs:
        sweeps.plan_job(RunDirectory(job.folder), job.config)
    sweeps.update_sweep(folder, is_planning=False)


def _given(config: DictConfig) -> set[str]:
    """Returns the keys whose values a command sets. Of a group such as `data`, that is the `_target_`."""
    loader = GlobalHydra.instance().config_loader()
    keys = {
        each.key_or_group for each in OverridesParser.create(loader).parse_overrides(overrides_of(config))
    }
    return {f"{key}._target_" if loader.get_group_options(key) else key for key in keys}


def _with_new_folders(
    sweep: Path, compositions: Sequence[_Composition], found: Sequence[Path | None], kept: set[Path]
) -> list[Path]:
    """Gives each job that was not `found` the next number whose folder no other job has."""
    taken, folders = kept | set(filter(None, found)), []
    numbers = itertools.count()
    for composition, path in zip(compositions, found, strict=True):
        last = None
        while not path:
            path = composition.folder(sweep, next(numbers))
            if path == last:
                raise OptionError(
                    "hydra.sweep.subdir",
                    path.name,
                    f"the job `{' '.join(composition.lines)}` would get the folder of another job. Put "
                    f"${{hydra.job.num}} or every swept key into the name, or use another hydra.sweep.dir.",
                )
            last, path = path, None if path in taken else path
        taken.add(path)
        folders.append(path)
    return folders


def _tell_growth(folder: Path, num_jobs: int, num_new: int, left_out: Sequence[Path]) -> None:
    """Prints how many of the jobs the sweep has already, and which of its other jobs are left out."""
    lines = [f"{folder} has {num_jobs - num_new} of these {num_jobs} jobs already."]
    if left_out:
        names = ", ".join(str(path.relative_to(folder)) for path in left_out)
        lines.append(f"Its other jobs ({names}) stay as they are. `{resume_command(folder)}` includes them.")
    with suppress(OSError):
        print(*lines, sep="\n", flush=True)

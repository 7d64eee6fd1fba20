"""Finds the jobs of a sweep by their experiments, so that a later command runs only the new ones."""

import copy
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import yaml

from runner.base.errors import InputError
from runner.base.secrets import without_secrets
from runner.base.yaml_text import read_yaml_text
from runner.config.check import check_config, experiment_values, resume_command
from runner.config.recipes import flatten, is_recipe
from runner.config.settings import Settings
from runner.experiment.lines import differing, grouped, hashable
from runner.store.stored_run import StoredRun
from runner.store.upgrade import format_of, upgraded


@dataclass(frozen=True)
class JobValues:
    """The values of a job's config, by dotted key. A null value counts as absent."""

    experiment: Mapping[str, Any]
    machine: Mapping[str, Any]

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self:
        """Takes the values from a checked config."""
        experiment = experiment_values(config)
        machine = {
            key: without_secrets(value, key)
            for key, value, _ in flatten(config, Settings)
            if key not in experiment and key != "run_dir"
        }
        return cls(experiment, machine)

    def identity(self, axes: Collection[str] = ()) -> Hashable:
        """Returns what tells this job from others: its experiment, and the machine keys among `axes`."""
        values = {**self.experiment, **{key: self.machine.get(key) for key in axes}}
        return hashable({key: value for key, value in values.items() if value is not None})


class NewerOption(NamedTuple):
    """Names an option that was added to a part after a sweep began."""

    key: str
    """The dotted key of the part."""
    target: str
    name: str


def stored_values(jobs: Iterable[StoredRun]) -> dict[Path, JobValues]:
    """Returns the values of each job whose saved config can be read, by the job's folder."""
    found = {}
    for job in jobs:
        with suppress(InputError):
            found[job.path] = JobValues.of(check_config(job.config).as_dict())
    return found


def machine_axes(jobs: Iterable[JobValues]) -> set[str]:
    """Returns the machine keys that are swept: those that differ between jobs of one experiment."""
    experiments = grouped(jobs, JobValues.identity)
    return {key for same in experiments for key in differing([job.machine for job in same])}


def axes_of_sweep(record: Mapping[str, Any], stored: Mapping[Path, JobValues]) -> set[str]:
    """Returns the machine keys that a sweep's commands have swept so far.

    They are recorded, since the jobs of two commands may also differ in keys that neither has swept.
    """
    return set(record["machine_axes"]) if "machine_axes" in record else machine_axes(stored.values())


def find_jobs(
    wanted: Sequence[JobValues | None], stored: Mapping[Path, JobValues], axes: Collection[str]
) -> list[Path | None]:
    """Returns the folder of each `wanted` job, or None for a new one. No folder is given twice."""
    folders = defaultdict(list)
    for path, job in stored.items():
        folders[job.identity(axes)].append(path)
    return [same.pop(0) if job and (same := folders[job.identity(axes)]) else None for job in wanted]


def newer_options(stored: Mapping[Path, JobValues]) -> dict[NewerOption, int]:
    """Returns the options that the jobs' saved configs do not state, each with its config's format."""
    newer = {}
    for path, *_ in grouped(stored, lambda path: list(stored[path].experiment)):
        saved = yaml.safe_load(read_yaml_text(StoredRun(path).config_file))
        stated = dict(_parts(saved))
        for key, part in _parts(StoredRun(path).config):
            for name in part.keys() - stated.get(key, part).keys():
                if f"{key}.{name}" in stored[path].experiment:
                    newer[NewerOption(key, part["_target_"], name)] = format_of(saved)
    return newer


def values_to_inherit(
    config: Mapping[str, Any], newer: Mapping[NewerOption, int], given: Collection[str]
) -> dict[str, Any]:
    """Returns, by dotted key, the values that make a job the experiment that it was in the older format.

    They are what the upgrade would give the `newer` options, which can depend on the job's other values.
    Options that the command has `given`, or that have the right value already, are left out.
    """
    now = dict(_parts(config))
    unstated = [
        (key, name)
        for key, target, name in newer
        if now.get(key, {}).get("_target_") == target and f"{key}.{name}" not in given
    ]
    if not unstated:
        return {}
    older = copy.deepcopy(dict(config))
    parts = dict(_parts(older))
    for key, name in unstated:
        parts[key].pop(name, None)
    then = dict(_parts(upgraded("config", older | {"format": min(newer.values())}, "The sweep")))
    return {
        f"{key}.{name}": then[key][name]
        for key, name in unstated
        if name in then[key] and then[key][name] != now[key].get(name)
    }


def _parts(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each mapping with a `_target_`, with its dotted key."""
    for key, value in section.items():
        if isinstance(value, Mapping):
            if is_recipe(value):
                yield f"{prefix}{key}", value
            yield from _parts(value, f"{prefix}{key}.")


def refuse_drift(
    folder: Path, new: Iterable[JobValues], others: Mapping[Path, JobValues], given: Collection[str]
) -> None:
    """Refuses a new job that repeats one of the `others` except in keys that the command has not `given`.

    A config file or a default has then changed, and the whole grid would silently be trained a second time.
    """

    def is_given(key: str) -> bool:
        return any(key == each or key.startswith((f"{each}.", f"{each} ")) for each in given)

    for job in new:
        for path, other in others.items():
            then, now = other.experiment, job.experiment
            keys = [key for key in {**then, **now} if then.get(key) != now.get(key)]
            if keys and not any(map(is_given, keys)):
                lines = [f"  {key}: {then.get(key)} in the job, now {now.get(key)}" for key in keys]
                raise InputError(
                    "\n".join(
                        [
                            f"{path} differs from this command's job in keys that the command does not "
                            "give, so a config file or a default has changed:",
                            *lines,
                        ]
                    )
                    + "\nTo add jobs to the sweep, give those keys on the command line, with either value."
                    + f"\nTo continue it with the values that it began with: {resume_command(folder)}"
                    + "\nFor a new sweep, use another hydra.sweep.dir."
                )

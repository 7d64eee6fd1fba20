"""Applies `key=value` arguments to the saved config of a run."""

import copy
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from runner.base.errors import InputError
from runner.base.recipes import as_old_as
from runner.base.settings import merged
from runner.store.provenance import PRESETS_EDITION, Provenance
from runner.store.run_directory import RunDirectory


def parse(arguments: Sequence[str]) -> dict[str, Any]:
    """Values by dotted key, in Hydra's grammar."""
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    try:
        overrides = OverridesParser.create().parse_overrides(list(arguments))
    except HydraException as error:
        raise InputError(
            f"Expected key=value, with unusual values in quotes: {error}".splitlines()[0]
        ) from error
    for override in overrides:
        if override.is_sweep_override() or override.is_delete():
            raise InputError(f"{override.input_line}: give one value. A list is written [a,b].")
    return {override.key_or_group: override.value() for override in overrides}


def keys_of(arguments: Iterable[str]) -> set[str]:
    return {argument.partition("=")[0].lstrip("+~") for argument in arguments}


def apply(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A group's option, such as `sharding=zero2`, is applied before the single keys."""
    from runner.cli import presets

    result = copy.deepcopy(dict(config))
    chosen = {key: value for key, value in overrides.items() if key in presets.groups()}
    for group, option in chosen.items():
        result.pop(group, None)
        result = merged(result, presets.compose_option(group, str(option)))
    for key, value in overrides.items():
        if key not in chosen:
            *sections, name = key.split(".")
            for section in reversed(sections):
                value, name = {name: value}, section
            result = merged(result, {name: value})
    return result


def for_another_start(saved: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The stop limits of the first start do not carry over."""
    return apply(saved, {"training.stop_at_step": None, "training.max_minutes": None, **overrides})


def saved_config(directory: RunDirectory) -> dict[str, Any]:
    """Also lets the run's own classes be imported from where it was started."""
    config = directory.read_config()
    if started_in := Provenance(directory).record.get("working_directory"):
        sys.path.append(started_in)
    return config | {"run_dir": str(directory.path)}


def as_started(config: Mapping[str, Any], given: Sequence[str]) -> dict[str, Any]:
    """Without what the presets have gained or changed since the run in `run_dir` began.

    `given` are the command's own overrides, which stay.
    """
    directory, named = RunDirectory(config["run_dir"]), keys_of(given)
    if not directory.config_file.exists():
        return dict(config)

    def older(new: Any, old: Any, prefix: str) -> Any:
        if not isinstance(new, Mapping) or not isinstance(old, Mapping):
            return new
        # A saved config has every option that a built-in part had then.
        target = str(new.get("_target_"))
        is_whole = target.startswith("runner.") and target == old.get("_target_")
        return {
            key: older(value, old.get(key), f"{prefix}{key}.")
            for key, value in new.items()
            if key in old or not is_whole or f"{prefix}{key}" in named
        }

    stored, first = directory.config_as_stored(), Provenance(directory).record
    config, saved = as_old_as(older(config, stored, ""), stored), directory.read_config()
    if "command" not in first or first.get("presets", 1) == PRESETS_EDITION:
        return config
    return _with_changes_only(saved, config, {*given} ^ {word for word in first["command"] if "=" in word})


def _with_changes_only(saved: dict[str, Any], config: dict[str, Any], changes: set[str]) -> dict[str, Any]:
    """The `saved` config, with `config`'s values where the command differs from the run's first."""
    keys = keys_of(changes) | {"run_dir"}
    if "experiment" in keys or any("@" in key for key in keys):
        return config
    keys |= {"training.zero_stage"} if "sharding" in keys else set()
    result = copy.deepcopy(saved)
    for *sections, last in (key.split(".") for key in keys):
        new, old = config, result
        for section in sections:
            new, old = (each[section] if isinstance(each.get(section), dict) else {} for each in (new, old))
        old |= {last: new[last]} if last in new else {}
    if any(result.get(key) != config.get(key) for key in ("model", "loss", "optimizer", "schedule")):
        print(
            "This run is older than today's presets, and keeps the values that it began with.",
            file=sys.stderr,
        )
    return result

"""Applies `key=value` arguments to the saved config of a run."""

import copy
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from runner.base.errors import InputError
from runner.config.settings import merge_configs
from runner.store.provenance import Provenance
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
        result = merge_configs(result, presets.compose_option(group, str(option)))
    for key, value in overrides.items():
        if key not in chosen:
            *sections, name = key.split(".")
            for section in reversed(sections):
                value, name = {name: value}, section
            result = merge_configs(result, {name: value})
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

"""Applies a command's `key=value` arguments to a config that is already composed, such as a saved one."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

Overrides = Mapping[str, Any]
"""New values by dotted key. The value under a config group's name is a `GroupChoice`."""


@dataclass(frozen=True)
class GroupChoice:
    """An option of a config group, as in `sharding=zero2`, with the config that Hydra composes for it."""

    name: str
    content: Mapping[str, Any]

    def __str__(self) -> str:
        return self.name


def keys_of(arguments: Iterable[str]) -> set[str]:
    """Returns the keys that command-line overrides such as `+a.b=1` name."""
    return {argument.partition("=")[0].lstrip("+~") for argument in arguments}


def merge_configs(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `base` with `changes` merged in recursively.

    A mapping with another `_target_` replaces the old mapping entirely, since their arguments differ.
    """
    if changes.get("_target_", base.get("_target_")) != base.get("_target_"):
        return dict(changes)
    result = dict(base)
    for key, value in changes.items():
        both_sections = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        result[key] = merge_configs(base[key], value) if both_sections else value
    return result


def apply(config: Mapping[str, Any], overrides: Overrides) -> dict[str, Any]:
    """Returns a copy of `config` with the overrides: first the choices of groups, then the single keys."""
    result = copy.deepcopy(dict(config))
    for group, choice in overrides.items():
        if isinstance(choice, GroupChoice):
            result.pop(group, None)
            result = merge_configs(result, choice.content)
    for key, value in overrides.items():
        if not isinstance(value, GroupChoice):
            result = merge_configs(result, _nested(key.split("."), value, result))
    return result


def _nested(names: list[str], value: Any, present: Any) -> Any:
    """Returns what to merge into `present` to give it `value` under `names`. A number picks a list's item."""
    if not names:
        return value
    name, *inner = names
    if isinstance(present, list) and name.isdecimal() and int(name) < len(present):
        items, index = list(present), int(name)
        change = _nested(inner, value, items[index])
        is_merged = isinstance(items[index], Mapping) and isinstance(change, Mapping)
        items[index] = merge_configs(items[index], change) if is_merged else change
        return items
    return {name: _nested(inner, value, present.get(name) if isinstance(present, Mapping) else None)}


def for_another_start(saved: Mapping[str, Any], overrides: Overrides) -> dict[str, Any]:
    """Applies the overrides to a run's saved config, and drops the stop limits of its first start."""
    return apply(saved, {"training.stop_at_step": None, "training.max_minutes": None, **overrides})

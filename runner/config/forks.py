"""Derives a fork's config from its parent's, and finds the keys in which the two differ."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from runner.base.errors import InputError
from runner.config.binding import ABSENT
from runner.config.check import check_config, experiment_values
from runner.config.options import OptionError
from runner.config.overrides import Overrides, for_another_start
from runner.config.settings import Settings
from runner.config.starting import Fork

_LENGTHS = ("training.steps", "training.samples", "training.tokens", "training.epochs")
_NOT_INHERITED = ("fork", "resume", "sweep", "note")
_FIXED = {
    r"init_from|init\..*|tasks\.[^.]+\.branch": "a fork takes its weights from the checkpoint",
    r"shared|tasks \(order\)|tasks": "a fork has the tasks of its parent, and shares the same modules",
}


def changed_keys(parent: Settings, fork: Settings) -> dict[str, Any]:
    """Returns the parent's value of each experiment key that a fork has changed, by dotted key."""
    old, new = experiment_values(parent.as_dict()), experiment_values(fork.as_dict())
    changed = (key for key in old | new if old.get(key, ABSENT) != new.get(key, ABSENT))
    return {key: old.get(key, ABSENT) for key in changed if not key.startswith("fork.")}


def fork_config(
    parent: Mapping[str, Any], path: Path, overrides: Overrides, step: int, cooldown: int | None
) -> dict[str, Any]:
    """Returns the config of the fork at `step` of the run in `path`, whose config is `parent`.

    It is not checked yet, since that may import the user's code. Pass it to `fork_settings`.
    """
    given = dict(overrides)
    for key, value in overrides.items():
        if key.partition(".")[0] == "fork":
            raise OptionError(key, value, "the command sets this key itself. Give step=N or cooldown=N.")
    if (length := given.pop("resume.extend_to", None)) is not None:
        given["training.steps"] = length
    lengths = [key for key in _LENGTHS if key in given]
    if cooldown and lengths:
        raise OptionError(lengths[0], given[lengths[0]], "cooldown sets the length. Give one of the two.")
    if cooldown:
        given["training.steps"] = step + cooldown
    # The parent's length, in another unit, would override the one that is given.
    defaults: dict[str, Any] = dict.fromkeys(_LENGTHS[:-1]) if any(given[key] for key in lengths) else {}
    defaults |= {"logging.wandb_id": None, "logging.wandb_name": None}
    if (cache := parent.get("stats", {}).get("file")) and Path(cache).is_relative_to(path):
        defaults |= {"stats.file": None, "stats.mode": "update"}
    inherited = {key: value for key, value in parent.items() if key not in _NOT_INHERITED}
    fork = {"parent": str(path), "step": step, "cooldown": cooldown, "new_length": bool(cooldown or lengths)}
    return for_another_start(inherited, defaults | given) | {"fork": fork}


def fork_settings(parent: Settings, config: Mapping[str, Any]) -> Settings:
    """Checks a result of `fork_config`, and records under `fork` how it differs from the `parent`."""
    settings = check_config(config)
    changed = changed_keys(parent, settings)
    for pattern, reason in _FIXED.items():
        if key := next((key for key in changed if re.fullmatch(pattern, key)), None):
            cure = f"Start a new run with init_from={settings.fork.parent}."
            raise InputError(f"{key.removesuffix(' (order)')} cannot change: {reason}. {cure}")
    if "training.epochs" in changed and any(task.epochs for task in settings.tasks.values()):
        problem = "the tasks' own epochs set the length. Give training.steps, or tasks.NAME.epochs."
        raise OptionError("training.epochs", settings.training.epochs, problem)
    defaults = Fork().as_dict() | {"parent": parent.fork.parent}
    ancestry = {
        f"fork.{key}": value for key, value in parent.fork.as_dict().items() if value != defaults[key]
    }
    first_seed = parent.fork.first_seed
    fork = replace(
        settings.fork,
        # As `resume.*` keys, they would act again whenever the same command continues the fork.
        reset_optimizer=settings.resume.reset_optimizer,
        restart_data=settings.resume.restart_data,
        first_seed=changed.get("seed") if first_seed is None else first_seed,
        before=[f"{key}={value}" for key, value in (changed | ancestry).items()],
    )
    return replace(settings, fork=fork, resume=type(settings.resume)())

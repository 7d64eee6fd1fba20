"""Makes the whole model's recipe from the tasks' model configs, and warns of options that are not heeded."""

import json
import logging
from collections.abc import Mapping, Set
from dataclasses import replace
from typing import Any

from runner.base.errors import InputError
from runner.config.binding import ABSENT, NETWORK, differences, refuse_conflicts, unwrap_network
from runner.config.check import complete_part, idle_warnings
from runner.config.recipes import is_recipe, targets_in
from runner.config.settings import Settings
from runner.contracts import Member, Recipe, Statistics
from runner.store.model_file import MULTI_TASK

log = logging.getLogger(__name__)


def prepare_recipe(
    settings: Settings,
    members: Mapping[str, Member],
    statistics: Statistics,
    origins: Mapping[str, Recipe],
    saved: Recipe | None = None,
) -> Recipe:
    """Returns the recipe of the whole model, with every size that the data decides filled in.

    `origins` has the recipe of each task's pretrained model, if it has one. `saved` is the recipe of the
    run's own trained model, when that is resumed or evaluated.
    """
    members = dict(members)
    for name, member in members.items():
        model = complete_part(member.model)
        if name in origins:
            model = member.task.continue_from(model, origins[name], settings.init.architecture)
        if saved:
            model = member.task.pin_sizes(model, recipe_of(saved, name))
        members[name] = replace(member, model=model)
    if settings.tasks:
        for name, member in members.items():
            member.task.join(name, members, settings.shared)
    recipes = {name: member.task.prepare(member.model, statistics) for name, member in members.items()}
    try:
        json.dumps(recipes)
    except TypeError as error:
        raise InputError(
            f"model: its recipe cannot be saved ({error}). Use plain lists and numbers."
        ) from error
    if not settings.tasks:
        return recipes[""]
    if not saved:
        refuse_conflicts(recipes, settings.shared)
    return {"_target_": MULTI_TASK, "tasks": recipes, "shared": settings.shared}


def recipe_of(recipe: Recipe, name: str) -> Recipe:
    """Returns the recipe of one task's model within a whole model's recipe."""
    return recipe["tasks"].get(name, recipe) if recipe["_target_"] == MULTI_TASK else recipe


def network_of(recipe: Recipe, given: Recipe) -> tuple[Mapping[str, Any], str]:
    """Returns the part of a prepared `recipe` that stands for the `given` model, and its path prefix."""
    return (recipe, "") if NETWORK in given else unwrap_network(recipe)


def warn_of_unheeded_options(settings: Settings, members: Mapping[str, Member], recipe: Recipe) -> None:
    """Warns of options that the pretrained model replaces, or that other options leave without effect."""
    tasks = {name: replace(task, model={}) for name, task in settings.tasks.items()}
    lines = [*idle_warnings(settings), *idle_warnings(replace(settings, model=None, tasks=tasks).as_dict())]
    for name, member in members.items():
        given = complete_part(member.model)
        used = network_of(recipe_of(recipe, name), given)[0]
        lines += idle_warnings(used, "model.")
        if settings.init_from and (replaced := _replaced_options(given, used, settings.init.architecture)):
            lines.append(
                f"init_from: the saved model's options replace the given ones: {', '.join(replaced)}."
            )
    for line in dict.fromkeys(lines):
        log.warning("%s", line)


def _replaced_options(given: Recipe, used: Mapping[str, Any], takes_architecture: bool) -> list[str]:
    """Describes each option that the config sets, but that the model takes from its pretrained model.

    A value that the user typed cannot be told from a default, so every value that differs is named.
    """
    replaced = []
    for each in differences(given, used):
        is_left_open = each.first in (None, "auto", {}, ABSENT) or not (each.first or takes_architecture)
        if not is_left_open and each.second != ABSENT:
            replaced.append(f"model.{each.key}={each.second} (not {each.first})")
    return replaced


def refuse_other_options(
    settings: Settings, name: str, origin: Recipe, member: Member, used: Recipe, loaded: Set[str]
) -> None:
    """Refuses a task's options that differ from the pretrained model's, if they bind a `loaded` tensor.

    Many options change what weights mean without changing a shape, so strict loading cannot notice them.
    Those in `init.may_change` are what the user has asked for, and are only named.
    """
    label = f"init_from, task {name}" if name else "init_from"
    network, prefix = network_of(used, member.model)
    saved = origin[NETWORK] if prefix and is_recipe(origin.get(NETWORK)) else origin
    if set(targets_in(saved)) != set(targets_in(network)):  # The file's own classes are not to be imported.
        log.warning("%s: the weights are those of another model, %s.", label, saved["_target_"])
        return
    asked = {each.key for each in differences(saved, complete_part(member.model))}
    values = dict(member.task.changed_options(origin, loaded))
    for each in differences(saved, json.loads(json.dumps(network))):
        is_adapted = each.rules and each.rules.adapted
        if each.key in asked and not is_adapted and any(each.binds_tensor(n, prefix) for n in loaded):
            values[each.key] = each.first, each.second
    changes = {f"model.{key}": f"model.{key} was {old}, not {new}" for key, (old, new) in values.items()}
    if unasked := [key for key in changes if not _may_change(settings, name, key)]:
        raise InputError(
            f"{label}: {'; '.join(changes[key] for key in unasked)}. The saved weights would predict "
            "something else. Give the saved values, or init.architecture=true for a built-in model. If the "
            "change is meant, give the new value on the command line, or add "
            f"'init.may_change=[{','.join(unasked)}]'."
        )
    if changes:
        log.warning(
            "%s: %s. The saved weights now predict something else.", label, "; ".join(changes.values())
        )


def _may_change(settings: Settings, task: str, key: str) -> bool:
    """Returns whether `init.may_change` lists a model's option, a section around it, or an entry of it."""
    if settings.init.may_change is None:
        return True
    key = f"{key.removesuffix(' (order)')}."
    listed = (f"{each.removeprefix(f'tasks.{task}.')}." for each in settings.init.may_change)
    return any(key.startswith(each) or each.startswith(key) for each in listed)

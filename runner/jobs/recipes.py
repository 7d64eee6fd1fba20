"""From the tasks' model configs to the whole model's recipe, and what the user is told of its options."""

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
    """`origins` has the recipe that each task starts from, if any; `saved` is that of a trained model."""
    members = dict(members)
    for name, member in members.items():
        model = complete_part(member.model)
        if name in origins:
            model = member.task.continue_from(model, origins[name], settings.init.architecture)
        model = member.task.pin_sizes(model, recipe_of(saved, name)) if saved else model
        members[name] = replace(member, model=model)
    for name in filter(None, members):
        members[name].task.join(name, members, settings.shared)
    recipes = {name: member.task.prepare(member.model, statistics) for name, member in members.items()}
    try:
        json.dumps(recipes)
    except TypeError as error:
        raise InputError(
            f"model: its recipe cannot be saved ({error}). Use plain lists and numbers."
        ) from error
    if "" in recipes:
        return recipes[""]
    if not saved:
        refuse_conflicts(recipes, settings.shared)
    return {"_target_": MULTI_TASK, "tasks": recipes, "shared": settings.shared}


def recipe_of(recipe: Recipe, name: str) -> Recipe:
    return recipe["tasks"].get(name, recipe) if recipe["_target_"] == MULTI_TASK else recipe


def _network(recipe: Recipe, given: Recipe) -> tuple[Mapping[str, Any], str]:
    """What stands in a prepared `recipe` for the `given` model, and the prefix of its paths."""
    return (recipe, "") if NETWORK in given else unwrap_network(recipe)


def warn_of_unheeded_options(settings: Settings, members: Mapping[str, Member], recipe: Recipe) -> None:
    """Those that `init.architecture` replaced, and those that the other options leave without effect."""
    tasks = {name: replace(task, model={}) for name, task in settings.tasks.items()}
    lines = [*idle_warnings(settings), *idle_warnings(replace(settings, model=None, tasks=tasks).as_dict())]
    for name, member in members.items():
        given = complete_part(member.model)
        used = _network(recipe_of(recipe, name), given)[0]
        lines += idle_warnings(used, "model.")
        # A value that was typed cannot be told from a default, so all that differ are named.
        replaced = [
            f"model.{each.key}={each.second} (not {each.first})"
            for each in (differences(given, used) if settings.init_from else ())
            if each.first not in (None, "auto", {}, ABSENT) and each.second != ABSENT
            if each.first or settings.init.architecture
        ]
        if replaced:
            lines.append(
                f"init_from: the saved model's options replace the given ones: {', '.join(replaced)}."
            )
    for line in dict.fromkeys(lines):
        log.warning("%s", line)


def warn_of_other_options(origin: Recipe, given: Recipe, used: Recipe, loaded: Set[str], label: str) -> None:
    """Many options change what weights mean and no shape, so strict loading cannot notice them."""
    network, prefix = _network(used, given)
    saved = origin[NETWORK] if prefix and is_recipe(origin.get(NETWORK)) else origin
    if set(targets_in(saved)) != set(targets_in(network)):  # The file's own classes are not to be imported.
        log.warning("%s: the weights are those of another model, %s.", label, saved["_target_"])
        return
    asked = {each.key for each in differences(saved, complete_part(given))}
    changes = [
        f"model.{each.key} was {each.first}, not {each.second}"
        for each in differences(saved, json.loads(json.dumps(network)))
        if each.key in asked and not (each.rules and each.rules.adapted)
        if any(each.binds_tensor(name, prefix) for name in loaded)
    ]
    if changes:
        log.warning("%s: %s. The saved weights now predict something else.", label, "; ".join(changes))

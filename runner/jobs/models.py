"""From the tasks' model configs to one module with its statistics and initial weights."""

import json
import logging
from collections.abc import Callable, Mapping, Set
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from runner.base.binding import ABSENT, NETWORK, differences, refuse_conflicts, unwrapped, with_free_options
from runner.base.errors import InputError
from runner.base.keys import derive_key
from runner.base.options import OptionError
from runner.base.patterns import select
from runner.base.recipes import build, is_recipe, targets_in
from runner.base.settings import Settings
from runner.config import complete_part, idle_keys
from runner.contracts import Member, Recipe, Statistics, named_tensors
from runner.data.loader import seed_host_generators
from runner.jobs.context import Context
from runner.jobs.warm_start import Origin, load_origin
from runner.store.model_file import MULTI_TASK, as_stored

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
        if saved and name in origins and settings.init.architecture:
            model = with_free_options(model, _network(recipe_of(saved, name), model)[0])
        model = member.task.pin_sizes(model, recipe_of(saved, name)) if saved else model
        members[name] = replace(member, model=model)
    if "" in members:
        return members[""].task.prepare(members[""].model, statistics)
    for name, member in members.items():
        member.task.join(name, members, settings.shared)
    recipes = {name: member.task.prepare(member.model, statistics) for name, member in members.items()}
    if not saved:
        refuse_conflicts(recipes, settings.shared)
    return {"_target_": MULTI_TASK, "tasks": recipes, "shared": settings.shared}


def recipe_of(recipe: Recipe, name: str) -> Recipe:
    return recipe["tasks"].get(name, recipe) if recipe["_target_"] == MULTI_TASK else recipe


def _network(recipe: Recipe, given: Recipe) -> tuple[Mapping[str, Any], str]:
    """What stands in a prepared `recipe` for the `given` model, and the prefix of its paths."""
    return (recipe, "") if NETWORK in given else unwrapped(recipe)


def warn_of_unheeded_options(settings: Settings, members: Mapping[str, Member], recipe: Recipe) -> None:
    """Those that `init.architecture` replaced, and those that the other options leave without effect."""
    tasks = {name: replace(task, model={}) for name, task in settings.tasks.items()}
    lines = [*idle_keys(settings), *idle_keys(replace(settings, model=None, tasks=tasks).as_dict())]
    for name, member in members.items():
        given = complete_part(member.model)
        used = _network(recipe_of(recipe, name), given)[0]
        lines += idle_keys(used, "model.")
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


def branch_of(module: nn.Module, name: str) -> nn.Module:
    return module.get_submodule(f"tasks.{name}") if name else module


def build_module(
    context: Context, members: Mapping[str, Member], recipe: Recipe, origins: Mapping[str, Origin] | None
) -> nn.Module:
    """On the job's device, the same on every rank. `origins` is None if saved weights will be loaded."""
    settings = context.settings
    with context.world.untimed.failing_together():
        seed_host_generators(derive_key(settings.seed, "weights"))
        module = build(as_stored(recipe) if origins is None else recipe)
        if not isinstance(module, nn.Module):
            raise OptionError("model._target_", recipe["_target_"], "gives no torch.nn.Module.")
        branches = {name: branch_of(module, name) for name in members}
        in_turn = partial(_in_turn, branches, settings.shared)
        in_turn(lambda name: members[name].task.initialise(branches[name]), "statistics")
        fresh: dict[str, set[str]] = {}

        def load(name: str) -> None:
            members[name].task.load_pretrained(branches[name])
            if not origins:
                return
            label = f"init_from, task {name}" if name else "init_from"
            fresh[name] = load_origin(branches[name], members[name].task, origins[name], settings.init, label)
            if origin := origins[name].recipe:
                loaded = named_tensors(branches[name]).keys() - fresh[name]
                _warn_of_other_options(origin, members[name].model, recipe_of(recipe, name), loaded, label)

        if origins is not None:
            in_turn(load, "starting weights")
        module.to(context.world.device)
        for name in fresh if settings.init.bias != "keep" else ():
            members[name].task.fit_bias(branches[name], settings.init.bias, fresh[name])
    return module


def _warn_of_other_options(origin: Recipe, given: Recipe, used: Recipe, loaded: Set[str], label: str) -> None:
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


def _in_turn(
    branches: Mapping[str, nn.Module], shared: list[str], fill: Callable[[str], None], what: str
) -> None:
    """Fills each branch, and refuses tasks that would overwrite each other's values in a shared module."""
    first, agreed = next(iter(branches)), {}
    for name, branch in branches.items():
        fill(name)
        for path in shared:
            for key, tensor in branch.get_submodule(path).state_dict(prefix=f"{path}.").items():
                if key not in agreed:
                    agreed[key] = tensor.clone()
                if not torch.equal(agreed[key].nan_to_num(), tensor.nan_to_num()):
                    raise InputError(
                        f"shared: tasks {first} and {name} have different {what} for {key}. Share less."
                    )


def freeze(module: nn.Module, patterns: list[str]) -> None:
    parameters = dict(module.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        for name in select(parameters, pattern, "training.freeze"):
            parameters[name].requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise OptionError("training.freeze", patterns, "the model has no parameter left to train.")

"""Compares model recipes, and finds the weights that depend on each option that differs.

A model's option *binds* the modules whose weights would mean something else if the option changed: another
activation function changes no shape, but invalidates the weights. Each option declares those modules in
`option(binds=...)`. The same rule serves `shared`, `init_from` and `init.architecture`.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from runner.config.options import WHOLE_MODEL, Declaration, OptionError
from runner.config.recipes import arguments_of, flatten, is_recipe, options_class

ABSENT = "absent"
"""Stands for the value of an option in a recipe that does not have it."""
NETWORK = "network"
"""The key, and the attribute, under which a task's wrapper holds the model that the config names."""


class Difference(NamedTuple):
    """An option, by its dotted key, that has different values in two recipes."""

    key: str
    first: Any
    second: Any
    rules: Declaration | None
    """The option's declaration. An option without one is taken to bind the whole model."""

    def _bound_paths(self, prefix: str) -> list[list[str]]:
        """Returns the path patterns of the bound modules, each split at its dots."""
        binds = self.rules.binds if self.rules else WHOLE_MODEL
        return [f"{prefix}{pattern}".strip(".").split(".") for pattern in binds]

    def binds_module(self, path: str, prefix: str = "") -> bool:
        """Returns whether the option binds the module at `path`, or a module inside it.

        `prefix` is the path of the network within the whole model, as `unwrap_network` gives it.
        """
        parts = path.split(".")
        return any(
            all(map(fnmatchcase, parts, bound)) and (len(parts) <= len(bound) or bound[-1] == "*")
            for bound in self._bound_paths(prefix)
        )

    def binds_tensor(self, name: str, prefix: str = "") -> bool:
        """Returns whether the parameter or buffer `name` lies in a module that the option binds."""
        return any(
            bound == [""] or all(map(fnmatchcase, name.split("."), bound))
            for bound in self._bound_paths(prefix)
        )


def _idle_options(recipe: Mapping[str, Any]) -> dict[str, str]:
    declared = options_class(recipe["_target_"])
    return declared.parse(arguments_of(recipe)).idle_with_sections() if declared else {}


def differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> Iterator[Difference]:
    """Yields the options that differ between two recipes, defaults included.

    It skips machine keys, and options that have no effect in one of the recipes. If the targets differ, it
    compares only `_target_` and the declared options that both have.
    """
    is_same_target = first["_target_"] == second["_target_"]
    idle = _idle_options(first) | _idle_options(second)
    ours, theirs = ({key: rest for key, *rest in flatten(each)} for each in (first, second))
    for key, (_, rules) in (ours | theirs).items():
        if key in idle or (rules and rules.machine):
            continue
        values = [side[key][0] if key in side else ABSENT for side in (ours, theirs)]
        is_comparable = is_same_target or key == "_target_" or (rules and ABSENT not in values)
        if is_comparable and values[0] != values[1]:
            yield Difference(key, values[0], values[1], rules)


def with_unbound_options(saved: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the `saved` recipe with the `given` values of options that bind no weights (dropout)."""
    recipe = dict(saved)
    if declared := options_class(saved["_target_"]):
        for key, (_, rules) in declared.declared().items():
            if not rules.binds and given.get(key) is not None:
                recipe[key] = given[key]
    return recipe


def unwrap_network(recipe: Mapping[str, Any]) -> tuple[Mapping[str, Any], str]:
    """Returns the recipe of the network inside a task's wrapper, and the prefix of its module paths.

    A recipe that is not a wrapper is returned as it is, with an empty prefix.
    """
    is_wrapper = is_recipe(recipe.get(NETWORK)) and not options_class(recipe["_target_"])
    return (recipe[NETWORK], f"{NETWORK}.") if is_wrapper else (recipe, "")


def refuse_conflicts(recipes: Mapping[str, Mapping[str, Any]], shared: Sequence[str]) -> None:
    """Raises an `OptionError` if the tasks' `recipes` differ in an option that binds a `shared` module.

    A shared module is built from the first task's recipe, so the other tasks' values would be ignored.
    """
    if not shared:
        return
    first, *others = recipes
    expected, prefix = unwrap_network(recipes[first])
    for name in others:
        for each in differences(expected, unwrap_network(recipes[name])[0]):
            # An undeclared argument may bind anything or nothing, so `MultiTask` compares the modules.
            for path in shared:
                if each.rules and each.binds_module(path, prefix):
                    problem = (
                        f"task {first} has {each.first}, and they share '{path}'. Give both the same value."
                    )
                    raise OptionError(f"tasks.{name}.model.{each.key}", each.second, problem)


def model_keys(config: Mapping[str, Any], prefix: str = "") -> list[str]:
    """Returns the dotted key of each model option that a config spells out, at the top and in its tasks."""
    keys = []
    for key, value in config.items():
        if isinstance(value, Mapping) and value:
            keys += model_keys(value, f"{prefix}{key}.")
        elif _is_model_key(f"{prefix}{key}"):
            keys.append(f"{prefix}{key}")
    return [key for key in keys if key.rpartition(".")[2] != "model"]


def _is_model_key(key: str) -> bool:
    return bool(re.match(r"(tasks\.[^.]+\.)?model(\.|$)", key))


def with_changes_allowed(config: Mapping[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    """Returns `config` with the model options among `keys` added to `init.may_change`, under `init_from`."""
    init = config.get("init", {})
    listed = (init.get("may_change") or []) if isinstance(init, Mapping) else None
    if not config.get("init_from") or not isinstance(listed, list):
        return dict(config)
    given = [key for key in keys if _is_model_key(key) and key not in listed]
    return {**config, "init": {**init, "may_change": listed + given}}

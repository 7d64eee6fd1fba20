"""The one rule for the options that weights depend on: which differ, and which modules they bind."""

from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from runner.config.options import WHOLE_MODEL, Declaration, OptionError
from runner.config.recipes import arguments_of, flatten, is_recipe, options_class

ABSENT = "absent"
NETWORK = "network"
"""The key, and the attribute, under which a task's wrapper holds the model of the config."""


class Difference(NamedTuple):
    key: str
    first: Any
    second: Any
    rules: Declaration | None

    def _bound(self, prefix: str) -> list[list[str]]:
        binds = self.rules.binds if self.rules else WHOLE_MODEL
        return [f"{prefix}{pattern}".strip(".").split(".") for pattern in binds]

    def binds_module(self, path: str, prefix: str = "") -> bool:
        """Whether it binds the module at `path` or one inside it. `prefix` is the path of the network."""
        parts = path.split(".")
        return any(
            all(map(fnmatchcase, parts, bound)) and (len(parts) <= len(bound) or bound[-1] == "*")
            for bound in self._bound(prefix)
        )

    def binds_tensor(self, name: str, prefix: str = "") -> bool:
        return any(
            bound == [""] or all(map(fnmatchcase, name.split("."), bound)) for bound in self._bound(prefix)
        )


def idle_options(recipe: Mapping[str, Any]) -> dict[str, str]:
    declared = options_class(recipe["_target_"])
    return declared.parse(arguments_of(recipe)).idle_within() if declared else {}


def differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> Iterator[Difference]:
    """Between two recipes, without machine keys and the options that have no effect in either."""
    is_alike = first["_target_"] == second["_target_"]
    idle = idle_options(first) | idle_options(second)
    ours, theirs = ({key: rest for key, *rest in flatten(each)} for each in (first, second))
    for key, (_, rules) in (ours | theirs).items():
        values = [side[key][0] if key in side else ABSENT for side in (ours, theirs)]
        is_comparable = is_alike or key == "_target_" or (rules and ABSENT not in values)
        if is_comparable and values[0] != values[1] and key not in idle and not (rules and rules.machine):
            yield Difference(key, values[0], values[1], rules)


def with_free_options(saved: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The `saved` recipe, with the values that `given` sets for the options that bind no weight."""
    declared = options_class(saved["_target_"])
    free = [key for key, (_, rules) in declared.declared().items() if not rules.binds] if declared else []
    return {**saved, **{key: given[key] for key in free if given.get(key) is not None}}


def unwrap_network(recipe: Mapping[str, Any]) -> tuple[Mapping[str, Any], str]:
    """The network inside a task's wrapper, or else the recipe itself; and the prefix of its paths."""
    is_wrapper = is_recipe(recipe.get(NETWORK)) and not options_class(recipe["_target_"])
    return (recipe[NETWORK], f"{NETWORK}.") if is_wrapper else (recipe, "")


def refuse_conflicts(recipes: Mapping[str, Mapping[str, Any]], shared: Sequence[str]) -> None:
    """A shared module is built from the first task's recipe, so the others' options would go unheeded."""
    (first, (expected, prefix)), *others = (
        (name, unwrap_network(recipe)) for name, recipe in recipes.items()
    )
    for name, (network, _) in others if shared else ():
        for each in differences(expected, network):
            # An undeclared argument may bind anything or nothing, so `MultiTask` compares the modules.
            for path in shared:
                if each.rules and each.binds_module(path, prefix):
                    problem = f"task {first} has {each.first}, and they share '{path}'. Give both the same."
                    raise OptionError(f"tasks.{name}.model.{each.key}", each.second, problem)

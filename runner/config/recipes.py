"""Builds objects from plain data that names them by `_target_`."""

import functools
import importlib
import pkgutil
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from runner.base.errors import InputError, suggest
from runner.config.options import WHOLE_MODEL, Declaration, Options, section_class

RESERVED_KEYS = ("_target_", "_partial_", "_args_")


def is_recipe(value: object) -> bool:
    return isinstance(value, Mapping) and "_target_" in value


def arguments_of(recipe: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in recipe.items() if key not in RESERVED_KEYS}


def locate(target: str) -> Any:
    """The object with this dotted name."""
    try:
        return pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        owner = getattr(error, "obj", None)
        if hasattr(owner, "__all__"):
            cure = suggest(target.rpartition(".")[2], owner.__all__)  # type: ignore[union-attr]
        elif isinstance(error, ModuleNotFoundError) and not f"{target}.".startswith(f"{error.name}."):
            cure = f"Install {error.name}, which its module imports."
        else:
            cure = "Its module must be installed, in the working directory or on PYTHONPATH."
        raise InputError(f"_target_ {target} cannot be imported ({error}). {cure}") from error


def options_class(target: str) -> type[Options] | None:
    """The declared options of a target. A built-in one's are found without importing it."""
    package, _, name = target.rpartition(".")
    if not target.startswith("runner."):
        declared = getattr(locate(target), "options_class", None)
        return declared if isinstance(declared, type) and issubclass(declared, Options) else None
    try:
        return getattr(importlib.import_module(f"{package}.options"), f"{name}Options", None)
    except ModuleNotFoundError:
        return None


def built_in_targets() -> Iterator[tuple[str, type[Options]]]:
    """Every public name of this package that declares options."""
    found = pkgutil.iter_modules(importlib.import_module("runner.domains").__path__, "runner.domains.")
    for package in ("runner.optim", "runner.data", *(module.name for module in found if module.ispkg)):
        for name in getattr(importlib.import_module(package), "__all__", ()):
            if options := options_class(f"{package}.{name}"):
                yield f"{package}.{name}", options


def build(value: Any) -> Any:
    """`value` with every recipe in it replaced by its object. `_partial_` and `_args_` work as in Hydra."""
    if isinstance(value, list):
        return [build(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    keywords = {key: build(item) for key, item in arguments_of(value).items()}
    if not is_recipe(value):
        return keywords
    call = functools.partial(locate(value["_target_"]), *build(value.get("_args_", [])), **keywords)
    return call if value.get("_partial_") else call()


def targets_in(value: Any) -> Iterator[str]:
    """Every `_target_` that building `value` would call."""
    if is_recipe(value):
        yield str(value["_target_"])
    if isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from targets_in(item)


def flatten(
    values: Mapping[str, Any], declared: type[Options] | None = None, prefix: str = ""
) -> Iterator[tuple[str, Any, Declaration | None]]:
    """Each value of a recipe or section, defaults included: its dotted key, and its declaration if any."""
    declared = options_class(values["_target_"]) if is_recipe(values) else declared
    for key, value in ({**declared.defaults(), **values} if declared else values).items():
        annotation, rules = declared.declared().get(key, (None, None)) if declared else (None, None)
        if isinstance(value, list) and any(map(is_recipe, value)):
            value = dict(enumerate(value))
        if not isinstance(value, Mapping) or not value:
            yield f"{prefix}{key}", value, rules
            continue
        if key in ("sources", "tasks", "routes"):
            yield f"{prefix}{key} (order)", list(value), rules
        section = section_class(annotation)
        for name, item, own in flatten(value, section, f"{prefix}{key}."):
            if own is None or (rules and rules.machine) or (own.binds and not section):
                own = rules  # The paths of a part inside another are not this model's.
            elif rules and own.binds == WHOLE_MODEL:
                own = replace(own, binds=rules.binds, adapted=own.adapted or rules.adapted)
            yield name, item, own

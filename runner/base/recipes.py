"""Builds objects from plain data that names them by `_target_`."""

import functools
import importlib
import pkgutil
from collections.abc import Iterator, Mapping
from typing import Any

from runner.base.errors import InputError, suggest
from runner.base.options import Options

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
        else:
            cure = "Its module must be installed, in the working directory or on PYTHONPATH."
        raise InputError(f"_target_ {target} cannot be imported ({error}). {cure}") from error


def options_class(target: str) -> type[Options] | None:
    """The declared options of a built-in target, found without importing the target itself."""
    package, _, name = target.rpartition(".")
    if not package.startswith("runner."):
        return None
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

"""Builds objects from recipes, without Hydra.

A *recipe* is a mapping whose `_target_` is the dotted name of a class or function. Its other keys are the
arguments, which may be recipes themselves.
"""

import functools
import importlib
import pkgutil
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from runner.base.errors import InputError, suggest
from runner.config.options import WHOLE_MODEL, Declaration, Options, children, section_class, with_secrets

RESERVED_KEYS = ("_target_", "_partial_", "_args_")


def is_recipe(value: object) -> bool:
    """Returns whether `value` is a mapping with a `_target_`."""
    return isinstance(value, Mapping) and "_target_" in value


def arguments_of(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keyword arguments of a recipe: all entries except Hydra's reserved keys."""
    return {key: value for key, value in recipe.items() if key not in RESERVED_KEYS}


def locate(target: str) -> Any:
    """Imports and returns the object with this dotted name, or raises an `InputError` with advice."""
    try:
        return pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        owner = getattr(error, "obj", None)
        if target.startswith("__main__"):
            cure = "It was defined in a script or notebook, and exists only there. Move it into a module."
        elif hasattr(owner, "__all__"):
            cure = suggest(target.rpartition(".")[2], owner.__all__)  # type: ignore[union-attr]
        elif isinstance(error, ModuleNotFoundError) and not f"{target}.".startswith(f"{error.name}."):
            cure = f"Install {error.name}, which its module imports."
        else:
            cure = "Its module must be installed, in the working directory or on PYTHONPATH."
        raise InputError(f"_target_ {target} cannot be imported ({error}). {cure}") from error


def options_class(target: str) -> type[Options] | None:
    """Returns the options class of a `_target_`, or None. A built-in target itself is not imported."""
    package, _, name = target.rpartition(".")
    if not target.startswith("runner."):
        declared = getattr(locate(target), "options_class", None)
        return declared if isinstance(declared, type) and issubclass(declared, Options) else None
    try:
        return getattr(importlib.import_module(f"{package}.options"), f"{name}Options", None)
    except ModuleNotFoundError:
        return None


def built_in_targets() -> Iterator[tuple[str, type[Options]]]:
    """Yields the dotted name and the options class of every built-in `_target_`."""
    found = pkgutil.iter_modules(importlib.import_module("runner.domains").__path__, "runner.domains.")
    for package in ("runner.optim", "runner.data", *(module.name for module in found if module.ispkg)):
        for name in getattr(importlib.import_module(package), "__all__", ()):
            if options := options_class(f"{package}.{name}"):
                yield f"{package}.{name}", options


def build(value: Any) -> Any:
    """Returns `value` with every recipe replaced by its object. `_partial_` and `_args_` work as in Hydra."""
    if isinstance(value, list):
        return [build(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    if is_recipe(value):
        is_built_in = str(value["_target_"]).startswith("runner.")
        value = with_secrets(value, options_class(value["_target_"]) if is_built_in else None)
    keywords = {key: build(item) for key, item in arguments_of(value).items()}
    if not is_recipe(value):
        return keywords
    call = functools.partial(locate(value["_target_"]), *build(value.get("_args_", [])), **keywords)
    return call if value.get("_partial_") else call()


def targets_in(value: Any) -> Iterator[str]:
    """Yields every `_target_` that building `value` would call."""
    if is_recipe(value):
        yield str(value["_target_"])
    for _, item in children(value):
        yield from targets_in(item)


def flatten(
    values: Mapping[str, Any], declared: type[Options] | None = None, prefix: str = ""
) -> Iterator[tuple[str, Any, Declaration | None]]:
    """Yields (dotted key, value, declaration or None) for each value in `values`, defaults included.

    `values` is a recipe, or a section whose options class is `declared`. For the mappings whose order affects
    the result, it also yields the list of their keys, under "KEY (order)".
    """
    if is_recipe(values):
        declared = options_class(values["_target_"])
    declarations = {}
    if declared:
        declarations = declared.declared()
        values = {**declared.defaults(), **values}
    for key, value in values.items():
        annotation, rules = declarations.get(key, (None, None))
        if isinstance(value, list) and any(map(is_recipe, value)):
            value = dict(enumerate(value))
        if not isinstance(value, Mapping) or not value:
            yield f"{prefix}{key}", value, rules
            continue
        if key in ("sources", "tasks", "routes"):
            yield f"{prefix}{key} (order)", list(value), rules
        section = section_class(annotation)
        for name, item, own in flatten(value, section, f"{prefix}{key}."):
            yield name, item, _nested_rules(own, rules, is_section=section is not None)


def _nested_rules(
    inner: Declaration | None, outer: Declaration | None, is_section: bool
) -> Declaration | None:
    """Returns the declaration that holds for an option inside a section, or inside a nested part."""
    if inner is None or (outer and outer.machine):
        return outer
    if inner.binds and not is_section:
        return outer  # The paths that a nested part binds are relative to that part, not to this model.
    if outer and inner.binds == WHOLE_MODEL:
        return replace(inner, binds=outer.binds, adapted=inner.adapted or outer.adapted)
    return inner

"""Recognises the config of one of torch's learning-rate schedulers, without importing torch itself."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from runner.config.recipes import built_in_targets, is_recipe, locate, options_class

_DEFAULT_START_LR = 1e-3
_KEY_OF_ALL_PRESETS = "warmup_start_factor"


def is_torch_scheduler(value: Any) -> bool:
    """Returns whether `value` is the recipe of a class or function that makes a scheduler of an optimizer."""
    if not is_recipe(value) or str(value["_target_"]).startswith("runner."):
        return False
    target = locate(value["_target_"])
    if any(base.__name__ == "LRScheduler" for base in getattr(target, "__mro__", ())):
        return True
    with suppress(TypeError, ValueError):  # Compiled code need not have a signature.
        return list(inspect.signature(target).parameters)[:1] == ["optimizer"]
    return False


def split_start_lr(recipe: Mapping[str, Any]) -> tuple[dict[str, Any], Any]:
    """Returns a scheduler's recipe without `start_lr`, which belongs to the optimizer, and that `start_lr`.

    Hydra merges the keys of the chosen built-in schedule into a config that only changes `_target_`. Those
    that still have their defaults are left out, since nobody has set them.
    """
    recipe = dict(recipe)
    own = recipe.get("base_lr", recipe.get("max_lr"))
    start_lr = recipe.pop("start_lr", own if isinstance(own, int | float) else _DEFAULT_START_LR)
    if _KEY_OF_ALL_PRESETS in recipe and not options_class(recipe["_target_"]):
        presets = [
            each.defaults() for _, each in built_in_targets() if _KEY_OF_ALL_PRESETS in each.declared()
        ]
        merged = max(presets, key=lambda each: (len(each.items() & _scalars(recipe)), -len(each)))
        recipe = {key: value for key, value in recipe.items() if key not in merged or merged[key] != value}
    return recipe, start_lr


def _scalars(recipe: Mapping[str, Any]) -> set[tuple[str, Any]]:
    return {(key, value) for key, value in recipe.items() if not isinstance(value, list | Mapping)}

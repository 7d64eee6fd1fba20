"""Lets a config stand for live objects, such as the module and the dataset of a notebook.

A config is plain data, so it holds a recipe in place of each such object. That recipe's `_target_` is
`runner.live_object`, which looks the object up. It can be built only while the script's run is working.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, NamedTuple

from runner.base.errors import InputError
from runner.base.variables import holding
from runner.config.check import resume_command
from runner.config.options import children
from runner.config.recipes import is_recipe

TARGET = "runner.live_object"


class LiveObject(NamedTuple):
    """An object of the user's program."""

    original: Any
    copy: Callable[[], Any] | None = None
    """Makes a further instance of a model, into which the run's checks load weights."""


_objects: ContextVar[Mapping[str, LiveObject] | None] = ContextVar("objects", default=None)
_hands_over_models = ContextVar("hands_over_models", default=False)


def offering(objects: Mapping[str, LiveObject]) -> AbstractContextManager[None]:
    """Lets `live_object` find these objects, by their dotted config keys, within the context."""
    return holding(_objects, objects)


def handing_over_models() -> AbstractContextManager[None]:
    """Makes `live_object` give the user's own model within the context, and not a copy."""
    return holding(_hands_over_models, True)


def live_object(key: str, type: str, digest: str, constants: str) -> Any:
    """Returns a Python object that was given to `runner.start`. Only a saved config calls this function.

    A config can hold only plain data, so a run's `config.yaml` has `_target_: runner.live_object` in place of
    each such object. The run refuses to continue with an object whose digests differ.

    Args:
        key: The dotted config key of the object, such as `model`.
        type: The name of the object's class.
        digest: A digest of the object's code and attributes.
        constants: A digest of the global constants that its code reads.

    Raises:
        InputError: If no script has given that object to `runner.start`.
    """
    if (found := (_objects.get() or {}).get(key)) is None:
        raise InputError(
            f"{key} was a live {type} that a script gave to runner.start, so only a script can use this run. "
            "Call runner.start with the same config and objects: that continues the run, or loads its "
            "weights. The commands and runner.load need parts that the config names by _target_."
        )
    return found.copy() if found.copy and not _hands_over_models.get() else found.original


def live_recipes(config: Any) -> Iterator[dict[str, Any]]:
    """Yields the recipes of the live objects in a config."""
    if is_recipe(config) and config["_target_"] == TARGET:
        yield config
    for _, item in children(config):
        yield from live_recipes(item)


def how_to_continue(config: Mapping[str, Any], run_dir: object) -> str:
    """Returns the sentence that tells a user how to continue a stopped run."""
    if any(live_recipes(config)):
        return f"To continue, call runner.start again, with run_dir={run_dir}."
    return f"Continue with: {resume_command(run_dir)}"

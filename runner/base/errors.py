"""The failures that are told in a few lines, without a traceback."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class InputError(Exception):
    """A mistake in config or data (exit status 2). The message names the key or file, and the cure."""


class RunError(Exception):
    """A run that cannot go on, for a reason that the message gives in full (exit status 1)."""


def suggest(word: object, choices: Iterable[object]) -> str:
    """A sentence with the valid choice nearest to `word`, followed by all of them."""
    names = [str(choice) for choice in choices]
    nearest = difflib.get_close_matches(str(word).lower(), names, n=1, cutoff=0.4)
    guess = f"Did you mean '{nearest[0]}'? " if nearest else ""
    return f"{guess}Valid: {', '.join(names) or 'none'}."


def import_extra(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or says which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"This needs the package {error.name}. In the project's folder, run: pip install '.[{extra}]'"
        ) from error

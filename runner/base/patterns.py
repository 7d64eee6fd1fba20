"""Selects parameters and modules by name."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from runner.base.errors import InputError


def matches(name: str, pattern: str) -> bool:
    """Returns whether a shell pattern matches whole dot-separated parts of `name`, at any position.

    For example, `blocks.0` matches `network.blocks.0.bias`, but `block` does not.
    """
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def select(names: Iterable[str], pattern: str, key: str) -> list[str]:
    """Returns the names that match `pattern`. If none does, raises an `InputError` about the option `key`."""
    names = list(names)
    if found := [name for name in names if matches(name, pattern)]:
        return found
    shown = ", ".join(names[:40]) + (", ..." if len(names) > 40 else "")
    raise InputError(f"{key}: the pattern '{pattern}' matches nothing. The names are: {shown}")

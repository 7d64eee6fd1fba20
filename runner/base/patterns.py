"""Selects parameters and modules by name."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from runner.base.errors import InputError


def matches(name: str, pattern: str) -> bool:
    """Whether a shell pattern matches whole dot-separated parts of `name`, anywhere in it."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def select(names: Iterable[str], pattern: str, key: str) -> list[str]:
    """The names that match. None at all is a mistake in the option `key`."""
    names = list(names)
    if found := [name for name in names if matches(name, pattern)]:
        return found
    shown = ", ".join(names[:40]) + (", ..." if len(names) > 40 else "")
    raise InputError(f"{key}: the pattern '{pattern}' matches nothing. The names are: {shown}")

"""Sets a context variable for the length of a `with` block."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")


@contextmanager
def holding(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Gives `variable` the `value` within the context, and its earlier one afterwards."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)

"""Caches tensors that depend on no sample, also for compiled passes."""

import functools
from collections.abc import Callable
from typing import Any

import torch


class _Traced:
    """Holds, as attributes, the constants that compiled passes read."""


def constant(make: Callable[..., Any]) -> Callable[..., Any]:
    """Caches what `make` returns for hashable arguments.

    The result can be used in training, even if it was first made in inference mode.
    """
    cached = functools.lru_cache(maxsize=128)(torch.inference_mode(False)(make))

    def name_for(*arguments: Any) -> str:
        value = cached(*arguments)
        setattr(_Traced, name := f"constant_{id(value)}", value)
        return name

    # The compiler runs this while it traces, and can keep a name where it could not keep several tensors.
    # `torch.compiler.assume_constant_result` would set the same mark, after seconds of imports.
    name_for._dynamo_marked_constant = True  # type: ignore[attr-defined]

    def lookup(*arguments: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return getattr(_Traced, name_for(*_fixed(arguments)))
        return cached(*arguments)

    return lookup


def _fixed(value: Any) -> Any:
    """Ties the graph that is being traced to the present values of symbolic numbers."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    if isinstance(value, tuple):
        return tuple(_fixed(each) for each in value)
    return guard_scalar(value) if isinstance(value, int | float) else value

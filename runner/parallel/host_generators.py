"""Seeds, compares and restores the global random generators of Python, NumPy and torch on the host."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import numpy as np
import torch

T = TypeVar("T")


def seed_host_generators(seed: int) -> None:
    """Seeds the global generators of Python and NumPy, and torch's generator for the CPU."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def call_watched(function: Callable[[], T]) -> tuple[T, bool]:
    """Calls `function`, and also returns whether it has used any of these generators. It reseeds them."""
    unused = _first_numbers()
    seed_host_generators(0)
    result = function()
    return result, _next_numbers() != unused


def _next_numbers() -> tuple[float, ...]:
    """Draws from each generator. Comparing these numbers is quicker than comparing the states."""
    return random.random(), np.random.random(), torch.rand((), dtype=torch.float64, device="cpu").item()


@cache
def _first_numbers() -> tuple[float, ...]:
    seed_host_generators(0)
    return _next_numbers()


@contextmanager
def restoring_host_generators() -> Iterator[None]:
    """Leaves these generators as they were before the context."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)

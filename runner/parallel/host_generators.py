"""Seeds, compares and restores the global random generators of Python, NumPy and torch on the host."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import torch

T = TypeVar("T")


def seed_host_generators(seed: int) -> None:
    """Seeds the global generators of Python and NumPy, and torch's generator for the CPU."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def call_seeded(function: Callable[[], T], seed: int) -> tuple[T, bool]:
    """Calls `function` with the generators seeded, and also returns whether it has used any of them.

    Afterwards the generators are as `seed` leaves them.
    """

    def next_numbers() -> tuple[float, ...]:
        # Comparing these is quicker than comparing the generators' states.
        numbers = random.random(), np.random.random(), float(torch.rand((), device="cpu"))
        seed_host_generators(seed)
        return numbers

    seed_host_generators(seed)
    unused = next_numbers()
    result = function()
    return result, next_numbers() != unused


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

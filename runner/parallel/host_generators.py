"""Seeds, compares and restores the global random generators of Python, NumPy and torch on the host."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def seed_host_generators(seed: int) -> None:
    """Seeds the global generators of Python and NumPy, and torch's generator for the CPU."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def host_state() -> tuple[Any, ...]:
    """Returns a value that changes whenever one of these generators is used."""
    of_numpy = [np.asarray(part).tobytes() for part in np.random.get_state()]
    return random.getstate(), of_numpy, torch.get_rng_state().numpy().tobytes()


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

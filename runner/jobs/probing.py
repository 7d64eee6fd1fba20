"""What the tests of custom parts have in common: their samples, their mode and their tolerance."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch

from runner.base.seeds import derive_key
from runner.config.training import Training
from runner.contracts import Source
from runner.data.shards import Shards
from runner.parallel.model import ShardedModel


def few_ids(source: Source, count: int) -> list[int]:
    """Returns up to `count` different sample ids. They are the same in every run, and cheap to read."""
    if isinstance(source, Shards):
        return list(range(min(count, len(source))))
    generator = np.random.default_rng(derive_key("probe"))
    return generator.choice(len(source), min(count, len(source)), replace=False).tolist()


@contextmanager
def probing(model: ShardedModel, training: Training) -> Iterator[None]:
    """Lets a test call the model without leaving a trace. All ranks must call the model equally often.

    A compiled model runs eagerly, since the test's batch sizes would decide how later batches are compiled.
    """
    with model.evaluating(), torch.compiler.set_stance("force_eager") if training.compile else nullcontext():
        yield


def rounding_tolerance(training: Training) -> float:
    """Returns the relative difference up to which two results count as equal in the run's precision."""
    if training.precision == "fp64":
        return 1e-9
    return 1e-4 if training.precision == "fp32" and not training.tf32 else 1e-2

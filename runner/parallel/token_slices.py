"""Sets up context parallelism for a `Sliceable` model, whose ranks each hold a slice of the tokens.

The model gets an all-to-all over a group of data-parallel ranks. There is a group for each size that a batch
may need.
"""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, cast

from torch import Tensor, nn

from runner.config.options import OptionError
from runner.config.training import Training
from runner.contracts import Sliceable
from runner.parallel.exchange import AllToAll
from runner.parallel.world import World


def connect_slices(models: Iterable[nn.Module], world: World, training: Training) -> None:
    """Makes the groups, and hands each task's model the exchange within them. All ranks must call it."""
    groups = {
        size: cast(World, world.subworld(world.mesh.slice_groups(size))).device_group
        for size in world.mesh.slice_counts(training.context_parallel)
        if size > 1
    }
    if groups and training.captures_graphs:
        problem = (
            "CUDA graphs do not work with context parallelism over tokens. Use "
            "training.compile_mode=default, or training.context_parallel=1."
        )
        raise OptionError("training.compile_mode", training.compile_mode, problem)
    with world.no_timeout.failing_together():
        for model in models if groups else ():
            if not isinstance(model, Sliceable):
                problem = f"a {type(model).__name__} cannot run on a slice of the tokens. Set it to 1."
                raise OptionError("training.context_parallel", training.context_parallel, problem)
            model.use_exchange(partial(_exchange, groups))


def _exchange(groups: Mapping[int, Any], parts: Tensor) -> Tensor:
    """Implements `Exchange`. The shape selects the group, so a recomputed pass needs no state to find it."""
    ones = [1] * len(parts)
    return AllToAll.apply(parts, parts, ones, ones, groups[len(parts)])

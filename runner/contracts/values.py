"""The plain values that the engine and a domain hand to each other."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor, nn

Batch = Any
"""Dicts, lists and named tuples. Leaves with a method `to` are moved to the device; the others stay."""

Recipe = dict[str, Any]
"""JSON data that builds an object: a `_target_` and its arguments, which may be recipes themselves."""

Arrays = dict[str, np.ndarray]

Forward = Callable[..., Any]
"""The model as a task sees it: only to be called. Autocast and sharding happen inside the call."""


@dataclass(frozen=True, kw_only=True)
class Progress:
    """Where the run stands before an update."""

    step: int
    total_steps: int
    lr_ratio: float
    """The scheduled rate over `schedule.start_lr`."""
    source: str
    update_key: int
    clock: int = 0
    clock_end: int = 0
    """What schedules count (steps, samples or tokens): how many so far, and how many in the whole run."""
    counts: Mapping[str, float] = field(default_factory=dict, compare=False)
    """The divisor of each loss term that has labels, over all ranks. Empty until the update begins."""


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The parameters and persistent buffers; one that is shared appears once, under its first name."""
    persistent = set(map(id, module.state_dict(keep_vars=True).values()))
    buffers = {name: buffer for name, buffer in module.named_buffers() if id(buffer) in persistent}
    return {**dict(module.named_parameters()), **buffers}

"""Defines the plain values that the engine and a domain pass to each other."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor, nn

Batch = Any
"""What `Task.collate` returns: nested dicts, lists and named tuples, usually of tensors.

The engine moves each leaf that has a method `to` to the device, and leaves the others as they are.
"""

Recipe = dict[str, Any]
"""JSON data that builds an object: a `_target_` and its arguments, which may be recipes themselves."""

Arrays = dict[str, np.ndarray]
"""NumPy arrays by name."""

Forward = Callable[..., Any]
"""The model as a task sees it: a function with the arguments of the model's `forward`.

It adds autocast and sharding to the call, and has none of the model's attributes.
"""


@dataclass(frozen=True, kw_only=True)
class Progress:
    """Describes where a run stands before a step. `Task.loss_weights` and callbacks get it."""

    step: int
    """The number of steps before this one."""
    total_steps: int
    """The length of the run, in steps."""
    lr_ratio: float
    """The current learning rate divided by `schedule.start_lr`."""
    source: str
    """The name of the source in `data=mix` that the batch comes from, or else the empty string."""
    update_key: int
    """The seed of this step, the same as `Draw.update_key`."""
    clock: int = 0
    """The steps, samples or tokens so far, whichever `training.clock` names. Schedules count in this unit."""
    clock_end: int = 0
    """The length of the run, in the unit of `clock`."""
    counts: Mapping[str, float] = field(default_factory=dict, compare=False)
    """The divisor of each loss term that has labels, summed over all ranks. Empty until the update begins."""


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Returns a module's parameters and persistent buffers. A shared one appears once, by its first name."""
    persistent = set(map(id, module.state_dict(keep_vars=True).values()))
    buffers = {name: buffer for name, buffer in module.named_buffers() if id(buffer) in persistent}
    return {**dict(module.named_parameters()), **buffers}

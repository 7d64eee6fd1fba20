"""Defines one update of the weights: its input, its outcome, and the callbacks around it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor, nn

from runner.contracts.task import Task
from runner.contracts.values import Batch, Progress


@dataclass(frozen=True)
class MicroBatch:
    """Holds the samples that one rank processes at once.

    A rank that has no samples left runs a dummy batch of weight zero, so that its collectives still match.
    """

    batch: Batch
    """The result of `Task.collate`."""
    counts: Mapping[str, float]
    """The result of `Task.counts` for this batch. It is empty for a dummy batch, and in validation."""
    is_dummy: bool
    """Whether it only stands in for a batch, and must not count in any loss or metric."""
    num_slices: int = 1
    """The number of data-parallel ranks that have these samples, and share their tokens."""


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """Describes what one update did, for `Callback.after_update`. It is the same on all ranks."""

    values: dict[str, float]
    """The values to log: `loss`, `loss/<term>` for each term that had labels, and the update rule's own."""
    task_values: dict[str, float] = field(default_factory=dict)
    """The result of `Task.logged_values`, which is logged too."""
    applied: bool = True
    """Whether the weights were updated. It is False if the step was skipped."""
    is_nan: bool = False
    """Whether the step was skipped for a non-finite value, other than an overflow of fp16's loss scaling."""


class Callback(Protocol):
    """Runs custom code on every rank at each step. List it in `training.callbacks`. It needs no base class.

    A callback has any of these three methods, which run with autograd off:

    - `before_step(model, progress)` runs before the optimizer. It sees the clipped and unscaled gradients of
      the whole batch, and may change them.
    - `after_update(model, progress, outcome)` runs after each update.
    - `after_validation(model, progress, metrics)` runs after each validation that the config schedules.

    Each returns None, a dict of values to log, or True to end the run after this step. At ZeRO stages 2 and
    3, the parameters are DTensors.

    If a callback has `state_dict` and `load_state_dict`, checkpoints include its state. That state must be
    the same on all ranks. It is a flat dict of tensors, arrays, numbers, lists of numbers and None.
    """

    def after_update(
        self, model: nn.Module, progress: Progress, outcome: Outcome
    ) -> Mapping[str, float] | bool | None:
        """Runs after each update."""


class UpdateRule(Protocol):
    """Turns one batch into new weights, either with a gradient optimizer or with the Kalman filter."""

    @property
    def is_in_doubt(self) -> bool:
        """Whether the latest update may have begun to diverge. It is the same on all ranks."""

    def update(self, task: Task, micro_batches: Sequence[MicroBatch], progress: Progress) -> Outcome:
        """Makes one update. All ranks must call it, with the same number of micro-batches."""

    def state_bytes(self) -> int:
        """Returns the size of this rank's optimizer state, in bytes."""

    def reset(self) -> None:
        """Discards the optimizer state that earlier updates have built up."""

    def state(self) -> dict[str, Tensor]:
        """Returns this rank's share of the state, for a checkpoint. All ranks must call it.

        The tensors are whole, and their names do not depend on the layout.
        """

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        """Loads what this rank needs from `saved`, which holds the `state()` of all ranks together."""

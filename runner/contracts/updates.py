"""One update of the weights: what goes in, what comes out, and who is told."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor, nn

from runner.contracts.task import Task
from runner.contracts.values import Batch, Progress


@dataclass(frozen=True)
class MicroBatch:
    """The samples that one rank processes at once.

    A rank that has no samples left runs a dummy batch of weight zero, so that its collectives still match.
    """

    batch: Batch
    counts: Mapping[str, float]
    is_dummy: bool


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What one update did, the same on all ranks."""

    values: dict[str, float]
    """`loss`, each term that had labels as `loss/<term>`, and the rule's own figures."""
    applied: bool = True
    is_nan: bool = False
    """Skipped for a reason other than the loss scale."""


class Callback(Protocol):
    """Called on every rank after each update. With `state_dict` and `load_state_dict`, it is checkpointed.

    Its state is a flat dict of tensors, the same on all ranks. At stages 2 and 3, parameters are DTensors.
    It may have `before_step(model, progress)` too, or instead, which sees and may change the whole batch's
    gradients, clipped and unscaled, before the optimizer does.
    """

    def after_update(
        self, model: nn.Module, progress: Progress, outcome: Outcome
    ) -> Mapping[str, float] | None:
        """May return values to log."""


class UpdateRule(Protocol):
    """Turns one batch into new weights."""

    def update(self, task: Task, micro_batches: Sequence[MicroBatch], progress: Progress) -> Outcome:
        """Called on all ranks with equally many micro_batches."""

    def state_bytes(self) -> int:
        """The memory that this rank's state takes."""

    def reset(self) -> None:
        """Forgets what earlier updates taught it."""

    def state(self) -> dict[str, Tensor]:
        """This rank's share of the state: whole tensors, under names that no layout changes. Collective."""

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        """Takes what this rank needs from all ranks' shares together."""

"""The cool-down of a fork, which takes every learning rate in a line from its present value to zero."""

from dataclasses import dataclass
from typing import NamedTuple


class SchedulePoint(NamedTuple):
    """Says where to read the schedules for one update."""

    clock: int
    total: int
    factor: float = 1.0
    """Multiplies the learning rates that the schedules give there."""


@dataclass(frozen=True)
class Cooldown:
    """Holds the schedules at one point, and lowers their learning rates linearly until the run ends.

    All else that a schedule sets, such as the momentum and the weight decay, keeps its value at that point.
    """

    start: int
    """The clock at the first update of the cool-down."""
    held: SchedulePoint
    """Where the schedules would have been read for that update."""


def schedule_point(clock: int, total: int, cooldown: Cooldown | None) -> SchedulePoint:
    """Returns where the schedules are read for the update at `clock`, in a run of length `total`."""
    if cooldown is None:
        return SchedulePoint(clock, total)
    remaining = (total - clock) / (total - cooldown.start)
    return cooldown.held._replace(factor=cooldown.held.factor * remaining)

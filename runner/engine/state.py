"""Defines the state of a run, apart from its tensors."""

import copy
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from runner.data.plan import Cursor
from runner.optim.cooldown import Cooldown, SchedulePoint

Totals = dict[str, list[float]]
"""The sum and the count of each metric."""


def add_to(totals: Totals, values: Mapping[str, float]) -> None:
    """Adds one value of each metric to `totals`, in place."""
    for name, value in values.items():
        total, count = totals.get(name, (0.0, 0))
        totals[name] = [total + value, count + 1]


def means_of(totals: Totals) -> dict[str, float]:
    """Returns the mean of each metric."""
    return {name: total / count for name, (total, count) in totals.items()}


@dataclass(kw_only=True)
class RunState:
    """Holds the counters and metrics that change during a run. A checkpoint stores the fields as JSON."""

    total_steps: int
    clock_end: int
    """The length of the run in the unit of `training.clock`: steps, samples or tokens."""
    cursor: Cursor = field(default_factory=Cursor)
    skipped_steps: int = 0
    """The number of updates that were not applied, for any reason."""
    nan_steps: int = 0
    """The number of skipped updates that were not caused by an overflow of the float16 loss scale."""
    flops: float | None = None
    """The model FLOPs of all steps so far, or None if the latest step was made without `diagnostics.cost`."""
    interval: Totals = field(default_factory=dict)
    """The sum and the count of each training metric since the last log entry."""
    scores: dict[str, float] = field(default_factory=dict)
    """The metrics of the latest validation, which was made at `validated_step`."""
    validated_step: int | None = None
    rankings: dict[str, list[dict[str, float]]] = field(default_factory=dict)
    """The `step` and `score` of the best validations, best first, under the keys `best` and `best_ema`."""
    validations_since_best: int = 0
    couplings: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The fields of each task's `Coupling`, as the run's first start found it, unless that is the default."""
    num_amendments: int = 0
    """How many of the recorded `resume.*` amendments have been applied."""
    cooldown: Cooldown | None = None
    """The cool-down that a fork has begun."""
    log_bytes: dict[str, int] = field(default_factory=dict)
    """The length of each log file, such as `metrics.jsonl`. A resumed run cuts the file back to it."""

    @property
    def step(self) -> int:
        """The number of updates so far, including the skipped ones."""
        return self.cursor.step

    @property
    def schedule_length(self) -> int:
        """The length for which the schedules are laid out. A cool-down leaves it as it was."""
        return self.cooldown.held.total if self.cooldown else self.clock_end

    def accumulate(self, values: Mapping[str, float]) -> None:
        """Adds `values` to the means that the next log entry will show."""
        add_to(self.interval, values)

    def take_means(self) -> dict[str, float]:
        """Returns the mean of each accumulated value, and starts a new logging interval."""
        means = means_of(self.interval)
        self.interval = {}
        return means

    def as_json(self) -> dict[str, Any]:
        """Returns a copy of the state as JSON data."""
        return asdict(self)

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        """Rebuilds a state from the result of `as_json`."""
        values = copy.deepcopy(dict(values))
        if cooldown := values.get("cooldown"):
            values["cooldown"] = Cooldown(cooldown["start"], SchedulePoint(*cooldown["held"]))
        return cls(**{**values, "cursor": Cursor(**values["cursor"])})

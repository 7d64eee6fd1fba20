"""All that changes during a run besides tensors. A checkpoint stores it as JSON."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from runner.data.plan import Cursor


@dataclass(kw_only=True)
class RunState:
    total_steps: int
    clock_end: int
    """The run's length in the unit that schedules count."""
    cursor: Cursor = field(default_factory=Cursor)
    skipped_steps: int = 0
    nan_steps: int = 0
    interval: dict[str, list[float]] = field(default_factory=dict)
    """Sum and count of each value since the last logged row."""
    scores: dict[str, float] = field(default_factory=dict)
    validated_step: int | None = None
    rankings: dict[str, list[dict[str, float]]] = field(default_factory=dict)
    """Step and score of the best validations, best first, under `best` and `best_ema`."""
    validations_since_best: int = 0
    num_amendments: int = 0
    log_bytes: dict[str, int] = field(default_factory=dict)
    """The length of each file of rows."""

    @property
    def step(self) -> int:
        """Updates done, skipped ones included."""
        return self.cursor.step

    def note(self, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            total, count = self.interval.get(name, (0.0, 0))
            self.interval[name] = [total + value, count + 1]

    def take_means(self) -> dict[str, float]:
        interval, self.interval = self.interval, {}
        return {name: total / count for name, (total, count) in interval.items()}

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        return cls(**{**values, "cursor": Cursor(**values["cursor"])})

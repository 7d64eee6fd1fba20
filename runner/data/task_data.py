"""A named data set together with the task that learns from it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from runner.contracts import Source, Task


@dataclass(frozen=True)
class Split:
    """A source with its tables, which are asked for once."""

    source: Source

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.asarray(self.source.sizes())

    @cached_property
    def mean_size(self) -> float:
        """The mean, of a part if there are millions."""
        return float(self.sizes[:: len(self.sizes) // 1_000_000 + 1].mean())

    @cached_property
    def costs(self) -> np.ndarray:
        return np.asarray(self.source.costs(), dtype=np.float64)


@dataclass(frozen=True, kw_only=True)
class TaskData:
    name: str
    """Prefixes its scores; empty if the run has no other."""
    source_name: str
    """What its task calls it."""
    task: Task
    splits: dict[str, Split]
    """`train`, and `val` and `test` if there are any."""
    ratio: float = 1
    batch_size: int | None = None

    def with_prefix(self, key: str) -> str:
        return f"{self.name}/{key}" if self.name else key

    def select_metrics(self, row: dict[str, Any]) -> dict[str, Any]:
        """A logged row as it would be if the run had no other data."""
        prefix = self.with_prefix("")
        shared = {key: value for key, value in row.items() if "/" not in key}
        return shared | {
            key.removeprefix(prefix): value for key, value in row.items() if key.startswith(prefix)
        }

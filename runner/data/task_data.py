"""Describes one data set to the engine: its name, its splits, and the task that learns from it."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from runner.contracts import Source, Task
from runner.data.metrics import Metrics


@dataclass(frozen=True)
class Split:
    """Holds the source of one split, and caches its sizes and costs."""

    source: Source

    @cached_property
    def sizes(self) -> np.ndarray:
        """(samples,) the number of tokens in each sample."""
        return np.asarray(self.source.sizes())

    @cached_property
    def mean_size(self) -> float:
        """The mean number of tokens in a sample. It is estimated from at most a million samples."""
        return float(self.sizes[:: len(self.sizes) // 1_000_000 + 1].mean())

    @cached_property
    def costs(self) -> np.ndarray:
        """(samples,) the work for each sample, by which the load is balanced over the ranks."""
        return np.asarray(self.source.costs(), dtype=np.float64)


@dataclass(frozen=True, kw_only=True)
class TaskData:
    """One data set with its task. A run has one of these for each source of each task."""

    name: str
    """The prefix of its metrics. Empty if the run has a single data set and no `tasks`."""
    source_name: str
    """The name by which its task knows it: its key in a `Mix`, or else empty."""
    task: Task
    splits: dict[str, Split]
    """The splits that exist, out of `train`, `val` and `test`."""
    ratio: float = 1
    """How often it is trained on, relative to the other data sets. See `SourceInfo.ratio`."""
    batch_size: int | None = None
    metrics: Metrics | None = None
    """The metrics that the config adds to those of the task."""

    def direction(self, metric: str) -> Literal["min", "max"] | None:
        """Returns whether a lower or a higher value of a metric is better, or None if that is unknown."""
        if self.metrics and metric in self.metrics:
            return self.metrics.direction(metric)
        return self.task.metric_direction(metric)

    def with_prefix(self, key: str) -> str:
        """Returns `NAME/key`, or just `key` if the data set has no name."""
        return f"{self.name}/{key}" if self.name else key

    def select_metrics(self, entry: dict[str, Any]) -> dict[str, Any]:
        """Returns a log entry as it would be if the run had only this data set.

        The result has this data set's metrics without their prefix, and the values that have no prefix.
        """
        prefix = self.with_prefix("")
        shared = {key: value for key, value in entry.items() if "/" not in key}
        return shared | {
            key.removeprefix(prefix): value for key, value in entry.items() if key.startswith(prefix)
        }


def sources_by_name(task_data: Iterable[TaskData]) -> dict[str, Source]:
    """Returns the source of every split of these data sets, by names such as `train` or `NAME/val`."""
    return {data.with_prefix(name): split.source for data in task_data for name, split in data.splits.items()}

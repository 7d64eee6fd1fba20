"""Defines a run's objective: the metric that best models, early stopping and searches all follow."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Literal

from runner.base.errors import InputError, suggest
from runner.config.monitoring import Best
from runner.config.options import OptionError
from runner.data.task_data import TaskData


class Goal:
    """Names the objective, and says in which direction it improves.

    `validated` are the data sets that have a validation split. With several of them, the objective is the
    mean of one metric of each, unless `best.score` starts with the name of one data set.
    """

    def __init__(self, options: Best, validated: Sequence[TaskData]) -> None:
        self._options = options
        score = options.score or ""
        named = [data for data in validated if data.name and score.startswith(data.with_prefix(""))]
        if named:
            self._metrics = [(named[0], score.removeprefix(named[0].with_prefix("")))]
        else:
            self._metrics = [(data, score or _main_metric(data)) for data in validated]
        self.names = [data.with_prefix(metric) for data, metric in self._metrics]
        """The names under which the metrics of the objective are logged."""

    @cached_property
    def mode(self) -> Literal["min", "max"]:
        """Whether lower or higher is better. Raises an `OptionError` if nothing says which."""
        if self._options.mode:
            return self._options.mode
        directions = {data.direction(metric) for data, metric in self._metrics}
        if not self._options.score:  # A task's main metric is an error, unless the task says otherwise.
            directions = {direction or "min" for direction in directions} or {"min"}
        if directions == {"min"}:
            return "min"
        if directions == {"max"}:
            return "max"
        problem = f"it is unknown whether a lower or a higher {' and '.join(self.names)} is better."
        raise OptionError("best.mode", None, f"{problem} Give best.mode=min or best.mode=max.")

    def value(self, metrics: Mapping[str, float]) -> float | None:
        """Returns the objective, or None if `metrics` lacks a part of it."""
        if not self.names or any(name not in metrics for name in self.names):
            return None
        return sum(metrics[name] for name in self.names) / len(self.names)

    def required_value(self, metrics: Mapping[str, float]) -> float:
        """Returns the objective, or raises an `InputError` that suggests the metrics that do exist."""
        if (value := self.value(metrics)) is not None:
            return value
        missing = next((name for name in self.names if name not in metrics), "")
        cure = suggest(missing, metrics) if metrics else "The run has no validation data. Give data.val."
        if metrics and not self._options.score:
            raise InputError(f"The task's objective '{missing}' is not among its metrics. {cure}")
        raise OptionError("best.score", self._options.score, f"there is no such validation metric. {cure}")


def _main_metric(data: TaskData) -> str:
    if not hasattr(data.task, "objective"):
        raise InputError("The task needs an attribute objective: the name of its main metric.")
    return data.task.objective

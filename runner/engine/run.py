"""Holds the parts of a run that the training loop works with."""

import logging
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from runner.contracts import Answer, Prompt, UpdateRule
from runner.data.loader import Loader, RankBatch
from runner.data.watch import DataWatch
from runner.engine.best import BestModels
from runner.engine.hooks import Hook, UserCallback, WeightAverage
from runner.engine.monitor import Monitor
from runner.engine.saving import SavedWeights
from runner.engine.state import RunState
from runner.engine.stopping import Stop, Stopper
from runner.engine.timeline import Timeline
from runner.parallel.model import ShardedModel
from runner.report.metrics import LogEntry
from runner.report.reporter import Reporter
from runner.store.checkpoints import CheckpointWriter
from runner.store.model_file import SavedModel
from runner.store.run_directory import RunDirectory

log = logging.getLogger(__name__)

Answers = dict[str, tuple[Prompt, Answer]]
"""Each of `validation.prompts` with its answer, by the name that it has in the log."""


@dataclass(kw_only=True)
class Run:
    """Holds everything that the loop needs on one rank. `runner.jobs` builds it from the config."""

    state: RunState
    model: ShardedModel
    model_header: SavedModel
    """The contents of the model file, without the weights."""
    rule: UpdateRule
    hooks: dict[str, Hook]
    """The hooks, by the name under which a checkpoint stores their state."""
    average: WeightAverage | None
    best: BestModels
    answer_prompts: Callable[[], Answers | None] = dict
    """Answers `validation.prompts` with the present weights. It gives None if a stop signal interrupts it."""
    loader: Loader
    timeline: Timeline
    stopper: Stopper
    watch: DataWatch
    monitor: Monitor
    directory: RunDirectory
    writer: CheckpointWriter
    weights: SavedWeights
    saved_step: int | None
    """The step of the latest checkpoint."""
    provenance: Mapping[str, Any] = field(default_factory=dict)
    """The amendments, and the other parts of the provenance that a checkpoint keeps as a backup."""
    stop: Stop | None = None
    """The reason why this start ends before the run does, once the ranks have agreed on one."""
    has_validated: bool = False
    """Whether this process has started a validation."""
    inspected_step: int | None = None
    """The latest step at which a task inspected the model."""
    task_log_entries: dict[str, list[LogEntry]] = field(default_factory=dict)
    """For each data set, the log entries that have been passed to `Task.write_logs`."""
    batches: Generator[RankBatch, None, None] = field(init=False)
    """The training batches of all remaining steps. The loader's workers start with the first."""

    def __post_init__(self) -> None:
        self.batches = self._remaining_batches()

    def _remaining_batches(self) -> Generator[RankBatch, None, None]:
        state = self.state
        while state.step < state.total_steps:
            # An amendment may change the order of the data, so no batch is loaded beyond the next one.
            last_step = min([state.total_steps, *(each["step"] for each in self.pending_amendments())])
            batches = self.loader.training_batches(self.timeline.plan, state.cursor, last_step)
            with closing(batches):
                yield from batches

    def close(self) -> None:
        """Ends the loader's workers."""
        self.batches.close()

    def restart_batches(self) -> None:
        """Drops the batches that are loaded ahead. New workers then load them again."""
        self.batches.close()
        self.batches = self._remaining_batches()

    @property
    def reporter(self) -> Reporter:
        """Where the run's metrics and figures go."""
        return self.monitor.reporter

    @property
    def is_over(self) -> bool:
        """Whether this start has no more steps to make, because the run has ended or is stopped."""
        state = self.state
        due = (each for each in self.pending_amendments() if each["step"] <= state.step)
        is_extended = any((each["extend_to"] or 0) > state.step for each in due)
        return self.stop is not None or (state.step >= state.total_steps and not is_extended)

    def end_if_asked(self) -> None:
        """Makes this step the run's last if a callback on any rank has asked for that. All ranks call it."""
        callbacks = [hook for hook in self.hooks.values() if isinstance(hook, UserCallback)]
        requests = [callback.take_stop_request() for callback in callbacks]
        if requests and any(self.model.world.host.max(requests)):
            log.info("A callback ends the run at step %d.", self.state.step)
            self.state.total_steps = self.state.step

    def pending_amendments(self) -> list[dict[str, Any]]:
        """Returns the recorded `resume.*` options that have not been applied yet, oldest first."""
        return self.provenance["amendments"][self.state.num_amendments :]

    def summary(self) -> dict[str, Any]:
        """Returns the entries of `summary.json` that describe the progress and the results so far."""
        state, goal = self.state, self.best.goal
        chosen = self.best.chosen(state)
        summary: dict[str, Any] = {
            "step": state.step,
            "total_steps": state.total_steps,
            "skipped_steps": state.skipped_steps,
            "val": state.scores,
            "objective": chosen["score"] if chosen else goal.value(state.scores),
            "objective_mode": goal.mode,
            "objective_scores": goal.names,
            "objective_step": chosen["step"] if chosen else state.validated_step,
        }
        if self.best.options.num_kept:
            summary |= state.rankings
        return summary | self.monitor.summary(state)

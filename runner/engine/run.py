"""One rank's parts of a run in progress."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from runner.contracts import UpdateRule
from runner.data.loader import Loader
from runner.engine.best import BestModels
from runner.engine.hooks import Hook, WeightAverage
from runner.engine.monitor import Monitor
from runner.engine.state import RunState
from runner.engine.stopping import Stopper
from runner.engine.timeline import Timeline
from runner.parallel.model import ShardedModel
from runner.report.reporter import Reporter
from runner.store.checkpoints import CheckpointWriter
from runner.store.model_file import SavedModel
from runner.store.run_directory import RunDirectory


@dataclass(kw_only=True)
class Run:
    state: RunState
    model: ShardedModel
    model_header: SavedModel
    """The model as it is saved, less the weights."""
    rule: UpdateRule
    hooks: Mapping[str, Hook]
    """By the name under which their state is saved."""
    average: WeightAverage | None
    best: BestModels
    loader: Loader
    timeline: Timeline
    stopper: Stopper
    monitor: Monitor
    reporter: Reporter
    directory: RunDirectory
    writer: CheckpointWriter
    amendments: Sequence[Mapping[str, Any]]
    saved_step: int | None
    has_validated: bool = False

    def summary(self) -> dict[str, Any]:
        state, names = self.state, self.best.objectives
        objectives = [state.scores[name] for name in names if name in state.scores]
        summary = {
            "step": state.step,
            "total_steps": state.total_steps,
            "skipped_steps": state.skipped_steps,
            "val": state.scores,
            "objective": sum(objectives) / len(objectives) if objectives else None,
            "objective_scores": list(names),
            **(state.rankings if self.best.options.keep else {}),
        }
        if self.monitor.seconds_to_first_step is not None:
            summary["seconds_per_step"] = self.monitor.seconds_per_step
            summary["seconds_to_first_step"] = self.monitor.seconds_to_first_step
        return summary

"""Says what a start of a run begins with: nothing, or the run's newest checkpoint."""

from collections.abc import Mapping
from pathlib import Path

from torch import nn

from runner.contracts import Recipe, Source, UpdateRule
from runner.engine.hooks import Hook
from runner.engine.state import RunState
from runner.engine.timeline import Timeline
from runner.parallel.model import ShardedModel
from runner.store.checkpoints import Checkpoint


class Start:
    """Starts a new run, or one that resumes. The subclass `ForkStart` starts a fork."""

    def __init__(self, checkpoint: Checkpoint | None) -> None:
        self.checkpoint = checkpoint
        """The checkpoint that the weights and all other state come from."""
        self.is_resuming = checkpoint is not None
        """Whether `checkpoint` is one of the run's own, and not that of a fork's parent."""
        self.has_new_parts = checkpoint is None
        """Whether the model, loss and data are used together for the first time, and so need their checks."""
        self.trained_before: list[Source] = []
        """The data of another run that these weights were trained on. Only rank 0 has it."""

    def check_model(self, recipe: Recipe, module: nn.Module) -> None:
        """Refuses a newly built model that cannot go on from the checkpoint. All ranks must call it."""

    def first_state(self, timeline: Timeline) -> RunState:
        """Returns the state in which this start begins."""
        if self.checkpoint is None:
            return timeline.first_state()
        return RunState.from_json(self.checkpoint.content["state"])

    def restore(self, model: ShardedModel, rule: UpdateRule, hooks: Mapping[str, Hook]) -> None:
        """Loads the state of the optimizer and of each hook. All ranks must call it."""
        if self.checkpoint:
            rule.restore(self.checkpoint.tensors.within("optimizer"))
            for name, hook in hooks.items():
                hook.restore(self.checkpoint.tensors.within(name))

    def take_over_files(self, best_files: set[Path]) -> None:
        """Puts into the run directory what the state refers to, if it is not there. Only rank 0 calls it."""

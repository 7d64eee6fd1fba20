"""Keeps the best validated models on disk, and decides on early stopping."""

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from runner.base.errors import InputError
from runner.base.followed import present
from runner.config.monitoring import Best
from runner.engine.goal import Goal
from runner.engine.saving import SavedWeights
from runner.engine.state import RunState
from runner.parallel.world import raised_by_all
from runner.store.run_directory import RunDirectory

_RANKINGS = ("best", "best_ema")


@dataclass
class BestModels:
    """Ranks the validated models by the `best.*` options, and manages their files.

    There are two kinds of ranking: `best` for the trained weights, and `best_ema` for their moving average.
    The rankings themselves are part of the `RunState`, so that checkpoints hold them.
    """

    options: Best
    weights: SavedWeights
    directory: RunDirectory
    goal: Goal
    _files_of_checkpoints: deque[set[Path]] = field(default_factory=lambda: deque(maxlen=2))

    @property
    def is_enabled(self) -> bool:
        """Whether the run ranks its models, either to keep the best or to stop early."""
        return bool(self.options.keep or self.options.patience)

    def consider(self, state: RunState, kind: str, metrics: Mapping[str, float]) -> None:
        """Ranks the model's current weights, and writes them to a file if they are among the best.

        All ranks must call it. A tie goes to the earlier step, and a non-finite metric is never ranked.
        """
        if not self.is_enabled or state.step < self.options.start_step:
            return
        entry = {"step": state.step, "score": self.goal.required_value(metrics)}
        entries = list(state.rankings.get(kind, []))
        if math.isfinite(entry["score"]):
            entries.append(entry)
        sign = 1 if self.goal.mode == "min" else -1
        ranking = sorted(entries, key=lambda each: sign * each["score"])[: max(self.options.num_kept, 1)]
        state.rankings[kind] = ranking
        if kind == "best":
            is_new_best = ranking[:1] == [entry]
            state.validations_since_best = 0 if is_new_best else state.validations_since_best + 1
            if not ranking and self.is_out_of_patience(state):
                message = (
                    f"The objective {', '.join(self.goal.names)} was not finite in any validation, so "
                    "best.patience has no best model. A loss that compares samples may need more of them "
                    "than the last validation batch has. Change the batch size, or best.score."
                )
                raise raised_by_all(InputError(message))
        if self.options.num_kept and entry in ranking:
            self.weights.write_model(self.directory.best_file(kind, state.step))

    def chosen(self, state: RunState) -> dict[str, float] | None:
        """Returns the `step` and `score` of the best model if the run stands for it, and not for its last.

        That is so with `best.patience`, which by design trains on beyond the best model.
        """
        ranking = state.rankings.get("best")
        return ranking[0] if ranking and self.options.patience and self.options.num_kept else None

    def is_out_of_patience(self, state: RunState) -> bool:
        """Returns whether `best.patience` validations in a row have brought no new best model."""
        return self.options.patience is not None and state.validations_since_best >= self.options.patience

    def is_nearly_out_of_patience(self, state: RunState) -> bool:
        """Returns whether the next validation ends the run unless it brings a new best model."""
        return self.options.patience is not None and state.validations_since_best + 1 >= self.options.patience

    def files(self, state: RunState) -> set[Path]:
        """Returns the files of the models in both rankings."""
        if not self.options.num_kept:
            return set()
        return {
            self.directory.best_file(kind, int(entry["step"]))
            for kind, ranking in state.rankings.items()
            for entry in ranking
        }

    def note_checkpoint(self, state: RunState) -> None:
        """Protects the files that a checkpoint of `state` refers to from `prune`.

        This holds for the last two checkpoints, since a run may resume from either of them.
        """
        self._files_of_checkpoints.append(self.files(state))

    def prune(self, state: RunState, *, is_final: bool = False) -> None:
        """Deletes the files of models that have left the rankings. Only rank 0 calls it.

        With `is_final`, it also deletes those that only an earlier checkpoint refers to.
        """
        if not self.options.num_kept:
            return
        needed = self.files(state)
        if not is_final:
            # The run directory may have been renamed since.
            needed.update(present(path) for files in self._files_of_checkpoints for path in files)
        for kind in _RANKINGS:
            for path in set((self.directory.path / kind).glob("step_*.safetensors")) - needed:
                path.unlink()

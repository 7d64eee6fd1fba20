"""Ranks the validated models, keeps the best on disk, and says when patience has run out."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from runner.base.errors import suggest
from runner.config.options import OptionError
from runner.config.settings import Best
from runner.engine.state import RunState
from runner.parallel.model import ShardedModel
from runner.store.model_file import SavedModel
from runner.store.run_directory import RunDirectory

KINDS = ("best", "best_ema")


@dataclass
class BestModels:
    options: Best
    model: ShardedModel
    model_header: SavedModel
    directory: RunDirectory
    objectives: Sequence[str]
    _checkpointed: deque[set[Path]] = field(default_factory=lambda: deque(maxlen=2))

    @property
    def is_enabled(self) -> bool:
        return bool(self.options.keep or self.options.patience)

    def ranking_value(self, scores: Mapping[str, float]) -> float:
        """With no score named, the mean of the tasks' main ones."""
        names = [self.options.score] if self.options.score else self.objectives
        if not names or any(name not in scores for name in names):
            cure = suggest(self.options.score, scores) if scores else "Ranking needs validation data."
            raise OptionError("best.score", self.options.score, f"there is no such validation score. {cure}")
        return sum(scores[name] for name in names) / len(names)

    def consider(self, state: RunState, kind: str, scores: Mapping[str, float]) -> None:
        """Ranks the weights that are in the model now. A tie goes to the earlier step. Collective."""
        if not self.is_enabled or state.step < self.options.start_step:
            return
        entry = {"step": state.step, "score": self.ranking_value(scores)}
        sign = 1 if self.options.mode == "min" else -1
        entries = state.rankings.get(kind, []) + [entry] * math.isfinite(entry["score"])
        ranking = sorted(entries, key=lambda each: sign * each["score"])[: max(self.options.keep, 1)]
        state.rankings[kind] = ranking
        if kind == "best":
            state.validations_since_best = 0 if ranking[:1] == [entry] else state.validations_since_best + 1
        if self.options.keep and entry in ranking:
            path = self.directory.best_file(kind, state.step)
            self.model.call_with_full_weights(
                lambda weights: replace(self.model_header, weights=weights).write(path)
            )

    def is_out_of_patience(self, state: RunState) -> bool:
        return self.options.patience is not None and state.validations_since_best >= self.options.patience

    def is_nearly_out_of_patience(self, state: RunState) -> bool:
        return self.options.patience is not None and state.validations_since_best + 1 >= self.options.patience

    def files(self, state: RunState) -> set[Path]:
        ranked = state.rankings.items() if self.options.keep else ()
        return {
            self.directory.best_file(kind, int(entry["step"]))
            for kind, ranking in ranked
            for entry in ranking
        }

    def note_checkpoint(self, state: RunState) -> None:
        """Its ranking's files must outlive it: a resume returns to it, or to the one before."""
        self._checkpointed.append(self.files(state))

    def prune(self, state: RunState, *, is_final: bool = False) -> None:
        """On rank 0."""
        wanted = self.files(state).union(*([] if is_final else self._checkpointed))
        for kind in KINDS if self.options.keep else ():
            for path in set((self.directory.path / kind).glob("step_*.safetensors")) - wanted:
                path.unlink()

"""Starts a fork from its parent's checkpoint, and adapts the saved state to the keys that have changed.

The result depends only on the fork's config and on its `origin/`. So a fork that is killed before its first
checkpoint, or is reproduced, starts in the same way again.
"""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from runner.base.errors import InputError
from runner.config.check import check_config, experiment_values
from runner.config.forks import changed_keys
from runner.config.options import OptionError
from runner.config.recipes import build
from runner.contracts import Recipe, UpdateRule
from runner.engine.callback_state import TYPES, as_tensors
from runner.engine.hooks import Hook
from runner.engine.state import RunState
from runner.engine.timeline import Timeline
from runner.jobs import fork_checks
from runner.jobs.context import Context
from runner.jobs.fork_optimizer import restore_changed_rule
from runner.jobs.start import Start
from runner.jobs.statistics import CachedStatistics
from runner.jobs.workload import Workload
from runner.optim.cooldown import Cooldown, schedule_point
from runner.parallel.model import ShardedModel
from runner.store.checkpoints import Checkpoint, newest_checkpoint
from runner.store.origin import Origin
from runner.store.provenance import Provenance

log = logging.getLogger(__name__)

_PARTS = r"(tasks\.[^.]+\.)?(model|loss|data)\b"
_BATCHES = r"seed|(tasks\.[^.]+\.)?data\b|(training|tasks\.[^.]+)\.(batch_|rampup|epochs|probability)"
_COUPLINGS = rf"{_PARTS}|(training|tasks\.[^.]+)\.(weighting|batch_|dropout)"
"""The keys after which the tests of a run's first start may find something else."""
_SCORES = (
    rf"{_PARTS}|(tasks\.[^.]+\.)?metrics\b|best\.(score|mode|start_step)"
    r"|training\.(precision|weighting|final_bias)"
)
"""The keys that make a validation, or a best model's file, mean something else than the parent's."""


class ForkStart(Start):
    """The start of a fork that has no checkpoint of its own yet. All ranks must make it."""

    checkpoint: Checkpoint

    def __init__(self, context: Context, workload: Workload, statistics: CachedStatistics) -> None:
        self._context, self._workload, self._settings = context, workload, context.settings
        self._origin = origin = Origin.of(context.directory)
        channel, fork = context.world.no_timeout, context.settings.fork
        if not channel.on_main(lambda: (origin.checkpoints / f"step_{fork.step:08d}").exists()):
            raise InputError(
                f"This config is that of a fork, but {origin.path} does not hold the checkpoint of step "
                f"{fork.step} that it starts from. Make a fork with `python -m runner fork RUN`, or repeat "
                "one with `python -m runner reproduce FORK`."
            )
        super().__init__(newest_checkpoint(origin.checkpoints, channel)[0])
        self.is_resuming = False
        self._parent = check_config(channel.on_main(lambda: origin.config))
        self._provenance = channel.on_main(lambda: origin.provenance)
        self._changed = changed_keys(self._parent, self._settings)
        self._new_splits = channel.on_main(
            lambda: fork_checks.changed_splits(
                context, self._parent, workload, statistics, self._provenance.get("data")
            )
        )
        self._has_new_samples = any(name.endswith("train") for name in self._new_splits)
        if self._has_new_samples:
            channel.on_main(self._open_parents_data)
        self.has_new_parts = bool(self._new_splits or self._changes(_COUPLINGS))
        self._saved = RunState.from_json(self.checkpoint.content["state"])
        self._describe()

    def _open_parents_data(self) -> None:
        """Opens the parent's training data, and refuses to hold out any of it. Only rank 0 calls it."""
        self.trained_before = fork_checks.parents_training(self._context, self._parent)
        fork_checks.refuse_leaks(self._workload, self.trained_before, self._new_splits)

    def _changes(self, pattern: str) -> list[str]:
        """Returns the changed keys that begin with a regular expression."""
        return [key for key in self._changed if re.match(pattern, key)]

    def _describe(self) -> None:
        fork, now = self._settings.fork, experiment_values(self._settings.as_dict())
        log.info("Fork of %s at step %d.", fork.parent, fork.step)
        for key, value in self._changed.items():
            # A list or a mapping that is empty on one side has its items listed on the other.
            if not any(other.startswith(f"{key}.") for other in self._changed):
                log.info("  %s: %s, was %s", key, now.get(key, "absent"), value)
        if self._new_splits:
            log.info("  Changed data: %s. The model keeps its statistics.", ", ".join(self._new_splits))

    def check_model(self, recipe: Recipe, module: nn.Module) -> None:
        context, saved = self._context, self.checkpoint
        has_new_data = bool(self._new_splits or self._changes(r"(tasks\.[^.]+\.)?(data|loss)\b"))
        with context.world.no_timeout.failing_together():
            fork_checks.refuse_other_shapes(self._settings, saved, module)
            fork_checks.refuse_unheeded_options(self._parent, self._settings, saved, recipe, has_new_data)
        context.world.no_timeout.on_main(
            lambda: fork_checks.refuse_overwritten_tensors(
                context, self._parent, saved, self._changes(_PARTS), self._has_new_samples
            )
        )

    def first_state(self, timeline: Timeline) -> RunState:
        state = RunState.from_json(self.checkpoint.content["state"])
        with self._context.world.no_timeout.failing_together():
            self._start_cooldown(timeline, state)
            if self._settings.fork.restart_data or self._has_new_samples:
                state.cursor = state.cursor.with_order_restarted()
            self._set_length(timeline, state)
            self._adapt_rankings(state)
        self._context.world.no_timeout.on_main(
            lambda: fork_checks.refuse_idle_keys(self._workload, timeline, state, self._parent)
        )
        return state

    def _amendments(self) -> list[dict[str, Any]]:
        """Returns the parent's amendments, which the fork repeats. Its own length replaces any extension."""
        without = {"extend_to": None} if self._settings.fork.new_length else {}
        return [amendment | without for amendment in self._provenance["amendments"]]

    def _start_cooldown(self, timeline: Timeline, state: RunState) -> None:
        """Holds the schedules where the parent would have read them for its next update."""
        length, clock = self._settings.fork.cooldown, self._settings.training.clock
        if (length or state.cooldown) and "training.clock" in self._changed:
            raise OptionError(
                "training.clock", clock, "a cool-down keeps the clock of its parent. Leave this key out."
            )
        if not length:
            return
        now, total = timeline.clock(state.cursor), state.clock_end
        if (extended := _extended_length(self._provenance["amendments"], state.step)) > state.total_steps:
            total = timeline.clock_at(state.cursor, extended)
        state.cooldown = Cooldown(now, held := schedule_point(now, total, state.cooldown))
        if not timeline.schedule.learning_rate(held.clock, held.total) * held.factor > 0:
            problem = f"the learning rate is 0 at step {state.step}. Fork from another step."
            raise OptionError("cooldown", length, problem)

    def _set_length(self, timeline: Timeline, state: RunState) -> None:
        """Gives the state the length that the fork's keys ask for. Refuses a fork with nothing to train."""
        fork, amendments = self._settings.fork, self._amendments()
        has_ended = state.step == state.total_steps
        is_planned_anew = fork.new_length or fork.restart_data or self._has_new_samples
        is_planned_anew |= bool(self._changes(rf"{_BATCHES}|best\.patience|training\.callbacks"))
        if is_planned_anew:
            extended = _extended_length(amendments[: state.num_amendments], state.step)
            state.total_steps = extended or timeline.plan.length(state.cursor)
        if is_planned_anew or "training.clock" in self._changed:
            state.clock_end = timeline.clock_at(state.cursor, state.total_steps)
        patience = self._settings.best.patience
        has_given_up = has_ended and patience and state.validations_since_best >= patience
        if state.total_steps > state.step and (fork.new_length or has_given_up):
            state.validations_since_best = 0
        is_changed = is_planned_anew or self._changed or self._new_splits or fork.reset_optimizer
        if is_changed and max(state.total_steps, _extended_length(amendments, state.step)) <= state.step:
            raise InputError(
                f"The fork would end at step {state.total_steps}, and it starts at step {state.step}, so "
                "nothing is left to train. Give an earlier step=N, a larger training.steps, or cooldown=N."
            )

    def _adapt_rankings(self, state: RunState) -> None:
        """Keeps the parent's best models as far as they compare with the fork's, and their files exist."""
        best, old = self._settings.best, self._parent
        subsets = [(each.validation.max_samples, each.validation.limit) for each in (old, self._settings)]
        has_new_scores = any(name.endswith("val") for name in self._new_splits) or self._changes(_SCORES)
        if has_new_scores:
            # The next training entry of the log would otherwise average two different losses.
            state.scores, state.interval = {}, {}
        if has_new_scores or subsets[0] != subsets[1] or not (best.keep or best.patience):
            if state.rankings and (best.keep or best.patience):
                log.info(
                    "The fork's metrics differ from its parent's, so the ranking of best models begins anew."
                )
            state.rankings, state.validations_since_best = {}, 0
        if not self._settings.training.ema_decay:
            state.rankings.pop("best_ema", None)
        for kind, ranking in state.rankings.items():
            del ranking[max(best.num_kept, 1) :]
            for entry in list(ranking) if best.num_kept else ():
                if not self._origin.best_file(kind, int(entry["step"])).exists():
                    log.info("The parent's %s model of step %d is gone, and not ranked.", kind, entry["step"])
                    ranking.remove(entry)

    def restore(self, model: ShardedModel, rule: UpdateRule, hooks: Mapping[str, Hook]) -> None:
        tensors = self.checkpoint.tensors
        if not self._settings.fork.reset_optimizer:
            saved = tensors.within("optimizer")
            restore_changed_rule(rule, saved, model, self._parent, self._settings, self._saved)
        if "ema" in hooks:  # A weight that had no average begins its own.
            hooks["ema"].restore(tensors.within("model", "ema"))
        with self._context.world.no_timeout.failing_together():
            for index, state in self._callback_states().items():
                hooks[f"callback_{index}"].restore(state)

    def _callback_states(self) -> dict[int, Any]:
        """Returns the state of each callback that the parent has had too, wherever it was in the list."""
        old, new = dict(enumerate(self._parent.training.callbacks)), self._settings.training.callbacks
        states = {}
        for is_same in (lambda a, b: a == b, lambda a, b: a["_target_"] == b["_target_"]):
            for index, recipe in enumerate(new):
                found = next((place for place in old if is_same(old[place], recipe)), None)
                if index not in states and found is not None:
                    saved = self.checkpoint.tensors.within(f"callback_{found}")
                    states[index] = _with_new_arguments(saved, old.pop(found), recipe)
        return states

    def take_over_files(self, best_files: set[Path]) -> None:
        directory = self._context.directory
        self._origin.copy_history(directory, best_files)
        provenance = Provenance(directory)
        # A repetition has the amendments of the fork that it repeats, which begin with these.
        provenance.record["amendments"] = provenance.record["amendments"] or self._amendments()
        if "init_from" in self._provenance:
            provenance.record["init_from"] = self._provenance["init_from"]
        provenance.write()


def _extended_length(amendments: list[dict[str, Any]], step: int) -> int:
    """Returns the length to which the amendments up to `step` have extended a run, or 0 if they have not."""
    return max((each["extend_to"] or 0 for each in amendments if each["step"] <= step), default=0)


def _with_new_arguments(saved: Mapping[str, Tensor], old: Recipe, new: Recipe) -> Mapping[str, Tensor]:
    """Returns a callback's `saved` state, without the entries that only repeat its `old` arguments."""
    if old == new or not saved:
        return saved
    first, anew = (as_tensors(build(recipe).state_dict()) for recipe in (old, new))
    state = anew | dict(saved)
    for name in first.keys() & anew.keys() - {TYPES}:
        if not torch.equal(first[name], anew[name]):
            if not torch.equal(first[name], state[name]):
                raise InputError(
                    f"training.callbacks: the new arguments of {new['_target_']} decide how its '{name}' "
                    "begins, which training has changed since. Keep them, or start a new run with init_from."
                )
            state[name] = anew[name]
    return state

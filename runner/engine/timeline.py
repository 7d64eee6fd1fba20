"""Decides at which steps a run validates, logs and saves."""

from dataclasses import dataclass

from runner.config.settings import Settings
from runner.contracts import Progress
from runner.data.loader import RankBatch
from runner.data.plan import BatchPlan, Cursor
from runner.engine.state import RunState
from runner.optim.cooldown import schedule_point
from runner.optim.schedules import Schedule


def is_multiple(step: int, period: int | None) -> bool:
    """Returns whether `step` is a positive multiple of `period`. A period of None means never."""
    return period is not None and step > 0 and step % period == 0


@dataclass(frozen=True)
class Timeline:
    """Says what is due at a step. Each answer depends only on the config and on the `RunState`."""

    settings: Settings
    plan: BatchPlan
    schedule: Schedule
    inspection_periods: tuple[int, ...] = ()
    """The `inspect_every_steps` of the tasks that set it."""

    def first_state(self) -> RunState:
        """Returns the state of a new run."""
        total_steps = self.plan.length()
        return RunState(total_steps=total_steps, clock_end=self.clock_at(Cursor(), total_steps))

    def clock_at(self, cursor: Cursor, step: int) -> int:
        """Returns what the clock of the schedules will show when the run has gone from `cursor` to `step`.

        The clock counts steps, samples or tokens, as `training.clock` says.
        """
        if self.settings.training.clock == "steps":
            return step
        return self.clock(self.plan.advance(cursor, "step", step))

    def progress(self, state: RunState, rank_batch: RankBatch) -> Progress:
        """Returns the `Progress` for the update on `rank_batch`, still without the label counts."""
        return self.progress_at(state, rank_batch.data.source_name, rank_batch.request.update_key)

    def progress_at(self, state: RunState, source: str, update_key: int) -> Progress:
        """Returns the `Progress` before the next update. At the run's end, it has the last learning rate."""
        clock = self.clock(state.cursor)
        point = schedule_point(min(clock, max(state.clock_end - 1, 0)), state.clock_end, state.cooldown)
        learning_rate = self.schedule.learning_rate(point.clock, point.total) * point.factor
        return Progress(
            step=state.step,
            total_steps=state.total_steps,
            lr_ratio=learning_rate / self.schedule.start_lr,
            source=source,
            update_key=update_key,
            clock=clock,
            clock_end=state.clock_end,
        )

    def describe(self, state: RunState) -> str:
        """Returns a line on the schedule for the log. Raises an `OptionError` if it does not fit the run."""
        line = self.schedule.describe(state.schedule_length)
        if not state.cooldown:
            return line
        clock, total, factor = state.cooldown.held
        first = self.schedule.learning_rate(clock, total) * factor
        return f"{line}. Cool-down from {first:.3g} to 0 at step {state.total_steps}"

    def validation_due(self, state: RunState) -> bool:
        """Returns whether this step has a validation that has not been made yet.

        A run validates every `validation.every_steps`, or by default after each epoch, and at its end.
        """
        period = self.settings.validation.every_steps
        is_scheduled = state.cursor.ends_epoch if period is None else is_multiple(state.step, period)
        return (is_scheduled or state.step == state.total_steps) and state.validated_step != state.step

    def log_due(self, state: RunState) -> bool:
        """Returns whether the training metrics are logged at this step."""
        return is_multiple(state.step, self.settings.logging.every_steps) or state.step == state.total_steps

    def checkpoint_due(self, state: RunState) -> bool:
        """Returns whether a checkpoint is scheduled for this step."""
        periods = self.settings.checkpoint.every_steps, self.settings.checkpoint.keep_every_steps
        return any(is_multiple(state.step, period) for period in periods) or state.step == state.total_steps

    def pauses_at(self, state: RunState) -> bool:
        """Returns whether the updates must pause at this step, to inspect, stop, validate or save."""
        inspects = any(is_multiple(state.step, period) for period in self.inspection_periods)
        stops = state.step == self.settings.training.stop_at_step
        return inspects or stops or self.validation_due(state) or self.checkpoint_due(state)

    def clock(self, cursor: Cursor) -> int:
        """Returns what the clock of the schedules shows at `cursor`."""
        counters = {"steps": cursor.step, "samples": cursor.samples, "tokens": cursor.tokens}
        return counters[self.settings.training.clock]

"""When things happen in a run, as pure functions of its state."""

from dataclasses import dataclass

from runner.config.settings import Settings
from runner.contracts import Progress
from runner.data.loader import RankBatch
from runner.data.plan import BatchPlan, Cursor
from runner.engine.state import RunState
from runner.optim.schedules import Schedule


def is_multiple(step: int, period: int | None) -> bool:
    return period is not None and step > 0 and step % period == 0


@dataclass(frozen=True)
class Timeline:
    settings: Settings
    plan: BatchPlan
    schedule: Schedule
    inspection_periods: tuple[int, ...] = ()

    def first_state(self) -> RunState:
        total_steps = self.plan.length()
        return RunState(total_steps=total_steps, clock_end=self.clock_at(Cursor(), total_steps))

    def clock_at(self, cursor: Cursor, step: int) -> int:
        """What the schedules' clock will show at a later `step`."""
        if self.settings.training.clock == "steps":
            return step
        return self._clock(self.plan.advance(cursor, "step", step))

    def progress(self, state: RunState, rank_batch: RankBatch) -> Progress:
        clock = self._clock(state.cursor)
        return Progress(
            step=state.step,
            total_steps=state.total_steps,
            lr_ratio=self.schedule.learning_rate(clock, state.clock_end) / self.schedule.start_lr,
            source=rank_batch.data.source_name,
            update_key=rank_batch.request.update_key,
            clock=clock,
            clock_end=state.clock_end,
        )

    def validation_due(self, state: RunState) -> bool:
        period = self.settings.validation.every_steps
        on_grid = state.cursor.ends_epoch if period is None else is_multiple(state.step, period)
        return (on_grid or state.step == state.total_steps) and state.validated_step != state.step

    def row_due(self, state: RunState) -> bool:
        return is_multiple(state.step, self.settings.logging.every_steps) or state.step == state.total_steps

    def checkpoint_due(self, state: RunState) -> bool:
        return (
            is_multiple(state.step, self.settings.checkpoint.every_steps) or state.step == state.total_steps
        )

    def pauses_at(self, state: RunState) -> bool:
        inspects = any(is_multiple(state.step, period) for period in self.inspection_periods)
        stops = state.step == self.settings.training.stop_at_step
        return inspects or stops or self.validation_due(state) or self.checkpoint_due(state)

    def _clock(self, cursor: Cursor) -> int:
        return {"steps": cursor.step, "samples": cursor.samples, "tokens": cursor.tokens}[
            self.settings.training.clock
        ]

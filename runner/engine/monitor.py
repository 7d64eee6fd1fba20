"""Turns updates into the logged rows of interval means, rates and memory."""

import time
from collections.abc import Mapping

from runner.contracts import Outcome, Progress, UpdateRule
from runner.data.plan import Cursor
from runner.data.stream import Stream
from runner.engine.state import RunState
from runner.engine.timeline import Timeline, is_multiple
from runner.parallel.devices import peak_memory_bytes
from runner.parallel.world import World
from runner.report.reporter import Reporter


class Monitor:
    """Its clock runs between `resume` and the updates that follow, so validation and saving do not count."""

    def __init__(
        self,
        streams: Mapping[str, Stream],
        timeline: Timeline,
        reporter: Reporter,
        rule: UpdateRule,
        world: World,
        started_at: float,
    ) -> None:
        self._streams, self._timeline, self._reporter, self._world = streams, timeline, reporter, world
        self._rule, self._started_at = rule, started_at
        self._tick = self._interval_seconds = self._later_seconds = 0.0
        self._num_later_steps = 0
        self._interval_start: Cursor | None = None
        self._first_seconds: float | None = None
        self.seconds_to_first_step: float | None = None

    @property
    def seconds_per_step(self) -> float | None:
        """The mean over this start's steps, less the first, which warms everything up."""
        return self._later_seconds / self._num_later_steps if self._num_later_steps else self._first_seconds

    def resume(self, state: RunState) -> None:
        self._interval_start = self._interval_start or state.cursor
        self._reporter.advance(state.step, state.total_steps)
        self._tick = time.perf_counter()

    def after_update(self, state: RunState, stream: Stream, progress: Progress, outcome: Outcome) -> None:
        self._time_step()
        state.skipped_steps += not outcome.applied
        state.note({"loss": outcome.values["loss"]} | {stream.label(k): v for k, v in outcome.values.items()})
        self._reporter.advance(state.step, state.total_steps)
        if (
            is_multiple(state.step, self._timeline.settings.logging.every_steps)
            or state.step == state.total_steps
        ):
            self._write_row(state, progress)

    def _time_step(self) -> None:
        now = time.perf_counter()
        seconds, self._tick = now - self._tick, now
        self._interval_seconds += seconds
        if self.seconds_to_first_step is None:
            self.seconds_to_first_step, self._first_seconds = time.time() - self._started_at, seconds
        else:
            self._later_seconds, self._num_later_steps = (
                self._later_seconds + seconds,
                self._num_later_steps + 1,
            )

    def _write_row(self, state: RunState, progress: Progress) -> None:
        cursor, start, seconds = state.cursor, self._interval_start, self._interval_seconds
        assert start is not None
        self._interval_start, self._interval_seconds = cursor, 0.0
        peak_bytes, state_bytes = self._world.host.max(
            [peak_memory_bytes(self._world.device), self._rule.state_bytes()]
        )
        # A stream that did not train in this interval keeps its column.
        losses = dict.fromkeys(stream.label("loss") for stream in self._streams.values())
        values = {
            **losses,
            **state.take_means(),
            "lr": progress.lr_ratio * self._timeline.schedule.start_lr,
            "lr_ratio": progress.lr_ratio,
            "epoch": cursor.samples / self._timeline.plan.epoch_samples,
            "samples": cursor.samples,
            "tokens": cursor.tokens,
            "skipped_steps": state.skipped_steps,
            "speed/samples_per_second": (cursor.samples - start.samples) / seconds,
            "speed/tokens_per_second": (cursor.tokens - start.tokens) / seconds,
            "memory/peak_mb": peak_bytes / 1e6,
            "memory/optimizer_mb": state_bytes / 1e6,
        }
        headline = {
            "loss": values["loss"],
            "lr": values["lr"],
            "samples/s": values["speed/samples_per_second"],
        }
        self._reporter.row(state.step, "train", values, headline | {"skipped": state.skipped_steps or None})

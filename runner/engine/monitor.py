"""Turns updates into the logged rows: interval means, rates, times and memory."""

import logging
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import psutil

from runner.contracts import Outcome, Progress, UpdateRule
from runner.data.loader import RankBatch
from runner.data.plan import Cursor
from runner.data.task_data import TaskData
from runner.engine.cost import Cost
from runner.engine.diagnostics import UpdateDiagnostics
from runner.engine.state import RunState
from runner.engine.timeline import Timeline
from runner.parallel.devices import device_usage, peak_memory_bytes
from runner.parallel.world import World
from runner.report.reporter import Reporter

log = logging.getLogger(__name__)


@dataclass
class Monitor:
    """Its clock runs from `resume` through the updates that follow, so validation and saving do not count."""

    task_data: Mapping[str, TaskData]
    timeline: Timeline
    reporter: Reporter
    rule: UpdateRule
    diagnostics: UpdateDiagnostics
    world: World
    costs: Mapping[str, Cost]
    started_at: float
    seconds_to_first_step: float | None = None
    _first_seconds: float = 0.0
    _all_seconds: float = 0.0
    _num_steps: int = 0
    _has_warned: bool = False
    _tick: float = 0.0
    _flops: float = 0.0
    _interval_start: Cursor | None = None
    _process: psutil.Process = field(default_factory=psutil.Process)

    @property
    def seconds_per_step(self) -> float:
        """The mean over this start's steps, less the first, which warms everything up."""
        later = self._num_steps - 1
        return (self._all_seconds - self._first_seconds) / later if later > 0 else self._first_seconds

    def resume(self, state: RunState, batches: Iterator[RankBatch]) -> Iterator[RankBatch]:
        """The same batches, with the wait for each one timed."""
        if self._interval_start is None:
            self._interval_start = state.cursor
            self._process.cpu_percent()
        self.reporter.show_progress(state.step, state.total_steps)
        self._tick = time.perf_counter()
        while True:
            asked_at = time.perf_counter()
            if (rank_batch := next(batches, None)) is None:
                return
            self.diagnostics.seconds["data"] += time.perf_counter() - asked_at
            yield rank_batch

    def after_update(
        self, state: RunState, rank_batch: RankBatch, progress: Progress, outcome: Outcome
    ) -> None:
        data, ids = rank_batch.data, rank_batch.request.ids
        self._time_step()
        if outcome.is_nan:
            log.warning(
                "Step %d was not finite, and is skipped. Its samples: %s %s", state.step, data.name, ids
            )
        own = {data.with_prefix(k): v for k, v in outcome.values.items() if k.partition("/")[0] == "loss"}
        state.note({name: value for name, value in outcome.values.items() if "/" not in name} | own)
        if len(own) == 1 and not self._has_warned:
            self._has_warned = True
            log.warning("The task counted no loss term in step %d, so it learnt nothing there.", state.step)
        if self.costs:
            self._flops += self.costs[data.name].flops * data.splits["train"].sizes[ids].sum()
        if self.timeline.settings.diagnostics.samples:
            self.reporter.log_samples(state.step, data.name, ids)
        self.reporter.show_progress(state.step, state.total_steps)
        if self.timeline.row_due(state):
            self._write_row(state, progress)

    def _time_step(self) -> None:
        now = time.perf_counter()
        seconds, self._tick = now - self._tick, now
        self.diagnostics.seconds["step"] += seconds
        self._all_seconds, self._num_steps = self._all_seconds + seconds, self._num_steps + 1
        if self.seconds_to_first_step is None:
            self.seconds_to_first_step, self._first_seconds = time.time() - self.started_at, seconds

    def _write_row(self, state: RunState, progress: Progress) -> None:
        cursor = state.cursor
        values = {
            **self._loss_columns(progress),
            **state.take_means(),
            "lr": progress.lr_ratio * self.timeline.schedule.start_lr,
            "lr_ratio": progress.lr_ratio,
            "epoch": cursor.samples / self.timeline.plan.epoch_samples,
            "samples": cursor.samples,
            "tokens": cursor.tokens,
            "skipped_steps": state.skipped_steps,
            "nan_steps": state.nan_steps,
            **self._speed(cursor),
            **self._memory(),
        }
        headline = {
            "loss": values["loss"],
            "lr": values["lr"],
            "samples/s": values["speed/samples_per_second"],
        }
        self.reporter.log_metrics(
            state.step, "train", values, headline | {"skipped": state.skipped_steps or None}
        )
        if norms := self.diagnostics.gradient_norms:
            self.reporter.log_histogram(state.step, "gradient_norms", list(norms.values()))
            largest = sorted(norms, key=norms.__getitem__, reverse=True)[:10]
            log.debug("Largest gradients: %s", ", ".join(f"{name} {norms[name]:.3g}" for name in largest))
            self.diagnostics.gradient_norms = {}

    def _loss_columns(self, progress: Progress) -> dict[str, float | None]:
        """One of several data sets keeps its columns in an interval in which it did not train."""
        names = ["loss"]
        for data in self.task_data.values() if len(self.task_data) > 1 else ():
            terms = data.task.loss_weights(replace(progress, source=data.source_name))
            names += [data.with_prefix("loss"), *(data.with_prefix(f"loss/{term}") for term in terms)]
        return dict.fromkeys(names)

    def _speed(self, cursor: Cursor) -> dict[str, float]:
        start, seconds = self._interval_start, self.diagnostics.seconds["step"]
        assert start is not None
        values = {
            "speed/samples_per_second": (cursor.samples - start.samples) / seconds,
            "speed/tokens_per_second": (cursor.tokens - start.tokens) / seconds,
        }
        if self.costs:
            values["speed/flops_per_second"] = float(self._flops) / seconds
        self._interval_start, self._flops = cursor, 0.0
        return values | self.diagnostics.take(cursor.step - start.step)

    def _memory(self) -> dict[str, float]:
        """Of the rank that has the most."""
        values = {
            "memory/peak_mb": peak_memory_bytes(self.world.device) / 1e6,
            "memory/optimizer_mb": self.rule.state_bytes() / 1e6,
        }
        if self.timeline.settings.diagnostics.system:
            usage = {
                "cpu_percent": self._process.cpu_percent(),
                "ram_mb": self._process.memory_info().rss / 1e6,
                "ram_percent": psutil.virtual_memory().percent,
                **device_usage(self.world.device),
            }
            values |= {f"system/{name}": value for name, value in usage.items()}
        return dict(zip(values, self.world.host.max(list(values.values())), strict=True))

"""Builds the log entries of training: mean losses, learning rate, speed and memory."""

import logging
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import psutil

from runner.base.errors import InputError
from runner.contracts import Outcome, Progress, UpdateRule
from runner.data.loader import RankBatch
from runner.data.plan import Cursor
from runner.data.task_data import TaskData
from runner.engine.diagnostics import UpdateDiagnostics
from runner.engine.flops import FlopMeter
from runner.engine.state import RunState
from runner.engine.timeline import Timeline
from runner.parallel.devices import device_usage, peak_memory_bytes
from runner.parallel.world import World, raised_by_all
from runner.report.reporter import Reporter

log = logging.getLogger(__name__)


@dataclass
class Monitor:
    """Times the updates, accumulates their metrics, and logs them every `logging.every_steps`.

    The clock restarts after each pause, so validation and saving do not count as step time.
    """

    task_data: Mapping[str, TaskData]
    timeline: Timeline
    rule: UpdateRule
    diagnostics: UpdateDiagnostics
    world: World
    flops: FlopMeter
    started_at: float
    """When the job started, as `time.time()` gives it."""
    reporter: Reporter = field(default_factory=Reporter)
    """It reports nothing until rank 0 has opened the run's logs."""
    seconds_to_first_step: float | None = None
    """The time from `started_at` to the end of the first update."""
    _first_step_seconds: float = 0.0
    _total_seconds: float = 0.0
    _num_steps: int = 0
    _most_slices: int = 1
    _has_had_terms: bool = False
    _has_warned_of_no_terms: bool = False
    _step_started_at: float = 0.0
    _interval_start: Cursor | None = None
    _process: psutil.Process = field(default_factory=psutil.Process)

    @property
    def seconds_per_step(self) -> float:
        """The mean time of a step in this job. The first is a warm-up, and counts only if it is alone."""
        if self._num_steps <= 1:
            return self._first_step_seconds
        return (self._total_seconds - self._first_step_seconds) / (self._num_steps - 1)

    def summary(self, state: RunState) -> dict[str, float | None]:
        """Returns the entries of `summary.json` on the run's FLOPs and on this job's speed."""
        entries = self.flops.summary(state, self.seconds_per_step * max(self._num_steps - 1, 1))
        if self.seconds_to_first_step is not None:
            entries["seconds_per_step"] = self.seconds_per_step
            entries["seconds_to_first_step"] = self.seconds_to_first_step
        return entries

    def timed_batches(self, state: RunState, batches: Iterator[RankBatch]) -> Iterator[RankBatch]:
        """Restarts the clock, and yields `batches` while it measures the wait for each of them."""
        if self._interval_start is None:
            self._interval_start = state.cursor
            self._process.cpu_percent()  # psutil measures from one call to the next.
        self.reporter.show_progress(state.step, state.total_steps)
        self._step_started_at = time.perf_counter()
        while True:
            asked_at = time.perf_counter()
            if (rank_batch := next(batches, None)) is None:
                return
            self.diagnostics.seconds["data"] += time.perf_counter() - asked_at
            yield rank_batch

    def after_update(
        self, state: RunState, rank_batch: RankBatch, progress: Progress, outcome: Outcome
    ) -> dict[str, float]:
        """Records one update, logs if that is due, and returns its metrics. All ranks must call it."""
        data, ids = rank_batch.data, rank_batch.request.ids
        self._time_step()
        self._most_slices = max(self._most_slices, rank_batch.num_slices)
        if outcome.is_nan:
            log.warning(
                "Step %d was not finite, and is skipped. Its samples: %s %s", state.step, data.name, ids
            )
        # The total loss is logged for the run and for its data set. Its terms belong to the data set alone.
        run_values = {name: value for name, value in outcome.values.items() if "/" not in name}
        losses = {
            data.with_prefix(name): value
            for name, value in outcome.values.items()
            if name.partition("/")[0] == "loss"
        }
        of_task = {data.with_prefix(name): value for name, value in outcome.task_values.items()}
        state.accumulate(values := run_values | losses | of_task)
        self._check_learning(state, has_terms=len(losses) != 1)
        self.flops.add_step(state, data.name, ids)
        if self.timeline.settings.diagnostics.samples:
            self.reporter.log_samples(state.step, data.name, ids)
        self.reporter.show_progress(state.step, state.total_steps)
        if self.timeline.log_due(state):
            self._log_interval(state, progress)
            self._log_gradient_norms(state.step)
        return values

    def _check_learning(self, state: RunState, has_terms: bool) -> None:
        """Warns of the first batch without labels, and stops a run whose first epoch has had none at all."""
        self._has_had_terms |= has_terms or state.step != self._num_steps  # An earlier start may have had.
        has_seen_all = state.cursor.samples >= self.timeline.plan.epoch_samples
        if not self._has_had_terms and (has_seen_all or state.step == state.total_steps):
            problem = f"The task has counted no loss term in {state.step} steps, so the model learns nothing."
            raise raised_by_all(InputError(f"{problem} Check that data.train has the labels of this loss."))
        if not has_terms and not self._has_warned_of_no_terms:
            self._has_warned_of_no_terms = True
            log.warning("The task counted no loss term in step %d, so it learnt nothing there.", state.step)

    def _time_step(self) -> None:
        now = time.perf_counter()
        seconds = now - self._step_started_at
        self._step_started_at = now
        self.diagnostics.seconds["step"] += seconds
        self._total_seconds += seconds
        self._num_steps += 1
        if self.seconds_to_first_step is None:
            self.seconds_to_first_step = time.time() - self.started_at
            self._first_step_seconds = seconds

    def _log_interval(self, state: RunState, progress: Progress) -> None:
        """Logs the steps since the last log entry, and starts a new interval."""
        cursor = state.cursor
        values = {
            **dict.fromkeys(self._loss_names(progress)),
            **state.take_means(),
            "lr": progress.lr_ratio * self.timeline.schedule.start_lr,
            "lr_ratio": progress.lr_ratio,
            "epoch": cursor.samples / self.timeline.plan.epoch_samples,
            "samples": cursor.samples,
            "tokens": cursor.tokens,
            "skipped_steps": state.skipped_steps,
            "nan_steps": state.nan_steps,
            **self._take_speed(state),
            **self._memory(),
        }
        if self.timeline.settings.training.context_parallel == "auto":
            values["speed/context_parallel"], self._most_slices = self._most_slices, 1
        headline = {
            "loss": values["loss"],
            "lr": values["lr"],
            "samples/s": values["speed/samples_per_second"],
            "skipped": state.skipped_steps or None,
        }
        self.reporter.log_metrics(state.step, "train", values, headline)

    def _log_gradient_norms(self, step: int) -> None:
        if norms := self.diagnostics.gradient_norms:
            self.reporter.log_histogram(step, "gradient_norms", list(norms.values()))
            largest = sorted(norms, key=norms.__getitem__, reverse=True)[:10]
            log.debug("Largest gradients: %s", ", ".join(f"{name} {norms[name]:.3g}" for name in largest))
            self.diagnostics.gradient_norms = {}

    def _loss_names(self, progress: Progress) -> list[str]:
        """Returns the losses that every log entry has. They are null for a data set that was not trained."""
        names = ["loss"]
        if len(self.task_data) > 1:
            for data in self.task_data.values():
                terms = data.task.loss_weights(replace(progress, source=data.source_name))
                names += [data.with_prefix("loss"), *(data.with_prefix(f"loss/{term}") for term in terms)]
        return names

    def _take_speed(self, state: RunState) -> dict[str, float]:
        """Returns the throughput and the diagnostics of the interval that ends now, and resets them."""
        start, cursor = self._interval_start, state.cursor
        assert start is not None
        seconds = self.diagnostics.seconds["step"]
        values = {
            "speed/samples_per_second": (cursor.samples - start.samples) / seconds,
            "speed/tokens_per_second": (cursor.tokens - start.tokens) / seconds,
            **self.flops.take_metrics(state, seconds),
        }
        self._interval_start = cursor
        return values | self.diagnostics.take_metrics(cursor.step - start.step)

    def _memory(self) -> dict[str, float]:
        """Returns the metrics under `memory/` and `system/`, each as its maximum over the ranks."""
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

"""Drives a run from where it stands to its end: train, validate, save."""

import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from runner.contracts import UpdateRule
from runner.data.loader import Loader
from runner.engine import scoring
from runner.engine.epochs import train_epoch
from runner.engine.guards import check_weights
from runner.engine.monitor import Monitor
from runner.engine.state import RunState
from runner.engine.stopping import Stop, Stopper
from runner.engine.timeline import Timeline
from runner.parallel.model import ShardedModel
from runner.report.reporter import Reporter
from runner.store.checkpoints import CheckpointWriter
from runner.store.files import safe_name
from runner.store.run_directory import RunDirectory
from runner.store.tensors import prefixed

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Run:
    """One rank's parts of a run in progress."""

    state: RunState
    model: ShardedModel
    model_header: Mapping[str, Any]
    rule: UpdateRule
    loader: Loader
    timeline: Timeline
    stopper: Stopper
    monitor: Monitor
    reporter: Reporter
    directory: RunDirectory
    writer: CheckpointWriter
    amendments: Sequence[Mapping[str, Any]]
    saved_step: int | None


def fit(run: Run) -> Stop | None:
    """Returns why it stopped early, or None at the end. Either way the last step is in a checkpoint."""
    state = run.state
    stop = _settle(run)
    while not stop and state.step < state.total_steps:
        # An amendment may change the data order, so batches are not loaded beyond it.
        last_step = min(
            [state.total_steps, *(later["step"] for later in run.amendments[state.num_amendments :])]
        )
        with closing(run.loader.training(run.timeline.plan, state.cursor, last_step)) as batches:
            while not stop and state.step < last_step:
                _inspect(run)
                stop = train_epoch(state, batches, run.rule, run.timeline, run.monitor, run.stopper)
                stop = _settle(run, stop)
    _save(run)
    run.writer.wait()
    return stop


def _settle(run: Run, stop: Stop | None = None) -> Stop | None:
    """Does what is due between two updates. A signal leaves no time to validate: resuming makes up for it."""
    state = run.state
    if run.timeline.validation_due(state) and not (stop and stop.signal_number):
        _validate(run)
    if run.timeline.checkpoint_due(state):
        _save(run)
    if not run.timeline.validation_due(state):
        _amend(run)
        if state.step == state.total_steps:
            return None
    return stop or run.stopper.poll(state.step)


def _inspect(run: Run) -> None:
    for stream in run.loader.streams.values():
        if (period := stream.task.inspect_every_steps) and run.state.step % period == 0:
            with run.model.evaluating():
                values = stream.task.inspect(run.model, run.model.to_device)
            run.state.note({stream.label(name): value for name, value in values.items()})


def _validate(run: Run) -> None:
    state, started = run.state, time.perf_counter()
    scores = scoring.score(run.model, run.loader, "val", run.stopper.signalled)
    if scores is None:
        return
    state.scores, state.validated_step = scores, state.step
    if scores:
        num_samples = sum(
            len(stream.splits["val"].source) for stream in scoring.streams_with(run.loader, "val")
        )
        speed = {"speed/samples_per_second": num_samples / (time.perf_counter() - started)}
        headline = {name: scores.get(name) for name in scoring.objective_names(run.loader)} | scores
        run.reporter.row(state.step, "val", scores | speed, headline)
    if run.model.world.is_main:
        _write_task_logs(run)
        run.directory.update_summary(**summary_of(run))


def _write_task_logs(run: Run) -> None:
    for stream in run.loader.streams.values():
        rows, folder = run.reporter.rows, run.directory.path
        if stream.name:
            rows, folder = [stream.own_columns(row) for row in rows], folder / "logs" / safe_name(stream.name)
        stream.task.write_logs(rows, folder)


def _save(run: Run) -> None:
    state, model = run.state, run.model
    if run.saved_step == state.step:
        return
    check_weights(model, state.step)
    state.metrics_bytes = run.reporter.sync()
    tensors = prefixed("model", model.weights(model.world.size)) | prefixed("optimizer", run.rule.state())
    run.writer.save(state.step, tensors, {"state": state.as_json(), "model": run.model_header})
    run.saved_step = state.step
    if model.world.is_main:
        run.directory.update_summary(**summary_of(run))


def _amend(run: Run) -> None:
    """Applies the recorded `resume.*` options at their step, so that any later start repeats them."""
    state = run.state
    for amendment in run.amendments[state.num_amendments :]:
        if amendment["step"] > state.step:
            break
        if amendment["reset_optimizer"]:
            run.rule.reset()
        if amendment["restart_data"]:
            state.cursor = state.cursor.with_order_restarted()
        state.total_steps = amendment["extend_to"] or state.total_steps
        state.clock_end = run.timeline.clock_at(state.cursor, state.total_steps)
        state.num_amendments += 1
        changes = [f"resume.{key}={value}" for key, value in amendment.items() if value and key != "step"]
        log.info("At step %d: %s", state.step, ", ".join(changes))


def summary_of(run: Run) -> dict[str, Any]:
    scores = run.state.scores
    objectives = [scores[name] for name in scoring.objective_names(run.loader) if name in scores]
    summary = {
        "step": run.state.step,
        "total_steps": run.state.total_steps,
        "skipped_steps": run.state.skipped_steps,
        "val": scores,
        "objective": sum(objectives) / len(objectives) if objectives else None,
        "objective_scores": scoring.objective_names(run.loader),
    }
    if run.monitor.seconds_per_step is not None:
        summary["seconds_per_step"] = run.monitor.seconds_per_step
        summary["seconds_to_first_step"] = run.monitor.seconds_to_first_step
    return summary

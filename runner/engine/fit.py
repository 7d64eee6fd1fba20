"""Drives a run from where it stands to its end: train, validate, save."""

import logging
import time
from contextlib import closing
from dataclasses import replace

from runner.engine import scoring
from runner.engine.epochs import train_epoch
from runner.engine.guards import refuse_non_finite_weights
from runner.engine.run import Run
from runner.engine.stopping import Stop
from runner.store.files import safe_name
from runner.store.tensors import prefixed

log = logging.getLogger(__name__)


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
            while not stop and state.step < min(last_step, state.total_steps):
                _inspect(run)
                stop = train_epoch(
                    state, batches, run.rule, run.hooks.values(), run.timeline, run.monitor, run.stopper
                )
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
    for data in run.loader.task_data.values():
        if (period := data.task.inspect_every_steps) and run.state.step % period == 0:
            with run.model.evaluating():
                values = data.task.inspect(run.model, run.model.to_device)
            run.state.note({data.label(name): value for name, value in values.items()})


def _validate(run: Run) -> None:
    state, started = run.state, time.perf_counter()
    # Read here once, what the sources cache is inherited by the workers of every later validation.
    loader, run.has_validated = run.loader if run.has_validated else replace(run.loader, workers=0), True
    if (scores := scoring.score(run.model, loader, "val", run.stopper.signal_number)) is None:
        return
    num_samples = sum(len(data.splits["val"].source) for data in scoring.data_with(run.loader, "val"))
    speed = {"speed/samples_per_second": num_samples / (time.perf_counter() - started)}
    averaged: dict[str, float] | None = {}
    if run.average:
        with run.average.swapped_in():
            if (averaged := scoring.score(run.model, run.loader, "val", run.stopper.signal_number)) is None:
                return
            run.best.consider(state, "best_ema", averaged)
    run.best.consider(state, "best", scores)
    state.scores = scores | {f"ema/{name}": value for name, value in (averaged or {}).items()}
    state.validated_step = state.step
    if run.best.is_out_of_patience(state):
        state.total_steps = state.step
    if scores:
        first = [prefix + name for prefix in ("", "ema/") for name in run.best.objectives]
        run.reporter.row(
            state.step, "val", state.scores | speed, {n: state.scores.get(n) for n in first} | scores
        )
    if run.model.world.is_main:
        _write_task_logs(run)
        run.directory.update_summary(**run.summary())
        run.best.prune(state)


def _write_task_logs(run: Run) -> None:
    for data in run.loader.task_data.values():
        rows, folder = run.reporter.rows, run.directory.path
        if data.name:
            rows, folder = [data.own_columns(row) for row in rows], folder / "logs" / safe_name(data.name)
        data.task.write_logs(rows, folder)


def _save(run: Run) -> None:
    state, model = run.state, run.model
    if run.saved_step == state.step:
        return
    refuse_non_finite_weights(model, state.step)
    state.log_bytes = run.reporter.sync()
    tensors = prefixed("model", model.weights(model.world.size)) | prefixed("optimizer", run.rule.state())
    for name, hook in run.hooks.items():
        tensors |= prefixed(name, hook.state())
    run.writer.save(state.step, tensors, {"state": state.as_json(), "model": run.model_header.header()})
    run.best.note_checkpoint(state)
    run.saved_step = state.step
    if model.world.is_main:
        run.directory.update_summary(**run.summary())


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
        if amendment["extend_to"]:
            state.total_steps, state.validations_since_best = (
                max(state.total_steps, amendment["extend_to"]),
                0,
            )
        state.clock_end = run.timeline.clock_at(state.cursor, state.total_steps)
        state.num_amendments += 1
        changes = [f"resume.{key}={value}" for key, value in amendment.items() if value and key != "step"]
        log.info("At step %d: %s", state.step, ", ".join(changes))

"""The loop, which drives a run from where it stands to its end: train, validate, save."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from runner.base.errors import InputError, suggest
from runner.contracts import Arrays, UpdateRule
from runner.data.loader import Loader, RankBatch
from runner.engine.best import BestModels
from runner.engine.guards import refuse_non_finite_weights
from runner.engine.hooks import Hook, WeightAverage
from runner.engine.monitor import Monitor
from runner.engine.objective import own_counts
from runner.engine.state import RunState
from runner.engine.stopping import Stop, Stopper
from runner.engine.timeline import Timeline
from runner.parallel.devices import seed_generators
from runner.parallel.model import ShardedModel
from runner.report.reporter import Reporter
from runner.store.checkpoints import CheckpointWriter
from runner.store.files import safe_name
from runner.store.model_file import SavedModel
from runner.store.run_directory import RunDirectory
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


def train_epoch(
    state: RunState,
    batches: Iterator[RankBatch],
    rule: UpdateRule,
    hooks: Iterable[Hook],
    timeline: Timeline,
    monitor: Monitor,
    stopper: Stopper,
) -> Stop | None:
    """Updates until something else is due, the batches end, or the ranks agree to stop."""
    for number, rank_batch in enumerate(monitor.resume(state, batches)):
        task, pieces = rank_batch.data.task, rank_batch.pieces
        progress = timeline.progress(state, rank_batch)
        stop, counts = stopper.poll_and_sum(state.step, own_counts(task, pieces, progress, monitor.world))
        if stop and number:  # The tasks have inspected the model for the first, which must not happen twice.
            return stop
        progress = replace(progress, counts={term: count for term, count in counts.items() if count > 0})
        outcome = rule.update(task, pieces, progress)
        for hook in hooks:
            state.note(hook.after_update(progress, outcome) or {})
        assert rank_batch.request.cursor is not None
        state.cursor = rank_batch.request.cursor
        state.skipped_steps += not outcome.applied
        state.nan_steps += outcome.is_nan
        monitor.after_update(state, rank_batch, progress, outcome)
        if stop or timeline.pauses_at(state):
            return stopper.poll(state.step)
    return None


def val_epoch(
    model: ShardedModel, batches: Iterable[RankBatch], interrupted: Callable[[], object] = lambda: False
) -> Arrays | None:
    """The task's sums over every sample once, the same on all ranks; None if it was interrupted."""
    world = model.world
    totals: dict[str, Tensor] = {}
    with model.evaluating():
        for rank_batch in batches:
            seed_generators(world.device, rank_batch.request.update_key)
            for piece in rank_batch.pieces:
                sums = rank_batch.data.task.score_sums(model, model.to_device(piece.batch))
                if not piece.is_filler and world.leads_its_samples:
                    _add(totals, sums)
            if interrupted():
                return None
    merged: dict[str, Tensor] = {}
    for sums in world.host.gather({name: total.cpu() for name, total in totals.items()}):
        _add(merged, sums)
    return {name: total.numpy() for name, total in merged.items()}


def score(
    model: ShardedModel,
    loader: Loader,
    split: str,
    interrupted: Callable[[], object] = lambda: False,
    num_batches: int | None = None,
) -> dict[str, float] | None:
    """Every data set's scores, under its name if there are several; None if it was interrupted."""
    scores: dict[str, float] = {}
    for data in loader.data_with(split):
        with closing(loader.scoring(data, split)) as batches:
            sums = val_epoch(model, islice(batches, num_batches), interrupted)
        if sums is None:
            return None
        scores |= {data.label(k): float(v) for k, v in data.task.scores(sums, data.source_name).items()}
    return scores


@dataclass(kw_only=True)
class Run:
    state: RunState
    model: ShardedModel
    model_header: SavedModel
    """The model as it is saved, less the weights."""
    rule: UpdateRule
    hooks: Mapping[str, Hook]
    """By the name under which their state is saved."""
    average: WeightAverage | None
    best: BestModels
    loader: Loader
    timeline: Timeline
    stopper: Stopper
    monitor: Monitor
    reporter: Reporter
    directory: RunDirectory
    writer: CheckpointWriter
    amendments: Sequence[Mapping[str, Any]]
    saved_step: int | None
    has_validated: bool = False

    def summary(self) -> dict[str, Any]:
        state, names = self.state, self.best.objectives
        objectives = [state.scores[name] for name in names if name in state.scores]
        summary = {
            "step": state.step,
            "total_steps": state.total_steps,
            "skipped_steps": state.skipped_steps,
            "val": state.scores,
            "objective": sum(objectives) / len(objectives) if objectives else None,
            "objective_scores": list(names),
            **(state.rankings if self.best.options.keep else {}),
        }
        if self.monitor.seconds_to_first_step is not None:
            summary["seconds_per_step"] = self.monitor.seconds_per_step
            summary["seconds_to_first_step"] = self.monitor.seconds_to_first_step
        return summary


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
    is_first, run.has_validated = not run.has_validated, True
    # Read here once, what the sources cache is inherited by the workers of every later validation.
    loader = replace(run.loader, workers=0) if is_first else run.loader
    if (scores := score(run.model, loader, "val", run.stopper.signal_number)) is None:
        return
    for name in (name for name in run.best.objectives if is_first and name not in scores):
        log.warning("The task's objective '%s' is none of its scores. %s", name, suggest(name, scores))
    num_samples = sum(len(data.splits["val"].source) for data in run.loader.data_with("val"))
    speed = {"speed/samples_per_second": num_samples / (time.perf_counter() - started)}
    averaged: dict[str, float] | None = {}
    if run.average:
        with run.average.swapped_in():
            if (averaged := score(run.model, run.loader, "val", run.stopper.signal_number)) is None:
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


def _add(totals: dict[str, Tensor], sums: dict[str, Tensor]) -> None:
    for name, value in sums.items():
        value = torch.as_tensor(value).detach().double()
        if totals.get(name, value).shape != value.shape:
            raise InputError(
                f"The task's score_sums gives '{name}' in several shapes. Sum it over the samples."
            )
        totals[name] = totals.get(name, 0) + value

"""The loop, which drives a run from where it stands to its end: train, validate, save."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from runner.base import heartbeat
from runner.base.errors import InputError, RunError, suggest
from runner.base.heartbeat import beat
from runner.contracts import Arrays, UpdateRule
from runner.data.loader import Loader, RankBatch, fixed_subset
from runner.data.watch import DataWatch
from runner.engine.best import BestModels
from runner.engine.guards import refuse_non_finite_weights
from runner.engine.hooks import Hook, WeightAverage
from runner.engine.monitor import Monitor
from runner.engine.objective import local_counts
from runner.engine.saving import SavedWeights
from runner.engine.state import RunState
from runner.engine.stopping import Stop, Stopper, raise_together
from runner.engine.timeline import Timeline
from runner.parallel.devices import seed_generators
from runner.parallel.model import ShardedModel
from runner.report.metrics import LogEntry
from runner.report.reporter import Reporter
from runner.store.checkpoints import CheckpointWriter
from runner.store.files import safe_name
from runner.store.model_file import SavedModel
from runner.store.run_directory import RunDirectory
from runner.store.tensors import prefixed

log = logging.getLogger(__name__)


def fit(run: Run) -> Stop | None:
    """Returns why it stopped early, or None at the end. Either way the last step is in a checkpoint."""
    try:
        stop = _advance(run)
    except RunError as error:
        # At step 0 there is nothing to lose.
        if error.between_steps and run.state.step not in (0, run.inspected_step):
            _save_checkpoint(run)
            run.writer.wait()
            error.args = (f"{error}\nThe run is saved at step {run.state.step}.",)
        raise
    finally:
        heartbeat.in_training_loop = False
    _save_checkpoint(run)
    run.writer.wait()
    return stop


def _advance(run: Run) -> Stop | None:
    state, stop = run.state, _settle(run)
    while not stop and state.step < state.total_steps:
        # An amendment may change the data order, so batches are not loaded beyond it.
        last_step = min(
            [
                state.total_steps,
                *(later["step"] for later in run.provenance["amendments"][state.num_amendments :]),
            ]
        )
        with closing(run.loader.training_batches(run.timeline.plan, state.cursor, last_step)) as batches:
            while not stop and state.step < min(last_step, state.total_steps):
                _inspect(run)
                parts = run.rule, run.hooks.values(), run.timeline, run.monitor, run.stopper, run.watch
                stop = _settle(run, train_epoch(state, batches, *parts))
    return stop


def train_epoch(
    state: RunState,
    batches: Iterator[RankBatch],
    rule: UpdateRule,
    hooks: Iterable[Hook],
    timeline: Timeline,
    monitor: Monitor,
    stopper: Stopper,
    watch: DataWatch,
) -> Stop | None:
    """Updates until something else is due, the batches end, or the ranks agree to stop."""
    for number, rank_batch in enumerate(monitor.resume(state, batches)):
        task, failure = rank_batch.data.task, rank_batch.failure or watch.poll()
        micro_batches = [] if failure else rank_batch.micro_batches
        progress = timeline.progress(state, rank_batch)
        counts = local_counts(task, micro_batches, progress, monitor.world)
        stop, counts = stopper.poll_and_sum(state.step, counts, failure)
        if stop and number:  # The tasks have inspected the model for the first, which must not happen twice.
            return stop
        progress = replace(progress, counts={term: count for term, count in counts.items() if count > 0})
        outcome = rule.update(task, micro_batches, progress)
        for hook in hooks:
            state.note(hook.after_update(progress, outcome) or {})
        assert rank_batch.request.cursor is not None
        state.cursor = rank_batch.request.cursor
        state.skipped_steps += not outcome.applied
        state.nan_steps += outcome.is_nan
        monitor.after_update(state, rank_batch, progress, outcome)
        beat()
        heartbeat.in_training_loop = True
        if stop or stopper.wants_checkpoint or timeline.pauses_at(state):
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
            beat()
            raise_together(rank_batch.failure, world.host)
            seed_generators(world.device, rank_batch.request.update_key)
            for micro_batch in rank_batch.micro_batches:
                sums = rank_batch.data.task.score_sums(model, model.to_device(micro_batch.batch))
                if not micro_batch.is_dummy and world.counts_its_samples:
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
    max_samples: int | None = None,
) -> dict[str, float] | None:
    """Every data set's scores, under its name if there are several; None if it was interrupted."""
    scores: dict[str, float] = {}
    for data in loader.data_with(split):
        ids = fixed_subset(len(data.splits[split].source), max_samples)
        with closing(loader.evaluation_batches(data, split, ids)) as batches:
            sums = val_epoch(model, islice(batches, num_batches), interrupted)
        if sums is None:
            return None
        scores |= {data.with_prefix(k): float(v) for k, v in data.task.scores(sums, data.source_name).items()}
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
    watch: DataWatch
    monitor: Monitor
    reporter: Reporter
    directory: RunDirectory
    writer: CheckpointWriter
    weights: SavedWeights
    saved_step: int | None
    provenance: Mapping[str, Any]
    """Its amendments, and what else a checkpoint keeps of it in case the file is lost."""
    has_validated: bool = False
    inspected_step: int | None = None
    task_rows: dict[str, list[LogEntry]] = field(default_factory=dict)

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
    beat()
    if run.timeline.validation_due(state) and not (stop and stop.signal_number):
        _validate(run)
    if run.timeline.checkpoint_due(state) or run.stopper.wants_checkpoint:
        _save_checkpoint(run)
    if not run.timeline.validation_due(state):
        _amend(run)
        if state.step == state.total_steps:
            return None
    return stop or run.stopper.poll(state.step)


def _inspect(run: Run) -> None:
    for data in run.loader.task_data.values():
        if (period := data.task.inspect_every_steps) and run.state.step % period == 0:
            run.inspected_step = run.state.step
            with run.model.evaluating():
                values = data.task.inspect(run.model, run.model.to_device)
            run.state.note({data.with_prefix(name): value for name, value in values.items()})


def _validate(run: Run) -> None:
    """With a subset, models are ranked on it alone, and the last is scored on all samples besides."""
    state, most = run.state, run.timeline.settings.validation.max_samples
    may_end = state.step == state.total_steps or run.best.is_nearly_out_of_patience(state)
    if (part := _scores(run, most if run.best.is_enabled or not may_end else None)) is None:
        return
    # Before anything is ranked, as a signal may still drop this validation.
    if (whole := _scores(run, None) if may_end and part.subset else part) is None:
        return
    run.watch.verify()
    if run.average:
        with run.average.swapped_in():
            run.best.consider(state, "best_ema", part.averaged)
    run.best.consider(state, "best", part.scores)
    if run.best.is_out_of_patience(state):
        state.total_steps = state.step
    scores, averaged, subset, speed = whole if state.step == state.total_steps else part
    state.scores = scores | {f"ema/{name}": value for name, value in averaged.items()} | subset
    state.validated_step = state.step
    if scores:
        first = [prefix + name for prefix in ("", "ema/") for name in run.best.objectives]
        headline = {name: state.scores.get(name) for name in first} | subset | scores
        run.reporter.log_metrics(
            state.step, "val", state.scores | {"speed/samples_per_second": speed}, headline
        )
    if run.model.world.is_main:
        _write_task_logs(run)
        run.directory.update_summary(**run.summary())
        run.best.prune(state)


class _Scores(NamedTuple):
    scores: dict[str, float]
    averaged: dict[str, float]
    subset: dict[str, float]
    """Its size, as a column of the row. Empty for all samples."""
    samples_per_second: float


def _scores(run: Run, most: int | None) -> _Scores | None:
    started, is_first, run.has_validated = time.perf_counter(), not run.has_validated, True
    scored = partial(score, run.model, split="val", interrupted=run.stopper.signal_number, max_samples=most)
    # Read here once, what the sources cache is inherited by the workers of every later validation.
    if (scores := scored(replace(run.loader, workers=0) if is_first else run.loader)) is None:
        return None
    for name in run.best.objectives:
        if is_first and name not in scores:
            log.warning("The task's objective '%s' is none of its scores. %s", name, suggest(name, scores))
    sizes = [len(data.splits["val"].source) for data in run.loader.data_with("val")]
    count = sum(min(size, most or size) for size in sizes)
    speed, averaged = count / (time.perf_counter() - started), cast(dict[str, float] | None, {})
    if run.average:
        with run.average.swapped_in():
            averaged = scored(run.loader)
    subset: dict[str, float] = {"subset_samples": count} if count < sum(sizes) else {}
    return None if averaged is None else _Scores(scores, averaged, subset, speed)


def _write_task_logs(run: Run) -> None:
    for data in run.loader.task_data.values():
        rows, folder = run.task_rows.setdefault(data.name, []), run.directory.path
        rows += map(data.select_metrics, run.reporter.entries[len(rows) :])
        data.task.write_logs(rows, folder / "logs" / safe_name(data.name) if data.name else folder)


def _save_checkpoint(run: Run) -> None:
    state, model = run.state, run.model
    run.stopper.note_checkpoint()
    if run.saved_step == state.step:
        return
    run.watch.verify()
    refuse_non_finite_weights(model, state.step)
    state.log_bytes = run.reporter.sync()
    run.writer.wait()  # So that the host never holds two checkpoints.
    tensors, frozen = run.weights.take()
    tensors |= prefixed("optimizer", run.rule.state())
    for name, hook in run.hooks.items():
        tensors |= prefixed(name, hook.state())
    content = {"state": state.as_json(), "model": run.model_header.header(), "provenance": run.provenance}
    run.writer.save(state.step, tensors, content, frozen)
    if model.is_short_of_host_memory:  # The copy that is being written would add to a step's peak.
        run.writer.wait()
    run.best.note_checkpoint(state)
    run.saved_step = state.step
    if model.world.is_main:
        run.directory.update_summary(**run.summary())


def _amend(run: Run) -> None:
    """Applies the recorded `resume.*` options at their step, so that any later start repeats them."""
    state = run.state
    for amendment in run.provenance["amendments"][state.num_amendments :]:
        if amendment["step"] > state.step:
            break
        if amendment["reset_optimizer"]:
            run.rule.reset()
        if amendment["restart_data"]:
            state.cursor = state.cursor.with_order_restarted()
        if amendment["extend_to"]:
            state.total_steps = max(state.total_steps, amendment["extend_to"])
            state.validations_since_best = 0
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

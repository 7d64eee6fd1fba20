"""The training loop, which takes a run from its current step to its end or to an early stop.

`fit` is the entry point. It calls `train_epoch`, which updates the weights until something else is due. It
then validates (`val_epoch`), saves a checkpoint or stops, and calls `train_epoch` again. An "epoch" here is
therefore any stretch of steps between two such pauses, and need not be one pass over the data.

Every rank runs this code, and all ranks take the same decisions at the same steps. A run in one process is
simply a run with one rank.
"""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from runner.base import heartbeat
from runner.base.errors import RunError
from runner.contracts import UpdateRule
from runner.data.loader import RankBatch
from runner.data.watch import DataWatch
from runner.engine.evaluation import score
from runner.engine.guards import refuse_non_finite_weights
from runner.engine.hooks import Hook
from runner.engine.monitor import Monitor
from runner.engine.objective import local_counts
from runner.engine.run import Run
from runner.engine.state import RunState
from runner.engine.stopping import Stop, Stopper
from runner.engine.timeline import Timeline
from runner.store.files import safe_name
from runner.store.tensors import prefixed

log = logging.getLogger(__name__)


def fit(run: Run) -> Stop | None:
    """Trains until the run ends or is asked to stop, and saves a checkpoint of the last step.

    Returns the reason for stopping early, or None if the run reached its end. If an error occurs between two
    steps, such as a failure to load a batch, the run is saved before the error is raised.
    """
    try:
        stop = _train_until_stopped(run)
    except RunError as error:
        # At step 0 there is nothing to lose. After an inspection, a resumed run would inspect a second time.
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


def _train_until_stopped(run: Run) -> Stop | None:
    """Alternates between `train_epoch` and the work that is due after it."""
    state = run.state
    stop = _after_epoch(run)  # A resumed run may have stopped just before a validation.
    while not stop and state.step < state.total_steps:
        # An amendment may change the order of the data, so no batch is loaded beyond the next amendment.
        last_step = min([state.total_steps, *(amendment["step"] for amendment in run.pending_amendments())])
        with closing(run.loader.training_batches(run.timeline.plan, state.cursor, last_step)) as batches:
            while not stop and state.step < min(last_step, state.total_steps):
                _inspect_model(run)
                hooks = run.hooks.values()
                stop = train_epoch(
                    state, batches, run.rule, hooks, run.timeline, run.monitor, run.stopper, run.watch
                )
                stop = _after_epoch(run, stop)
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
    """Makes one update for each batch, and advances `state`.

    It returns when a validation, checkpoint or inspection is due, when the batches run out, or when the ranks
    agree to stop. The result is the reason to stop, or None if training should go on.
    """
    for num_updates, rank_batch in enumerate(monitor.timed_batches(state, batches)):
        task = rank_batch.data.task
        failure = rank_batch.failure or watch.poll()
        micro_batches = [] if failure else rank_batch.micro_batches
        progress = timeline.progress(state, rank_batch)

        # One message between the ranks adds up the label counts, and spreads stop requests and failures.
        counts = local_counts(task, micro_batches, progress, monitor.world)
        stop, counts = stopper.poll_and_sum(state.step, counts, failure)
        # The first update is made in any case. The tasks have already inspected the model for it, and a run
        # that resumed here would inspect the model a second time.
        if stop and num_updates > 0:
            return stop

        progress = replace(progress, counts={term: count for term, count in counts.items() if count > 0})
        outcome = rule.update(task, micro_batches, progress)
        for hook in hooks:
            state.accumulate(hook.after_update(progress, outcome) or {})

        assert rank_batch.request.cursor is not None
        state.cursor = rank_batch.request.cursor
        if not outcome.applied:
            state.skipped_steps += 1
        if outcome.is_nan:
            state.nan_steps += 1
        monitor.after_update(state, rank_batch, progress, outcome)
        heartbeat.beat()
        heartbeat.in_training_loop = True
        if stop or stopper.wants_checkpoint or timeline.pauses_at(state):
            return stopper.poll(state.step)
    return None


def _after_epoch(run: Run, stop: Stop | None = None) -> Stop | None:
    """Validates, saves and applies amendments, as far as each is due. Returns the reason to stop, if any.

    A stop signal leaves no time to validate. The validation then stays due, and the resumed run makes it.
    """
    state = run.state
    heartbeat.beat()
    if run.timeline.validation_due(state) and not (stop and stop.signal_number):
        _validate(run)
    # Weights that may be diverging must not displace the last good checkpoint.
    if (run.timeline.checkpoint_due(state) or run.stopper.wants_checkpoint) and not run.rule.is_in_doubt:
        _save_checkpoint(run)
    if not run.timeline.validation_due(state):
        _apply_amendments(run)
        if state.step == state.total_steps:
            return None
    return stop or run.stopper.poll(state.step)


def _inspect_model(run: Run) -> None:
    """Calls `Task.inspect` for each task whose inspection is due, and keeps its values for the log."""
    for data in run.loader.task_data.values():
        period = data.task.inspect_every_steps
        if period and run.state.step % period == 0:
            run.inspected_step = run.state.step
            with run.model.evaluating():
                values = data.task.inspect(run.model, run.model.to_device)
            run.state.accumulate({data.with_prefix(name): value for name, value in values.items()})


class _Validation(NamedTuple):
    """The result of one pass over the validation data."""

    metrics: dict[str, float]
    ema_metrics: dict[str, float]
    """The metrics of the averaged weights. Empty if the run keeps no average."""
    subset: dict[str, float]
    """The entry `subset_samples` for the log. Empty if all samples were used."""
    samples_per_second: float


def _validate(run: Run) -> None:
    """Validates the model, ranks it among the best models, and ends the run if `best.patience` has run out.

    With `validation.max_samples`, models are ranked on that subset alone, so that they can be compared. The
    last model is also validated on all samples, and those metrics are reported. If a stop signal interrupts
    the validation, the run's state stays as it was.
    """
    state = run.state
    max_samples = run.timeline.settings.validation.max_samples
    may_be_last = state.step == state.total_steps or run.best.is_nearly_out_of_patience(state)
    if may_be_last and not run.best.is_enabled:
        max_samples = None
    for_ranking = complete = _validation_pass(run, max_samples)
    # This pass comes before the ranking changes anything, since a signal may still interrupt it.
    if for_ranking and for_ranking.subset and may_be_last:
        complete = _validation_pass(run, None)
    if for_ranking is None or complete is None:
        return

    run.watch.verify()
    if run.average:
        with run.average.swapped_in():
            run.best.consider(state, "best_ema", for_ranking.ema_metrics)
    run.best.consider(state, "best", for_ranking.metrics)
    if run.best.is_out_of_patience(state):
        state.total_steps = state.step
    _record_validation(run, complete if state.step == state.total_steps else for_ranking)


def _validation_pass(run: Run, max_samples: int | None) -> _Validation | None:
    """Scores the current weights and their average. Returns None if a stop signal interrupts it."""
    started = time.perf_counter()
    is_first = not run.has_validated
    run.has_validated = True
    score_with = partial(
        score, run.model, split="val", interrupted=run.stopper.signal_number, max_samples=max_samples
    )
    # The first pass reads in this process. The workers of later passes then inherit what the sources cache.
    metrics = score_with(replace(run.loader, workers=0) if is_first else run.loader)
    if metrics is None:
        return None
    validated = run.loader.data_with("val")
    sizes = [len(data.splits["val"].source) for data in validated]
    num_samples = sum(len(run.loader.scored_ids(data, "val", max_samples)) for data in validated)
    samples_per_second = num_samples / (time.perf_counter() - started)

    ema_metrics: dict[str, float] | None = {}
    if run.average:
        with run.average.swapped_in():
            ema_metrics = score_with(run.loader)
    if ema_metrics is None:
        return None
    subset: dict[str, float] = {"subset_samples": num_samples} if num_samples < sum(sizes) else {}
    return _Validation(metrics, ema_metrics, subset, samples_per_second)


def _record_validation(run: Run, validation: _Validation) -> None:
    """Writes the metrics to the run's state, the logs and the summary."""
    state = run.state
    metrics, ema_metrics, subset, samples_per_second = validation
    state.scores = metrics | {f"ema/{name}": value for name, value in ema_metrics.items()} | subset
    state.validated_step = state.step
    if metrics:
        # The console has room for a few metrics only, so the objectives come first.
        objectives = [prefix + name for prefix in ("", "ema/") for name in run.best.goal.names]
        headline = {name: state.scores.get(name) for name in objectives} | subset | metrics
        values = state.scores | {"speed/samples_per_second": samples_per_second}
        run.reporter.log_metrics(state.step, "val", values, headline)
    if run.model.world.is_main:
        _write_task_logs(run)
        run.directory.update_summary(**run.summary())
        run.best.prune(state)


def _write_task_logs(run: Run) -> None:
    """Lets each task write the log entries in the format of its field, such as DeePMD's `lcurve.out`."""
    folder = run.directory.path
    for data in run.loader.task_data.values():
        entries = run.task_log_entries.setdefault(data.name, [])
        entries += map(data.select_metrics, run.reporter.entries[len(entries) :])
        data.task.write_logs(entries, folder / "logs" / safe_name(data.name) if data.name else folder)


def _save_checkpoint(run: Run) -> None:
    """Starts to write a checkpoint in the background, unless the current step is already saved."""
    state, model = run.state, run.model
    run.stopper.note_checkpoint()
    if run.saved_step == state.step:
        return
    run.watch.verify()
    refuse_non_finite_weights(model, state.step)
    model.refuse_unequal_copies()
    state.log_bytes = run.reporter.sync()
    run.writer.wait()  # The host must never hold two checkpoints in memory.

    tensors, frozen = run.weights.collect(run.writer.has_lost_frozen())
    tensors |= prefixed("optimizer", run.rule.state())
    for name, hook in run.hooks.items():
        tensors |= prefixed(name, hook.state())
    content = {"state": state.as_json(), "model": run.model_header.header(), "provenance": run.provenance}
    run.writer.save(state.step, tensors, content, frozen)
    if model.is_short_of_host_memory:  # The copy that is being written would add to the next step's peak.
        run.writer.wait()

    run.best.note_checkpoint(state)
    run.saved_step = state.step
    if model.world.is_main:
        run.directory.update_summary(**run.summary())


def _apply_amendments(run: Run) -> None:
    """Applies the amendments whose step has come.

    An amendment is a record of the `resume.*` options that a user gave at some step. It is applied at that
    step, so a run that restarts from an earlier checkpoint, or is reproduced, repeats it exactly.
    """
    state = run.state
    for amendment in run.pending_amendments():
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

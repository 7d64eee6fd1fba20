"""The training loop: updates the weights, and between the updates does whatever else is due.

`advance` trains for an epoch, or for some steps. It pauses for each validation, checkpoint and amendment on
its way, which `catch_up` makes. Those depend only on the config and the step, so the result is the same
however a caller divides the run into calls.

Every rank runs this code, and all ranks take the same decisions at the same steps. A run in one process is
simply a run with one rank.
"""

import logging
from collections.abc import Iterator
from dataclasses import replace

from runner.base import heartbeat
from runner.engine.guards import refuse_non_finite_weights
from runner.engine.objective import local_counts
from runner.engine.run import Run
from runner.engine.state import Totals, add_to, means_of
from runner.engine.validation import validate
from runner.store.tensors import prefixed

log = logging.getLogger(__name__)


def advance(run: Run, steps: int | None) -> dict[str, float]:
    """Trains to the end of the epoch, or for `steps` steps, and returns the mean of each training metric.

    It returns sooner if the run ends or is stopped. A validation that is due at its last step stays due.
    """
    state, first_step = run.state, run.state.step
    totals: Totals = {}

    def has_arrived() -> bool:
        if steps is None:
            return state.step > first_step and state.cursor.ends_epoch
        return state.step == first_step + steps

    if _must_pause(run):
        catch_up(run)
    while not (run.is_over or has_arrived()):
        _inspect_model(run)
        for values in _updates(run):
            add_to(totals, values)
            if has_arrived():
                break
        if _must_pause(run):
            run.stop = run.stop or run.stopper.poll(state.step)
            if not (run.timeline.validation_due(state) and (run.is_over or has_arrived())):
                catch_up(run)
    return means_of(totals)


def _updates(run: Run) -> Iterator[dict[str, float]]:
    """Makes one update for each batch, advances the run's state, and yields the metrics of each update.

    It ends when something else is due, or when the ranks agree to stop, which it notes in `run.stop`.
    """
    state, timeline, stopper = run.state, run.timeline, run.stopper
    for num_updates, rank_batch in enumerate(run.monitor.timed_batches(state, run.batches)):
        task = rank_batch.data.task
        failure = rank_batch.failure or run.watch.poll()
        micro_batches = [] if failure else rank_batch.micro_batches
        progress = timeline.progress(state, rank_batch)

        # One message between the ranks adds up the label counts, and spreads stop requests and failures.
        counts = local_counts(task, micro_batches, progress, run.model.world)
        run.stop, counts = stopper.poll_and_sum(state.step, counts, failure)
        # The first update is made in any case. The tasks have already inspected the model for it, and a run
        # that resumed here would inspect the model a second time.
        if run.stop and num_updates > 0:
            return

        progress = replace(progress, counts={term: count for term, count in counts.items() if count > 0})
        outcome = run.rule.update(task, micro_batches, progress)
        values: dict[str, float] = {}
        for hook in run.hooks.values():
            state.accumulate(of_hook := hook.after_update(progress, outcome) or {})
            values |= of_hook

        assert rank_batch.request.cursor is not None
        state.cursor = rank_batch.request.cursor
        if not outcome.applied:
            state.skipped_steps += 1
        if outcome.is_nan:
            state.nan_steps += 1
        run.end_if_asked()
        values |= run.monitor.after_update(state, rank_batch, progress, outcome)
        heartbeat.beat()
        heartbeat.in_training_loop = True
        yield values
        if _must_pause(run):
            return


def _must_pause(run: Run) -> bool:
    """Tells whether anything but an update is due at this step. It needs no message between the ranks."""
    is_amended = any(amendment["step"] == run.state.step for amendment in run.pending_amendments())
    return bool(run.stop) or run.stopper.wants_checkpoint or is_amended or run.timeline.pauses_at(run.state)


def catch_up(run: Run) -> None:
    """Validates, saves and applies amendments, as far as each is due, and updates `run.stop`.

    A stop signal leaves no time to validate. The validation then stays due, and the resumed run makes it.
    """
    state = run.state
    heartbeat.beat()
    if run.timeline.validation_due(state) and not (run.stop and run.stop.signal_number):
        validate(run)
    # Weights that may be diverging must not displace the last good checkpoint.
    if (run.timeline.checkpoint_due(state) or run.stopper.wants_checkpoint) and not run.rule.is_in_doubt:
        save_checkpoint(run)
    if run.timeline.validation_due(state):  # A signal has come, which outranks any other reason to stop.
        run.stop = run.stopper.poll(state.step)
        return
    _apply_amendments(run)
    run.stop = None if state.step == state.total_steps else run.stop or run.stopper.poll(state.step)


def _inspect_model(run: Run) -> None:
    """Calls `Task.inspect` for each task whose inspection is due, and keeps its values for the log."""
    for data in run.loader.task_data.values():
        period = data.task.inspect_every_steps
        if period and run.state.step % period == 0:
            run.inspected_step = run.state.step
            with run.model.evaluating():
                values = data.task.inspect(run.model, run.model.to_device)
            run.state.accumulate({data.with_prefix(name): value for name, value in values.items()})


def save_checkpoint(run: Run) -> None:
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

    tensors, frozen = run.weights.collect()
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

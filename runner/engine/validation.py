"""Validates a run's weights, and acts on the result: best models, callbacks, early stopping and logs."""

import time
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from runner.base.seeds import derive_key
from runner.engine.evaluation import score
from runner.engine.hooks import UserCallback
from runner.engine.run import Run
from runner.store.files import safe_name


class _Validation(NamedTuple):
    """The result of one pass over the validation data."""

    metrics: dict[str, float]
    ema_metrics: dict[str, float]
    """The metrics of the averaged weights. Empty if the run keeps no average."""
    subset: dict[str, float]
    """The entry `subset_samples` for the log. Empty if all samples were used."""
    samples_per_second: float

    @property
    def values(self) -> dict[str, float]:
        """All metrics, by the names that they have in the log."""
        return self.metrics | {f"ema/{name}": value for name, value in self.ema_metrics.items()} | self.subset


def measure(run: Run) -> dict[str, float] | None:
    """Returns the metrics of the present weights without recording them, or None after a stop signal."""
    is_last = run.state.step == run.state.total_steps
    validation = _validation_pass(run, None if is_last else run.timeline.settings.validation.max_samples)
    return validation.values if validation else None


def validate_again(run: Run) -> None:
    """Records the metrics of weights that have changed since their validation at this step."""
    _record_validation(run, _complete_pass(run))


def validate(run: Run) -> None:
    """Validates the model, ranks it among the best models, and ends the run if that or a callback says so.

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
    if for_ranking is None or complete is None or (answers := run.answer_prompts()) is None:
        return

    run.watch.verify()
    if run.average:
        with run.average.swapped_in():
            run.best.consider(state, "best_ema", for_ranking.ema_metrics)
    run.best.consider(state, "best", for_ranking.metrics)
    if run.best.is_out_of_patience(state):
        state.total_steps = state.step
    callbacks = [hook for hook in run.hooks.values() if isinstance(hook, UserCallback) and hook.sees_metrics]
    logged = _show_to_callbacks(run, callbacks, for_ranking) if callbacks else {}
    if state.step != state.total_steps:
        _record_validation(run, for_ranking, logged)
    else:  # A callback may have changed the weights, and the final metrics must be those of the model file.
        _record_validation(run, _complete_pass(run) if callbacks else complete, logged)
    for name, (prompt, answer) in answers.items():
        run.reporter.log_answer(state.step, name, prompt, answer)


def _show_to_callbacks(run: Run, callbacks: list[UserCallback], validation: _Validation) -> dict[str, float]:
    """Calls each `after_validation`, and returns the values to log. Ends the run if one asks for that."""
    state, timeline = run.state, run.timeline
    seed = derive_key(timeline.settings.seed, "validation", state.step)
    progress = timeline.progress_at(state, "", seed)
    logged: dict[str, float] = {}
    for callback in callbacks:
        logged |= callback.after_validation(progress, validation.values)
    run.end_if_asked()
    return logged


def _complete_pass(run: Run) -> _Validation:
    """Scores all samples. No signal interrupts it, since the state has changed already."""
    validation = _validation_pass(run, None, may_stop=False)
    assert validation is not None
    return validation


def _validation_pass(run: Run, max_samples: int | None, may_stop: bool = True) -> _Validation | None:
    """Scores the current weights and their average. Returns None if a stop signal interrupts it."""
    started = time.perf_counter()
    is_first = not run.has_validated
    run.has_validated = True
    interrupted = run.stopper.signal_number if may_stop else lambda: 0
    score_with = partial(score, run.model, split="val", interrupted=interrupted, max_samples=max_samples)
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


def _record_validation(run: Run, validation: _Validation, logged: dict[str, float] | None = None) -> None:
    """Writes the metrics to the run's state, the logs and the summary. `logged` goes only to the logs."""
    state = run.state
    metrics, _, subset, samples_per_second = validation
    state.scores = validation.values
    state.validated_step = state.step
    if metrics:
        # The console has room for a few metrics only, so the objectives come first.
        objectives = [prefix + name for prefix in ("", "ema/") for name in run.best.goal.names]
        headline = {name: state.scores.get(name) for name in objectives} | subset | metrics
        values = (logged or {}) | state.scores | {"speed/samples_per_second": samples_per_second}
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

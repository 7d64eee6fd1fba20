"""Ends a start of a run: writes the model files, evaluates the test split, plots, and updates the summary."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from runner.contracts import Member, named_tensors
from runner.data.loader import Loader
from runner.engine.evaluation import score
from runner.engine.run import Run
from runner.jobs.context import Context
from runner.jobs.models import branch_of
from runner.jobs.verification import load_in_place, verify_model_file
from runner.parallel.model import ShardedModel
from runner.report.console import format_metrics
from runner.store.model_file import load_weights, read_model
from runner.store.provenance import Provenance

log = logging.getLogger(__name__)


def conclude(context: Context, run: Run, members: Mapping[str, Member]) -> None:
    """Concludes a run that has finished or is stopped. All ranks must call it."""
    directory, step, stop = context.directory, run.state.step, run.stop
    results = {} if stop else _finish(context, run, members)
    if not stop:
        results |= context.world.no_timeout.on_main(partial(_review, context, run, members))
    run.watch.verify()
    if context.settings.logging.plots and not (stop and stop.signal_number):
        _draw(run)
    ending = "stopped early by best.patience" if run.best.is_out_of_patience(run.state) else "finished"

    def record() -> None:
        run.reporter.sync()
        run.best.prune(run.state, is_final=True)
        Provenance(directory).record_stop(step, stop.reason if stop else ending)
        outcome = f"Stopped by {stop.reason}" if stop else ending.capitalize()
        log.info("%s at step %d: %s", outcome, step, directory.path)
        directory.update_summary(status="stopped" if stop else "finished", **run.summary() | results)

    context.world.no_timeout.on_main(record)


def _finish(context: Context, run: Run, members: Mapping[str, Member]) -> dict[str, Any]:
    """Writes the final models, checks them, and returns the summary's entries for the finished run."""
    directory = context.directory
    if run.weights.write_model(directory.model_file):
        log.info(
            "The model files leave out the frozen weights, which are in checkpoints/frozen/. "
            "The command `export` writes a file that has all weights."
        )
    if run.average:
        with run.average.swapped_in():
            run.weights.write_model(directory.average_file)
    if context.settings.training.final_bias:
        _fit_final_biases(context, run, members)
    if context.settings.checkpoint.verify_model:
        verify_model_file(context, run.model, run.loader, directory.model_file)
    if not (chosen := run.best.chosen(run.state)):
        return _test(run)
    load_in_place(context, run.model, directory.best_file("best", int(chosen["step"])))
    # Its ranking may rest on a subset of the samples, or on the weights before `final_bias`.
    metrics = score(run.model, run.loader, "val") or {}
    results = {"objective": run.best.goal.value(metrics), "best_val": metrics, **_test(run)}
    load_in_place(context, run.model, directory.model_file)
    log.info("The objective and the test metrics are those of the best model, of step %d.", chosen["step"])
    return results


def _review(context: Context, run: Run, members: Mapping[str, Member]) -> dict[str, Any]:
    """Lets each task examine its model as saved, and returns the summary's entry, if any task has one."""
    load = cache(lambda: read_model(context.directory.model_file).build().to(context.world.device).eval())
    found = {}
    for name, member in members.items():
        prefix = f"{name}/" if name else ""
        try:
            review = member.task.review(partial(lambda branch: branch_of(load(), branch), name))
        except Exception as error:  # The model is trained and saved, whatever it does on unusual inputs.
            log.warning("The final model could not be examined (%s: %s).", type(error).__name__, error)
            found[f"{prefix}error"] = str(error)
            continue
        if review:
            found |= {prefix + key: value for key, value in review.summary.items()}
            for key, figure in (review.figures() if context.settings.logging.plots else {}).items():
                run.reporter.log_figure(run.state.step, prefix + key, figure)
    return {"review": found} if found else {}


def _test(run: Run) -> dict[str, Any]:
    """Evaluates the test split, and returns its entry for the summary. Without one, the result is empty."""
    if not (scores := score(run.model, run.loader, "test")):
        return {}
    run.reporter.log_metrics(run.state.step, "test", scores, scores)
    return {"test": scores}


def _fit_final_biases(context: Context, run: Run, members: Mapping[str, Member]) -> None:
    """Fits the output bias of each model file, and makes the summary's metrics those of the files."""
    directory, on_main = context.directory, context.world.no_timeout.on_main
    for path in sorted(run.best.files(run.state)):
        on_main(partial(_refit, context, members, path))
    scores = {}
    if run.average:
        load_weights(run.model.buffers(), on_main(partial(_refit, context, members, directory.average_file)))
        with run.average.swapped_in():
            scores = {f"ema/{k}": v for k, v in (score(run.model, run.loader, "val") or {}).items()}
    load_weights(run.model.buffers(), on_main(partial(_refit, context, members, directory.model_file)))
    run.state.scores = (score(run.model, run.loader, "val") or {}) | scores
    log.info("The output bias of each saved model is fitted to the training data.")
    if run.state.scores:
        headline = {name: run.state.scores.get(name) for name in run.best.goal.names} | run.state.scores
        log.info("step %d val, with that bias: %s", run.state.step, format_metrics(headline))


def _refit(context: Context, members: Mapping[str, Member], path: Path) -> dict[str, Tensor]:
    """Fits the output bias of one model file, rewrites the file, and returns its buffers."""
    saved = read_model(path)
    module = saved.build().to(context.world.device)
    if not saved.has_final_bias:  # A best model has it already if the run was killed here, or was extended.
        for name, member in members.items():
            member.task.fit_bias(branch_of(module, name), str(context.settings.training.final_bias))
        replace(saved, weights=named_tensors(module), has_final_bias=True).write(path, in_run=True)
    return {name: b.cpu() for name, b in module.named_buffers() if name in saved.weights}


def _draw(run: Run) -> None:
    """Plots the task's examples and metrics, and the learning curve. All ranks must call it."""
    for name, figure in _figures(run.model, run.loader):
        run.reporter.log_figure(run.state.step, name, figure)
    if run.state.scores and run.model.world.is_main:
        for data in run.loader.data_with("val"):
            metrics = data.select_metrics(run.state.scores)
            for name, figure in data.task.score_figures(metrics, data.source_name).items():
                run.reporter.log_figure(run.state.step, data.with_prefix(name), figure)
    if run.reporter.entries:
        from runner.report.plots import learning_curves

        curves = learning_curves(run.reporter.entries, run.best.goal.names)
        run.reporter.log_figure(run.state.step, "learning_curve", curves)


def _figures(model: ShardedModel, loader: Loader) -> Iterator[tuple[str, Any]]:
    """Yields pictures of evenly spaced validation samples. Every rank runs the model, and rank 0 draws."""
    alone = replace(
        loader, splitter=replace(loader.splitter, num_ranks=1, micro_batch_size=1), rank=0, workers=0
    )
    for data in loader.data_with("val"):
        task, last = data.task, len(data.splits["val"].source) - 1
        ids = np.unique(np.linspace(0, last, task.num_examples).astype(int)).tolist()
        examples: list[Any] = []
        with model.evaluating():
            for rank_batch in alone.evaluation_batches(data, "val", ids):
                for micro_batch in rank_batch.micro_batches:
                    examples += task.examples(model, model.to_device(micro_batch.batch))
        if examples and model.world.is_main:
            for name, figure in task.figures(examples, data.source_name).items():
                yield data.with_prefix(name), figure

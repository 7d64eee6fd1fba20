"""What follows the last step of a start: the model files, the test split, the plots and the summary."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from runner.contracts import Member, named_tensors
from runner.engine import scoring
from runner.engine.run import Run
from runner.engine.stopping import Stop
from runner.jobs.context import Context
from runner.jobs.models import branch_of
from runner.store.model_file import read_model
from runner.store.provenance import Provenance

log = logging.getLogger(__name__)


def conclude(context: Context, run: Run, members: Mapping[str, Member], stop: Stop | None) -> dict[str, Any]:
    directory, step = context.directory, run.state.step
    results = {} if stop else _finish(context, run, members)
    if context.settings.logging.plots and not (stop and stop.signal_number):
        _draw(run)
    ending = "stopped early by best.patience" if run.best.is_out_of_patience(run.state) else "finished"

    def record() -> dict[str, Any]:
        run.reporter.sync()
        run.best.prune(run.state, is_final=True)
        Provenance(directory).stopped(step, stop.reason if stop else ending)
        log.info(
            "%s at step %d: %s",
            f"Stopped by {stop.reason}" if stop else ending.capitalize(),
            step,
            directory.path,
        )
        return directory.update_summary(status="stopped" if stop else "finished", **run.summary(), **results)

    return context.world.untimed.on_main(record)


def _finish(context: Context, run: Run, members: Mapping[str, Member]) -> dict[str, Any]:
    directory, on_main = context.directory, context.world.untimed.on_main
    files = {directory.model_file: run.model.weights()}
    if run.average:
        with run.average.swapped_in():
            files[directory.average_file] = {name: t.clone() for name, t in run.model.weights().items()}
    for path, weights in files.items():
        on_main(partial(replace(run.model_header, weights=weights).write, path))
    if context.settings.training.final_bias:
        _fit_final_biases(context, run, members)
    if not (scores := scoring.score(run.model, run.loader, "test")):
        return {}
    run.reporter.row(run.state.step, "test", scores, scores)
    return {"test": scores}


def _fit_final_biases(context: Context, run: Run, members: Mapping[str, Member]) -> None:
    """Each model file gets its own bias, and the summary's scores become those of the files."""
    directory, on_main = context.directory, context.world.untimed.on_main
    for path in sorted(run.best.files(run.state)):
        on_main(partial(_refit, context, members, path))
    scores = {}
    if run.average:
        run.model.load_buffers(on_main(partial(_refit, context, members, directory.average_file)))
        with run.average.swapped_in():
            scores = {f"ema/{k}": v for k, v in (scoring.score(run.model, run.loader, "val") or {}).items()}
    run.model.load_buffers(on_main(partial(_refit, context, members, directory.model_file)))
    run.state.scores = (scoring.score(run.model, run.loader, "val") or {}) | scores
    log.info("The output bias of each saved model is fitted to the training data.")


def _refit(context: Context, members: Mapping[str, Member], path: Path) -> dict[str, Tensor]:
    """Rewrites a model file, and returns its buffers."""
    saved = read_model(path)
    module = saved.build().to(context.world.device)
    for name, member in members.items():
        member.task.fit_bias(branch_of(module, name), str(context.settings.training.final_bias))
    replace(saved, weights=named_tensors(module)).write(path)
    return {name: buffer.cpu() for name, buffer in module.named_buffers()}


def _draw(run: Run) -> None:
    for name, figure in scoring.figures(run.model, run.loader):
        run.reporter.figure(run.state.step, name, figure)
    if run.reporter.rows:
        from runner.report.plots import learning_curves

        curves = learning_curves({"": run.reporter.rows}, run.best.objectives)
        run.reporter.figure(run.state.step, "learning_curve", curves)

"""Jobs on a run's saved weights. They change nothing that the run stored."""

import json
import logging
import tempfile
from dataclasses import replace
from pathlib import Path

from runner.base.binding import ABSENT, differences
from runner.base.errors import InputError
from runner.base.signals import stopped_by
from runner.data.loader import Loader
from runner.data.splitter import BatchSplitter
from runner.engine.loop import score
from runner.jobs import models
from runner.jobs.context import Context
from runner.jobs.recipes import prepare_recipe
from runner.jobs.statistics import CachedStatistics
from runner.jobs.workload import build_workload
from runner.parallel.model import ShardedModel
from runner.store.files import safe_name
from runner.store.model_file import load_weights, read_model
from runner.store.program import write_program

log = logging.getLogger(__name__)


def _restore(
    context: Context, source: str, weights: str, split: str, alone: bool = False
) -> tuple[ShardedModel, Loader]:
    """`alone` builds the model as `runner.load` does, without its task."""
    with context.world.untimed.failing_together():
        saved = read_model(Path(source), weights)
    workload, statistics = build_workload(context), CachedStatistics(context, may_write=False)
    recipe = prepare_recipe(context.settings, workload.members, statistics, saved.origins, saved.recipe)
    found = differences(saved.recipe, json.loads(json.dumps(recipe)))
    # Options that are newer than the saved model are no difference.
    if changes := [f"model.{d.key} is {d.second}, not {d.first}" for d in found if d.first != ABSENT]:
        raise InputError(
            f"These keys and data describe another model than the saved one: {'; '.join(changes)}. "
            "Leave the model's keys and data.train as they were."
        )
    module = saved.build() if alone else models.build_module(context, workload.members, recipe, None)
    model = ShardedModel(module, context.world, context.settings.training)
    load_weights(model.parameters | model.buffers(), saved.weights)
    loader = workload.loader(context)
    if not loader.data_with(split):
        raise InputError(f"The run has no {split} split. Give one with data.{split}=PATH.")
    for data in loader.data_with(split):
        log.info("Data, %s: %s", data.label(split), data.splits[split].source.describe())
    return model, loader


def evaluate(
    context: Context, source: str, weights: str, split: str, alone: bool = False
) -> dict[str, float]:
    model, loader = _restore(context, source, weights, split, alone)
    stopper = context.stopper()
    if (scores := score(model, loader, split, stopper.signal_number)) is None:
        raise stopped_by(stopper.signal_number(), "Nothing was scored.")
    return scores


def predict(context: Context, source: str, weights: str, output: str, steps: int) -> list[str]:
    """Returns the files that were written, one for each data set. Each is named only when complete."""
    model, loader = _restore(context, source, weights, "val")
    Path(output).mkdir(parents=True, exist_ok=True)
    files = []
    with model.evaluating(), tempfile.TemporaryDirectory(prefix=".draft_", dir=output) as drafts:
        for data in loader.data_with("val"):
            stem = Path(drafts) / safe_name(data.label("predictions"))
            draft = data.task.write_predictions(model, model.to_device, data.source_name, stem, steps)
            files.append(str(draft.replace(Path(output) / draft.name)))
    return files


def export_program(context: Context, source: str, weights: str, branch: str, output: str) -> None:
    """Traces the model on the inputs that its task gives it for a validation sample."""
    model, loader = _restore(context, source, weights, "val")
    task_data = [s for s in loader.data_with("val") if s.name.partition("/")[0] == branch or not branch]
    if not task_data:
        raise InputError(f"Task {branch} has no validation data, from which the example inputs are taken.")
    module, calls = models.branch_of(model.module, branch), []
    hook = module.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True)
    with model.evaluating():
        # An axis of length one would be fixed at that.
        pair = replace(loader, splitter=BatchSplitter(), workers=0, batch_size=2, batch_tokens=None)
        (piece,) = next(pair.scoring(replace(task_data[0], batch_size=None), "val", [0, 0])).pieces
        task_data[0].task.score_sums(model, model.to_device(piece.batch))
        hook.remove()
        # A model whose pass takes more than tensors may name a part that does not.
        (arguments, keywords), as_program = calls[0], getattr(module, "as_program", None)
        if as_program:
            (module, arguments), keywords = as_program(*arguments), {}
        write_program(module, arguments, keywords, Path(output))

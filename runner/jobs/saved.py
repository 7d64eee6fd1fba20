"""The jobs that use a run's saved weights: evaluating, predicting and tracing. They change no run."""

import filecmp
import itertools
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

from runner.base.drafts import drafts_in, publish
from runner.base.errors import InputError
from runner.base.heartbeat import beat
from runner.base.secrets import without_secrets
from runner.base.signals import stopped_by
from runner.config.binding import differences
from runner.config.options import OptionError
from runner.config.recipes import arguments_of, options_class
from runner.contracts import Batch, Purpose, Recipe, Source, Traceable
from runner.data.loader import Loader
from runner.data.splitter import BatchSplitter
from runner.engine.evaluation import score
from runner.jobs import models
from runner.jobs.context import Context
from runner.jobs.coupling import settle_couplings
from runner.jobs.outputs import write_outputs
from runner.jobs.overlap import files_with_spans
from runner.jobs.recipes import prepare_recipe
from runner.jobs.split_check import check_split_model
from runner.jobs.statistics import CachedStatistics
from runner.jobs.workload import Workload, build_workload
from runner.parallel.model import ShardedModel
from runner.store.files import safe_name
from runner.store.model_file import SavedModel, load, read_model
from runner.store.program import write_onnx, write_program

log = logging.getLogger(__name__)


@contextmanager
def restored(
    context: Context, source: str, weights: str, split: str, purpose: Purpose, alone: bool = False
) -> Iterator[tuple[ShardedModel, Loader]]:
    """Yields the model with the `weights` of `source`, and a loader for its data.

    With `alone`, the model is built as `runner.load` builds it, without help from its task.
    """
    with context.world.no_timeout.failing_together():
        saved = _adjusted(context, read_model(Path(source), weights))
    trained = context.directory.config if context.directory.config_file.exists() else None
    workload = build_workload(context, purpose, trained)
    statistics = CachedStatistics(context, workload.watch, may_write=False)
    if workload.has_training:
        context.world.no_timeout.on_main(lambda: _check_data(context, workload, statistics, split, purpose))
        recipe = _same_recipe(context, workload, statistics, saved)
    if alone or not workload.has_training:
        module, deferred = saved.build(), None
    else:
        module, deferred = models.build_module(context, workload.members, recipe, None)
    if not workload.has_training:
        if purpose == "scoring":
            log.warning(
                "Without the training data, a fitted baseline comes from the scored data, or is left out."
            )
        workload.members[""].task.adopt(module, statistics if purpose == "scoring" else None)
    if (training := context.settings.training).captures_graphs:
        log.warning(
            "training.compile_mode=%s compiles only training passes, so the model runs eagerly here. "
            "To compile it, use training.compile_mode=default.",
            training.compile_mode,
        )
    model = models.shard_module(context, module, deferred, saved.weights)
    if workload.has_training:
        check_split_model(context, workload, model, recipe, is_first_start=False, will_train=False)
    loader = workload.loader(context)
    if not loader.data_with(split):
        raise InputError(f"The run has no {split} split. Give one with data.{split}=PATH.")
    for data in loader.data_with(split):
        log.info("Data, %s: %s", data.with_prefix(split), data.splits[split].source.describe())
    with workload.watch.blaming_changed_files():
        settle_couplings(context, workload, model, needs_loss=purpose == "scoring")
        yield model, loader
    workload.watch.verify()


def _adjusted(context: Context, saved: SavedModel) -> SavedModel:
    """Returns the saved model with the `adjustable` options that the command has changed."""
    declared, given = options_class(saved.recipe["_target_"]), context.settings.model or {}
    if not (declared and declared.adjustable):
        return saved
    before = context.directory.config["model"] if context.directory.config_file.exists() else saved.recipe
    changes = {
        key: given[key] for key in declared.adjustable if key in given and given[key] != before.get(key)
    }
    trained = declared.parse(arguments_of(saved.recipe))
    try:
        if (wanted := replace(trained, **changes)) != trained:
            wanted.check_adjusted(trained)
    except OptionError as error:
        raise error.within("model") from None
    return replace(saved, recipe=saved.recipe | changes)


def _same_recipe(
    context: Context, workload: Workload, statistics: CachedStatistics, saved: SavedModel
) -> Recipe:
    """Returns the recipe that the config and data give now, which must describe the saved model."""
    recipe = prepare_recipe(context.settings, workload.members, statistics, saved.origins, saved.recipe)
    found = differences(saved.recipe, json.loads(json.dumps(recipe)))
    if changes := [f"model.{d.key} is {d.second}, not {d.first}" for d in found]:
        raise InputError(
            f"These keys and data describe another model than the saved one: {'; '.join(changes)}. "
            "Leave the model's keys and data.train as they were."
        )
    return recipe


def _check_data(
    context: Context, workload: Workload, statistics: CachedStatistics, split: str, purpose: Purpose
) -> None:
    """Reports if the training data, or the split to evaluate, is no longer what the run began with.

    The metrics are then those of today's files. But if those files are divided anew into training samples and
    held-out ones, the model may have trained on the latter, so that is refused.
    """
    then = context.directory.provenance.get("data", {})
    saved, config = context.directory.config, context.settings.as_dict()
    consequences = {"train": "The baselines are computed from the changed data."}
    # If the command names other data to evaluate, a different fingerprint is no news.
    if all(without_secrets(saved.get(key)) == without_secrets(config[key]) for key in ("data", "tasks")):
        consequences[split] = "The changed data is used."
    for data in workload.task_data.values():
        sources = {name: data.splits[name].source for name in consequences if name in data.splits}
        changed = [
            name
            for name, source in sources.items()
            if (before := then.get(data.with_prefix(name))) and statistics.fingerprint(source) != before
        ]
        if purpose == "scoring" and split in changed and _have_common_files(sources[split], sources["train"]):
            raise InputError(
                f"data.{data.with_prefix(split)} is held out of the training files, which have changed "
                "since the run started. The model may have trained on the samples that are held out now. "
                f"Restore the files, or name other ones with data.{split}=PATH."
            )
        for name in changed:
            log.warning(
                "data.%s has changed since the run started. %s", data.with_prefix(name), consequences[name]
            )


def _have_common_files(first: Source, second: Source) -> bool:
    """Tells whether two splits take their samples, by number, from the same files."""
    return not files_with_spans([first]).isdisjoint(files_with_spans([second]))


def evaluate(
    context: Context, source: str, weights: str, split: str, alone: bool = False
) -> dict[str, float]:
    """Returns the metrics of a saved model on one split."""
    with restored(context, source, weights, split, "scoring", alone) as (model, loader):
        stopper = context.stopper()
        if (scores := score(model, loader, split, stopper.signal_number)) is None:
            raise stopped_by(stopper.signal_number(), "Nothing was scored.")
    return scores


def predict(
    context: Context,
    source: str,
    weights: str,
    output: str,
    steps: int | None,
    others: Sequence[str] = (),
    code: Literal["saved", "current"] = "saved",
) -> list[str]:
    """Predicts the validation split, and returns the paths of the files, one for each data set.

    The files get their names only when all are complete. `others` are the further members of a committee.
    Each is built with the `code` of its own run.
    """
    members = [load(each, weights=weights, trust=True, code=code).to(context.world.device) for each in others]

    def to_device(batch: Batch) -> Batch:
        beat()
        return model.to_device(batch)

    with ExitStack() as stack:
        with restored(context, source, weights, "val", "predicting") as (model, loader), model.evaluating():
            folder = stack.enter_context(drafts_in(Path(output)))
            drafts = []
            for data in loader.data_with("val"):
                if members:
                    data.task.consult(members)
                stem = folder / safe_name(data.with_prefix("predictions"))
                ahead = steps or data.task.usual_steps
                draft = data.task.write_predictions(model, to_device, data.source_name, stem, ahead)
                drafts.append(draft or write_outputs(model, loader, data, stem, ahead))
        _keep_earlier(folder, Path(output))
        return [str(_published(draft, Path(output) / draft.name)) for draft in drafts]


def _keep_earlier(drafts: Path, output: Path) -> None:
    """Moves the files that the `drafts` would replace into `output/earlier/N`, unless all are the same."""
    names = [path.relative_to(drafts) for path in drafts.rglob("*") if path.is_file()]
    names = [name for name in names if (output / name).is_file()]
    if all(filecmp.cmp(drafts / name, output / name, shallow=False) for name in names):
        return
    kept = next(path for n in itertools.count(1) if not (path := output / "earlier" / str(n)).exists())
    for name in names:
        (kept / name).parent.mkdir(parents=True, exist_ok=True)
        (output / name).rename(kept / name)
    log.warning("The earlier predictions of the same name have been moved to %s.", kept)


def _published(draft: Path, path: Path) -> Path:
    """Moves a file or folder to `path`. A folder that exists there keeps its other files."""
    if draft.is_dir() and path.is_dir():
        for each in list(draft.iterdir()):
            _published(each, path / each.name)
    else:
        publish(draft, path)
    return path


def export_program(
    context: Context, source: str, weights: str, branch: str, output: str, as_onnx: bool = False
) -> None:
    """Traces the model on the inputs that its task gives it for a validation sample."""
    with restored(context, source, weights, "val", "predicting") as (model, loader):
        _trace(model, loader, branch, partial(write_onnx if as_onnx else write_program, path=Path(output)))


def _trace(model: ShardedModel, loader: Loader, branch: str, write: Callable[..., None]) -> None:
    """Records the arguments of the model's first call in a validation, and passes them to `write`."""
    task_data = [
        data for data in loader.data_with("val") if not branch or data.name.partition("/")[0] == branch
    ]
    if not task_data:
        raise InputError(f"Task {branch} has no validation data, from which the example inputs are taken.")
    module = models.branch_of(model.module, branch)
    calls = []
    hook = module.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True)
    with model.evaluating():
        # The example has two samples, since torch.export would fix an axis of length one.
        pair = replace(loader, splitter=BatchSplitter(), workers=0, batch_size=2, batch_tokens=None)
        (micro_batch,) = next(
            pair.evaluation_batches(replace(task_data[0], batch_size=None), "val", [0, 0])
        ).micro_batches
        task_data[0].task.score_sums(model, model.to_device(micro_batch.batch))
        hook.remove()
        arguments, keywords = calls[0]
        if isinstance(module, Traceable):
            module, arguments = module.as_program(*arguments)
            keywords = {}
        write(module, arguments, keywords)

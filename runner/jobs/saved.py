"""Jobs on a run's saved weights. They change nothing that the run stored."""

import logging
from pathlib import Path
from typing import Any

from runner.base.errors import InputError
from runner.base.signals import stopped_by
from runner.contracts import named_tensors
from runner.data.loader import Loader
from runner.engine import scoring
from runner.jobs import assembly
from runner.jobs.context import Context
from runner.jobs.statistics import CachedStatistics
from runner.parallel.model import ShardedModel
from runner.store.files import safe_name
from runner.store.model_file import check_weights, read_model

log = logging.getLogger(__name__)


def _restore(context: Context, weights: str) -> tuple[ShardedModel, Loader]:
    with context.world.patient.failing_together():
        saved = read_model(Path(weights))
    streams, _ = assembly.build_streams(context)
    statistics = CachedStatistics(context, may_write=False)
    recipe = next(iter(streams.values())).task.prepare(context.settings.model, statistics)
    if changes := list(_differences(saved.recipe, recipe, "model")):
        raise InputError(
            f"These keys and data describe another model than the saved one: {'; '.join(changes)}. "
            "Leave the model's keys and data.train as they were."
        )
    module = assembly.build_module(context, streams, recipe)
    check_weights(named_tensors(module), saved.weights)
    model = ShardedModel(module, context.world, context.settings.training)
    model.load_weights(saved.weights)
    loader = assembly.build_loader(context, streams)
    if not scoring.streams_with(loader, "val"):
        raise InputError("The run has no validation data. Give some with data.val=PATH.")
    return model, loader


def _differences(saved: Any, now: Any, key: str) -> Any:
    """Options that are newer than the saved model are no difference."""
    if isinstance(saved, dict) and isinstance(now, dict):
        for name, value in saved.items():
            yield from _differences(value, now.get(name), f"{key}.{name}")
    elif saved != now:
        yield f"{key} is {now}, not {saved}"


def evaluate(context: Context, weights: str) -> dict[str, float]:
    model, loader = _restore(context, weights)
    signals, channel = context.signals, context.world.host
    scores = scoring.score(model, loader, "val", lambda: bool(channel.max([signals.received])[0]))
    if scores is None:
        raise stopped_by(int(channel.max([signals.received])[0]), "Nothing was scored.")
    return scores


def predict(context: Context, weights: str, output: str, steps: int) -> list[str]:
    """Returns the files that were written, one for each stream."""
    model, loader = _restore(context, weights)
    Path(output).mkdir(parents=True, exist_ok=True)
    files = []
    with model.evaluating():
        for stream in scoring.streams_with(loader, "val"):
            stem = Path(output) / safe_name(stream.label("predictions"))
            files.append(
                stream.task.write_predictions(model, model.to_device, stream.source_name, stem, steps)
            )
    return [str(file) for file in files]

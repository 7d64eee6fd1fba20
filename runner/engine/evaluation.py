"""Evaluates a model on a split, so that each sample counts once at any layout."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from runner.base import heartbeat
from runner.base.errors import InputError
from runner.contracts import Arrays, Batch, Forward
from runner.contracts.losses import answering_update_sums
from runner.data.loader import Loader, RankBatch
from runner.engine.stopping import raise_together
from runner.engine.whole_batch import over_whole_batch
from runner.parallel.devices import seed_generators
from runner.parallel.model import ShardedModel


def _total_sums(
    model: ShardedModel, batches: Iterable[RankBatch], interrupted: Callable[[], object]
) -> Arrays | None:
    """Adds up the task's `score_sums` over all batches and ranks, in float64, and updates custom metrics.

    All ranks must call it, and all get the same result. `interrupted` is called after each batch, and must
    give the same answer on all ranks. If that answer is true, the result is None.
    """
    world = model.world
    local_totals: dict[str, Tensor] = {}
    with model.evaluating():
        for rank_batch in batches:
            heartbeat.beat()
            raise_together(rank_batch.failure, world.host)
            for sums in _evaluate_batch(model, rank_batch):
                _add_sums(local_totals, sums)
            if interrupted():
                return None
    totals: dict[str, Tensor] = {}
    for sums in world.host.gather({name: total.cpu() for name, total in local_totals.items()}):
        _add_sums(totals, sums)
    return {name: total.numpy() for name, total in totals.items()}


def _refuse_update_sum(values: Tensor) -> Tensor:
    raise InputError(
        "The task's score_sums calls sum_over_update, but validation has no update. Return both factors from "
        "score_sums, and multiply them in `scores`."
    )


def _evaluate_batch(model: ShardedModel, rank_batch: RankBatch) -> Iterator[dict[str, Tensor]]:
    """Yields the `score_sums` of each micro-batch that this rank counts, and updates the custom metrics."""
    data, world, seed = rank_batch.data, model.world, rank_batch.request.update_key
    outputs: deque[Any] = deque(maxlen=1)

    def score_sums(index: int, batch: Batch) -> dict[str, Tensor]:
        if index == 0:
            seed_generators(world.device, seed)
        with answering_update_sums(_refuse_update_sum):
            return data.task.score_sums(recording(model, outputs.append) if data.metrics else model, batch)

    encoded = model.with_images_encoded(score_sums, rank_batch.micro_batches, seed)
    evaluate = over_whole_batch(encoded, model, data.task.sample_coupling, rank_batch.micro_batches, seed)
    for index, micro_batch in enumerate(rank_batch.micro_batches):
        batch = model.to_device(micro_batch.batch)
        sums = evaluate(index, batch)
        counts = not micro_batch.is_dummy and world.mesh.counts_its_samples
        if data.metrics:
            pair = data.task.output_and_target(outputs.pop(), batch)
            data.metrics.update(pair if counts else None)
        if counts:
            yield sums


def recording(model: Forward, record: Callable[[Any], None]) -> Forward:
    """Returns a function that calls `model`, and also passes each output to `record`."""

    def call(*arguments: Any, **keywords: Any) -> Any:
        output = model(*arguments, **keywords)
        record(output)
        return output

    return call


def _add_sums(totals: dict[str, Tensor], sums: dict[str, Tensor]) -> None:
    for name, value in sums.items():
        value = torch.as_tensor(value).detach().double()
        if totals.get(name, value).shape != value.shape:
            raise InputError(
                f"The task's score_sums gives '{name}' in several shapes. Sum it over the samples."
            )
        totals[name] = totals.get(name, 0) + value


def score(
    model: ShardedModel,
    loader: Loader,
    split: str,
    interrupted: Callable[[], object] = lambda: False,
    num_batches: int | None = None,
    max_samples: int | None = None,
) -> dict[str, float] | None:
    """Returns the metrics of every data set that has this split, or None if it was interrupted.

    If the run has several data sets, each metric's name starts with the name of its data set. `max_samples`
    limits each data set to a fixed subset, and `num_batches` to its first batches. All ranks must call it.
    """
    metrics: dict[str, float] = {}
    for data in loader.data_with(split):
        ids = loader.scored_ids(data, split, max_samples)
        if data.metrics:
            data.metrics.reset()
        with closing(loader.evaluation_batches(data, split, ids)) as batches:
            sums = _total_sums(model, islice(batches, num_batches), interrupted)
        if sums is None:
            return None
        own = data.task.scores(sums, data.source_name)
        custom = data.metrics.compute() if data.metrics else {}
        if taken := sorted(own.keys() & custom.keys()):
            raise InputError(f"metrics.{taken[0]}: the task has a metric of this name. Rename yours.")
        metrics |= {data.with_prefix(name): float(value) for name, value in (custom | own).items()}
    return metrics

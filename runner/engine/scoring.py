"""Scores and pictures of a model on the held-out splits of every data set."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from runner.data.loader import Loader
from runner.data.task_data import TaskData
from runner.engine.epochs import val_epoch
from runner.parallel.model import ShardedModel

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def data_with(loader: Loader, split: str) -> list[TaskData]:
    return [data for data in loader.task_data.values() if split in data.splits]


def score(
    model: ShardedModel,
    loader: Loader,
    split: str,
    interrupted: Callable[[], object] = lambda: False,
    num_batches: int | None = None,
) -> dict[str, float] | None:
    """Every data set's scores, under its name if there are several; None if it was interrupted."""
    scores: dict[str, float] = {}
    for data in data_with(loader, split):
        with closing(loader.scoring(data, split)) as batches:
            sums = val_epoch(model, islice(batches, num_batches), interrupted)
        if sums is None:
            return None
        scores |= {data.label(k): float(v) for k, v in data.task.scores(sums, data.source_name).items()}
    return scores


def objective_names(loader: Loader) -> list[str]:
    return [data.label(data.task.objective) for data in data_with(loader, "val")]


def figures(model: ShardedModel, loader: Loader) -> Iterator[tuple[str, "Figure"]]:
    """Of evenly spaced validation samples. Every rank runs all of them, and the first one draws."""
    alone = replace(
        loader, splitter=replace(loader.splitter, num_ranks=1, micro_batch_size=1), rank=0, workers=0
    )
    for data in data_with(loader, "val"):
        task, last = data.task, len(data.splits["val"].source) - 1
        ids = np.unique(np.linspace(0, last, task.num_examples).astype(int)).tolist()
        examples: list[Any] = []
        with model.evaluating():
            for rank_batch in alone.scoring(data, "val", ids):
                for piece in rank_batch.pieces:
                    examples += task.examples(model, model.to_device(piece.batch))
        if examples and model.world.is_main:
            for name, figure in task.figures(examples, data.source_name).items():
                yield data.label(name), figure

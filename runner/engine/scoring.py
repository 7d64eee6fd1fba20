"""Scores and pictures of a model on the held-out splits of every stream."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from runner.data.loader import Loader
from runner.data.stream import Stream
from runner.engine.epochs import val_epoch
from runner.parallel.model import ShardedModel

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def streams_with(loader: Loader, split: str) -> list[Stream]:
    return [stream for stream in loader.streams.values() if split in stream.splits]


def score(
    model: ShardedModel,
    loader: Loader,
    split: str,
    interrupted: Callable[[], object] = lambda: False,
    num_batches: int | None = None,
) -> dict[str, float] | None:
    """Every stream's scores, under its name if there are several; None if it was interrupted."""
    scores: dict[str, float] = {}
    for stream in streams_with(loader, split):
        with closing(loader.scoring(stream, split)) as batches:
            sums = val_epoch(model, islice(batches, num_batches), interrupted)
        if sums is None:
            return None
        scores |= {stream.label(k): float(v) for k, v in stream.task.scores(sums, stream.source_name).items()}
    return scores


def objective_names(loader: Loader) -> list[str]:
    return [stream.label(stream.task.objective) for stream in streams_with(loader, "val")]


def figures(model: ShardedModel, loader: Loader) -> Iterator[tuple[str, "Figure"]]:
    """Of evenly spaced validation samples. Every rank runs all of them, and the first one draws."""
    alone = replace(loader, layout=replace(loader.layout, num_ranks=1, micro_batch_size=1), rank=0, workers=0)
    for stream in streams_with(loader, "val"):
        task, last = stream.task, len(stream.splits["val"].source) - 1
        ids = np.unique(np.linspace(0, last, task.num_examples).astype(int)).tolist()
        examples: list[Any] = []
        with model.evaluating():
            for loaded in alone.scoring(stream, "val", ids):
                for piece in loaded.pieces:
                    examples += task.examples(model, model.to_device(piece.batch))
        if examples and model.world.is_main:
            for name, figure in task.figures(examples, stream.source_name).items():
                yield stream.label(name), figure

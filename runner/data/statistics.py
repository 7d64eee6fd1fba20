"""Measures statistics in pieces that depend on the data alone, so that no layout changes their bits."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from runner.base.errors import InputError
from runner.base.heartbeat import beat
from runner.contracts import Arrays, Source, Statistic
from runner.data.loader import read_seeded
from runner.data.plan import count_within
from runner.parallel.world import Channel

_PIECE_SAMPLES = 64
_PIECE_TOKENS = 1 << 20


def measure_all(
    statistics: Sequence[Statistic], between_pieces: Callable[[], None], channel: Channel | None = None
) -> list[Arrays]:
    """The ranks take the pieces in turn. Rank 0 merges them in their order, and alone has the results.

    Statistics that want the same samples share one pass over them.
    """
    channel, passes = channel or Channel(), defaultdict(list)
    results: list[Arrays] = [{} for _ in statistics]
    for statistic, result in zip(statistics, results, strict=True):
        ids = range(len(statistic.source)) if statistic.ids is None else tuple(map(int, statistic.ids))
        passes[id(statistic.source), ids].append((statistic, result))
    for (_, ids), members in passes.items():
        pieces = list(split_into_chunks(source := members[0][0].source, ids))
        for start in range(0, len(pieces), channel.size):
            own: list[Arrays] = []
            with channel.failing_together():
                for piece in pieces[start + channel.rank : start + channel.rank + 1]:
                    samples = read_seeded(source, piece, keys=piece)
                    own = [as_tensors(statistic.measure(samples)) for statistic, _ in members]
                between_pieces()
            beat()
            for measured in channel.collect(own):
                for (statistic, result), tensors in zip(members, measured, strict=False):
                    _merge_into(result, as_arrays(tensors), statistic)
    return results


def refuse_non_finite(statistic: Statistic, result: Arrays) -> None:
    for name, values in result.items():
        if not np.isfinite(values).all():
            raise InputError(f"The statistic {statistic.name}/{name} is not finite. Check the training data.")


def as_tensors(arrays: Arrays) -> dict[str, Any]:
    """The form in which arrays travel between ranks."""
    return {name: torch.from_numpy(np.array(values)) for name, values in arrays.items()}


def as_arrays(tensors: Mapping[str, Any]) -> Arrays:
    return {name: tensor.numpy() for name, tensor in tensors.items()}


def split_into_chunks(source: Source, ids: Sequence[int]) -> Iterator[list[int]]:
    sizes, start = source.sizes(), 0
    while start < len(ids):
        piece = list(ids[start : start + _PIECE_SAMPLES])
        yield (piece := piece[: count_within(sizes, piece, _PIECE_TOKENS)])
        start += len(piece)


def _merge_into(result: Arrays, measured: Arrays, statistic: Statistic) -> None:
    for name, values in measured.items():
        merge = statistic.merge[name] if isinstance(statistic.merge, Mapping) else statistic.merge
        result[name] = np.array(merge(result[name], values) if name in result else values)

"""Measures the statistics of the training data, such as the means that normalise the inputs.

The samples are read in chunks that depend on the data alone, and the chunks are merged in a fixed order. The
results therefore have the same bits at any number of ranks.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from runner.base.errors import InputError
from runner.base.heartbeat import beat
from runner.contracts import Arrays, Source, Statistic
from runner.data.plan import count_within
from runner.data.seeding import read_seeded
from runner.parallel.world import Channel

_CHUNK_SAMPLES = 64
_CHUNK_TOKENS = 1 << 20


def measure_all(
    statistics: Sequence[Statistic], between_chunks: Callable[[], None], channel: Channel
) -> list[Arrays]:
    """Returns the result of each statistic on rank 0, and empty dicts on the other ranks.

    All ranks of `channel` must call it. They take the chunks in turn, and call `between_chunks` after each
    round. If that raises an error on one rank, all ranks raise it. Statistics that need the same samples
    share one pass over them.
    """
    results: list[Arrays] = [{} for _ in statistics]
    passes = defaultdict(list)
    for statistic, result in zip(statistics, results, strict=True):
        ids = range(len(statistic.source)) if statistic.ids is None else tuple(map(int, statistic.ids))
        passes[id(statistic.source), ids].append((statistic, result))
    for (_, ids), members in passes.items():
        source = members[0][0].source
        chunks = list(split_into_chunks(source, ids))
        for start in range(0, len(chunks), channel.size):
            index = start + channel.rank
            local: list[Arrays] = []  # It stays empty if the last round has no chunk for this rank.
            with channel.failing_together():
                if index < len(chunks):
                    samples = read_seeded(source, chunks[index], seeds=chunks[index])
                    local = [as_tensors(statistic.measure(samples)) for statistic, _ in members]
                between_chunks()
            beat()
            for measured in channel.collect(local):
                for (statistic, result), tensors in zip(members, measured, strict=False):
                    _merge_into(result, as_arrays(tensors), statistic)
    return results


def refuse_non_finite(statistic: Statistic, result: Arrays) -> None:
    """Raises an `InputError` if the result of a statistic holds a NaN or an infinity."""
    for name, values in result.items():
        if not np.isfinite(values).all():
            raise InputError(f"The statistic {statistic.name}/{name} is not finite. Check the training data.")


def as_tensors(arrays: Arrays) -> dict[str, Any]:
    """Converts arrays to tensors, which is the form in which they can be sent between ranks."""
    return {name: torch.from_numpy(np.array(values)) for name, values in arrays.items()}


def as_arrays(tensors: Mapping[str, Any]) -> Arrays:
    """Converts the result of `as_tensors` back to arrays."""
    return {name: tensor.numpy() for name, tensor in tensors.items()}


def split_into_chunks(source: Source, ids: Sequence[int]) -> Iterator[list[int]]:
    """Yields `ids` in consecutive chunks that are small enough to be read at once."""
    sizes = source.sizes()
    start = 0
    while start < len(ids):
        candidates = list(ids[start : start + _CHUNK_SAMPLES])
        count = count_within(sizes, candidates, _CHUNK_TOKENS)
        yield candidates[:count]
        start += count


def _merge_into(result: Arrays, measured: Arrays, statistic: Statistic) -> None:
    for name, values in measured.items():
        merge = statistic.merge[name] if isinstance(statistic.merge, Mapping) else statistic.merge
        result[name] = np.array(merge(result[name], values) if name in result else values)

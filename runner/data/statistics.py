"""Measures statistics in pieces that depend on the data alone, so that no layout changes their bits."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from runner.base.errors import InputError
from runner.contracts import Arrays, Source, Statistic
from runner.data.loader import read_seeded
from runner.data.plan import count_within

_PIECE_SAMPLES = 64
_PIECE_TOKENS = 1 << 20


def measure_all(statistics: Sequence[Statistic], between_pieces: Callable[[], None]) -> list[Arrays]:
    """Those that want the same samples share one pass over them."""
    results: list[Arrays] = [{} for _ in statistics]
    passes = defaultdict(list)
    for statistic, result in zip(statistics, results, strict=True):
        ids = range(len(statistic.source)) if statistic.ids is None else tuple(map(int, statistic.ids))
        passes[id(statistic.source), ids].append((statistic, result))
    for (_, ids), members in passes.items():
        for samples in _pieces(members[0][0].source, ids):
            for statistic, result in members:
                _merge_into(result, statistic.measure(samples), statistic)
            between_pieces()
    for statistic, result in zip(statistics, results, strict=True):
        for name, values in result.items():
            if not np.isfinite(values).all():
                raise InputError(
                    f"The statistic {statistic.name}/{name} is not finite. Check the training data."
                )
    return results


def _pieces(source: Source, ids: Sequence[int]) -> Iterator[list[object]]:
    sizes, start = source.sizes(), 0
    while start < len(ids):
        piece = list(ids[start : start + _PIECE_SAMPLES])
        piece = piece[: count_within(sizes, piece, _PIECE_TOKENS)]
        yield read_seeded(source, piece, keys=piece)
        start += len(piece)


def _merge_into(result: Arrays, measured: Arrays, statistic: Statistic) -> None:
    for name, values in measured.items():
        merge = statistic.merge[name] if isinstance(statistic.merge, Mapping) else statistic.merge
        result[name] = np.array(merge(result[name], values) if name in result else values)

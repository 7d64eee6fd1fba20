"""The order of the training data: a pure function of a cursor, the same at any number of processes."""

import bisect
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Literal

import numpy as np

from runner.base.seeds import derive_key
from runner.config.training import Training


@dataclass(frozen=True)
class Cursor:
    """What has been consumed."""

    step: int = 0
    samples: int = 0
    tokens: int = 0
    turn: int = 0
    """The place in the sources' rota."""
    positions: Mapping[str, int] = field(default_factory=dict)
    """Samples taken from each source, over all its passes."""
    ends_epoch: bool = False

    def with_order_restarted(self) -> "Cursor":
        return replace(self, turn=0, positions={})


class ShardOrder:
    """Shuffles the shards, and the samples within each few, so that no pass is ever listed whole."""

    def __init__(self, counts: np.ndarray, at_once: int) -> None:
        self._counts, self._starts, self._at_once = counts, np.cumsum(counts) - counts, at_once
        self._windows = lru_cache(1)(self._windows_of)
        self._ids = lru_cache(2)(self._ids_of)

    def take(self, key: int, offset: int, count: int) -> np.ndarray:
        """`count` ids from `offset` on, or the rest, of the pass that `key` shuffles."""
        ends, parts = self._windows(key)[1], []
        while count > 0 and offset < ends[-1]:
            window = int(ends.searchsorted(offset, "right"))
            parts.append(self._ids(key, window)[offset - ends[window] :][:count])
            offset, count = offset + len(parts[-1]), count - len(parts[-1])
        return np.concatenate(parts)

    def _windows_of(self, key: int) -> tuple[np.ndarray, np.ndarray]:
        order = np.random.default_rng(key).permutation(len(self._counts))
        return order, np.add.reduceat(self._counts[order], range(0, len(order), self._at_once)).cumsum()

    def _ids_of(self, key: int, window: int) -> np.ndarray:
        shards = self._windows(key)[0][window * self._at_once :][: self._at_once]
        ids = np.concatenate([self._starts[shard] + np.arange(self._counts[shard]) for shard in shards])
        return np.random.default_rng(derive_key(key, window)).permutation(ids)


@dataclass(frozen=True, kw_only=True)
class SourceInfo:
    """What the plan knows of one training source."""

    sizes: np.ndarray
    weights: np.ndarray | None = None
    ratio: float = 1
    """Batches in a turn, or a relative probability if the mode is `random`."""
    batch_size: int | None = None
    shards: ShardOrder | None = None


Mode = Literal["ratio", "once", "random"]


class BatchPlan:
    """Each source is shuffled anew for every pass, and a pass ends with a short batch if it must.

    An epoch is as many samples as all sources hold together.
    """

    def __init__(
        self, sources: Mapping[str, SourceInfo], training: Training, seed: int, mode: Mode = "ratio"
    ):
        self._sources, self._training, self._seed, self._mode = sources, training, seed, mode
        self._names = list(sources)
        self._ratio_ends = list(itertools.accumulate(source.ratio for source in sources.values()))
        self._orders: dict[str, tuple[int, np.ndarray]] = {}
        self.epoch_samples = sum(len(source.sizes) for source in sources.values())

    def next(self, cursor: Cursor) -> tuple[str, np.ndarray, Cursor]:
        """The source and sample ids of the update at `cursor`, and the cursor after it."""
        name, turn = self._choose_source(cursor)
        sizes, position = self._sources[name].sizes, cursor.positions.get(name, 0)
        number, offset = divmod(position, len(sizes))
        if shards := self._sources[name].shards:
            most = self._sources[name].batch_size or self._training.batch_tokens or self._training.batch_size
            waiting = shards.take(derive_key(self._seed, "order", name, number), offset, most)
        else:
            waiting = self._order(name, number)[offset:]
        ids = waiting[: self._batch_size(name, waiting, cursor.samples)]
        samples = cursor.samples + len(ids)
        return (
            name,
            ids,
            Cursor(
                step=cursor.step + 1,
                samples=samples,
                tokens=cursor.tokens + int(sizes[ids].sum()),
                turn=turn,
                positions={**cursor.positions, name: position + len(ids)},
                ends_epoch=samples // self.epoch_samples > cursor.samples // self.epoch_samples,
            ),
        )

    def batches(self, cursor: Cursor, last_step: int) -> Iterator[tuple[str, np.ndarray, Cursor]]:
        while cursor.step < last_step:
            name, ids, cursor = self.next(cursor)
            yield name, ids, cursor

    def length(self) -> int:
        """The run's number of steps, however the config gives it."""
        training = self._training
        if training.steps is not None:
            return training.steps
        if training.tokens is not None:
            return self.advance(Cursor(), "tokens", training.tokens).step
        samples = training.samples or math.ceil(round(training.epochs * self.epoch_samples, 6))
        if len(self._names) > 1 or training.batch_tokens or training.rampup.start:
            return self.advance(Cursor(), "samples", samples).step
        batch_size = self._sources[self._names[0]].batch_size or training.batch_size
        passes, rest = divmod(samples, self.epoch_samples)
        return passes * math.ceil(self.epoch_samples / batch_size) + math.ceil(rest / batch_size)

    def advance(self, cursor: Cursor, counter: str, value: int) -> Cursor:
        """The first cursor whose `counter` has reached `value`."""
        while getattr(cursor, counter) < value:
            cursor = self.next(cursor)[2]
        return cursor

    def _choose_source(self, cursor: Cursor) -> tuple[str, int]:
        ends = self._ratio_ends
        if self._mode == "random":
            draw = derive_key(self._seed, "source", cursor.turn) / 2**63 * ends[-1]
            return self._names[min(bisect.bisect_right(ends, draw), len(ends) - 1)], cursor.turn + 1
        passes = {name: cursor.positions.get(name, 0) // len(s.sizes) for name, s in self._sources.items()}
        for turn in itertools.count(cursor.turn):
            name = self._names[bisect.bisect_right(ends, turn % ends[-1])]
            if self._mode == "ratio" or passes[name] == min(passes.values()):
                break
        return name, turn + 1

    def _order(self, name: str, number: int) -> np.ndarray:
        """The ids of one pass. With weights, each comes up as often as it is due, to within one."""
        if self._orders.get(name, (None,))[0] != number:
            source = self._sources[name]
            generator = np.random.default_rng(derive_key(self._seed, "order", name, number))
            order: Any = generator.permutation(len(source.sizes))
            if source.weights is not None:
                ends = np.cumsum(source.weights[order], dtype=np.float64)
                marks = (np.arange(len(order)) + generator.random()) / len(order) * ends[-1]
                chosen = np.searchsorted(ends, marks, side="right").clip(max=np.argmax(ends))
                order = generator.permutation(order[chosen])
            self._orders[name] = number, order
        return self._orders[name][1]

    def _batch_size(self, name: str, waiting: np.ndarray, consumed: int) -> int:
        source, training = self._sources[name], self._training
        if source.batch_size is None and training.batch_tokens is not None:
            return count_within(source.sizes, waiting, training.batch_tokens)
        full, ramp = source.batch_size or training.batch_size, training.rampup
        if ramp.start is None:
            return full
        num_stairs = (training.batch_size - ramp.start) // ramp.increment
        ramped = min(
            ramp.start + ramp.increment * (consumed * num_stairs // ramp.samples), training.batch_size
        )
        return max(full * ramped // training.batch_size, 1)


def count_within(sizes: np.ndarray, ids: Sequence[int] | np.ndarray, budget: int) -> int:
    """How many of the first `ids` fit into `budget` tokens; at least one."""
    for count, total in enumerate(itertools.accumulate(int(sizes[index]) for index in ids)):
        if total > budget:
            return max(count, 1)
    return len(ids)

"""Decides which samples form each training batch.

The next batch is a pure function of a `Cursor` and the seed. It does not depend on the number of processes,
and a run resumes from the cursor alone.
"""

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
    """Counts how much of the training data has been consumed. A checkpoint stores the fields as JSON."""

    step: int = 0
    samples: int = 0
    tokens: int = 0
    turn: int = 0
    """The position in the sequence in which the sources take turns."""
    positions: Mapping[str, int] = field(default_factory=dict)
    """The number of samples taken from each source, over all its passes."""
    ends_epoch: bool = False
    """Whether the last batch completed an epoch."""

    def with_order_restarted(self) -> "Cursor":
        """Returns a cursor that starts the data order again, and keeps counting steps, samples and tokens."""
        return replace(self, turn=0, positions={})


class ShardOrder:
    """Shuffles sharded data without ever listing all of its samples.

    Each pass shuffles the shards and groups them into windows of `at_once` shards. It then shuffles the
    samples within each window. `counts` holds the number of samples in each shard.
    """

    def __init__(self, counts: np.ndarray, at_once: int) -> None:
        self._counts = counts
        self._starts = np.cumsum(counts) - counts
        self._at_once = at_once
        self._windows = lru_cache(1)(self._shuffle_shards)
        self._window_ids = lru_cache(2)(self._shuffle_window)

    def take(self, seed: int, offset: int, count: int) -> np.ndarray:
        """Returns `count` ids from `offset` on in the pass that `seed` shuffles, or fewer at its end."""
        _, ends = self._windows(seed)
        parts = []
        while count > 0 and offset < ends[-1]:
            window = int(ends.searchsorted(offset, "right"))
            # The start is negative, so it counts from the end of the window.
            ids = self._window_ids(seed, window)[offset - ends[window] :][:count]
            parts.append(ids)
            offset += len(ids)
            count -= len(ids)
        return np.concatenate(parts)

    def _shuffle_shards(self, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the order of the shards, and the number of samples up to the end of each window."""
        order = np.random.default_rng(seed).permutation(len(self._counts))
        return order, np.add.reduceat(self._counts[order], range(0, len(order), self._at_once)).cumsum()

    def _shuffle_window(self, seed: int, window: int) -> np.ndarray:
        order, _ = self._windows(seed)
        shards = order[window * self._at_once :][: self._at_once]
        ids = np.concatenate([self._starts[shard] + np.arange(self._counts[shard]) for shard in shards])
        return np.random.default_rng(derive_key(seed, window)).permutation(ids)


@dataclass(frozen=True, kw_only=True)
class SourceInfo:
    """Describes one training source to the `BatchPlan`."""

    sizes: np.ndarray
    """(samples,) the number of tokens in each sample."""
    weights: np.ndarray | None = None
    """(samples,) how often each sample is drawn, relative to the others. None draws each once in a pass."""
    ratio: float = 1
    """The number of batches in the source's turn, or its relative probability if the mode is `random`."""
    batch_size: int | None = None
    """Replaces `training.batch_size` and `training.batch_tokens` for this source."""
    shards: ShardOrder | None = None


Mode = Literal["ratio", "once", "random"]
"""How a batch's source is chosen. `MixOptions` explains `ratio` and `once`. Several tasks use `random`."""


class BatchPlan:
    """Maps a cursor to the next training batch.

    Each batch comes from one source. Each source is shuffled anew for every pass over it. A batch never spans
    two passes, so the last batch of a pass may be short. An epoch has as many samples as all sources hold
    together.
    """

    def __init__(
        self, sources: Mapping[str, SourceInfo], training: Training, seed: int, mode: Mode = "ratio"
    ) -> None:
        self._sources = sources
        self._training = training
        self._seed = seed
        self._mode = mode
        self._names = list(sources)
        self._ratio_ends = list(itertools.accumulate(source.ratio for source in sources.values()))
        self._cached_orders: dict[str, tuple[int, np.ndarray]] = {}
        self.epoch_samples = sum(len(source.sizes) for source in sources.values())

    def next(self, cursor: Cursor) -> tuple[str, np.ndarray, Cursor]:
        """Returns the source's name and the sample ids of the batch at `cursor`, and the cursor after it."""
        name, turn = self._choose_source(cursor)
        source = self._sources[name]
        position = cursor.positions.get(name, 0)
        pass_number, offset = divmod(position, len(source.sizes))
        if source.shards:
            # Each sample of a shard has the size 1, so a budget of tokens is a number of samples too.
            limit = source.batch_size or self._training.batch_tokens or self._training.batch_size
            upcoming = source.shards.take(derive_key(self._seed, "order", name, pass_number), offset, limit)
        else:
            upcoming = self._order(name, pass_number)[offset:]
        ids = upcoming[: self._batch_size(source, upcoming, cursor.samples)]
        samples = cursor.samples + len(ids)
        next_cursor = Cursor(
            step=cursor.step + 1,
            samples=samples,
            tokens=cursor.tokens + int(source.sizes[ids].sum()),
            turn=turn,
            positions={**cursor.positions, name: position + len(ids)},
            ends_epoch=samples // self.epoch_samples > cursor.samples // self.epoch_samples,
        )
        return name, ids, next_cursor

    def batches(self, cursor: Cursor, last_step: int) -> Iterator[tuple[str, np.ndarray, Cursor]]:
        """Yields the results of `next`, from `cursor` until the cursor has reached `last_step`."""
        while cursor.step < last_step:
            name, ids, cursor = self.next(cursor)
            yield name, ids, cursor

    def length(self, cursor: Cursor | None = None) -> int:
        """Returns the run's number of steps, whether the config gives steps, tokens, samples or epochs.

        A fork passes its `cursor`, since the steps up to there may have had other batches.
        """
        training, cursor = self._training, cursor or Cursor()
        if training.steps is not None:
            return training.steps
        if training.tokens is not None:
            return self.advance(cursor, "tokens", training.tokens).step
        samples = training.samples or math.ceil(round(training.epochs * self.epoch_samples, 6))
        if cursor.step or len(self._names) > 1 or training.batch_tokens or training.rampup.start:
            return self.advance(cursor, "samples", samples).step
        batch_size = self._sources[self._names[0]].batch_size or training.batch_size
        passes, rest = divmod(samples, self.epoch_samples)
        return passes * math.ceil(self.epoch_samples / batch_size) + math.ceil(rest / batch_size)

    def advance(self, cursor: Cursor, counter: Literal["step", "samples", "tokens"], value: int) -> Cursor:
        """Returns the first cursor, from `cursor` on, whose field `counter` has reached `value`."""
        while getattr(cursor, counter) < value:
            _, _, cursor = self.next(cursor)
        return cursor

    def _choose_source(self, cursor: Cursor) -> tuple[str, int]:
        """Returns the name of the next batch's source, and the `turn` of the cursor after that batch."""
        ends = self._ratio_ends
        if self._mode == "random":
            draw = derive_key(self._seed, "source", cursor.turn) / 2**63 * ends[-1]
            return self._names[min(bisect.bisect_right(ends, draw), len(ends) - 1)], cursor.turn + 1
        passes = {name: cursor.positions.get(name, 0) // len(s.sizes) for name, s in self._sources.items()}
        for turn in itertools.count(cursor.turn):
            name = self._names[bisect.bisect_right(ends, turn % ends[-1])]
            # In the mode `once`, a source that is a pass ahead of another skips its turn.
            if self._mode == "ratio" or passes[name] == min(passes.values()):
                break
        return name, turn + 1

    def _order(self, name: str, pass_number: int) -> np.ndarray:
        """Returns the shuffled sample ids of one pass over a source.

        With weights, it uses systematic sampling: each sample occurs as often as expected, to within one.
        """
        cached = self._cached_orders.get(name)
        if cached and cached[0] == pass_number:
            return cached[1]
        source = self._sources[name]
        generator = np.random.default_rng(derive_key(self._seed, "order", name, pass_number))
        order: Any = generator.permutation(len(source.sizes))
        if source.weights is not None:
            ends = np.cumsum(source.weights[order], dtype=np.float64)
            marks = (np.arange(len(order)) + generator.random()) / len(order) * ends[-1]
            chosen = np.searchsorted(ends, marks, side="right").clip(max=np.argmax(ends))
            order = generator.permutation(order[chosen])
        self._cached_orders[name] = pass_number, order
        return order

    def _batch_size(self, source: SourceInfo, upcoming: np.ndarray, consumed_samples: int) -> int:
        """Returns how many of the `upcoming` ids the next batch may take, by token budget or by ramp-up."""
        training, rampup = self._training, self._training.rampup
        if source.batch_size is None and training.batch_tokens is not None:
            return count_within(source.sizes, upcoming, training.batch_tokens)
        full_size = source.batch_size or training.batch_size
        if rampup.start is None:
            return full_size
        num_increments = (training.batch_size - rampup.start) // rampup.increment
        increments_done = consumed_samples * num_increments // rampup.samples
        ramped_size = min(rampup.start + rampup.increment * increments_done, training.batch_size)
        # A source with a batch size of its own ramps up in proportion.
        return max(full_size * ramped_size // training.batch_size, 1)


def count_within(sizes: np.ndarray, ids: Sequence[int] | np.ndarray, budget: int) -> int:
    """Returns how many of the first `ids` fit into `budget` tokens. The first one is always taken."""
    for count, total in enumerate(itertools.accumulate(int(sizes[index]) for index in ids)):
        if total > budget:
            return max(count, 1)
    return len(ids)

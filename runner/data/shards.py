"""Samples in files that can only be read from start to end."""

from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from runner.base.errors import InputError
from runner.base.fingerprint import fingerprint
from runner.base.heartbeat import beat
from runner.base.stamps import cached_for_files
from runner.config.options import OptionError
from runner.contracts import Source
from runner.data.loader import seed_host_generators
from runner.data.options import ShardsOptions
from runner.data.plan import ShardOrder

_FINGERPRINT_FILES = 4


class Shards(Source):
    """Holds a few shards at a time, and nothing for each sample."""

    def __init__(self, **options: Any) -> None:
        self._options = parsed = ShardsOptions.parse(options)
        if not callable(parsed.read):
            raise OptionError("read", parsed.read, "must be a function: add _partial_: true to its _target_.")
        patterns = [parsed.files] if isinstance(parsed.files, str) else parsed.files
        self._files = [file for pattern in patterns for file in _matches(Path(pattern).absolute())]
        self._counts = np.array(self._given_counts(), dtype=np.int64)
        self._ends, self.order = self._counts.cumsum(), ShardOrder(self._counts, parsed.at_once)
        self._samples = lru_cache(parsed.at_once)(self._checked)

    def _given_counts(self) -> list[int]:
        counts, last = self._options.counts, len(self._files) - 1
        if counts is None:
            return [self._count(number) for number in range(last + 1)]
        if isinstance(counts, int):
            return [counts] * last + [self._count(last)]
        if len(counts) != len(self._files):
            raise OptionError("counts", counts, f"needs a number for each of the {len(self._files)} files.")
        return counts

    def _count(self, number: int) -> int:
        read = self._options.read
        function, arguments = (read.func, read.keywords) if isinstance(read, partial) else (read, {})
        key = ["samples", getattr(function, "__qualname__", type(function).__name__), str(arguments)]
        return cached_for_files(key, [self._files[number]], lambda: len(self._load(number)))

    def _load(self, number: int) -> list[Any]:
        beat()
        # A shard is read at other moments after a resume, and must give the same.
        seed_host_generators(number)
        return list(self._options.read(self._files[number]))

    def _checked(self, number: int) -> list[Any]:
        if len(samples := self._load(number)) != self._counts[number]:
            problem = f"{self._files[number]} gives {len(samples)} samples, not {self._counts[number]}"
            raise InputError(f"{problem}. Correct `counts`, or set it to null to have them counted.")
        return samples

    def __len__(self) -> int:
        return int(self._ends[-1])

    def read(self, ids: Sequence[int]) -> list[Any]:
        pairs = zip(ids, self._ends.searchsorted(ids, "right").tolist(), strict=True)
        return [self._samples(number)[index - self._ends[number]] for index, number in pairs]

    def sizes(self) -> np.ndarray:
        return np.broadcast_to(np.int64(1), len(self))

    def costs(self) -> np.ndarray:
        return np.broadcast_to(1.0, len(self))

    def files(self) -> list[str]:
        return self._files

    def fingerprint(self) -> str:
        """Of each shard's length and size, and of the content of a few."""
        sizes = [Path(file).stat().st_size for file in self._files]
        return fingerprint(
            [self._counts.tolist(), sizes], self._files[:: -(-len(sizes) // _FINGERPRINT_FILES)]
        )

    def describe(self) -> str:
        return f"{len(self)} samples in {len(self._files)} shards"


def _matches(pattern: Path) -> list[str]:
    found = (
        [pattern] if pattern.is_file() else Path(pattern.root).glob(str(pattern.relative_to(pattern.root)))
    )
    if not (files := sorted(str(path) for path in found if path.is_file())):
        raise OptionError("files", pattern, "matches no file.")
    return files

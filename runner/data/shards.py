"""A source for data in shard files, each of which can only be read from start to end."""

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from runner.base.errors import InputError
from runner.base.fingerprint import file_checksum, fingerprint
from runner.base.heartbeat import beat
from runner.base.paths import find_paths, in_order
from runner.base.stamps import cached_for_files
from runner.config.options import OptionError
from runner.contracts import Source
from runner.data.options import ShardsOptions
from runner.data.plan import ShardOrder
from runner.parallel.host_generators import seed_host_generators

_FEW_SHARDS = 4
_FINGERPRINT_BYTES = 16 << 30
"""How much of all shards a fingerprint reads. Beyond that, it reads evenly spaced blocks of each."""


class Shards(Source):
    """A source for data that is too large for memory, and lies in many files that are each read whole.

    `files` names the files, which are called shards, and the function `read` yields the samples of one file.
    Training shuffles the shards, and then the samples of `at_once` shards at a time. Only that many shards
    are in memory. The config reference lists all arguments.
    """

    def __init__(self, **options: Any) -> None:
        self._options = parsed = ShardsOptions.parse(options)
        if not callable(parsed.read):
            raise OptionError("read", parsed.read, "must be a function: add _partial_: true to its _target_.")
        patterns = [parsed.files] if isinstance(parsed.files, str) else parsed.files
        self._files = [
            file for pattern in patterns for file in _matching_files(pattern, parsed.numeric_order)
        ]
        self._counts = np.array(self._all_counts(), dtype=np.int64)
        self._ends = self._counts.cumsum()
        self._samples_of = lru_cache(parsed.at_once)(self._load_and_check)
        self.order = ShardOrder(self._counts, parsed.at_once)

    def _all_counts(self) -> list[int]:
        """Returns the number of samples in each shard, from the option `counts` or else by counting them."""
        counts, num_files = self._options.counts, len(self._files)
        if counts is None:
            return [self._count(shard) for shard in range(num_files)]
        if isinstance(counts, int):
            return [counts] * (num_files - 1) + [self._count(num_files - 1)]
        if len(counts) != num_files:
            raise OptionError("counts", counts, f"give one number for each of the {num_files} files.")
        return counts

    def _count(self, shard: int) -> int:
        """Counts the samples of a shard. The result is cached by the file and the reading function."""
        read = self._options.read
        function, arguments = (read.func, read.keywords) if isinstance(read, partial) else (read, {})
        key = ["samples", getattr(function, "__qualname__", type(function).__name__), str(arguments)]
        return cached_for_files(key, [self._files[shard]], lambda: len(self._load(shard)))

    def _load(self, shard: int) -> list[Any]:
        beat()
        # A resumed run reads a shard at other moments, and must get the same samples.
        seed_host_generators(shard)
        return list(self._options.read(self._files[shard]))

    def _load_and_check(self, shard: int) -> list[Any]:
        samples = self._load(shard)
        if len(samples) != self._counts[shard]:
            problem = f"{self._files[shard]} gives {len(samples)} samples, not {self._counts[shard]}"
            raise InputError(f"{problem}. Correct `counts`, or set it to null, and start a new run.")
        return samples

    def __len__(self) -> int:
        return int(self._ends[-1])

    def read(self, ids: Sequence[int]) -> list[Any]:
        pairs = zip(ids, self._ends.searchsorted(ids, "right").tolist(), strict=True)
        # The index is negative, so it counts from the end of the shard.
        return [self._samples_of(shard)[index - self._ends[shard]] for index, shard in pairs]

    def sizes(self) -> np.ndarray:
        """Returns 1 for each sample, as a broadcast view that takes no memory."""
        return np.broadcast_to(np.int64(1), len(self))

    def costs(self) -> np.ndarray:
        return np.broadcast_to(1.0, len(self))

    def files(self) -> list[str]:
        return self._files

    def fingerprint(self) -> str:
        """Returns a digest of each shard's sample count, file size and content."""
        sizes = [Path(file).stat().st_size for file in self._files]
        described: list[Any] = [self._counts.tolist(), sizes]
        if not self._options.check_every_shard:
            return fingerprint(described, self._files[:: math.ceil(len(sizes) / _FEW_SHARDS)])
        limit = None if sum(sizes) <= _FINGERPRINT_BYTES else _FINGERPRINT_BYTES // len(sizes)
        checksums = [
            cached_for_files(["checksum", limit], [file], partial(file_checksum, file, limit))
            for file in self._files
        ]
        return fingerprint([*described, checksums])

    def describe(self) -> str:
        return f"{len(self)} samples in {len(self._files)} shards"


def _matching_files(pattern: str, numeric_order: bool) -> list[str]:
    """Returns the files that a path or a shell pattern names, sorted. There must be at least one."""
    path = Path(pattern).expanduser().absolute()
    if files := [str(match) for match in find_paths(path) if match.is_file()]:
        return in_order(files, numeric_order)
    raise OptionError("files", path, "matches no file. Correct the path or the pattern.")

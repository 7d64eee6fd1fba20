"""Turns a user's map-style PyTorch dataset into a `Source`, whose samples depend only on their seeds."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from runner.base.fingerprint import WHOLE_FILE_BYTES, fingerprint
from runner.base.heartbeat import beat
from runner.contracts import Source
from runner.data.seeding import Generator, generators_in, seed_each
from runner.parallel.host_generators import call_watched, seed_host_generators

_FINGERPRINT_SAMPLES = 64


class DatasetSource(Source):
    """Turns a map-style dataset into a `Source`.

    The dataset needs `__len__` and `__getitem__`. It may also have the methods `sizes()`, `files()` and
    `fingerprint()`, which mean the same as those of `Source`. With `seed_generators`, the random generators
    that it holds, or that its `collate` functions hold, are seeded for each sample, as the global ones are.
    """

    uses_global_rng = True

    def __init__(self, dataset: Any, seed_generators: bool = True, collate: Sequence[Any] = ()) -> None:
        self.dataset = dataset
        self.seed_generators = seed_generators
        self.is_live = False
        """Whether a script has given the dataset, so that no config or file says what it holds."""
        self._collate = collate
        self._watched_files: list[str] = []
        self._is_random: bool | None = None if seed_generators else True
        """Whether a read has drawn random numbers. None before the first read."""

    def __len__(self) -> int:
        return len(self.dataset)

    def read(self, ids: Sequence[int]) -> list[Any]:
        return [self.dataset[index] for index in ids]

    def read_seeded(self, ids: Sequence[int], seeds: Sequence[int]) -> list[Any]:
        """Reads each sample with all generators seeded by its own seed."""
        if self._is_random is None:
            first, second = (sample_bytes(self._read_one(ids[0], seed)) for seed in (0, 1))
            self._is_random = first != second or bool(self._generators)
        if not self._is_random:
            # Seeding takes longer than reading a small sample, so it is left out until a generator is used.
            samples, self._is_random = call_watched(partial(self.read, ids))
            if not self._is_random:
                seed_host_generators(seeds[-1])  # A collate function may draw from them next.
                return samples
        return list(map(self._read_one, ids, seeds))

    def _read_one(self, index: int, seed: int) -> Any:
        seed_each(self._generators, seed)
        seed_host_generators(seed)
        return self.dataset[index]

    @cached_property
    def _generators(self) -> list[Generator]:
        if not self.seed_generators:
            return []
        self.dataset[0]  # Some datasets make their generator at the first read.
        return generators_in([self.dataset, *self._collate])

    def sizes(self) -> np.ndarray:
        sizes = getattr(self.dataset, "sizes", None)
        return np.asarray(sizes()) if callable(sizes) else super().sizes()

    def watch(self, files: Sequence[str]) -> None:
        """Adds files to those that are watched, and to the fingerprint unless the dataset has its own."""
        self._watched_files += files

    def files(self) -> list[str]:
        files = getattr(self.dataset, "files", None)
        return [*(map(str, files()) if callable(files) else ()), *self._watched_files]

    def fingerprint(self) -> str:
        """Returns the dataset's own fingerprint, or a digest of its length, its files and 64 samples.

        For a live dataset, the digest also covers the tensors and arrays that it holds in memory.
        """
        own = getattr(self.dataset, "fingerprint", None)
        if callable(own):
            return str(own())
        digest = hashlib.sha256(str(len(self)).encode())
        for index in np.unique(np.linspace(0, len(self) - 1, _FINGERPRINT_SAMPLES).astype(int)).tolist():
            beat()
            digest.update(sample_bytes(self._read_one(index, index)))
        for values in _held_values(self.dataset, depth=6) if self.is_live else ():
            beat()
            digest.update(sample_bytes(values))
        of_samples = digest.hexdigest()[:32]
        return fingerprint(of_samples, self._watched_files) if self._watched_files else of_samples


def _held_values(holder: Any, depth: int) -> Iterator[Any]:
    """Yields the tensors, arrays and numbers in a dataset's public attributes, lists and inner datasets.

    Mappings and private attributes are left out, since they often hold caches that fill as samples are read.
    """
    if isinstance(holder, Tensor | np.ndarray):
        if not isinstance(holder, np.memmap) and holder.nbytes <= WHOLE_FILE_BYTES:
            yield holder
    elif isinstance(holder, list | tuple) and depth > 0:
        for item in tree_leaves(holder):
            yield from [item] if isinstance(item, int | float) else _held_values(item, depth - 1)
    elif hasattr(holder, "to_numpy"):
        yield holder.to_numpy()
    elif depth > 0 and hasattr(holder, "__getitem__") and not isinstance(holder, Mapping):
        for name, value in getattr(holder, "__dict__", {}).items():
            if not name.startswith("_") and "cache" not in name:
                yield from _held_values(value, depth - 1)


def sample_bytes(sample: Any) -> bytes:
    """Returns the content of the tensors, arrays, numbers and texts in a sample."""
    parts = []
    for leaf in tree_leaves(sample):
        if isinstance(leaf, Tensor):
            leaf = leaf.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()
        if isinstance(leaf, np.ndarray) and leaf.dtype == object:  # Its own bytes are addresses.
            parts.append(sample_bytes(leaf.tolist()))
        elif isinstance(leaf, np.ndarray | np.generic | int | float | str):
            parts.append(np.asarray(leaf).tobytes())
    return b"".join(parts)

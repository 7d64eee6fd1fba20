"""Finds out whether a `collate` function draws random numbers, and whether it mixes samples."""

import copy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from runner.contracts import Draw, Source, Task
from runner.data.seeding import read_seeded

_TRIES = 8
"""How often the function is called, since it may mix only now and then."""


class CollateTraits(NamedTuple):
    """Says how a `collate` function behaves."""

    is_random: bool = False
    mixes: bool = False
    """Whether it is random, and a sample's row depends on another sample, as under mixup."""


def collate_traits(task: Task, source: Source, ids: list[int], draw: Draw) -> CollateTraits:
    """Collates the samples `ids` but the last with several seeds, and then with one sample exchanged."""
    *samples, spare = read_seeded(source, ids, ids)
    if len(samples) < 2:
        return CollateTraits()

    def tensors(last: Any, seed: int) -> list[Tensor]:
        read_seeded(source, ids[:1], [seed])  # This seeds the generators as the loader does.
        batch = task.collate(copy.deepcopy([*samples[:-1], last]), draw)
        return [leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor)]

    batches = [tensors(samples[-1], seed) for seed in range(_TRIES)]
    if not any(_differ(batches[0], batch) for batch in batches[1:]):
        return CollateTraits()
    # A sample of another size would also change how many numbers are drawn for the others.
    other = spare if _shapes(spare) == _shapes(samples[-1]) else tree_map(_shifted, samples[-1])

    def first_rows(batch: list[Tensor]) -> list[Tensor]:
        return [each[:-1] for each in batch if each.shape[:1] == (len(samples),)]

    pairs = ((batch, tensors(other, seed)) for seed, batch in enumerate(batches))
    return CollateTraits(True, any(_differ(first_rows(one), first_rows(two), False) for one, two in pairs))


def _differ(first: list[Tensor], second: list[Tensor], by_shape: bool = True) -> bool:
    """Tells whether any pair of tensors differs. Another shape counts as a difference only if `by_shape`."""
    return any(
        not torch.equal(one.nan_to_num(), other.nan_to_num()) if one.shape == other.shape else by_shape
        for one, other in zip(first, second, strict=False)
    )


def _shapes(sample: Any) -> list[Any]:
    return [getattr(leaf, "shape", None) for leaf in tree_leaves(sample)]


def _shifted(leaf: Any) -> Any:
    """Returns an array of real numbers with other values, and anything else as it is."""
    is_real_tensor = isinstance(leaf, Tensor) and leaf.is_floating_point()
    return leaf + 1 if is_real_tensor or (isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f") else leaf

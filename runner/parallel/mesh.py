"""Arranges the ranks in a grid, and does all arithmetic on their numbers. It needs no process group."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal, get_args

import numpy as np

from runner.config.training import Training

Axis = Literal["pipeline", "data", "context", "tensor"]
"""The axes of the grid, outermost first. Neighbouring ranks differ along `tensor`."""
_AXES: tuple[Axis, ...] = get_args(Axis)


@dataclass(frozen=True, kw_only=True)
class Mesh:
    """A grid of ranks: the length of each axis, and this process's `rank`. The defaults are one process.

    The axes divide the layers, the samples, the points of a sample, and the wide layers. The methods that
    list groups return rank numbers of shape (groups, members), from which `World.subworld` makes a group.
    """

    pipeline: int = 1
    data: int = 1
    context: int = 1
    tensor: int = 1
    rank: int = 0
    chunks: int = 1
    """The number of stages that each index along `pipeline` holds."""

    @classmethod
    def of(cls, training: Training, size: int, rank: int = 0) -> "Mesh":
        """Returns the mesh of `size` ranks. Those that model parallelism leaves over are data parallel."""
        pipeline, context = training.pipeline_parallel, training.degree("context_parallel")
        data = size // (pipeline * context * training.tensor_parallel)
        mesh = cls(pipeline=pipeline, data=data, context=context, tensor=training.tensor_parallel, rank=rank)
        return replace(mesh, chunks=training.pipeline_chunks)

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self.pipeline * self.data * self.context * self.tensor

    def index(self, *axes: Axis) -> int:
        """Returns this rank's index among the ranks that differ from it only along `axes`."""
        index, stride = 0, self.size
        for axis in _AXES:
            length = getattr(self, axis)
            stride //= length
            if axis in axes:
                index = index * length + self.rank // stride % length
        return index

    @property
    def counts_its_samples(self) -> bool:
        """Whether this rank adds its samples to sums over all ranks, such as label counts and metrics.

        With pipeline, context or tensor parallelism several ranks work on the same samples, and exactly one
        of them counts those.
        """
        return self.index("pipeline") == self.pipeline - 1 and self.index("context", "tensor") == 0

    @property
    def ranks_per_stage(self) -> int:
        """The number of ranks that hold each stage."""
        return self.size // self.pipeline

    @property
    def num_stages(self) -> int:
        """The number of consecutive parts into which a pipeline cuts the model."""
        return self.pipeline * self.chunks

    @property
    def own_stages(self) -> range:
        """The stages that this rank holds."""
        return range(self.index("pipeline"), self.num_stages, self.pipeline)

    def holder_of(self, stage: int) -> int:
        """Returns the *pipeline rank* that holds `stage`, which is an index along `pipeline`."""
        return stage % self.pipeline

    def first_rank_of(self, stage: int) -> int:
        """Returns the lowest rank that holds `stage`."""
        return self.holder_of(stage) * self.ranks_per_stage

    def linked_pairs(self) -> list[tuple[int, int]]:
        """Returns the pairs of pipeline ranks that hold neighbouring stages, each with the lower first."""
        holders = map(self.holder_of, range(self.num_stages))
        return sorted({(min(pair), max(pair)) for pair in pairwise(holders)})

    def along(self, *axes: Axis) -> np.ndarray:
        """Returns the groups of ranks that differ only along `axes`."""
        grid = np.arange(self.size).reshape([getattr(self, axis) for axis in _AXES])
        inner = sorted(map(_AXES.index, axes))
        members = np.moveaxis(grid, inner, range(-len(inner), 0))
        return members.reshape(-1, np.prod(members.shape[-len(inner) :]))

    def across_stages(self, stages: Sequence[int]) -> np.ndarray:
        """Returns the groups of ranks that have the same position at each of these `pipeline` indices."""
        return self.along("pipeline")[:, list(stages)]

    def sharding(self, replicas: int) -> np.ndarray:
        """Returns the ranks as FSDP2 sees them, in the shape (pipeline, replicas, shards, tensor)."""
        return np.arange(self.size).reshape(self.pipeline, replicas, -1, self.tensor)

    def slice_counts(self, context_parallel: int | Literal["auto"]) -> tuple[int, ...]:
        """Returns the numbers of data-parallel ranks that may share the tokens of a `Sliceable` model.

        For `auto` they are the powers of two that divide `data`, and `data` itself. Any other model has its
        context parallelism on the `context` axis.
        """
        if context_parallel != "auto":
            return (context_parallel if self.context == 1 and self.data % context_parallel == 0 else 1,)
        powers = (2**exponent for exponent in range(self.data.bit_length()))
        return tuple(sorted({self.data, *(power for power in powers if self.data % power == 0)}))

    def slice_groups(self, count: int) -> np.ndarray:
        """Returns the groups of `count` ranks that are neighbours along `data`."""
        return self.along("data").reshape(-1, count)

    def sample_group(self, count: int) -> int:
        """Returns a number that the ranks with the same samples share, given `slice_groups` of `count`."""
        return self.index("data") // count

    def expert_groups(self, degree: int) -> np.ndarray:
        """Returns the groups of `degree` neighbouring ranks, each of which has all experts of its stage."""
        return np.arange(self.size).reshape(-1, degree)

    def expert_groups_of_stage(self, degree: int) -> np.ndarray:
        """Returns those `expert_groups` that have the same index along `pipeline` as this rank."""
        return self.expert_groups(degree).reshape(self.pipeline, -1, degree)[self.index("pipeline")]

    def expert_copies(self, degree: int) -> np.ndarray:
        """Returns the groups of ranks that hold the same experts: one of each expert group of a stage."""
        ranks = self.expert_groups(degree).reshape(self.pipeline, -1, degree)
        return ranks.swapaxes(1, 2).reshape(-1, ranks.shape[1])

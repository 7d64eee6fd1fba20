"""The layer-wise extended Kalman filter (LKF): its covariances, and how a measurement updates them.

The filter treats all trainable weights as one vector, with a block-diagonal covariance matrix P. The update
rules in `runner.engine` make the measurements.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from runner.config.options import OptionError
from runner.optim.options import LKFOptions

_BYTES_PER_ENTRY = 8
_DEFAULT_ENTRIES = 1 << 22
"""The default block size aims at this many covariance entries in all."""
_PENDING_UPDATES = 8
_INITIAL_VARIANCE = {"deepmd": 1.0, "scaled": 0.01}


def block_sizes(parameter_sizes: Iterable[int], limit: int, breaks: Collection[int] = ()) -> list[int]:
    """Returns the sizes of the covariance blocks, in the order of the parameters.

    A large parameter is cut into blocks of `limit` entries. Neighbouring small ones share a block while they
    fit, except that a parameter whose index is in `breaks` always starts a new one.
    """
    blocks: list[int] = []
    may_extend = False
    for index, size in enumerate(parameter_sizes):
        if size >= limit:
            blocks += [min(limit, size - start) for start in range(0, size, limit)]
            may_extend = False
        elif may_extend and index not in breaks and blocks[-1] + size <= limit:
            blocks[-1] += size
        else:
            blocks.append(size)
            may_extend = True
    return blocks


def flat_indices(shapes: Sequence[torch.Size]) -> list[Tensor]:
    """Returns, for each parameter, a tensor of its shape with each entry's index in the weight vector.

    A parameter is flattened in column-major order (first axis fastest), as in DeePMD-kit.
    """
    sizes = [shape.numel() for shape in shapes]
    return [
        indices.view(shape[::-1]).permute(tuple(reversed(range(len(shape))))).contiguous()
        for indices, shape in zip(torch.arange(sum(sizes)).split(sizes), shapes, strict=True)
    ]


class _BlockStack:
    """The covariance blocks of one size. Each is (base − pendingᵀ·pending) times the filter's scale.

    Rank-one corrections wait as rows of `pending`, and are applied eight at a time, so that most updates only
    read the large matrices. All are float64, since the forgetting factor amplifies rounding a millionfold.
    """

    def __init__(self, ids: list[int], starts: list[int], size: int, device: torch.device) -> None:
        self.ids = ids
        """The index of each block among all blocks of the filter."""
        self.entries = (torch.tensor(starts)[:, None] + torch.arange(size)).to(device)
        """The indices in the weight vector that the blocks cover, of shape (blocks, size)."""
        self.base = torch.eye(size, dtype=torch.float64, device=device).repeat(len(ids), 1, 1)
        self.pending = self.base.new_zeros(len(ids), _PENDING_UPDATES, size)

    def times(self, rows: Tensor) -> Tensor:
        """Returns each row vector times its unscaled block. Both have the shape (blocks, 1, size)."""
        return torch.baddbmm(rows @ self.base, rows @ self.pending.mT, self.pending, alpha=-1)

    def subtract_outer(self, rows: Tensor, slot: int) -> None:
        """Subtracts each row's outer product from its block, by storing the row at `slot` of `pending`."""
        self.pending[:, slot] = rows[:, 0]
        if slot == _PENDING_UPDATES - 1:
            self.base.baddbmm_(self.pending.mT, self.pending, alpha=-1)
            self.pending.zero_()


class LKF:
    """The layer-wise extended Kalman filter, for parameters of the given `shapes`.

    The covariance blocks may be divided among ranks, which then all compute the same change of the weights.
    `breaks` is as in `block_sizes`, and `options` are those of `LKFOptions`. Call `allocate` before `update`.
    """

    def __init__(self, shapes: Sequence[torch.Size], breaks: Collection[int] = (), **options: Any) -> None:
        self._breaks = breaks
        self.options = LKFOptions.parse(options)
        self._parameter_sizes = [shape.numel() for shape in shapes]
        default = min(max(_DEFAULT_ENTRIES // sum(self._parameter_sizes), 32), 5120)
        self.block_size = self.options.kf_blocksize or default
        self.sizes = block_sizes(self._parameter_sizes, self.block_size, breaks)
        self.forgetting = self.options.kalman_lambda
        """The forgetting factor λ, which approaches 1."""
        self._scale = 1.0
        """A factor of all blocks, so that dividing them by λ need not touch their entries."""
        self._num_updates = 0
        self._stacks: list[_BlockStack] = []

    def bytes_needed(self, num_ranks: int, block_size: int | None = None) -> int:
        """Returns the memory for the covariances on the rank that needs the most."""
        sizes = block_sizes(self._parameter_sizes, block_size or self.block_size, self._breaks)
        totals = [0] * num_ranks
        for size, rank in zip(sizes, _owning_ranks(sizes, num_ranks), strict=True):
            totals[rank] += size * (size + _PENDING_UPDATES + 1)
        return max(totals) * _BYTES_PER_ENTRY

    def refuse_above(self, available_bytes: int, num_ranks: int) -> None:
        """Raises an `OptionError` that suggests a smaller block size, if a rank's covariances do not fit."""
        if (needed := self.bytes_needed(num_ranks)) <= available_bytes:
            return
        fitting = self.block_size
        while fitting > 1 and self.bytes_needed(num_ranks, fitting) > available_bytes:
            fitting //= 2
        raise OptionError(
            "optimizer.kf_blocksize",
            self.block_size,
            f"the covariances need {needed / 1e9:.1f} GB per rank, but only {available_bytes / 1e9:.1f} GB "
            f"can be spared. optimizer.kf_blocksize={fitting} fits.",
        )

    def allocate(self, device: torch.device, rank: int = 0, num_ranks: int = 1) -> None:
        """Resets the filter, and creates this rank's covariance blocks as a multiple of the identity."""
        starts = [0, *itertools.accumulate(self.sizes)]
        ids_by_size = defaultdict(list)
        for block, owner in enumerate(_owning_ranks(self.sizes, num_ranks)):
            if owner == rank:
                ids_by_size[self.sizes[block]].append(block)
        self._stacks = [
            _BlockStack(ids, [starts[block] for block in ids], size, device)
            for size, ids in ids_by_size.items()
        ]
        self.forgetting = self.options.kalman_lambda
        self._num_updates = 0
        self._scale = _INITIAL_VARIANCE[self.options.rule]

    def prefactor(self, kind: str, fraction: float) -> float:
        """Returns the weight of a `kind` of measurement, such as `e` or `f`, at a `fraction` of the run.

        It moves geometrically from `kf_start_pref_KIND` to `kf_limit_pref_KIND`, and is 1 for other kinds.
        """
        start = getattr(self.options, f"kf_start_pref_{kind}", 1.0)
        return start * (getattr(self.options, f"kf_limit_pref_{kind}", 1.0) / start) ** fraction

    def update(
        self, gradient: Tensor, error: Tensor | float, sum_ranks: Callable[[Tensor], Tensor] = lambda x: x
    ) -> Tensor:
        """Updates the covariances with one measurement, and returns the change of the weight vector.

        `gradient` is the measurement's gradient h, a float64 vector, and `sum_ranks` sums a vector over the
        ranks. With the gain k = Ph, the change is `error` · k / d, and each block becomes (P − kkᵀ / d) / λ.
        In DeePMD's rule, d = λ · (number of blocks) + hᵀk. In the scaled rule, d = λ + hᵀk, where the update
        of a block takes hᵀk over that block only.
        """
        gain = torch.zeros_like(gradient)
        for stack in self._stacks:
            gain[stack.entries] = stack.times(gradient[stack.entries][:, None])[:, 0]
        gain = sum_ranks(gain) * self._scale
        is_scaled = self.options.rule == "scaled"
        weight = 1 / ((1 if is_scaled else len(self.sizes)) * self.forgetting + gradient @ gain)
        for stack in self._stacks:
            rows = gain[stack.entries][:, None]
            own_weight = weight
            if is_scaled:  # With one denominator for all, a measurement would hardly change each block.
                own_weight = 1 / (self.forgetting + rows @ gradient[stack.entries][:, :, None])
            stack.subtract_outer(
                rows * (own_weight / self._scale).sqrt(), self._num_updates % _PENDING_UPDATES
            )
        self._scale /= self.forgetting
        nue = cast(float, self.options.kalman_nue)
        self.forgetting = nue * self.forgetting + 1 - nue
        self._num_updates += 1
        return gain * (weight * error)

    def counters(self) -> Tensor:
        """Returns the state that is the same on all ranks: λ, the scale and the number of updates."""
        return torch.tensor([self.forgetting, self._scale, self._num_updates], dtype=torch.float64)

    def state(self) -> dict[str, Tensor]:
        """Returns views of this rank's blocks for a checkpoint, named `base/INDEX` and `pending/INDEX`."""
        return {
            f"{part}/{block}": tensor
            for stack in self._stacks
            for part, tensors in (("base", stack.base), ("pending", stack.pending))
            for block, tensor in zip(stack.ids, tensors, strict=True)
        }

    def restore(self, counters: Tensor, saved: Mapping[str, Tensor]) -> None:
        """Loads what `counters` and `state` returned, even if the blocks were on other ranks then."""
        self.forgetting, self._scale = counters[:2].tolist()
        self._num_updates = int(counters[2])
        for name, tensor in self.state().items():
            tensor.copy_(saved[name])


def _owning_ranks(sizes: Sequence[int], num_ranks: int) -> list[int]:
    """Returns the rank of each block. Each rank gets consecutive blocks, with about equal memory in all."""
    ends = list(itertools.accumulate(size**2 for size in sizes))
    return [
        math.floor((end - size**2 / 2) / ends[-1] * num_ranks) for end, size in zip(ends, sizes, strict=True)
    ]

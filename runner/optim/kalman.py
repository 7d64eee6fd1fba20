"""The layer-wise extended Kalman filter: its covariances, and what a measurement does to them."""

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
_PENDING_UPDATES = 8
_FIRST_SCALE = {"deepmd": 1.0, "scaled": 0.01}


def block_sizes(parameter_sizes: Iterable[int], limit: int, breaks: Collection[int] = ()) -> list[int]:
    """Large parameters are cut into blocks of `limit`; neighbouring small ones share a block.

    The parameters numbered in `breaks` never join the block before them.
    """
    blocks: list[int] = []
    is_open = False
    for number, size in enumerate(parameter_sizes):
        if size >= limit:
            blocks += [limit] * (size // limit) + [size % limit] * (size % limit > 0)
            is_open = False
        elif is_open and number not in breaks and blocks[-1] + size <= limit:
            blocks[-1] += size
        else:
            blocks.append(size)
            is_open = True
    return blocks


def flat_indices(shapes: Sequence[torch.Size]) -> list[Tensor]:
    """Each parameter's places in the flat vector from which blocks are cut: first axis fastest."""
    sizes = [shape.numel() for shape in shapes]
    return [
        run.view(shape[::-1]).permute(tuple(reversed(range(len(shape))))).contiguous()
        for run, shape in zip(torch.arange(sum(sizes)).split(sizes), shapes, strict=True)
    ]


class _Blocks:
    """Covariances of one size, as (base − pendingᵀ·pending) times a scale that the filter keeps.

    Rank-one corrections wait in `pending` and are applied eight at a time, so that most updates only read
    the large matrices. They are float64, as the forgetting factor amplifies rounding a millionfold.
    """

    def __init__(self, numbers: list[int], starts: list[int], size: int, device: torch.device) -> None:
        self.numbers = numbers
        self.entries = (torch.tensor(starts)[:, None] + torch.arange(size)).to(device)
        self.base = torch.eye(size, dtype=torch.float64, device=device).repeat(len(numbers), 1, 1)
        self.pending = self.base.new_zeros(len(numbers), _PENDING_UPDATES, size)

    def times(self, rows: Tensor) -> Tensor:
        """(blocks, 1, size) → the same shape."""
        return torch.baddbmm(rows @ self.base, rows @ self.pending.mT, self.pending, alpha=-1)

    def subtract_square(self, rows: Tensor, slot: int) -> None:
        self.pending[:, slot] = rows[:, 0]
        if slot == _PENDING_UPDATES - 1:
            self.base.baddbmm_(self.pending.mT, self.pending, alpha=-1)
            self.pending.zero_()


class LKF:
    """Keeps the covariance blocks of one of `num_shares` shares. All shares use the same gain."""

    def __init__(self, shapes: Sequence[torch.Size], breaks: Collection[int] = (), **options: Any) -> None:
        self._breaks = breaks
        self.options = LKFOptions.parse(options)
        self._parameter_sizes = [shape.numel() for shape in shapes]
        default = min(max(_DEFAULT_ENTRIES // sum(self._parameter_sizes), 32), 5120)
        self.block_size = self.options.kf_blocksize or default
        self.sizes = block_sizes(self._parameter_sizes, self.block_size, breaks)
        self.forgetting = self.options.kalman_lambda
        self._scale = 1.0
        self._num_updates = 0
        self._groups: list[_Blocks] = []

    def bytes_needed(self, num_shares: int, block_size: int | None = None) -> int:
        """For the largest share."""
        sizes = block_sizes(self._parameter_sizes, block_size or self.block_size, self._breaks)
        totals = [0] * num_shares
        for size, share in zip(sizes, _shares(sizes, num_shares), strict=True):
            totals[share] += size * (size + _PENDING_UPDATES + 1)
        return max(totals) * _BYTES_PER_ENTRY

    def refuse_above(self, available_bytes: int, num_shares: int) -> None:
        if (needed := self.bytes_needed(num_shares)) <= available_bytes:
            return
        fitting = self.block_size
        while fitting > 1 and self.bytes_needed(num_shares, fitting) > available_bytes:
            fitting //= 2
        raise OptionError(
            "optimizer.kf_blocksize",
            self.block_size,
            f"the covariances need {needed / 1e9:.1f} GB a rank, and {available_bytes / 1e9:.1f} GB can "
            f"be spared. optimizer.kf_blocksize={fitting} fits.",
        )

    def allocate(self, device: torch.device, share: int = 0, num_shares: int = 1) -> None:
        """Starts this share's covariances as a multiple of the identity."""
        starts = [0, *itertools.accumulate(self.sizes)]
        by_size = defaultdict(list)
        for number, owner in enumerate(_shares(self.sizes, num_shares)):
            if owner == share:
                by_size[self.sizes[number]].append(number)
        self._groups = [
            _Blocks(numbers, [starts[number] for number in numbers], size, device)
            for size, numbers in by_size.items()
        ]
        self.forgetting, self._num_updates = self.options.kalman_lambda, 0
        self._scale = _FIRST_SCALE[self.options.rule]

    def prefactor(self, kind: str, fraction: float) -> float:
        """The weight of a measurement, `fraction` of the way through the run."""
        start = getattr(self.options, f"kf_start_pref_{kind}", 1.0)
        return start * (getattr(self.options, f"kf_limit_pref_{kind}", 1.0) / start) ** fraction

    def update(
        self, gradient: Tensor, error: Tensor | float, sum_shares: Callable[[Tensor], Tensor] = lambda x: x
    ) -> Tensor:
        """The change of the flat weights for one measurement with this flat `gradient`."""
        gain = torch.zeros_like(gradient)
        for blocks in self._groups:
            gain[blocks.entries] = blocks.times(gradient[blocks.entries][:, None])[:, 0]
        gain = sum_shares(gain) * self._scale
        is_scaled, nue = self.options.rule == "scaled", cast(float, self.options.kalman_nue)
        weight = 1 / ((1 if is_scaled else len(self.sizes)) * self.forgetting + gradient @ gain)
        for blocks in self._groups:
            rows, own_weight = gain[blocks.entries][:, None], weight
            if is_scaled:  # With one denominator for all, a block would hardly learn what it has seen.
                own_weight = 1 / (self.forgetting + rows @ gradient[blocks.entries][:, :, None])
            blocks.subtract_square(
                rows * (own_weight / self._scale).sqrt(), self._num_updates % _PENDING_UPDATES
            )
        self._scale /= self.forgetting
        self.forgetting = nue * self.forgetting + 1 - nue
        self._num_updates += 1
        return gain * (weight * error)

    def covariances(self) -> dict[int, Tensor]:
        """This share's blocks, by number."""
        return {
            number: self._scale * (base - pending.T @ pending)
            for blocks in self._groups
            for number, base, pending in zip(blocks.numbers, blocks.base, blocks.pending, strict=True)
        }

    def counters(self) -> Tensor:
        """The state that all shares have in common."""
        return torch.tensor([self.forgetting, self._scale, self._num_updates], dtype=torch.float64)

    def state(self) -> dict[str, Tensor]:
        """Views of this share's blocks: each one's base, and its pending corrections."""
        return {
            f"{part}/{number}": tensor
            for blocks in self._groups
            for part, stack in (("base", blocks.base), ("pending", blocks.pending))
            for number, tensor in zip(blocks.numbers, stack, strict=True)
        }

    def restore(self, counters: Tensor, saved: Mapping[str, Tensor]) -> None:
        self.forgetting, self._scale, self._num_updates = *counters[:2].tolist(), int(counters[2])
        for name, tensor in self.state().items():
            tensor.copy_(saved[name])


def _shares(sizes: Sequence[int], num_shares: int) -> list[int]:
    """Consecutive runs of blocks with nearly equal memory."""
    ends = list(itertools.accumulate(size**2 for size in sizes))
    return [
        math.floor((end - size**2 / 2) / ends[-1] * num_shares) for end, size in zip(ends, sizes, strict=True)
    ]

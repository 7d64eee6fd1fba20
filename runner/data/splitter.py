"""Splits a batch over the ranks, and each rank's part into micro-batches."""

import heapq
import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from runner.data.plan import count_within


@dataclass(frozen=True, kw_only=True)
class BatchSplitter:
    """Assigns the samples of a batch to ranks and micro-batches.

    Every rank computes the same assignment and reads only its own samples, so no data moves between ranks.
    """

    num_ranks: int = 1
    micro_batch_size: int | None = None
    micro_batch_tokens: int | None = None
    balance: bool = False
    """Whether the ranks get about equal total costs, and not equal numbers of consecutive samples."""

    def cut(self, sizes: np.ndarray, costs: np.ndarray) -> list[list[list[int]]]:
        """Returns the positions of the samples in the batch, indexed as `[rank][micro_batch]`.

        `sizes` and `costs` have one entry for each sample of the batch. All ranks get the same number of
        micro-batches. An empty list of positions stands for a dummy batch.
        """
        parts = self._assign_by_cost(costs) if self.balance else self._assign_in_order(len(sizes))
        ranks = [self._micro_batches(part, sizes) for part in parts]
        longest = max(map(len, ranks))
        return [micro_batches + [[] for _ in range(longest - len(micro_batches))] for micro_batches in ranks]

    def _assign_in_order(self, count: int) -> list[list[int]]:
        ends = [math.ceil(count * rank / self.num_ranks) for rank in range(self.num_ranks + 1)]
        return [list(range(start, end)) for start, end in pairwise(ends)]

    def _assign_by_cost(self, costs: np.ndarray) -> list[list[int]]:
        """Assigns the most costly samples first, each to the rank with the least work so far."""
        parts: list[list[int]] = [[] for _ in range(self.num_ranks)]
        loads = [(0.0, rank) for rank in range(self.num_ranks)]
        for position in np.argsort(-costs, kind="stable").tolist():
            load, rank = loads[0]
            parts[rank].append(position)
            heapq.heapreplace(loads, (load + float(costs[position]), rank))
        return parts

    def _micro_batches(self, positions: list[int], sizes: np.ndarray) -> list[list[int]]:
        """Cuts one rank's samples into consecutive groups that keep to both limits."""
        micro_batches = []
        while positions:
            micro_batch = positions[: self.micro_batch_size]
            if self.micro_batch_tokens is not None:
                micro_batch = micro_batch[: count_within(sizes, micro_batch, self.micro_batch_tokens)]
            micro_batches.append(micro_batch)
            positions = positions[len(micro_batch) :]
        return micro_batches

"""Cuts one batch into ranks and micro-batches. Every rank works out the same cut, so no data moves."""

import heapq
from dataclasses import dataclass

import numpy as np

from runner.data.plan import count_within


@dataclass(frozen=True, kw_only=True)
class BatchSplitter:
    num_ranks: int = 1
    micro_batch_size: int | None = None
    micro_batch_tokens: int | None = None
    balance: bool = False

    def cut(self, sizes: np.ndarray, costs: np.ndarray) -> list[list[list[int]]]:
        """[rank][micro-batch] → places in the batch, from each sample's size and cost.

        All ranks get equally many micro-batches; one that is empty stands for a filler.
        """
        parts = self._balanced(costs) if self.balance else self._in_order(len(sizes))
        ranks = [self._micro_batches(part, sizes) for part in parts]
        longest = max(map(len, ranks))
        return [micro_batches + [[] for _ in range(longest - len(micro_batches))] for micro_batches in ranks]

    def _in_order(self, count: int) -> list[list[int]]:
        ends = [-(-count * rank // self.num_ranks) for rank in range(self.num_ranks + 1)]
        return [list(range(ends[rank], ends[rank + 1])) for rank in range(self.num_ranks)]

    def _balanced(self, costs: np.ndarray) -> list[list[int]]:
        """Costliest first, each to the rank with the least so far."""
        parts: list[list[int]] = [[] for _ in range(self.num_ranks)]
        loads = [(0.0, rank) for rank in range(self.num_ranks)]
        for place in np.argsort(-costs, kind="stable").tolist():
            load, rank = loads[0]
            parts[rank].append(place)
            heapq.heapreplace(loads, (load + float(costs[place]), rank))
        return parts

    def _micro_batches(self, part: list[int], sizes: np.ndarray) -> list[list[int]]:
        micro_batches = []
        while part:
            micro_batch = part[: self.micro_batch_size]
            if self.micro_batch_tokens is not None:
                micro_batch = micro_batch[: count_within(sizes, micro_batch, self.micro_batch_tokens)]
            micro_batches.append(micro_batch)
            part = part[len(micro_batch) :]
        return micro_batches

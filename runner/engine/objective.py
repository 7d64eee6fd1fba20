"""The loss of one update, Σ weight · sum / count, put together so that its micro_batches simply add."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from runner.base.errors import InputError
from runner.base.seeds import derive_key
from runner.contracts import MicroBatch, Progress, Task
from runner.data.loader import seed_host_generators
from runner.parallel.devices import seed_generators
from runner.parallel.world import World


def local_counts(
    task: Task, micro_batches: Sequence[MicroBatch], progress: Progress, world: World
) -> dict[str, float]:
    """This rank's part of each term's divisor. It is known from the labels, before any forward pass."""
    weights, leads = task.loss_weights(progress), world.counts_its_samples
    _refuse_unweighted("counts", (term for p in micro_batches for term, n in p.counts.items() if n), weights)
    return {
        term: sum(float(micro_batch.counts.get(term, 0)) for micro_batch in micro_batches) * leads
        for term in weights
    }


def _refuse_unweighted(method: str, terms: Iterable[str], weights: Mapping[str, float]) -> None:
    if names := ", ".join(sorted(set(terms) - weights.keys())):
        raise InputError(
            f"The task's {method} has the terms {names}, but its loss_weights only {', '.join(weights)}. "
            "They must name the same."
        )


class Objective:
    def __init__(
        self, task: Task, micro_batches: Sequence[MicroBatch], progress: Progress, world: World
    ) -> None:
        self._weights, self._counts = task.loss_weights(progress), progress.counts
        self._micro_batches, self._leads = micro_batches, world.counts_its_samples
        self._zero = torch.zeros((), dtype=torch.float64, device=world.device)
        self._totals = dict.fromkeys(self._counts, self._zero)

    def add(self, number: int, sums: Mapping[str, Tensor], scale: float = 1.0) -> Tensor:
        """Notes the terms of one micro-batch, and returns its part of the loss, times `scale`."""
        _refuse_unweighted("loss", sums, self._weights)
        micro_batch = self._micro_batches[number]
        for term in self._counts:
            if sums[term].numel() != 1 if term in sums else micro_batch.counts.get(term):
                raise InputError(f"The task counts the loss term {term}, but gives no scalar sum for it.")
        labelled = [term for term in self._counts if term in sums]
        if micro_batch.is_dummy or not labelled:
            # The backward pass must still run, as the other ranks wait for this one in it.
            return sum((0 * sums[term] for term in labelled or sums), self._zero)
        loss = self._zero
        for term in labelled:
            total = sums[term].squeeze() if sums[term].ndim else sums[term]
            if self._leads:
                self._totals[term] = self._totals[term] + total.detach()
            loss = loss.add(total, alpha=scale * self._weights[term] / self._counts[term])
        return loss

    def totals(self) -> list[Tensor]:
        """This rank's sum of each term that has labels."""
        return list(self._totals.values())

    def values(self, totals: Sequence[float]) -> dict[str, float]:
        """The loss and its terms, from `totals` added over the ranks."""
        means = {
            term: total / count for (term, count), total in zip(self._counts.items(), totals, strict=True)
        }
        loss = sum(self._weights[term] * mean for term, mean in means.items())
        return {"loss": loss} | {f"loss/{term}": mean for term, mean in means.items()}


def seed_alike(world: World, progress: Progress, *purpose: str) -> None:
    """Keys the global generators alike on all ranks, or noise that reaches the weights would part them."""
    key = derive_key(progress.update_key, *purpose)
    seed_host_generators(key)
    seed_generators(world.device, key)


def seed_pass(world: World, progress: Progress, *place: int) -> None:
    """Keys the global generators, for dropout. Ranks that split a layer hold the same activations."""
    # What Python and NumPy draw often chooses a path through the model, on which all ranks must agree.
    seed_host_generators(derive_key(progress.update_key, "path", *place))
    rank = world.rank_along("pipeline", "data", "context")
    seed_generators(world.device, derive_key(progress.update_key, "pass", rank, *place))

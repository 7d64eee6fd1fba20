"""Computes the loss of one update.

The loss is Σ weight · sum / count over the task's loss terms. Each count covers the whole batch and is known
before the first forward pass. The losses and gradients of the micro-batches therefore simply add up, however
the batch is split.
"""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from runner.base.errors import InputError
from runner.contracts import MicroBatch, Progress, Task
from runner.parallel.world import World


def local_counts(
    task: Task, micro_batches: Sequence[MicroBatch], progress: Progress, world: World
) -> dict[str, float]:
    """Returns this rank's part of each loss term's count. The sum over all ranks is the term's divisor."""
    weights = task.loss_weights(progress)
    counted = (term for micro_batch in micro_batches for term, count in micro_batch.counts.items() if count)
    _refuse_unweighted_terms("counts", counted, weights)
    if not world.mesh.counts_its_samples:
        return dict.fromkeys(weights, 0.0)
    return {
        term: sum(float(micro_batch.counts.get(term, 0)) for micro_batch in micro_batches) for term in weights
    }


def _refuse_unweighted_terms(method: str, terms: Iterable[str], weights: Mapping[str, float]) -> None:
    if names := ", ".join(sorted(set(terms) - weights.keys())):
        raise InputError(
            f"The task's {method} has the terms {names}, but its loss_weights only {', '.join(weights)}. "
            "Both must name the same terms."
        )


class Objective:
    """Turns the loss sums of each micro-batch into a loss to differentiate, and adds them up for the log.

    One object serves one update. `progress.counts` must hold the counts of the whole batch.
    """

    def __init__(
        self, task: Task, micro_batches: Sequence[MicroBatch], progress: Progress, world: World
    ) -> None:
        self._weights = task.loss_weights(progress)
        self._counts = progress.counts
        self._micro_batches = micro_batches
        self._task, self._world = task, world
        self._counts_its_samples = world.mesh.counts_its_samples
        self._logged: dict[str, Tensor] = {}
        self._zero = torch.zeros((), dtype=torch.float64, device=world.device)
        self._totals = dict.fromkeys(self._counts, self._zero)

    def add(self, index: int, sums: Mapping[str, Tensor], scale: float = 1.0) -> Tensor:
        """Records the loss `sums` of micro-batch `index`, and returns its part of the loss times `scale`."""
        micro_batch, sums = self._micro_batches[index], dict(sums)
        for name in self._task.logged_sums:
            if name not in sums:
                problem = f"The task's logged_sums has {name}, but its loss gives no such entry."
                raise InputError(f"{problem} Return it from loss_from, or remove it from logged_sums.")
            own = sums.pop(name).detach().double()
            is_counted = self._counts_its_samples and not micro_batch.is_dummy
            self._logged[name] = self._logged.get(name, 0) + (own if is_counted else torch.zeros_like(own))
        _refuse_unweighted_terms("loss", sums, self._weights)
        for term in self._counts:
            is_missing = term not in sums and micro_batch.counts.get(term)
            if is_missing or (term in sums and sums[term].numel() != 1):
                problem = f"The task counts the loss term {term}, but gives no scalar sum for it."
                raise InputError(f"{problem} Let loss_from return that term, summed over the samples.")
        labelled = [term for term in self._counts if term in sums]
        if micro_batch.is_dummy or not labelled:
            # The backward pass must still run, because the other ranks wait for this rank's gradients.
            return sum((0 * sums[term] for term in labelled or sums), self._zero)
        loss = self._zero
        for term in labelled:
            total = sums[term].squeeze() if sums[term].ndim else sums[term]
            if self._counts_its_samples:
                self._totals[term] = self._totals[term] + total.detach()
            loss = loss.add(total, alpha=scale * self._weights[term] / self._counts[term])
        return loss

    def totals(self) -> list[Tensor]:
        """Returns this rank's sum of each loss term that has labels in the batch."""
        return list(self._totals.values())

    def task_values(self) -> dict[str, float]:
        """Returns the task's `logged_values` for the whole batch. All ranks must call it."""
        if not self._task.logged_sums:
            return {}
        world, sums = self._world, self._logged
        if world.mesh.pipeline > 1:  # Only the last stage has seen the loss.
            shapes = max(world.host.gather({name: tuple(x.shape) for name, x in sums.items()}), key=len)
            sums = sums or {name: self._zero.new_zeros(shape) for name, shape in shapes.items()}
        return self._task.logged_values({name: world.sum(x).cpu().numpy() for name, x in sums.items()})

    def values(self, totals: Sequence[float]) -> dict[str, float]:
        """Returns `loss` and each `loss/TERM`, given the results of `totals` added over all ranks."""
        means = {
            term: total / count for (term, count), total in zip(self._counts.items(), totals, strict=True)
        }
        loss = sum(self._weights[term] * mean for term, mean in means.items())
        return {"loss": loss} | {f"loss/{term}": mean for term, mean in means.items()}

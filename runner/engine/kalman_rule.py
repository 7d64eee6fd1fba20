"""The Kalman filter's update: several measurements in turn, each from a new forward pass."""

import logging
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from runner.contracts import Batch, Measurement, MicroBatch, Outcome, Progress, Task
from runner.engine.diagnostics import UpdateDiagnostics
from runner.engine.guards import diagnose
from runner.engine.objective import Objective, seed_pass
from runner.optim.kalman import LKF, flat_indices
from runner.parallel.devices import free_memory_bytes
from runner.parallel.flat import FlatView
from runner.parallel.model import ShardedModel

log = logging.getLogger(__name__)

_STRETCH, _DIVERGED = 20, 4.0


class MeasuredResiduals(NamedTuple):
    """Of one measurement, over all ranks."""

    gradient: Tensor
    """Flat, of minus the `total`."""
    total: float
    """The sum over samples of their mean absolute residual."""
    num_samples: float
    num_residuals: float


class _DivergenceWarning:
    """Warns when the mean of a stretch of residuals is far above that of the best stretch."""

    def __init__(self) -> None:
        self._stretch, self._best = list[float](), math.inf

    def add(self, size: float, kind: str, step: int) -> None:
        self._stretch.append(size)
        if len(self._stretch) < _STRETCH:
            return
        mean, self._stretch = sum(self._stretch) / _STRETCH, []
        if mean > _DIVERGED * self._best:
            log.warning(
                "The Kalman filter diverges at step %d: the residuals of '%s' have grown from %.3g to %.3g. "
                "Try a larger batch, or another optimizer.",
                *(step, kind, self._best, mean),
            )
            self._best = math.inf
        self._best = min(self._best, mean)


class KalmanRule:
    """DeePMD's. The covariances dwarf the weights, so the ranks share them at every ZeRO stage."""

    def __init__(self, model: ShardedModel, kalman: LKF, diagnostics: UpdateDiagnostics) -> None:
        self._diagnostics, self._trends = (
            diagnostics,
            defaultdict[tuple[str, str], _DivergenceWarning](_DivergenceWarning),
        )
        self._model, self._filter, world = model, kalman, model.world
        with world.host.failing_together():
            # A checkpoint holds two more copies for a moment.
            kalman.refuse_above(free_memory_bytes(world.device, world.num_local_ranks) // 3, world.size)
        self._flat = FlatView(model, flat_indices([p.shape for p in model.trainable.values()]))
        self.reset()

    def reset(self) -> None:
        world = self._model.world
        self._filter.allocate(world.device, world.rank, world.size)

    def update(self, task: Task, micro_batches: Sequence[MicroBatch], progress: Progress) -> Outcome:
        values = self._loss_for_display(task, micro_batches, progress)
        options, data = self._filter.options, self._data_name(task, progress)
        for number, measurement in enumerate(
            task.measurements(progress, options.num_groups, options.group_size)
        ):
            prefactor = self._filter.prefactor(measurement.kind, progress.step / progress.total_steps)
            gradient, total, count, _ = self._measure(measurement, micro_batches, progress, number, data)
            if count:
                error = prefactor * total / math.sqrt(count)
                with self._diagnostics.timing("optimizer"):
                    self._flat.shift_weights(
                        self._filter.update(prefactor * gradient, error, self._model.world.sum)
                    )
        return Outcome(values=values)

    @staticmethod
    def _data_name(task: Task, progress: Progress) -> str:
        return f"{getattr(task, 'branch', '')}/{progress.source}"

    def _measure(
        self,
        measurement: Measurement,
        micro_batches: Sequence[MicroBatch],
        progress: Progress,
        number: int,
        data: str,
    ) -> MeasuredResiduals:
        with self._diagnostics.timing("gradients"):
            own_figures = self._backward(measurement, micro_batches, progress, number)
            gradient = self._flat.gradient()
            total, *counts, checksum = self._model.finish_gradients([*own_figures, gradient.sum()])
        if not math.isfinite(total + checksum):
            raise diagnose(self._model, {f"{measurement.kind} residuals": total}, progress.step)
        self._diagnostics.gradients(progress, self._model.gradients(), 1.0)
        self._model.clear_gradients()
        if counts[0]:
            self._trends[data, measurement.kind].add(total / counts[0], measurement.kind, progress.step)
        return MeasuredResiduals(gradient, total, *counts)

    def _loss_for_display(
        self, task: Task, micro_batches: Sequence[MicroBatch], progress: Progress
    ) -> dict[str, float]:
        model = self._model
        objective = Objective(task, micro_batches, progress, model.world)
        with model.evaluating():
            for number, micro_batch in enumerate(micro_batches):
                objective.add(number, task.loss_sums(model, model.to_device(micro_batch.batch)))
        totals = objective.totals()
        values = objective.values(model.world.sum(torch.stack(totals)).tolist() if totals else [])
        if not math.isfinite(values["loss"]):
            raise diagnose(model, values, progress.step)
        return values

    def _backward(
        self, measurement: Measurement, micro_batches: Sequence[MicroBatch], progress: Progress, number: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Leaves the gradient of the signed predictions. Returns this rank's sums."""
        model, world = self._model, self._model.world
        totals, lengths = [], list[int]()

        def loss(index: int, batch: Batch) -> Tensor:
            seed_pass(world, progress, number, index)
            residuals = measurement.residuals(model, batch)
            # Unlike abs(), this has the slope +1 at zero.
            total = torch.stack([torch.where(r < 0, -r, r).sum() / max(len(r), 1) for r in residuals]).sum()
            if world.counts_its_samples and not micro_batches[index].is_dummy:
                totals.append(total.detach())
                lengths.extend(len(residual) for residual in residuals if len(residual))
            return total * (0 if micro_batches[index].is_dummy else -1)

        model.forward_backward(micro_batches, loss, self._diagnostics.timing)
        zero = torch.zeros((), dtype=torch.float64, device=world.device)
        return sum(totals, zero), zero + len(lengths), zero + sum(lengths)

    def state_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._filter.state().values())

    def state(self) -> dict[str, Tensor]:
        return self._filter.state() | (
            {"counters": self._filter.counters()} if self._model.world.is_main else {}
        )

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        self._filter.restore(saved["counters"], saved)

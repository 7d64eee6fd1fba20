"""Implements the update rule of the Kalman filter optimizer, `optimizer=lkf`, with `rule=deepmd`.

One update makes several measurements in turn. Each measurement runs a new forward and backward pass over the
batch, and then moves the weights. The filter's own arithmetic is in `runner.optim.kalman`.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from runner.base.errors import RunError
from runner.contracts import Batch, Measurement, MicroBatch, Outcome, Progress, Task
from runner.engine.diagnostics import UpdateDiagnostics
from runner.engine.divergence import ResidualTrend
from runner.engine.guards import diagnose
from runner.engine.objective import Objective
from runner.engine.seeding import seed_forward_pass
from runner.engine.whole_batch import with_update_sum
from runner.multitask import BranchTask
from runner.optim.kalman import LKF, flat_indices
from runner.parallel.devices import free_memory_bytes
from runner.parallel.flat import FlatView
from runner.parallel.model import ShardedModel
from runner.parallel.world import raised_by_all

_TRENDS = "trends/"


class MeasuredResiduals(NamedTuple):
    """The result of one measurement, summed over all ranks."""

    gradient: Tensor
    """The gradient of minus `total`, as one flat vector over all trainable weights."""
    total: float
    """The sum over the samples of each sample's mean absolute residual."""
    num_samples: float
    """The number of samples that have a label for this measurement."""
    num_residuals: float


class KalmanRule:
    """Updates the weights as the LKF optimizer of DeePMD-kit does. It implements `UpdateRule`.

    The covariance matrices are far larger than the weights, so they are sharded at every ZeRO stage.
    """

    def __init__(self, model: ShardedModel, kalman: LKF, diagnostics: UpdateDiagnostics) -> None:
        self._model = model
        self._filter = kalman
        self._diagnostics = diagnostics
        world = model.world
        with world.host.failing_together():
            # The covariances may take a third of the memory, since a checkpoint briefly holds two copies.
            kalman.refuse_above(free_memory_bytes(world.device, world.num_local_ranks) // 3, world.size)
        self._flat = FlatView(model, flat_indices([p.shape for p in model.trainable.values()]))
        self.reset()

    def reset(self) -> None:
        """Gives the filter its initial covariances."""
        world = self._model.world
        self._filter.allocate(world.device, world.rank, world.size)
        self._trends: dict[str, ResidualTrend] = defaultdict(ResidualTrend)
        self._watched: dict[str, ResidualTrend] = {}
        """The trends that the latest update has added to, by the kind of measurement."""
        self._watched_step = -1

    @property
    def is_in_doubt(self) -> bool:
        """Whether the latest update's residuals are high, which may be the start of a divergence."""
        return any(trend.excess for trend in self._watched.values())

    def update(self, task: Task, micro_batches: Sequence[MicroBatch], progress: Progress) -> Outcome:
        """Makes the task's `measurements` in turn. The outcome holds the loss from before the first one."""
        values = self._loss_for_display(task, micro_batches, progress)
        options = self._filter.options
        data_name = self._data_name(task, progress)
        measurements = task.measurements(progress, options.num_groups, options.group_size)
        for number, measurement in enumerate(measurements):
            prefactor = self._filter.prefactor(measurement.kind, progress.step / progress.total_steps)
            measured = self._measure(measurement, micro_batches, progress, number, data_name)
            if measured.num_samples:
                error = prefactor * measured.total / math.sqrt(measured.num_samples)
                with self._diagnostics.timing("optimizer"):
                    change = self._filter.update(prefactor * measured.gradient, error, self._model.world.sum)
                    self._flat.shift_weights(change)
        return Outcome(values=values)

    @staticmethod
    def _data_name(task: Task, progress: Progress) -> str:
        """Returns `TASK/SOURCE`, which identifies the data set of this update. Either part may be empty."""
        branch = task.branch if isinstance(task, BranchTask) else ""
        return f"{branch}/{progress.source}"

    def _measure(
        self,
        measurement: Measurement,
        micro_batches: Sequence[MicroBatch],
        progress: Progress,
        number: int,
        data_name: str,
    ) -> MeasuredResiduals:
        """Evaluates the `number`-th measurement of an update. Raises a `RunError` if it is not finite."""
        with self._diagnostics.timing("gradients"):
            local_sums = self._forward_backward(measurement, micro_batches, progress, number)
            gradient = self._flat.gradient()
            sums = self._model.finish_gradients([*local_sums, gradient.sum()])
        total, num_samples, num_residuals, gradient_sum = sums
        if not math.isfinite(total + gradient_sum):
            raise diagnose(self._model, {f"{measurement.kind} residuals": total}, progress.step)
        self._diagnostics.record_norms(progress, self._model.gradients(), 1.0)
        self._model.clear_gradients()
        if total:
            self._refuse_divergence(total / num_samples, measurement.kind, data_name, progress)
        return MeasuredResiduals(gradient, total, num_samples, num_residuals)

    def _refuse_divergence(self, residual: float, kind: str, data_name: str, progress: Progress) -> None:
        """Follows each step's first residual of a kind, which is from before the filter fitted that batch."""
        step = progress.step
        if step != self._watched_step:
            self._watched, self._watched_step = {}, step
        if kind in self._watched:
            return
        trend = self._watched[kind] = self._trends[f"{data_name}/{kind}"]
        if trend.add(
            residual, self._filter.options.divergence_factor or math.inf, step + 1 == progress.total_steps
        ):
            raise raised_by_all(
                RunError(
                    f"The Kalman filter diverges: in the {len(trend.recent)} steps up to step {step}, the "
                    f"residuals of '{kind}' have grown from {trend.usual:.3g} to {residual:.3g}. No periodic "
                    "checkpoint was written in those steps. Try a larger batch, or another optimizer. If the "
                    "later samples are simply harder, resume with optimizer.divergence_factor=null."
                )
            )

    def _loss_for_display(
        self, task: Task, micro_batches: Sequence[MicroBatch], progress: Progress
    ) -> dict[str, float]:
        """Returns the task's usual loss and its terms, for the log. The filter itself does not use them."""
        model = self._model
        objective = Objective(task, micro_batches, progress, model.world)
        with model.evaluating():
            loss_sums = with_update_sum(
                lambda _, batch: task.loss_sums(model, batch), model, task, micro_batches
            )
            for index, micro_batch in enumerate(micro_batches):
                objective.add(index, loss_sums(index, model.to_device(micro_batch.batch)))
        totals = objective.totals()
        values = objective.values(model.world.sum(torch.stack(totals)).tolist() if totals else [])
        if not math.isfinite(values["loss"]):
            raise diagnose(model, values, progress.step)
        return values

    def _forward_backward(
        self, measurement: Measurement, micro_batches: Sequence[MicroBatch], progress: Progress, number: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Leaves the gradient of a measurement in the model.

        Returns this rank's part of the `total`, `num_samples` and `num_residuals` of `MeasuredResiduals`.
        """
        model, world = self._model, self._model.world
        totals: list[Tensor] = []
        lengths: list[int] = []

        def loss(index: int, batch: Batch) -> Tensor:
            seed_forward_pass(world, progress, number, index)
            residuals = measurement.residuals(model, batch)
            # This is the absolute value, but with the slope +1 at zero, where abs() has the slope 0.
            total = torch.stack([torch.where(r < 0, -r, r).sum() / max(len(r), 1) for r in residuals]).sum()
            if micro_batches[index].is_dummy:
                return total * 0
            if world.mesh.counts_its_samples:
                totals.append(total.detach())
                lengths.extend(len(residual) for residual in residuals if len(residual))
            return total * -1

        model.forward_backward(micro_batches, loss, self._diagnostics.timing)
        zero = torch.zeros((), dtype=torch.float64, device=world.device)
        return sum(totals, zero), zero + len(lengths), zero + sum(lengths)

    def state_bytes(self) -> int:
        """Returns the size of this rank's covariances."""
        return sum(tensor.nbytes for tensor in self._filter.state().values())

    def state(self) -> dict[str, Tensor]:
        """Returns this rank's covariances, and on rank 0 also the counters that all ranks have in common."""
        if self._model.world.is_main:
            trends = {f"{_TRENDS}{key}": trend.state() for key, trend in self._trends.items()}
            return self._filter.state() | trends | {"counters": self._filter.counters()}
        return self._filter.state()

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        """Loads this rank's part of the state. `saved` holds the results of `state` from all ranks."""
        self._filter.restore(saved["counters"], saved)
        for key in saved:
            if key.startswith(_TRENDS):
                self._trends[key.removeprefix(_TRENDS)].restore(saved[key])

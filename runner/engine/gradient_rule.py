"""Implements the update rule of every optimizer except the Kalman filter."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from runner.config.training import Training
from runner.contracts import MicroBatch, Outcome, Progress, Task
from runner.engine.diagnostics import UpdateDiagnostics
from runner.engine.gradients import accumulate_gradients
from runner.engine.guards import diagnose
from runner.engine.loss_scaler import LossScaler
from runner.engine.seeding import seed_all_ranks_alike
from runner.optim.groups import ParameterGroups
from runner.optim.handover import hand_over
from runner.optim.saved_state import HeldOptimizer, MakeOptimizer, saved_shares
from runner.optim.trial import OptimizerTrial
from runner.parallel.model import ShardedModel
from runner.parallel.optimizer_shards import OptimizerShard


class OldOptimizer(NamedTuple):
    """Says how the parent of a fork has built its optimizer, and what its schedules have set in it."""

    make: MakeOptimizer
    groups: ParameterGroups
    schedule: Callable[[torch.optim.Optimizer], None]


class GradientRule:
    """Accumulates the gradients of the micro-batches, clips them, and steps a `torch.optim.Optimizer`.

    It implements `UpdateRule`. The optimizer works on the tensors of `shard`, which are all parameters or, at
    a higher ZeRO stage, this rank's part of them. The functions in `before_step` are called after clipping.
    `make_trial` is given for a custom optimizer, to test it.
    """

    is_in_doubt = False

    def __init__(
        self,
        model: ShardedModel,
        shard: OptimizerShard,
        groups: ParameterGroups,
        make_optimizer: MakeOptimizer,
        training: Training,
        diagnostics: UpdateDiagnostics,
        before_step: Sequence[Callable[[Progress], None]],
        make_trial: Callable[[], OptimizerTrial] | None,
    ) -> None:
        self._model = model
        self._shard = shard
        self._groups = groups
        self._make_optimizer = make_optimizer
        self._diagnostics = diagnostics
        self._before_step = before_step
        self._max_norm = training.max_grad_norm
        self._max_nans_in_a_row = training.nan_skips
        self._scaler = LossScaler(training.precision == "fp16")
        self._nans_in_a_row = 0
        self._make_trial = make_trial
        self.reset()
        world = model.world
        shares = world.host.gather(self._held.share if self._held else None)
        self._shares = set(filter(None, shares))
        """A digest of each different part of the parameters that some rank's optimizer updates."""
        self._saves_tree = shares.index(shares[world.rank]) == world.rank
        self._splits_tensors = any(world.host.gather(any(map(shard.state_index, shard.tensors))))

    def check_optimizer(self) -> None:
        """Refuses a custom optimizer that could not be resumed or sharded. All ranks must call it."""
        if self._make_trial:
            with self._model.world.no_timeout.failing_together():
                trial = self._make_trial()
                trial.check_resuming()
                self._check_sharding(trial)

    def _check_sharding(self, trial: OptimizerTrial) -> None:
        if len(self._shares) > 1:
            trial.check_sharding(self._splits_tensors)

    def reset(self) -> None:
        """Builds a new optimizer, which has no state. All ranks must call it."""
        if self._make_trial:  # Its constructor may copy the weights, as that of Lookahead does.
            self._shard.fetch_weights()
        groups = self._groups.for_optimizer(self._shard.tensors)
        # If there are more ranks than parameters, some ranks have nothing to optimize.
        self._held = HeldOptimizer(self._make_optimizer, groups, self._shard.state_index) if groups else None

    def update(self, task: Task, micro_batches: Sequence[MicroBatch], progress: Progress) -> Outcome:
        """Makes one optimizer step, or skips the step if the loss or the gradient is not finite."""
        model, scale, timing = self._model, self._scaler.scale, self._diagnostics.timing
        old_buffers = {}
        if self._max_nans_in_a_row:  # A skipped step must leave no trace in the batch statistics.
            old_buffers = {name: buffer.clone() for name, buffer in model.running_buffers().items()}
        with timing("gradients"):
            objective = accumulate_gradients(model, task, micro_batches, progress, scale, timing)
            local_squared_norm = model.squared_norms(model.gradients()).sum()
            # The update waits for the device only here.
            squared_norm, *totals = model.finish_gradients([local_squared_norm, *objective.totals()])
            gradients = model.gradients()
        values = objective.values(totals)
        norm = math.sqrt(squared_norm) / scale
        if self._scaler.enabled:
            values["loss_scale"] = scale
        if math.isfinite(values["loss"] + norm):
            self._diagnostics.record_norms(progress, gradients, scale)
            with timing("optimizer"):
                values |= self._unscale_and_clip(gradients, norm)
                outcome = Outcome(values=values, task_values=objective.task_values())
                for callback in self._before_step:
                    callback(progress)
                self._step(progress)
            self._scaler.count_clean_step()
            self._nans_in_a_row = 0
        else:
            outcome = self._skip(values, progress)
            for name, buffer in old_buffers.items():
                model.module.get_buffer(name).copy_(buffer)
        model.clear_gradients()
        return outcome

    def _unscale_and_clip(self, gradients: Mapping[str, Tensor], norm: float) -> dict[str, float]:
        """Divides the gradients by the loss scale and clips them, in place. Returns the norms to log."""
        norms = {"grad_norm": norm}
        clip = 1.0
        if self._max_norm is not None:
            clip = min(1.0, self._max_norm / (norm + 1e-6))
            norms["clipped_grad_norm"] = norm * clip
        factor = clip / self._scaler.scale
        if factor != 1 and gradients:
            # On a CPU, torch would convert a Python number to a tensor once for each gradient.
            torch._foreach_mul_(list(gradients.values()), self._model.to_device(torch.tensor(factor)))
        return norms

    def _skip(self, values: dict[str, float], progress: Progress) -> Outcome:
        """Handles a non-finite update: lowers the loss scale, or counts it against `training.nan_skips`."""
        if math.isfinite(values["loss"]) and self._scaler.back_off():
            return Outcome(values=values, applied=False)
        self._nans_in_a_row += 1
        if self._nans_in_a_row > self._max_nans_in_a_row:
            raise diagnose(self._model, values, progress.step)
        return Outcome(values={}, applied=False, is_nan=True)

    @torch.no_grad()
    def _step(self, progress: Progress) -> None:
        """Steps the optimizer on this rank's shard, and brings the new weights back into the model."""
        self._shard.fetch()
        if self._held:
            self._groups.schedule(self._held.optimizer, progress.clock, progress.clock_end)
            # With a tensor's name in the seed, ranks that own different tensors draw different numbers.
            seed_all_ranks_alike(self._model.world, progress, "optimizer", next(iter(self._shard.tensors)))
            self._held.step()
        self._shard.publish()

    def state_bytes(self) -> int:
        """Returns the size of the tensors in this rank's optimizer state."""
        return self._held.state_bytes() if self._held else 0

    def state(self) -> dict[str, Tensor]:
        """Returns the optimizer state that this rank saves, under names such as `PARAMETER/exp_avg`.

        All ranks must call it. The tensors are whole, so that a run can resume with any sharding.
        """
        saved = self._held.state(self._shard.full_state, self._saves_tree) if self._held else {}
        if self._model.world.is_main:
            counters = [self._scaler.scale, self._scaler.clean_steps, self._nans_in_a_row]
            saved["counters"] = torch.tensor(counters, dtype=torch.float64)
        return saved

    def restore(self, saved: Mapping[str, Tensor], old: OldOptimizer | None = None) -> None:
        """Loads this rank's part of the results of `state` from all ranks. All ranks must call it.

        A fork passes the `old` optimizer, if a custom one with other arguments or groups has saved them.
        """
        self._scaler.scale = float(saved["counters"][0])
        self._scaler.clean_steps, self._nans_in_a_row = map(int, saved["counters"][1:])
        with self._model.world.no_timeout.failing_together():
            if self._make_trial and set(saved_shares(saved)) not in (set(), self._shares):
                trial = self._make_trial()
                self._check_sharding(trial)
                trial.check_moving(self._splits_tensors)
            if old and self._make_trial:
                self._make_trial().check_handing_over(old.make)
            if old and self._held:
                groups = old.groups.for_optimizer(self._shard.tensors)
                held = HeldOptimizer(old.make, groups, self._shard.state_index)
                hand_over(held, saved, self._held, old.schedule)
            elif self._held:
                self._held.restore(saved)

    def reset_loss_scale(self) -> None:
        """Gives the loss its first scale again, which depends on the precision."""
        self._scaler = LossScaler(self._scaler.enabled)

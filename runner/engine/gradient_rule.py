"""The update rule of every optimizer except the Kalman filter."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from runner.base.errors import InputError
from runner.config.training import Training
from runner.contracts import MicroBatch, Outcome, Progress, Task
from runner.engine.diagnostics import UpdateDiagnostics
from runner.engine.gradients import accumulate_gradients
from runner.engine.guards import diagnose
from runner.engine.loss_scaler import LossScaler
from runner.engine.objective import seed_all_ranks_alike
from runner.optim.groups import ParameterGroups
from runner.parallel.model import ShardedModel
from runner.parallel.optimizer_shards import OptimizerShard
from runner.store.tensors import can_be_saved, read_part

MakeOptimizer = Callable[[list[dict[str, Any]]], torch.optim.Optimizer]
"""Builds an optimizer from its parameter groups."""

_NUMBER_SUFFIX = "#"
"""In a checkpoint, marks an entry of the optimizer's state that is a Python number and not a tensor."""


class GradientRule:
    """Accumulates the gradients of the micro-batches, clips them, and steps a `torch.optim.Optimizer`.

    It implements `UpdateRule`. The optimizer works on the tensors of `shard`, which are all parameters or, at
    a higher ZeRO stage, this rank's part of them. The functions in `before_step` are called after clipping.
    """

    def __init__(
        self,
        model: ShardedModel,
        shard: OptimizerShard,
        groups: ParameterGroups,
        make_optimizer: MakeOptimizer,
        training: Training,
        diagnostics: UpdateDiagnostics,
        before_step: Sequence[Callable[[Progress], None]] = (),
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
        self._has_stepped = False
        self.reset()

    def reset(self) -> None:
        """Builds a new optimizer, which has no state."""
        groups = self._groups.for_optimizer(self._shard.tensors)
        # If there are more ranks than parameters, some ranks have nothing to optimize.
        self._optimizer = self._make_optimizer(groups) if groups else None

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
                outcome = Outcome(values=values | self._unscale_and_clip(gradients, norm))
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
        if self._optimizer:
            self._groups.schedule(self._optimizer, progress.clock, progress.clock_end)
            # With a tensor's name in the seed, ranks that own different tensors draw different numbers.
            seed_all_ranks_alike(self._model.world, progress, "optimizer", next(iter(self._shard.tensors)))
            if self._has_stepped:
                self._optimizer.step()
            else:
                _checked_first_step(self._optimizer)
                self._has_stepped = True
        self._shard.publish()

    def state_bytes(self) -> int:
        """Returns the size of the tensors in this rank's optimizer state."""
        if not self._optimizer:
            return 0
        states = self._optimizer.state.values()
        return sum(value.nbytes for state in states for value in state.values() if isinstance(value, Tensor))

    def state(self) -> dict[str, Tensor]:
        """Returns the optimizer state that this rank saves, under names such as `PARAMETER/exp_avg`.

        All ranks must call it. The tensors are whole, so that a run can resume with any sharding.
        """
        saved = {}
        if self._model.world.is_main:
            counters = [self._scaler.scale, self._scaler.clean_steps, self._nans_in_a_row]
            saved["counters"] = torch.tensor(counters, dtype=torch.float64)
        for name, tensor in self._shard.tensors.items():
            state = self._optimizer.state.get(tensor, {}) if self._optimizer else {}
            for entry, value in sorted(state.items()):
                if value is None:
                    continue
                if isinstance(value, int | float):
                    entry += _NUMBER_SUFFIX
                    value = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
                if (full := self._shard.full_state(name, value)) is not None:
                    saved[f"{name}/{entry}"] = full
        return saved

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        """Loads this rank's part of the state. `saved` holds the results of `state` from all ranks."""
        self._scaler.scale = float(saved["counters"][0])
        self._scaler.clean_steps, self._nans_in_a_row = map(int, saved["counters"][1:])
        if not self._optimizer:
            return
        names = [name for group in self._optimizer.param_groups for name in group["param_names"]]
        indices = {name: index for index, name in enumerate(names)}
        states: dict[int, dict[str, Any]] = {}
        for key in saved:
            name, _, entry = key.rpartition("/")
            if name not in indices:
                continue
            parameter = self._shard.tensors[name]
            value = read_part(saved, key, self._shard.state_index(name))
            if value.shape == parameter.shape and value.ndim:
                # Fused optimizers need a parameter and its state to have the same memory layout.
                value = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
            state = states.setdefault(indices[name], {})
            is_number = entry.endswith(_NUMBER_SUFFIX)
            state[entry.removesuffix(_NUMBER_SUFFIX)] = value.item() if is_number else value
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": states})


def _checked_first_step(optimizer: torch.optim.Optimizer) -> None:
    """Steps the optimizer, and raises an `InputError` if its state cannot be saved.

    The first step creates the state. Without this check, the run would fail at a checkpoint hours later.
    """
    options_before = _group_options(optimizer)
    optimizer.step()
    if _group_options(optimizer) != options_before:
        raise InputError("optimizer: it keeps state in its param_groups, which cannot be saved or sharded.")
    for state in optimizer.state.values():
        for entry, value in state.items():
            if not isinstance(value, int | float | None) and not can_be_saved(value):
                raise InputError(
                    f"optimizer: its state '{entry}' is not a plain tensor or number, so it cannot be saved."
                )


def _group_options(optimizer: torch.optim.Optimizer) -> str:
    """Returns a snapshot of everything in the parameter groups except the parameters."""
    return repr(
        [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
    )

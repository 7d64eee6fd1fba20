"""The usual update: accumulate, clip, step."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from runner.base.errors import InputError
from runner.config.training import Training
from runner.contracts import Batch, MicroBatch, Outcome, Progress, Task
from runner.engine.diagnostics import UpdateDiagnostics
from runner.engine.guards import diagnose
from runner.engine.loss_scaler import LossScaler
from runner.engine.objective import Objective, seed_alike, seed_pass
from runner.optim.groups import ParameterGroups
from runner.parallel.model import ShardedModel
from runner.parallel.optimizer_shards import OptimizerShard
from runner.store.tensors import can_be_saved, read_part

MakeOptimizer = Callable[[list[dict[str, Any]]], torch.optim.Optimizer]
_NUMBER = "#"
"""Ends the name of a slot that the optimizer keeps as a Python number."""


def _group_values(optimizer: torch.optim.Optimizer) -> str:
    return repr(
        [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
    )


def _refuse_unsaveable(optimizer: torch.optim.Optimizer, earlier_groups: str) -> None:
    """After its first step, which makes its state, and not at a checkpoint hours later."""
    if earlier_groups != _group_values(optimizer):
        raise InputError("optimizer: it keeps state in its param_groups, which cannot be saved or sharded.")
    for slot, value in (item for slots in optimizer.state.values() for item in slots.items()):
        if not isinstance(value, int | float | None) and not can_be_saved(value):
            raise InputError(
                f"optimizer: its state '{slot}' is no plain tensor or number, so it cannot be saved."
            )


class GradientRule:
    def __init__(
        self,
        model: ShardedModel,
        shard: OptimizerShard,
        groups: ParameterGroups,
        make: MakeOptimizer,
        training: Training,
        diagnostics: UpdateDiagnostics,
        before_step: Sequence[Callable[[Progress], None]] = (),
    ) -> None:
        self._before_step = before_step
        self._model, self._shard, self._groups, self._make, self._diagnostics = (
            model,
            shard,
            groups,
            make,
            diagnostics,
        )
        self._max_norm, self._most_nans = training.max_grad_norm, training.nan_skips
        self._scaler = LossScaler(training.precision == "fp16")
        self._nans_in_a_row = 0
        self._has_stepped = False
        self.reset()

    def reset(self) -> None:
        groups = self._groups.for_optimizer(self._shard.tensors)
        # There may be more ranks than parameters to own.
        self._optimizer = self._make(groups) if groups else None

    def update(self, task: Task, micro_batches: Sequence[MicroBatch], progress: Progress) -> Outcome:
        model, scale = self._model, self._scaler.scale
        buffers = {name: b.clone() for name, b in model.running_buffers().items()} if self._most_nans else {}
        with self._diagnostics.timing("gradients"):
            objective = self._accumulate(task, micro_batches, progress)
            own_norm = model.squared_norms(model.gradients()).sum()
            squared_norm, *totals = model.finish_gradients([own_norm, *objective.totals()])
            gradients = model.gradients()
        values, norm = objective.values(totals), math.sqrt(squared_norm) / scale
        if self._scaler.enabled:
            values["loss_scale"] = scale
        if math.isfinite(values["loss"] + norm):
            self._diagnostics.gradients(progress, gradients, scale)
            with self._diagnostics.timing("optimizer"):
                outcome = Outcome(values=values | self._clip(gradients, norm))
                for call in self._before_step:
                    call(progress)
                self._step(progress)
            self._scaler.count_clean_step()
            self._nans_in_a_row = 0
        else:
            outcome = self._skip(values, progress)
            for name, buffer in buffers.items():
                model.module.get_buffer(name).copy_(buffer)
        model.clear_gradients()
        return outcome

    def _accumulate(self, task: Task, micro_batches: Sequence[MicroBatch], progress: Progress) -> Objective:
        model = self._model
        objective = Objective(task, micro_batches, progress, model.world)

        def loss(number: int, batch: Batch) -> Tensor:
            seed_pass(model.world, progress, number)
            return objective.add(number, task.loss_sums(model, batch), self._scaler.scale)

        model.forward_backward(micro_batches, loss, self._diagnostics.timing)
        return objective

    def _clip(self, gradients: Mapping[str, Tensor], norm: float) -> dict[str, float]:
        """Also undoes the loss scale."""
        clip = 1.0 if self._max_norm is None else min(1.0, self._max_norm / (norm + 1e-6))
        if (factor := clip / self._scaler.scale) != 1 and gradients:
            # On a CPU, a plain number would be made into a tensor for each gradient.
            torch._foreach_mul_(list(gradients.values()), self._model.to_device(torch.tensor(factor)))
        return {"grad_norm": norm} | ({} if self._max_norm is None else {"clipped_grad_norm": norm * clip})

    def _skip(self, values: dict[str, float], progress: Progress) -> Outcome:
        if math.isfinite(values["loss"]) and self._scaler.back_off():
            return Outcome(values=values, applied=False)
        self._nans_in_a_row += 1
        if self._nans_in_a_row > self._most_nans:
            raise diagnose(self._model, values, progress.step)
        return Outcome(values={}, applied=False, is_nan=True)

    @torch.no_grad()
    def _step(self, progress: Progress) -> None:
        self._shard.fetch()
        if self._optimizer:
            self._groups.schedule(self._optimizer, progress.clock, progress.clock_end)
            # Ranks that own different tensors draw different numbers.
            seed_alike(self._model.world, progress, "optimizer", next(iter(self._shard.tensors)))
            before = None if self._has_stepped else _group_values(self._optimizer)
            self._optimizer.step()
            if before is not None:
                _refuse_unsaveable(self._optimizer, before)
            self._has_stepped = True
        self._shard.publish()

    def state_bytes(self) -> int:
        states = self._optimizer.state.values() if self._optimizer else ()
        return sum(slot.nbytes for state in states for slot in state.values() if isinstance(slot, Tensor))

    def state(self) -> dict[str, Tensor]:
        saved = {}
        if self._model.world.is_main:
            counters = [self._scaler.scale, self._scaler.clean_steps, self._nans_in_a_row]
            saved["counters"] = torch.tensor(counters, dtype=torch.float64)
        for name, tensor in self._shard.tensors.items():
            slots = self._optimizer.state.get(tensor, {}) if self._optimizer else {}
            for slot, value in sorted(slots.items()):
                if isinstance(value, int | float):
                    dtype = torch.float64 if isinstance(value, float) else None
                    slot, value = slot + _NUMBER, torch.tensor(value, dtype=dtype)
                if value is not None and (whole := self._shard.full_state(name, value)) is not None:
                    saved[f"{name}/{slot}"] = whole
        return saved

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        self._scaler.scale = float(saved["counters"][0])
        self._scaler.clean_steps, self._nans_in_a_row = map(int, saved["counters"][1:])
        if not self._optimizer:
            return
        names = [name for group in self._optimizer.param_groups for name in group["param_names"]]
        places = {name: place for place, name in enumerate(names)}
        states: dict[int, dict[str, Any]] = {}
        for key in saved:
            name, _, slot = key.rpartition("/")
            if name in places:
                value = read_part(saved, key, self._shard.state_index(name))
                if value.shape == (tensor := self._shard.tensors[name]).shape and value.ndim:
                    # Fused optimizers walk a parameter and its state in memory order.
                    value = torch.empty_like(tensor, dtype=value.dtype).copy_(value)
                entry = states.setdefault(places[name], {})
                entry[slot.removesuffix(_NUMBER)] = value.item() if slot.endswith(_NUMBER) else value
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": states})

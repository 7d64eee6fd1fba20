"""Implements the update rule of the Kalman filter optimizer, `optimizer=lkf`, with `rule=scaled`.

The manual's page on optimizers gives the formulas.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from runner.contracts import MicroBatch, Outcome, Progress, Task
from runner.engine.kalman_rule import KalmanRule, MeasuredResiduals

_MAX_GAIN = 10.0
_DECAY = 0.9
"""The decay of the momentum, and of the running mean of the residuals."""
_ENERGY_KIND = "e"
"""The kind of measurement that has one output for a whole sample. It is corrected without momentum."""
_INITIAL_TRUST = 0.3
_TRUST_GROWTH = 1.1
_TRUST_BACKOFF = 0.5
_TOLERATED_RISE = 1.05
"""An update has done harm if it multiplies the residuals of its own batch by more than this."""


class ScaledKalmanRule(KalmanRule):
    """Divides the residuals by their running mean, so that their units do not matter.

    Each step is multiplied by a trust factor of at most 1. A second measurement of the same kind on the same
    batch shows whether the first one helped. If the error rose by more than 5%, the trust shrinks.
    Otherwise it grows.
    """

    def reset(self) -> None:
        super().reset()
        self._momentum = torch.zeros(self._flat.size, dtype=torch.float64, device=self._model.world.device)
        self._running: dict[str, float] = {}
        """Holds each data set's trust as `DATA/trust`, and its mean residuals as `DATA/usual/KIND`."""

    def update(self, task: Task, micro_batches: Sequence[MicroBatch], progress: Progress) -> Outcome:
        """Makes the task's `whole_measurements` in turn. The loss is the first one's mean absolute error."""
        data_name = self._data_name(task, progress)
        trust = self._running.get(f"{data_name}/trust", _INITIAL_TRUST)
        first_maes: dict[str, float] = {}
        for number, measurement in enumerate(task.whole_measurements()):
            measured = self._measure(measurement, micro_batches, progress, number, data_name)
            if not measured.total:
                continue
            kind = measurement.kind
            mae = measured.total / measured.num_samples
            key = f"{data_name}/usual/{kind}"
            running_mae = self._running[key] = _DECAY * self._running.get(key, mae) + (1 - _DECAY) * mae
            if kind not in first_maes:
                first_maes[kind] = mae
            elif mae > _TOLERATED_RISE * first_maes[kind]:
                trust *= _TRUST_BACKOFF
                self._momentum.zero_()
            else:
                trust = min(trust * _TRUST_GROWTH, 1)
            remaining = 1 - progress.step / progress.total_steps
            with self._diagnostics.timing("optimizer"):
                self._move_weights(measured, running_mae, trust, kind == _ENERGY_KIND, remaining)
        self._running[f"{data_name}/trust"] = trust
        losses = {f"loss/mae_{kind}": mae for kind, mae in first_maes.items()}
        return Outcome(values={"loss": next(iter(first_maes.values()), 0.0), "kalman_trust": trust} | losses)

    def _move_weights(
        self, measured: MeasuredResiduals, running_mae: float, trust: float, is_energy: bool, remaining: float
    ) -> None:
        """Applies one measurement to the filter and to the weights.

        `remaining` is the fraction of the run that is still to come. The steps shrink to zero over the run's
        second half, or over its last tenth for the energy.
        """
        root = math.sqrt(measured.num_residuals)
        scale = 1 / (measured.num_samples * running_mae)
        # To first order, a step removes the fraction gain / root of the residuals.
        gain = trust * (root if is_energy else min(_MAX_GAIN, root / 2))
        error = gain * measured.total * scale
        change = self._filter.update(measured.gradient * (root * scale), error, self._model.world.sum)
        if is_energy:
            self._flat.shift_weights(change * min(1, 10 * remaining))
            return
        is_active = change != 0  # The momentum must not move the weights of another task.
        self._momentum += (1 - _DECAY) * (change - self._momentum) * is_active
        self._flat.shift_weights(change.lerp_(self._momentum, _DECAY) * is_active * min(1, 2 * remaining))

    def state(self) -> dict[str, Tensor]:
        if not self._model.world.is_main:
            return super().state()
        running = {f"figures/{key}": torch.tensor(x, dtype=torch.float64) for key, x in self._running.items()}
        return super().state() | running | {"momentum": self._momentum}

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        super().restore(saved)
        self._momentum.copy_(saved["momentum"])
        self._running = {
            key.removeprefix("figures/"): float(saved[key]) for key in saved if key.startswith("figures/")
        }

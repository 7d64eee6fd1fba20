"""The Kalman filter's `scaled` rule. Residuals count relative to their recent size, so no unit matters."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from runner.contracts import MicroBatch, Outcome, Progress, Task
from runner.engine.kalman_rule import KalmanRule, MeasuredResiduals

_GAIN = 10.0
_DECAY = 0.9
"""Of the momentum, and of the residuals' running mean."""
_TOTALS = "e"
"""The kind with one output for a whole sample. It is corrected in full, and without momentum."""
_FIRST_TRUST, _GROWTH, _RETREAT, _WORSE = 0.3, 1.1, 0.5, 1.05


class ScaledKalmanRule(KalmanRule):
    """A second measurement of one batch shows whether the update before it helped. If not, steps shorten."""

    def reset(self) -> None:
        super().reset()
        self._momentum = torch.zeros(self._flat.size, dtype=torch.float64, device=self._model.world.device)
        self._figures: dict[str, float] = {}
        """For each data set, the running mean of each kind of residual, and the share of a step to take."""

    def update(self, task: Task, micro_batches: Sequence[MicroBatch], progress: Progress) -> Outcome:
        sizes, figures, data = dict[str, float](), self._figures, self._data_name(task, progress)
        trust = figures.get(f"{data}/trust", _FIRST_TRUST)
        for number, measurement in enumerate(task.whole_measurements()):
            reading, kind = (
                self._measure(measurement, micro_batches, progress, number, data),
                measurement.kind,
            )
            if not reading.total:
                continue
            size, key = reading.total / reading.num_samples, f"{data}/usual/{kind}"
            usual = figures[key] = _DECAY * figures.get(key, size) + (1 - _DECAY) * size
            if kind in sizes and size > _WORSE * sizes[kind]:
                trust *= _RETREAT
                self._momentum.zero_()
            elif kind in sizes:
                trust = min(trust * _GROWTH, 1)
            sizes.setdefault(kind, size)
            with self._diagnostics.timing("optimizer"):
                self._shift(reading, usual, trust, kind == _TOTALS, 1 - progress.step / progress.total_steps)
        figures[f"{data}/trust"] = trust
        losses = {f"loss/mae_{kind}": size for kind, size in sizes.items()}
        return Outcome(values={"loss": next(iter(sizes.values()), 0.0), "kalman_trust": trust} | losses)

    def _shift(
        self, reading: MeasuredResiduals, usual: float, trust: float, is_total: bool, left: float
    ) -> None:
        """`left` is the share of the run that is still to come."""
        root, scale = math.sqrt(reading.num_residuals), 1 / (reading.num_samples * usual)
        # To first order, a step removes gain / root of the residuals.
        gain = trust * (root if is_total else min(_GAIN, root / 2))
        error = gain * reading.total * scale
        change = self._filter.update(reading.gradient * (root * scale), error, self._model.world.sum)
        if is_total:
            self._flat.shift_weights(change * min(1, 10 * left))
            return
        is_active = change != 0  # Another task's weights stay where they are.
        self._momentum += (1 - _DECAY) * (change - self._momentum) * is_active
        self._flat.shift_weights(change.lerp_(self._momentum, _DECAY) * is_active * min(1, 2 * left))

    def state(self) -> dict[str, Tensor]:
        own = {f"figures/{key}": torch.tensor(x, dtype=torch.float64) for key, x in self._figures.items()}
        return super().state() | (own | {"momentum": self._momentum} if self._model.world.is_main else {})

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        super().restore(saved)
        self._momentum.copy_(saved["momentum"])
        keys = (key for key in saved if key.startswith("figures/"))
        self._figures = {key.removeprefix("figures/"): float(saved[key]) for key in keys}

"""Learning rates as pure functions of `clock`, the updates (or samples, or tokens) done, out of `total`."""

import math
from typing import Any, ClassVar, Generic, TypeVar

from runner.config.options import OptionError
from runner.optim import options as declared

OptionsT = TypeVar("OptionsT", bound=declared.ConstantOptions)


def cosine_between(start: float, end: float, fraction: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * fraction)) / 2


def linear_between(start: float, end: float, fraction: float) -> float:
    return start + (end - start) * fraction


class Schedule(Generic[OptionsT]):
    """A linear warm-up, then the subclass's decay."""

    options_class: ClassVar[Any]

    def __init__(self, **options: Any) -> None:
        self.options: OptionsT = self.options_class.parse(options)
        self.start_lr = self.options.start_lr

    def learning_rate(self, clock: int, total: int) -> float:
        warmup = self._warmup(total)
        if clock < warmup:
            return self.start_lr * linear_between(self.options.warmup_start_factor, 1, clock / warmup)
        return self._decayed(clock - warmup, max(total - warmup, 1), total)

    def beta1(self, clock: int, total: int) -> float | None:
        """Adam's β₁, if the schedule sets it."""
        return None

    def describe(self, total: int) -> str:
        """One line for the log. Refuses a run that is too short for the warm-up that was asked for."""
        if 0 < total <= self._warmup(total):
            problem = f"must be below the run's length, {total}. schedule.warmup_ratio fits any length."
            raise OptionError("schedule.warmup_steps", self.options.warmup_steps, problem)
        last = self.learning_rate(max(total - 1, 0), total)
        return (
            f"{type(self).__name__}: warm-up of {self._warmup(total)}, then {self.start_lr:.3g} to {last:.3g}"
        )

    def _warmup(self, total: int) -> int:
        steps = self.options.warmup_steps
        return int(self.options.warmup_ratio * total) if steps is None else steps

    def _decayed(self, elapsed: int, length: int, total: int) -> float:
        """The rate `elapsed` after the warm-up, which leaves `length` of the `total`."""
        return self.start_lr


class Constant(Schedule[declared.ConstantOptions]):
    options_class = declared.ConstantOptions


class Cosine(Schedule[declared.CosineOptions]):
    options_class = declared.CosineOptions

    def _decayed(self, elapsed: int, length: int, total: int) -> float:
        return cosine_between(self.start_lr, self.options.end_lr, min(elapsed / length, 1))


class Linear(Schedule[declared.LinearOptions]):
    options_class = declared.LinearOptions

    def _decayed(self, elapsed: int, length: int, total: int) -> float:
        return linear_between(self.start_lr, self.options.end_lr, min(elapsed / length, 1))


class InverseSqrt(Schedule[declared.InverseSqrtOptions]):
    options_class = declared.InverseSqrtOptions

    def _decayed(self, elapsed: int, length: int, total: int) -> float:
        warmup = self._warmup(total)
        return max(self.options.end_lr, self.start_lr * math.sqrt(max(warmup, 1) / max(warmup + elapsed, 1)))


class Exp(Schedule[declared.ExpOptions]):
    """DeePMD-kit's stairs."""

    options_class = declared.ExpOptions

    def describe(self, total: int) -> str:
        stair = self._stair(max(total - self._warmup(total), 1))
        note = "" if stair == self.options.decay_steps else " (decay_steps shortened to fit the run)"
        return super().describe(total) + ("" if self.options.smooth else f", in stairs of {stair}{note}")

    def _stair(self, length: int) -> int:
        if self.options.decay_rate is not None or self.options.decay_steps < length:
            return self.options.decay_steps
        return 100 if length >= 1010 else length // 100 + 1

    def _decayed(self, elapsed: int, length: int, total: int) -> float:
        options, stair = self.options, self._stair(length)
        factor = options.decay_rate or (max(options.end_lr, 1e-10) / self.start_lr) ** (stair / length)
        stairs = elapsed / stair if options.smooth else elapsed // stair
        return max(options.end_lr, self.start_lr * factor**stairs)


class WSD(Schedule[declared.WSDOptions]):
    """Warm-up, stable, decay."""

    options_class = declared.WSDOptions

    def _decayed(self, elapsed: int, length: int, total: int) -> float:
        phase = min(max(int(self.options.decay_phase_ratio * total), 1), length)
        fraction = min(max((elapsed - length + phase) / phase, 0), 1)
        if self.options.decay_type == "inverse_linear":
            return 1 / linear_between(1 / self.start_lr, 1 / self.options.end_lr, fraction)
        between = cosine_between if self.options.decay_type == "cosine" else linear_between
        return between(self.start_lr, self.options.end_lr, fraction)


class OneCycle(Schedule[declared.OneCycleOptions]):
    """The cycle as torch's `OneCycleLR` computes it, with `start_lr` as the peak."""

    options_class = declared.OneCycleOptions

    def learning_rate(self, clock: int, total: int) -> float:
        first = self.start_lr * self.options.warmup_start_factor
        return self._cycle(clock, total, first, self.start_lr, self.options.end_lr)

    def beta1(self, clock: int, total: int) -> float | None:
        ends, middle = self.options.max_momentum, self.options.base_momentum
        return self._cycle(clock, total, ends, middle, ends) if self.options.cycle_momentum else None

    def _cycle(self, clock: int, total: int, first: float, middle: float, last: float) -> float:
        steps = self.options.warmup_steps
        peak = max((self.options.warmup_ratio * total if steps is None else steps) - 1, 0)
        if clock <= peak:
            return cosine_between(first, middle, clock / peak if peak else 1)
        return cosine_between(middle, last, min((clock - peak) / max(total - 1 - peak, 1e-12), 1))

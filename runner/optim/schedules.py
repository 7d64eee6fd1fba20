"""Learning-rate schedules, which are pure functions and so have no state to save.

`clock` is how much of the run is done, and `total` is the run's length. Both count updates, samples or
tokens, as `training.clock` says.
"""

import math
from typing import Any, ClassVar, Generic, TypeVar

from runner.config.options import OptionError
from runner.optim import options as declared

OptionsT = TypeVar("OptionsT", bound=declared.ConstantOptions)


def cosine_between(start: float, end: float, fraction: float) -> float:
    """Interpolates along half a cosine, from `start` at `fraction` 0 to `end` at 1."""
    return end + (start - end) * (1 + math.cos(math.pi * fraction)) / 2


def linear_between(start: float, end: float, fraction: float) -> float:
    """Interpolates linearly, from `start` at `fraction` 0 to `end` at 1."""
    return start + (end - start) * fraction


class Schedule(Generic[OptionsT]):
    """The base of all schedules: a linear warm-up to `start_lr`, and then the subclass's decay."""

    options_class: ClassVar[Any]

    def __init__(self, **options: Any) -> None:
        self.options: OptionsT = self.options_class.parse(options)
        self.start_lr = self.options.start_lr

    def learning_rate(self, clock: int, total: int) -> float:
        """Returns the learning rate of the update at `clock`."""
        warmup = self._warmup_length(total)
        if clock < warmup:
            return self.start_lr * linear_between(self.options.warmup_start_factor, 1, clock / warmup)
        return self._decayed(clock - warmup, max(total - warmup, 1), total)

    def beta1(self, clock: int, total: int) -> float | None:
        """Returns Adam's β₁ for the update at `clock`, or None if the schedule leaves it alone."""
        return None

    def describe(self, total: int) -> str:
        """Returns one line for the log. Raises an `OptionError` if the warm-up takes the whole run."""
        warmup = self._warmup_length(total)
        if 0 < total <= warmup:
            problem = f"must be below the run's length, {total}. schedule.warmup_ratio fits any length."
            raise OptionError("schedule.warmup_steps", self.options.warmup_steps, problem)
        last = self.learning_rate(max(total - 1, 0), total)
        return f"{type(self).__name__}: warm-up of {warmup}, then {self.start_lr:.3g} to {last:.3g}"

    def _warmup_length(self, total: int) -> int:
        steps = self.options.warmup_steps
        return int(self.options.warmup_ratio * total) if steps is None else steps

    def _decayed(self, elapsed: int, length: int, total: int) -> float:
        """Returns the learning rate at `elapsed` after the warm-up, which leaves `length` of the run."""
        return self.start_lr


class Constant(Schedule[declared.ConstantOptions]):
    """Keeps the learning rate at `start_lr` after the warm-up."""

    options_class = declared.ConstantOptions


class Cosine(Schedule[declared.CosineOptions]):
    """Lowers the learning rate along half a cosine (cosine annealing)."""

    options_class = declared.CosineOptions

    def _decayed(self, elapsed: int, length: int, total: int) -> float:
        return cosine_between(self.start_lr, self.options.end_lr, min(elapsed / length, 1))


class Linear(Schedule[declared.LinearOptions]):
    """Lowers the learning rate linearly."""

    options_class = declared.LinearOptions

    def _decayed(self, elapsed: int, length: int, total: int) -> float:
        return linear_between(self.start_lr, self.options.end_lr, min(elapsed / length, 1))


class InverseSqrt(Schedule[declared.InverseSqrtOptions]):
    """Lowers the learning rate as `start_lr` · √(warm-up length / clock), but not below the final one."""

    options_class = declared.InverseSqrtOptions

    def _decayed(self, elapsed: int, length: int, total: int) -> float:
        warmup = self._warmup_length(total)
        return max(self.options.end_lr, self.start_lr * math.sqrt(max(warmup, 1) / max(warmup + elapsed, 1)))


class Exp(Schedule[declared.ExpOptions]):
    """Lowers the learning rate exponentially, in stairs or smoothly, as DeePMD-kit does."""

    options_class = declared.ExpOptions

    def describe(self, total: int) -> str:
        if self.options.smooth:
            return super().describe(total)
        stair = self._stair_length(max(total - self._warmup_length(total), 1))
        note = "" if stair == self.options.decay_steps else " (decay_steps shortened to fit the run)"
        return f"{super().describe(total)}, in stairs of {stair}{note}"

    def _stair_length(self, length: int) -> int:
        """Returns `decay_steps`, shortened by DeePMD-kit's rule if no stair fits into `length`."""
        if self.options.decay_rate is not None or self.options.decay_steps < length:
            return self.options.decay_steps
        return 100 if length >= 1010 else length // 100 + 1

    def _decayed(self, elapsed: int, length: int, total: int) -> float:
        options = self.options
        stair = self._stair_length(length)
        factor = options.decay_rate or (max(options.end_lr, 1e-10) / self.start_lr) ** (stair / length)
        stairs = elapsed / stair if options.smooth else elapsed // stair
        return max(options.end_lr, self.start_lr * factor**stairs)


class WSD(Schedule[declared.WSDOptions]):
    """Warmup-stable-decay: keeps the learning rate at `start_lr`, and lowers it only at the run's end."""

    options_class = declared.WSDOptions

    def _decayed(self, elapsed: int, length: int, total: int) -> float:
        phase = min(max(int(self.options.decay_phase_ratio * total), 1), length)
        fraction = min(max((elapsed - length + phase) / phase, 0), 1)
        if self.options.decay_type == "inverse_linear":
            return 1 / linear_between(1 / self.start_lr, 1 / self.options.end_lr, fraction)
        between = cosine_between if self.options.decay_type == "cosine" else linear_between
        return between(self.start_lr, self.options.end_lr, fraction)


class OneCycle(Schedule[declared.OneCycleOptions]):
    """The one-cycle policy as torch's `OneCycleLR` computes it, with `start_lr` as the peak."""

    options_class = declared.OneCycleOptions

    def learning_rate(self, clock: int, total: int) -> float:
        first = self.start_lr * self.options.warmup_start_factor
        return self._cycle(clock, total, first, self.start_lr, self.options.end_lr)

    def beta1(self, clock: int, total: int) -> float | None:
        if not self.options.cycle_momentum:
            return None
        at_ends = self.options.max_momentum
        return self._cycle(clock, total, at_ends, self.options.base_momentum, at_ends)

    def _cycle(self, clock: int, total: int, first: float, middle: float, last: float) -> float:
        """Moves along a cosine from `first` to `middle` in the warm-up, and along another to `last`."""
        steps = self.options.warmup_steps
        peak = max((self.options.warmup_ratio * total if steps is None else steps) - 1, 0)
        if clock <= peak:
            return cosine_between(first, middle, clock / peak if peak else 1)
        return cosine_between(middle, last, min((clock - peak) / max(total - 1 - peak, 1e-12), 1))

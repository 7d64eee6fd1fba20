"""Lets all ranks agree to stop at the same step."""

import signal
import time
from collections.abc import Mapping
from dataclasses import dataclass

from runner.base.settings import Training
from runner.base.signals import SignalWatch
from runner.parallel.world import Channel


@dataclass(frozen=True)
class Stop:
    reason: str
    signal_number: int = 0


@dataclass(frozen=True)
class Stopper:
    training: Training
    signals: SignalWatch
    channel: Channel
    started_at: float
    """Seconds since 1970."""

    def poll(self, step: int) -> Stop | None:
        """Collective, between hosts only."""
        minutes, last_step = self.training.max_minutes, self.training.stop_at_step
        number, any_is_late = self.channel.max([self.signals.received, self._is_late()])
        if number:
            return Stop(signal.Signals(int(number)).name, int(number))
        if last_step is not None and step >= last_step:
            return Stop(f"training.stop_at_step={last_step}")
        return Stop(f"training.max_minutes={minutes:g}") if any_is_late else None

    def poll_and_sum(self, step: int, values: Mapping[str, float]) -> tuple[Stop | None, dict[str, float]]:
        """Also adds `values` over the ranks, in the same collective unless one of them wants to stop."""
        wishes, *sums = self.channel.sum([bool(self.signals.received) or self._is_late(), *values.values()])
        return self.poll(step) if wishes else None, dict(zip(values, sums, strict=True))

    def _is_late(self) -> bool:
        minutes = self.training.max_minutes
        return minutes is not None and time.time() - self.started_at >= 60 * minutes

    def signal_number(self) -> int:
        """Of a stop signal that any rank has received, or 0. Collective."""
        return int(self.channel.max([self.signals.received])[0])

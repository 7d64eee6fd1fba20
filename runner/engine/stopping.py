"""Lets all ranks agree to stop at the same step."""

import signal
import time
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
        is_late = minutes is not None and time.time() - self.started_at >= 60 * minutes
        number, any_is_late = self.channel.max([self.signals.received, is_late])
        if number:
            return Stop(signal.Signals(int(number)).name, int(number))
        if last_step is not None and step >= last_step:
            return Stop(f"training.stop_at_step={last_step}")
        return Stop(f"training.max_minutes={minutes:g}") if any_is_late else None

    def signal_number(self) -> int:
        """Of a stop signal that any rank has received, or 0. Collective."""
        return int(self.channel.max([self.signals.received])[0])

"""Lets all ranks agree to stop, or to save, at the same step."""

import signal
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from runner.base.errors import InputError, RunError
from runner.base.signals import SignalWatch
from runner.config.training import Training
from runner.parallel.world import Channel


@dataclass(frozen=True)
class Stop:
    reason: str
    signal_number: int = 0


@dataclass
class Stopper:
    training: Training
    signals: SignalWatch
    channel: Channel
    started_at: float
    """Seconds since 1970."""
    save_minutes: float | None = None
    wants_checkpoint: bool = False
    _saved_at: float = field(default_factory=time.monotonic)

    def poll(self, step: int) -> Stop | None:
        """Collective, between hosts only."""
        minutes, last_step = self.training.max_minutes, self.training.stop_at_step
        number, any_is_late = self.channel.max([self.signals.received, self._is_late()])
        if number:
            return Stop(signal.Signals(int(number)).name, int(number))
        if last_step is not None and step >= last_step:
            return Stop(f"training.stop_at_step={last_step}")
        return Stop(f"training.max_minutes={minutes:g}") if any_is_late else None

    def poll_and_sum(
        self, step: int, values: Mapping[str, float], failure: RunError | None
    ) -> tuple[Stop | None, dict[str, float]]:
        """Also adds `values` over the ranks, and raises any one's `failure`. Usually one collective."""
        is_due = self.save_minutes is not None and time.monotonic() - self._saved_at >= 60 * self.save_minutes
        own = [bool(self.signals.received) or self._is_late(), is_due, failure is not None]
        wishes, num_due, num_failed, *sums = self.channel.sum([*own, *values.values()])
        if num_failed:
            raise_together(failure, self.channel)
        self.wants_checkpoint = bool(num_due)
        return self.poll(step) if wishes else None, dict(zip(values, sums, strict=True))

    def note_checkpoint(self) -> None:
        self.wants_checkpoint, self._saved_at = False, time.monotonic()

    def _is_late(self) -> bool:
        minutes = self.training.max_minutes
        return minutes is not None and time.time() - self.started_at >= 60 * minutes

    def signal_number(self) -> int:
        """Of a stop signal that any rank has received, or 0. Collective."""
        return int(self.channel.max([self.signals.received])[0])


def raise_together(failure: RunError | None, channel: Channel) -> None:
    """Between two steps, raises the first failure of any rank on all."""
    try:
        with channel.failing_together():
            if failure:
                raise failure if channel.size == 1 else _of_rank(failure, channel.rank)
    except RunError as error:
        error.between_steps = True
        raise


def _of_rank(failure: RunError, rank: int) -> RunError:
    return failure if isinstance(failure, InputError) else RunError(f"Rank {rank}: {failure}")

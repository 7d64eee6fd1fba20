"""Makes all ranks stop, save or fail at the same step."""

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
    """The reason why a run stops before its end."""

    reason: str
    signal_number: int = 0
    """The signal that asked for the stop, or 0 if none did."""
    is_chosen: bool = False
    """Whether a script has left the run, which no limit or signal has stopped."""


@dataclass
class Stopper:
    """Watches for stop signals and time limits, which each rank may notice at a different moment.

    The ranks exchange what they have noticed between their hosts, so polling never waits for the device.
    """

    training: Training
    signals: SignalWatch
    channel: Channel
    started_at: float
    """When the job started, as `time.time()` gives it. `training.max_minutes` counts from there."""
    save_minutes: float | None = None
    """How many minutes may pass between two checkpoints."""
    wants_checkpoint: bool = False
    """Whether `save_minutes` had passed on any rank at the last `poll_and_sum`."""
    _saved_at: float = field(default_factory=time.monotonic)

    def poll(self, step: int) -> Stop | None:
        """Returns the reason to stop at `step`, if any rank has one. All ranks must call it."""
        signal_number, any_out_of_time = self.channel.max([self.signals.received, self._is_out_of_time()])
        if signal_number:
            return Stop(signal.Signals(int(signal_number)).name, int(signal_number))
        last_step = self.training.stop_at_step
        if last_step is not None and step >= last_step:
            return Stop(f"training.stop_at_step={last_step}")
        if any_out_of_time:
            return Stop(f"training.max_minutes={self.training.max_minutes:g}")
        return None

    def poll_and_sum(
        self, step: int, values: Mapping[str, float], failure: RunError | None
    ) -> tuple[Stop | None, dict[str, float]]:
        """Polls for a signal or the time limit, and adds `values` over the ranks, in a single all-reduce.

        Returns the reason to stop, if any, and the sums. It also sets `wants_checkpoint`. If any rank passes
        a `failure`, all ranks raise it. All ranks must call it.
        """
        wants_stop = bool(self.signals.received) or self._is_out_of_time()
        minutes = self.save_minutes
        wants_checkpoint = minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes
        num_stopping, num_saving, num_failed, *sums = self.channel.sum(
            [wants_stop, wants_checkpoint, failure is not None, *values.values()]
        )
        if num_failed:
            raise_together(failure, self.channel)
        self.wants_checkpoint = bool(num_saving)
        stop = self.poll(step) if num_stopping else None
        return stop, dict(zip(values, sums, strict=True))

    def signal_number(self) -> int:
        """Returns the number of a stop signal that any rank has received, or 0. All ranks must call it."""
        return int(self.channel.max([self.signals.received])[0])

    def note_checkpoint(self) -> None:
        """Restarts the timer for `save_minutes`."""
        self.wants_checkpoint = False
        self._saved_at = time.monotonic()

    def _is_out_of_time(self) -> bool:
        minutes = self.training.max_minutes
        return minutes is not None and time.time() - self.started_at >= 60 * minutes


def raise_together(failure: RunError | None, channel: Channel) -> None:
    """Raises the `failure` of the lowest rank that has one on all ranks, and does nothing if none has one.

    All ranks must call it, between two steps. The error is marked as such, so that the run can be saved.
    """
    # A mistake in the config or the data is not the fault of the rank that happened to meet it.
    if failure and channel.size > 1 and not isinstance(failure, InputError):
        failure = RunError(f"Rank {channel.rank}: {failure}")
    try:
        with channel.failing_together():
            if failure:
                raise failure
    except RunError as error:
        error.between_steps = True
        raise

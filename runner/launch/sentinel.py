"""Ends a process that hangs while it holds the GIL, which stops its own watchdog too.

The sentinel is a small child process, which runs this file. A timer in the watched process would not do,
because it also expires while a scheduler has the job suspended.
"""

import faulthandler
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache

import psutil

_DUMP_STACKS = signal.SIGPROF
_POLL_SECONDS = 1


@contextmanager
def guarded(seconds: float) -> Iterator[Callable[[], None]]:
    """Yields a function, and kills the process if it runs for `seconds` without a call of that function."""
    sentinel = _start(os.getpid())

    def allow(silent_seconds: float = seconds) -> None:
        assert sentinel.stdin is not None
        with suppress(OSError):  # The job is worth more than its sentinel.
            os.write(sentinel.stdin.fileno(), f"{silent_seconds}\n".encode())

    faulthandler.register(_DUMP_STACKS, file=2)
    allow()
    try:
        yield allow
    finally:
        allow(float("inf"))
        faulthandler.unregister(_DUMP_STACKS)


@cache
def _start(pid: int) -> subprocess.Popen[bytes]:
    """Starts the sentinel of this process, whose id is `pid`. It serves all later jobs too."""
    # This import is not at the top, because the sentinel runs without this package on its path.
    from runner.base.signals import blocking

    # It inherits the mask, and so outlives the signals that a terminal or a scheduler sends to a whole job.
    with blocking(signal.valid_signals()):
        command = [sys.executable, "-P", __file__, str(pid)]
        sentinel = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
    assert sentinel.stdin is not None
    os.set_blocking(sentinel.stdin.fileno(), False)
    return sentinel


def _watch(parent: psutil.Process) -> None:
    """Reads from standard input for how many seconds `parent` may be silent, and kills it after that."""
    seconds_left = float("inf")
    while os.getppid() == parent.pid:
        if select.select([0], [], [], _POLL_SECONDS)[0]:
            if not (lines := os.read(0, 1 << 20).split()):
                return
            seconds_left = float(lines[-1])
        # Polls are counted, and not the clock's time, since this process may be suspended with the other.
        elif parent.status() != psutil.STATUS_STOPPED:
            seconds_left -= _POLL_SECONDS
        if seconds_left <= 0:
            problem = "A call has blocked all of Python's threads for training.timeout_minutes"
            print(f"{problem}, so the process is ended. It was in:", file=sys.stderr, flush=True)
            parent.send_signal(_DUMP_STACKS)
            time.sleep(_POLL_SECONDS)
            parent.kill()
            return


if __name__ == "__main__":
    with suppress(psutil.NoSuchProcess):
        _watch(psutil.Process(int(sys.argv[1])))

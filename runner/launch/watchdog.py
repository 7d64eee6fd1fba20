"""Ends a job in which no rank makes progress, and says where each one stands."""

import faulthandler
import os
import re
import signal
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import psutil

from runner.base import heartbeat
from runner.base.errors import RunError

TIMEOUT_FRACTION = 0.9
"""The share of the timeout that is waited. The rest is for finding the cause, and leaving."""

_ALARM = 1 << 40
_BUSY_SHARE = 0.02
_FRAMES = 8
_INTERRUPT = signal.SIGVTALRM
_WAITING = re.compile(r'File "[^"]*(torch/(distributed|autograd|nn/parallel)|runner/parallel)/[^\n]*\n[^F]*$')


class Watchdog:
    """Progress is a heartbeat on any rank or, except inside the loop, this rank's own computing.

    The ranks share a count of beats in `store`. Talking to it can block, so one thread does that while
    another keeps the time. Time is counted in ticks, so that a suspended job has not stalled.
    """

    def __init__(
        self, minutes: float, rank: int, size: int, store: Any, give_up: Callable[[RunError, bool], None]
    ) -> None:
        """`give_up(error, tells)` ends the process. Of the ranks that know of each other, one tells."""
        self._minutes = minutes
        self._rank = rank
        self._size = size
        self._store = store
        self._give_up = give_up
        self._tick = min(minutes * 60 / 50, 5.0)
        self._thread = threading.current_thread()
        self._is_over, self._is_stalled, self._has_all_stacks = (threading.Event() for _ in range(3))
        self._shared_beats = 0
        self._stacks: dict[int, str] = {}
        self._interruption: RunError | None = None

    @contextmanager
    def watching(self, owns_process: bool) -> Iterator[None]:
        heartbeat.beat()
        with ExitStack() as stack:
            if is_main := self._thread is threading.main_thread():
                stack.callback(signal.signal, _INTERRUPT, signal.signal(_INTERRUPT, self._interrupt))
            if has_timer := is_main and owns_process:
                stack.callback(signal.signal, signal.SIGTSTP, signal.signal(signal.SIGTSTP, _suspend))
                stack.callback(faulthandler.cancel_dump_traceback_later)
            tasks = [lambda: self._keep_time(has_timer), *([self._exchange] if self._size > 1 else [])]
            for task in tasks:
                (thread := threading.Thread(target=task, name="watchdog", daemon=True)).start()
                stack.callback(thread.join, 5)
            stack.callback(self._is_over.set)
            yield

    def _keep_time(self, has_timer: bool) -> None:
        seen, quiet, work, may_interrupt = (0, 0), 0.0, self._work(), self._thread is threading.main_thread()
        while not self._is_over.wait(self._tick):
            if has_timer:  # For a call that hangs holding Python's lock, which stops this thread too.
                faulthandler.dump_traceback_later(self._minutes * 60 + 10, exit=True, file=2)
            before, work = work, self._work()
            is_computing = not heartbeat.in_training_loop and work - before > _BUSY_SHARE * self._tick
            beats = heartbeat.count, self._shared_beats
            quiet, seen = 0 if is_computing or beats != seen else quiet + self._tick, beats
            if quiet < TIMEOUT_FRACTION * self._minutes * 60 and not self._is_stalled.is_set():
                continue
            error = self._stall()
            if self._size == 1 and may_interrupt:
                # Raised where the job stands, it lets a user's program live on.
                self._interruption, may_interrupt, quiet = error, False, 0
                self._is_stalled.clear()
                signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT)
                if self._is_over.wait(2) or self._interruption is None:
                    continue
            self._give_up(error, self._rank == min(self._stacks))

    def _work(self) -> float:
        """The job's own thread's CPU seconds: those of the collectives never rest."""
        threads = psutil.Process().threads()
        own = next((thread for thread in threads if thread.id == self._thread.native_id), threads[0])
        return own.user_time + own.system_time

    def _interrupt(self, *_: object) -> None:
        error, self._interruption = self._interruption, None
        if error:
            raise error

    def _stack(self) -> str:
        frame = sys._current_frames()[self._thread.ident or 0]
        return "".join(traceback.format_stack(frame, _FRAMES)).rstrip()

    def _stall(self) -> RunError:
        self._stacks.setdefault(self._rank, self._stack())
        self._is_stalled.set()
        if self._size > 1:
            self._has_all_stacks.wait(3 * self._tick + 1)
        return RunError(
            f"{_describe(dict(self._stacks), self._size)}\nNothing has advanced for training.timeout_minutes="
            f"{self._minutes:g}; raise that if this is only slow. The last checkpoint is intact."
        )

    def _exchange(self) -> None:
        sent = 0
        with suppress(RuntimeError):  # The store's host is gone, which the job is about to learn.
            while not self._is_stalled.is_set():
                if self._is_over.wait(self._tick):
                    return
                is_new, sent = heartbeat.count != sent, heartbeat.count
                self._shared_beats = self._store.add("beats", int(is_new))
                if self._shared_beats >= _ALARM:
                    self._is_stalled.set()
            self._store.set(str(self._rank), self._stacks.setdefault(self._rank, self._stack()))
            self._store.add("beats", _ALARM)
            while missing := set(range(self._size)) - self._stacks.keys():
                for rank in missing:
                    if self._store.check([str(rank)]):
                        self._stacks[rank] = self._store.get(str(rank)).decode()
                time.sleep(self._tick / 4)
            self._has_all_stacks.set()


def _suspend(*_: object) -> None:
    faulthandler.cancel_dump_traceback_later()
    os.kill(os.getpid(), signal.SIGSTOP)


def _describe(stacks: Mapping[int, str], size: int) -> str:
    """Leaves out the ranks that only wait for others, unless there are no others."""
    silent = [rank for rank in range(size) if rank not in stacks]
    lines = [f"{name_ranks(silent)} does not answer: it is stopped, frozen or cut off."] if silent else []
    places = defaultdict(list)
    for rank, stack in sorted(stacks.items()):
        places[stack].append(rank)
    stalled = [stack for stack in places if not _WAITING.search(stack)] or ([] if silent else list(places))
    for stack in sorted(stalled, key=lambda stack: len(places[stack]))[:3]:
        lines.append(f"{name_ranks(places[stack])} has stalled in:\n{stack}")
    return "\n".join(lines)


def name_ranks(ranks: list[int]) -> str:
    others = f", like {', '.join(map(str, ranks[1:9]))}{', …' * (len(ranks) > 9)}," if ranks[1:] else ""
    return f"Rank {ranks[0]}{others}"

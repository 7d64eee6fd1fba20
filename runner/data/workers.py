"""A `DataLoader`'s worker processes, whose death or stall becomes an error between two batches."""

import faulthandler
import gc
import os
import signal
import tempfile
import threading
import time
from collections.abc import Iterable
from functools import partial
from typing import Any, cast

import torch
from torch.utils.data import DataLoader, Dataset
from torch.utils.data._utils import signal_handling

from runner.base.errors import RunError
from runner.base.heartbeat import beat
from runner.base.signals import STOP_SIGNALS

_BATCHES_AHEAD = 4
"""Shared among the workers, but each has at least one."""
_SHOW_STACK = signal.SIGPROF


class Workers:
    """Gives `dataset[request]` for each request in turn."""

    def __init__(
        self, dataset: Dataset, requests: Iterable[Any], count: int, pin_memory: bool, patience: float
    ) -> None:
        """`patience` is in seconds."""
        self._patience, self._pause, self._num_taken = patience, min(patience / 10, 1.0), 0
        self._stacks = tempfile.TemporaryFile("w+")  # noqa: SIM115
        loader = DataLoader(
            dataset,
            sampler=requests,
            batch_size=None,
            collate_fn=lambda result: result,
            num_workers=count,
            multiprocessing_context="fork",
            worker_init_fn=partial(_follow_parent, self._stacks),
            pin_memory=pin_memory,
            prefetch_factor=max(_BATCHES_AHEAD // count, 1),
            timeout=self._pause,
            # Without its own, the loader draws from the global generator.
            generator=torch.Generator(),
        )
        # CUDA aborts a forked process that collects a pinned batch from its parent's garbage.
        gc.freeze()
        try:
            self._results = cast(Any, iter(loader))
        finally:
            gc.unfreeze()
        self._processes = self._results._workers
        # torch would raise a worker's death wherever the rank stands, such as in mid-update.
        signal_handling._remove_worker_pids(id(self._results))
        self._results._worker_pids_set = False

    def take(self) -> Any:
        for _ in range(round(self._patience / self._pause)):
            try:
                result, self._num_taken = next(self._results), self._num_taken + 1
                return result
            except (RuntimeError, OSError, EOFError) as error:
                if not str(error).startswith("DataLoader timed out"):
                    return self._death(error)
            beat()
        return self._stall()

    def _death(self, error: Exception) -> RunError:
        for number, process in enumerate(self._processes):
            process.join(0.2 / len(self._processes))
            if (code := process.exitcode) is not None:
                how = (
                    f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with status {code}"
                )
                return RunError(
                    f"Loader worker {number} {how}. If memory or /dev/shm ran out, lower training.workers."
                )
        raise error

    def _stall(self) -> RunError:
        number = self._num_taken % len(self._processes)
        os.kill(self._processes[number].pid, _SHOW_STACK)
        time.sleep(self._pause)
        self._stacks.seek(0)
        stack = "".join(self._stacks.readlines()[:9]).rstrip() or "It does not answer."
        return RunError(
            f"Loader worker {number} has stalled. {stack}\nIf it is slow, raise training.timeout_minutes."
        )

    def close(self, has_failed: bool) -> None:
        """A traceback may keep the iterator alive, and at exit its workers would ignore SIGTERM."""
        for process in self._processes if has_failed else ():
            process.kill()
        self._results._shutdown_workers()
        for process in self._processes:
            process.kill()
        self._stacks.close()


def _follow_parent(stacks: Any, worker_id: int) -> None:
    """A worker outlives a signal to the whole job, since its rank must finish the step, but not its rank."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGTSTP, signal.SIG_DFL)
    faulthandler.register(_SHOW_STACK, stacks, all_threads=False)
    threading.Thread(target=_exit_when_orphaned, args=(os.getppid(),), daemon=True).start()


def _exit_when_orphaned(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)

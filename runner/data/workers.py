"""Runs the loader in worker processes, and reports a dead or stalled worker between two batches."""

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
from runner.base.signals import STOP_SIGNALS, blocking
from runner.launch.processes import how_it_ended

_BATCHES_AHEAD = 4
"""How many batches all workers together load in advance. Each worker loads at least one."""
_DUMP_STACK_SIGNAL = signal.SIGPROF


class Workers:
    """Computes `dataset[request]` for each request in the `count` worker processes of a `DataLoader`.

    torch raises the death of a worker at any point, even in the middle of an update, where the run cannot be
    saved. This class returns it from `take` instead.
    """

    def __init__(
        self, dataset: Dataset, requests: Iterable[Any], count: int, pin_memory: bool, timeout_seconds: float
    ) -> None:
        self._timeout_seconds = timeout_seconds
        self._poll_seconds = min(timeout_seconds / 10, 1.0)
        self._num_taken = 0
        self._stack_file = tempfile.TemporaryFile("w+")  # noqa: SIM115
        loader = DataLoader(
            dataset,
            sampler=requests,
            batch_size=None,
            collate_fn=lambda result: result,
            num_workers=count,
            multiprocessing_context="fork",
            worker_init_fn=partial(_set_up_worker, self._stack_file),
            pin_memory=pin_memory,
            prefetch_factor=max(_BATCHES_AHEAD // count, 1),
            timeout=self._poll_seconds,
            # Without a generator of its own, the loader would draw from the global one.
            generator=torch.Generator(),
        )
        # CUDA aborts a forked process whose garbage collector frees a pinned batch of its parent.
        gc.freeze()
        try:
            with blocking(STOP_SIGNALS):  # Such a signal would end a worker that does not yet ignore it.
                self._results = cast(Any, iter(loader))
        finally:
            gc.unfreeze()
        self._processes = self._results._workers
        # Keeps torch's SIGCHLD handler from raising the death of a worker.
        signal_handling._remove_worker_pids(id(self._results))
        self._results._worker_pids_set = False

    def take(self) -> Any:
        """Returns the result of the next request, or a `RunError` if a worker has died or stalled."""
        for _ in range(round(self._timeout_seconds / self._poll_seconds)):
            try:
                result = next(self._results)
                self._num_taken += 1
                return result
            except (RuntimeError, OSError, EOFError) as error:
                if not str(error).startswith("DataLoader timed out"):
                    return self._describe_death(error)
            beat()
        return self._describe_stall()

    def _describe_death(self, error: Exception) -> RunError:
        """Returns an error that names the dead worker. If all workers are alive, it raises `error` itself."""
        for number, process in enumerate(self._processes):
            process.join(0.2 / len(self._processes))
            if process.exitcode is not None:
                cure = "If memory or /dev/shm ran out, lower training.workers."
                return RunError(f"Loader worker {number} {how_it_ended(process.exitcode)}. {cure}")
        raise error

    def _describe_stall(self) -> RunError:
        """Returns an error that shows the stack of the worker whose batch is overdue."""
        number = self._num_taken % len(self._processes)
        os.kill(self._processes[number].pid, _DUMP_STACK_SIGNAL)
        time.sleep(self._poll_seconds)
        self._stack_file.seek(0)
        stack = "".join(self._stack_file.readlines()[:9]).rstrip() or "It does not answer."
        return RunError(
            f"Loader worker {number} has stalled. {stack}\nIf it is slow, raise training.timeout_minutes."
        )

    def close(self, has_failed: bool) -> None:
        """Ends all workers. After a failure they are killed at once, without waiting for a clean exit.

        This cannot be left to torch: a traceback may keep the iterator alive until the program exits, and the
        workers ignore the SIGTERM that they would get then.
        """
        if has_failed:
            for process in self._processes:
                process.kill()
        self._results._shutdown_workers()
        for process in self._processes:
            process.kill()
        self._stack_file.close()


def _set_up_worker(stack_file: Any, worker_id: int) -> None:
    """Makes a worker ignore stop signals, dump its stack on request, and exit when its rank is gone.

    A stop signal may go to the whole job, and the rank then still needs its workers to finish the step.
    """
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    signal.signal(signal.SIGTSTP, signal.SIG_DFL)
    faulthandler.register(_DUMP_STACK_SIGNAL, stack_file, all_threads=False)
    threading.Thread(target=_exit_when_orphaned, args=(os.getppid(),), daemon=True).start()


def _exit_when_orphaned(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)

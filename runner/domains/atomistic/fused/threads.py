"""Shares independent chunks of work among as many threads as torch has been given."""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch


def for_each(work: Callable[[Any], None], chunks: Sequence[Any]) -> None:
    """Calls `work` with each chunk. torch has one thread in a call, so no bit depends on the thread count."""
    threads = torch.get_num_threads()
    list((map if threads == 1 else _pool(threads, os.getpid()).map)(work, chunks))


@functools.lru_cache(maxsize=1)
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    """Starts the threads. A forked `process` inherits none, and so gets a pool of its own."""
    pool, all_started = ThreadPoolExecutor(threads), threading.Barrier(threads)

    def prepare(_: int) -> None:
        torch.get_num_threads()  # A thread's first call of torch would undo the next line.
        torch.set_num_threads(1)
        all_started.wait()

    list(pool.map(prepare, range(threads)))
    torch.set_num_threads(threads)  # Threads that start later take the count that was set last.
    return pool

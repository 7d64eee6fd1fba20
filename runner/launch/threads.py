"""Chooses the number of CPU threads for a run in a single process.

A thread that has to wait for a busy core holds up all the others, so a run takes only the idle cores.
"""

import os
import time

import psutil

_SAMPLE_SECONDS = 0.1


def choose_threads(default: int, at_first_start: int | None) -> int | None:
    """Returns torch's `default` number of threads less the busy cores, or None to leave the choice to torch.

    Rounding depends on the number of threads, so a resumed run keeps the one that it had `at_first_start`.
    """
    if default == 1 or "OMP_NUM_THREADS" in os.environ:
        return None
    if at_first_start:
        return min(at_first_start, default)
    before = time.process_time()
    loads = psutil.cpu_percent(_SAMPLE_SECONDS, percpu=True)
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(loads))
    busy = sum(load for core, load in enumerate(loads) if core in allowed) / 100
    busy -= (time.process_time() - before) / _SAMPLE_SECONDS  # This process's threads may still be spinning.
    return max(default - max(round(busy), 0), 1)

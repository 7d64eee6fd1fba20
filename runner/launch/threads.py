"""How many CPU threads a lone process takes. One that waits for a busy core holds up all the others."""

import os
import time

import psutil

_SAMPLE_SECONDS = 0.1


def choose_threads(usual: int, at_first_start: int | None) -> int | None:
    """None leaves it to torch. A run keeps its number, on which its rounding depends."""
    if usual == 1 or "OMP_NUM_THREADS" in os.environ:
        return None
    if at_first_start:
        return min(at_first_start, usual)
    before = time.process_time()
    loads = psutil.cpu_percent(_SAMPLE_SECONDS, percpu=True)
    own = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(loads))
    busy = sum(load for core, load in enumerate(loads) if core in own) / 100
    busy -= (time.process_time() - before) / _SAMPLE_SECONDS  # Its own threads may still be spinning.
    return max(usual - max(round(busy), 0), 1)

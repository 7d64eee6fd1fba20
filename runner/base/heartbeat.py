"""Counts signs of progress, by which the watchdog tells slow work from a process that hangs."""

count = 0
in_training_loop = False
"""True from the first update to the end of the loop. At other times, a busy CPU also counts as progress."""


def beat() -> None:
    """Reports progress. Long work calls it regularly, to keep `training.timeout_minutes` from expiring."""
    global count
    count += 1

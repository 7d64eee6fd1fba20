"""How much sooner four one-thread jobs finish with sweep.parallel=2 than in turn, on two idle cores.

The times are those of the whole commands, with the start of each process.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

from measure import measured, print_header, print_row

from runner.store.stored_run import runs_in


def sweep(folder, *keys):
    """The seconds that the command takes, and the bytes of its model files."""
    start = time.perf_counter()
    measured([sys.executable, "-m", "runner", "-m", "seed=0,1,2,3", f"hydra.sweep.dir={folder}", *keys])
    return time.perf_counter() - start, [job.model_file.read_bytes() for job in runs_in(folder)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="of the default experiment, such as training.steps=500")
    arguments, os.environ["OMP_NUM_THREADS"] = parser.parse_args(), "1"
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    keys = ["training.device=cpu", *arguments.overrides]
    with tempfile.TemporaryDirectory() as scratch:
        in_turn, models = sweep(Path(scratch, "in_turn"), *keys)
        at_once, others = sweep(Path(scratch, "at_once"), *keys, "sweep.parallel=2")
    print_header("In turn (s)", "sweep.parallel=2 (s)", "Speed-up", "Same bits")
    print_row(in_turn, at_once, in_turn / at_once, models == others)


if __name__ == "__main__":
    main()

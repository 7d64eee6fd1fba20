"""CPU time to bring 64 water frames, with cached neighbours, from their files to the rank."""

import argparse
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path

import psutil
from bare_loop import rebuild
from measure import print_header, print_row, runner, water

from runner.data.plan import Cursor
from runner.parallel.transfer import move

FRAMES = 64


def cpu_seconds():
    """Of this process and its workers, threads and system calls included."""
    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("water", type=Path, help="DeePMD-kit's water example, with data_0 to data_3")
    parser.add_argument("--batches", type=int, default=200)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as run:
        runner(run, 1, *water(arguments.water.resolve()), "logging.plots=false", "training.processes=1")
        context, workload, _ = rebuild(run)
    settings = context.settings
    # Each pass over the data ends with a short batch, so the frames are counted.
    plan = workload.plan(replace(settings, training=replace(settings.training, batch_size=FRAMES)))
    print_header("Workers", "CPU ms a frame", "Of which the rank's")
    for workers in (0, 1):
        loader = replace(workload.loader(context), workers=workers)
        with closing(loader.training_batches(plan, Cursor(), 10**9)) as batches:
            for _ in islice(batches, 20):  # Fills the cache.
                pass
            before, own_before, frames = cpu_seconds(), time.process_time(), 0
            for batch in islice(batches, arguments.batches):
                move(batch.micro_batches[0].batch, context.world.device)
                frames += len(batch.request.ids)
            seconds = cpu_seconds() - before, time.process_time() - own_before
        print_row(workers, *(1e3 * each / frames for each in seconds))


if __name__ == "__main__":
    main()

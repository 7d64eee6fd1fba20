"""A script that spends most of its time between the calls, until the file `open` exists."""

import sys
import time
from pathlib import Path

import runner

with runner.start(runner.compose(*sys.argv[1:])) as run:
    while not run.finished:
        runner.train_epoch(run)
        Path(f"waiting_{run.rank}").touch()
        while not Path("open").exists():
            time.sleep(0.1)

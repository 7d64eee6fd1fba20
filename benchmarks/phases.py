"""One rank of the command, which notes the kernel's mark of its peak memory in each phase. Linux only."""

import json
import os
import re
import runpy
import sys
from functools import wraps
from pathlib import Path

from runner.engine import loop
from runner.jobs import train

marks = []


def mark(phase):
    """Ends a phase."""
    marks.append(
        (phase, int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6)
    )
    Path("/proc/self/clear_refs").write_text("5")
    (folder / f"{os.environ['RANK']}.json").write_text(json.dumps(marks))


def watch(module, name, before, during):
    function = getattr(module, name)

    @wraps(function)
    def watched(*arguments):
        if before:
            mark(before)
        result = function(*arguments)
        mark(during)
        return result

    setattr(module, name, watched)


if __name__ == "__main__":
    folder = Path(sys.argv.pop(1))
    watch(train, "assemble", None, "resume" if (folder / "run/checkpoints").exists() else "start")
    watch(loop, "save_checkpoint", "train", "save")
    watch(train, "conclude", "save", "finish")
    runpy.run_module("runner", run_name="__main__")

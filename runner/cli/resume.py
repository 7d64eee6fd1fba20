"""`resume`."""

import os
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from runner.cli import overrides, sweeps, training
from runner.config.check import check_config
from runner.config.options import OptionError
from runner.experiment import Launcher
from runner.store.run_directory import RunDirectory


def resume(path: Path, keys: dict[str, Any], launcher: Launcher) -> int:
    """Continues a run, or every unfinished job of a sweep. Machine keys and resume.* may be given."""
    if "run_dir" in keys:
        raise OptionError("run_dir", keys["run_dir"], "a run continues where it is. Copy its folder first.")
    # The first start's process count need not be the launcher's.
    keys = ({"training.processes": "auto"} if launcher.cluster else {}) | keys
    if not (sweep := sweeps.read_sweep(path)):
        launcher.train(
            check_config(overrides.for_another_start(overrides.saved_config(RunDirectory(path)), keys))
        )
        return 0
    adjust = partial(overrides.for_another_start, overrides=keys)
    # The sweep's own classes are imported from where it was started.
    sys.path.append(sweep["working_directory"])
    if sweep["is_planned"]:
        return sweeps.finish(path, launcher, adjust)
    with suppress(OSError):
        os.chdir(sweep["working_directory"])
    folder = str(path).replace("\\", "\\\\").replace("'", "\\'")
    arguments = [argument for argument in sweep["arguments"] if not argument.startswith("hydra.sweep.dir=")]
    place = next(
        (index for index, argument in enumerate(arguments) if "=" in argument and argument[0] != "-"), 0
    )
    arguments.insert(place, f"hydra.sweep.dir='{folder}'")
    return training.run_hydra(arguments, launcher, adjust)

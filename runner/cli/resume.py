"""The command `resume`."""

import os
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from runner.cli import training
from runner.config.check import check_config
from runner.config.options import OptionError
from runner.config.overrides import for_another_start
from runner.experiment import sweeps
from runner.experiment.launcher import Launcher, reopen
from runner.store.stored_run import StoredRun


def resume(path: Path, keys: dict[str, Any], launcher: Launcher) -> int:
    """Continues a run, or every unfinished job of a sweep. Machine keys and `resume.*` may be given."""
    if "run_dir" in keys:
        raise OptionError("run_dir", keys["run_dir"], "a run continues where it is. Copy its folder first.")
    if launcher.cluster:
        # torchrun may have started another number of processes than the saved config names.
        keys = {"training.processes": "auto", **keys}
    adjust = partial(for_another_start, overrides=keys)
    if not (sweep := sweeps.read_sweep(path)):
        launcher.train(check_config(adjust(reopen(StoredRun(path)))))
        return 0
    # The sweep's custom classes are imported from where it was started.
    sys.path.append(sweep["working_directory"])
    if sweep["is_planned"]:
        sweeps.finish(path, launcher, adjust)
        return 0
    # A search, or a sweep on a cluster launcher, needs Hydra: run its command again, in its present folder.
    with suppress(OSError):
        os.chdir(sweep["working_directory"])
    folder = str(path).replace("\\", "\\\\").replace("'", "\\'")
    arguments = [argument for argument in sweep["arguments"] if not argument.startswith("hydra.sweep.dir=")]
    arguments = training.with_overrides(arguments, [f"hydra.sweep.dir='{folder}'"])
    return training.run_hydra(arguments, launcher, adjust)

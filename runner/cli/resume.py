"""The command `resume`."""

import os
import sys
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

from runner.base.errors import InputError
from runner.cli import training
from runner.cli.overrides import take_options
from runner.config.check import check_config
from runner.config.options import OptionError
from runner.config.overrides import for_another_start
from runner.experiment import sweeps
from runner.experiment.launcher import Launcher, reopen
from runner.experiment.run_code import CodeChoice, code_for_run, plan_sweep
from runner.store.code_copy import CodeCopy
from runner.store.code_import import Code
from runner.store.stored_run import StoredRun, runs_in


def resume(path: Path, keys: dict[str, Any], launcher: Launcher) -> int:
    """Continues a run, or every unfinished job of a sweep. Machine keys and `resume.*` may be given."""
    if "run_dir" in keys:
        raise OptionError("run_dir", keys["run_dir"], "a run continues where it is. Copy its folder first.")
    choice = take_options(CodeChoice, keys).code
    if launcher.cluster:
        # torchrun may have started another number of processes than the saved config names.
        keys = {"training.processes": "auto", **keys}
    adjust = partial(for_another_start, overrides=keys)
    if not (sweep := sweeps.read_sweep(path)):
        config = adjust(reopen(run := StoredRun(path)))
        with code_for_run(run, config, choice).in_use():
            launcher.train(check_config(config))
        return 0
    # Today's versions of the sweep's modules are found where it was started.
    sys.path.append(sweep["working_directory"])
    if sweep["is_planned"]:
        plan_sweep(path, list(_configs_in(path)), choice)
        sweeps.finish(path, launcher, adjust, choice)
        return 0
    # A search, or a sweep on a cluster launcher, needs Hydra: run its command again, in its present folder.
    with suppress(OSError):
        os.chdir(sweep["working_directory"])
    folder = str(path).replace("\\", "\\\\").replace("'", "\\'")
    arguments = [argument for argument in sweep["arguments"] if not argument.startswith("hydra.sweep.dir=")]
    arguments = training.with_overrides(arguments, [f"hydra.sweep.dir='{folder}'"])
    # Hydra may import the user's classes while it composes.
    with Code(CodeCopy(path).read()).in_use() if choice == "saved" else nullcontext():
        return training.run_hydra([*arguments, f"code={choice}"], launcher, adjust)


def _configs_in(sweep: Path) -> Iterator[dict[str, Any]]:
    for job in runs_in(sweep):
        with suppress(InputError):  # That job fails by itself, and the others go on.
            yield job.config

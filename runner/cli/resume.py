"""Implements the command `resume`, which continues a run or a sweep."""

import os
import sys
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

from runner.cli import training
from runner.cli.grid_launcher import quoted
from runner.cli.overrides import take_options
from runner.config.options import OptionError, convert
from runner.config.overrides import apply, for_another_start, keys_of
from runner.config.sweep import Sweep
from runner.experiment import scheduler, sweeps
from runner.experiment.launcher import Launcher, reopen
from runner.experiment.reproduction import train_run
from runner.experiment.run_code import CodeChoice, code_for_run, plan_sweep
from runner.store.code_copy import CodeCopy
from runner.store.code_import import Code
from runner.store.stored_run import StoredRun, runs_in


def resume(path: Path, keys: dict[str, Any], launcher: Launcher) -> int:
    """Continues a run, or every unfinished job of a sweep. It takes machine keys and `resume.*`."""
    if "run_dir" in keys:
        raise OptionError(
            "run_dir",
            keys["run_dir"],
            "a run continues in its own folder. To continue elsewhere, copy the folder, and resume the copy.",
        )
    choice = take_options(CodeChoice, keys).code
    if launcher.cluster:
        # torchrun may have started another number of processes than the saved config names.
        keys = {"training.processes": "auto", **keys}
    if not (sweep := sweeps.read_sweep(path)):
        config = for_another_start(reopen(run := StoredRun(path)), keys)
        train_run(run, config, code_for_run(run, config, choice), choice, launcher)
        return 0
    changes = apply({}, {key: keys.pop(key) for key in list(keys) if key.partition(".")[0] == "sweep"})
    options = convert("sweep", apply({"sweep": sweep.get("options", {})}, changes)["sweep"], Sweep)
    adjust = partial(for_another_start, overrides=keys)
    # Today's versions of the sweep's modules are found where it was started.
    sys.path.append(sweep["working_directory"])
    if sweep["is_planned"] and not sweep.get("is_planning"):
        scheduler.refuse_parallel_ranks(options, launcher)
        plan_sweep(path, sweeps.saved_configs(path), choice)
        jobs = [scheduler.PlannedJob(job.path) for job in runs_in(path)]
        scheduler.run_jobs(path, jobs, options, launcher, adjust, choice)
        return 0
    # A search, or a sweep on a cluster launcher, needs Hydra: run its command again, in its present folder.
    with suppress(OSError):
        os.chdir(sweep["working_directory"])
    added = {"hydra.sweep.dir": quoted(path)}
    added |= {f"++sweep.{key}": getattr(options, key) or "null" for key in changes.get("sweep", {})}
    arguments = [each for each in sweep["arguments"] if not keys_of([each]) <= keys_of(added)]
    arguments = training.with_overrides(arguments, [f"{key}={value}" for key, value in added.items()])
    # Hydra may import the user's classes while it composes.
    with Code(CodeCopy(path).read()).in_use() if choice == "saved" else nullcontext():
        return training.run_hydra([*arguments, f"code={choice}"], launcher, adjust)

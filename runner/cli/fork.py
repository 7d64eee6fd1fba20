"""Implements the command `fork`, which starts a new run from a checkpoint of another."""

from pathlib import Path
from typing import Any

from runner.cli.overrides import take_options
from runner.config.options import option
from runner.experiment.launcher import Launcher
from runner.experiment.run_code import CodeChoice
from runner.store.stored_run import StoredRun


class ForkOptions(CodeChoice):
    """Holds the options of the command `fork`. All other keys change the config."""

    step: int | None = option(
        None, "The step of the checkpoint to start from. With null, it is the newest checkpoint.", minimum=0
    )
    cooldown: int | None = option(
        None, "Lowers the learning rate linearly to zero over this many steps, and ends there.", minimum=1
    )


def fork(path: Path, keys: dict[str, Any], launcher: Launcher) -> int:
    """Trains a new run that goes on from a checkpoint of the run at `path`."""
    options = take_options(ForkOptions, keys)
    from runner.experiment.forking import fork_run  # It imports torch, which `--help` does not need.

    fork_run(StoredRun(path), keys, options.step, options.cooldown, options.code, launcher)
    return 0

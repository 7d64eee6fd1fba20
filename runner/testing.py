"""Checks that a custom model, task or domain keeps the runner's promises."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runner.base.signals import SignalWatch
from runner.config.binding import model_keys, with_changes_allowed
from runner.config.check import check_config
from runner.config.overrides import merge_configs
from runner.config.training import SINGLE_PROCESS
from runner.experiment.launcher import Launcher
from runner.experiment.promises import Promises
from runner.store.upgrade import upgraded_if_saved

__all__ = ["check"]


def check(config: Mapping[str, Any], steps: int = 6) -> None:
    """Trains a config for a few steps in several ways, and checks that all ways give the same result.

    It is the command `python -m runner check` for a test suite. It runs in float64 on the CPU, whatever the
    config says, and leaves no files behind. It tests these equalities:

    - split batch = whole: micro-batches of one sample give the same result as whole batches.
    - two ranks = one: two processes, at the config's ZeRO stage, give the same result as one.
    - resumed = unbroken: a run that stops halfway and resumes gives the same bits as one that does not stop.
    - loaded = trained: the saved model file gives the same metrics as the model that was trained.

    Your classes must be in a module that another process can import.

    Args:
        config: A config in the form that `runner.run` takes, such as a result of `runner.compose`.
        steps: The number of steps of each run.

    Raises:
        AssertionError: If an equality fails. The message names each failure.
    """
    training = {"precision": "fp64", "device": "cpu", "processes": 1, **SINGLE_PROCESS}
    training |= {"compile": False, "compile_mode": "default"}
    training |= {"micro_batch_size": None, "micro_batch_tokens": None}
    config = upgraded_if_saved(config)
    config = with_changes_allowed(config, model_keys(config))
    settings = check_config(merge_configs(config, {"training": training}) | {"run_dir": None})
    with SignalWatch() as signals, tempfile.TemporaryDirectory(prefix="runner-check-") as folder:
        rows = list(Promises(settings, Launcher(signals, owns_process=False), steps, Path(folder)).rows())
    if failures := [f"{row.name} fails: {row.detail}" for row in rows if row.verdict == "FAILED"]:
        raise AssertionError("\n".join(failures))

"""Checks the files of the best models that a checkpoint refers to, before a run resumes from it."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from runner.base.errors import InputError
from runner.store.checkpoints import list_checkpoints, step_of
from runner.store.files import DamagedFile
from runner.store.model_file import read_model
from runner.store.stored_run import StoredRun

log = logging.getLogger(__name__)


def restore_best_files(
    run: StoredRun, rankings: Mapping[str, Sequence[Mapping[str, Any]]], step: int
) -> None:
    """Writes each lost or damaged model of `rankings` again, from the checkpoint of its step.

    `rankings` are those of the checkpoint at `step`, by kind. Raises an `InputError` for a model whose step
    has no checkpoint any more. Only rank 0 calls it.
    """
    summary = run.summary
    for kind, ranking in rankings.items():
        steps = {int(entry["step"]) for entry in ranking}
        if summary.get("step", 0) > step and kind in summary:
            # The run has got further before, and has deleted the models that it will displace again.
            steps &= {int(entry["step"]) for entry in summary[kind]}
        for ranked_step in sorted(steps):
            _restore(run, kind, ranked_step)


def _restore(run: StoredRun, kind: str, step: int) -> None:
    path = run.best_file(kind, step)
    try:
        read_model(path)
    except InputError as error:
        if path.exists() and not isinstance(error, DamagedFile):
            raise
        problem = f"{path}, one of the run's best models, is {'damaged' if path.exists() else 'missing'}"
        checkpoints = {step_of(folder): folder for folder in list_checkpoints(run.checkpoints)}
        if step not in checkpoints:
            raise InputError(
                f"{problem}, and no checkpoint has its weights. Restore the file. Or move away the "
                f"checkpoints after step {step}, so that the run trains that model again."
            ) from error
        read_model(checkpoints[step], "ema" if kind == "best_ema" else "last").write(path, in_run=True)
        log.info("%s, so it has been written again from its checkpoint.", problem)

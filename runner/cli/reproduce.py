"""Implements the command `reproduce`, which trains a run again and compares the results."""

from pathlib import Path
from typing import Any

from runner.cli.overrides import take_options
from runner.experiment.launcher import Launcher
from runner.experiment.reproduction import added_tensors, changed_circumstances, changed_results, repeat
from runner.experiment.run_code import CodeChoice
from runner.store.stored_run import StoredRun


def reproduce(path: Path, keys: dict[str, Any], launcher: Launcher) -> int:
    """Repeats the run at `path`, and prints what differs. The exit status is 1 if the results do."""
    original = StoredRun(path)
    choice = take_options(CodeChoice, keys).code
    repetition = repeat(original, keys, launcher, choice)
    for line in changed_circumstances(original.provenance, repetition.provenance):
        print(line)
    if not (original.model_file.exists() or any(original.checkpoints.glob("step_*"))):
        print(f"{path} holds no weights, so there is nothing to compare. The new run is {repetition.path}.")
        return 0
    for line in added_tensors(original, repetition):
        print(line)
    differences = list(changed_results(original, repetition))
    print(*differences, "The results differ." if differences else "The results match, bit for bit.", sep="\n")
    return 1 if differences else 0

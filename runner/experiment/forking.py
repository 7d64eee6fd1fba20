"""Makes a fork's run directory from its parent's checkpoint, and trains it."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from runner.base.errors import InputError
from runner.config.check import check_config, differences_of_experiments, resume_command
from runner.config.forks import fork_config, fork_settings
from runner.config.overrides import Overrides
from runner.config.settings import Settings
from runner.experiment.launcher import Launcher, folder_name, reopen
from runner.experiment.reproduction import copy_assets, earlier_versions, train_run
from runner.experiment.run_code import Choice, code_for_run
from runner.store.code_copy import CodeCopy
from runner.store.code_import import Code
from runner.store.config_copy import refuse_edited_config
from runner.store.origin import OpenCheckpoint, Origin, opened_checkpoint
from runner.store.run_directory import RunDirectory
from runner.store.stored_run import SWEEP_FILE, StoredRun

_ENTRIES_OF_A_RUN = (
    *("summary.json", "provenance.json", "metrics.jsonl", "samples.jsonl", "model.safetensors"),
    *("checkpoints", "best", "best_ema", SWEEP_FILE),
)


def fork_run(
    parent: StoredRun,
    overrides: Overrides,
    step: int | None,
    cooldown: int | None,
    choice: Choice,
    launcher: Launcher,
) -> None:
    """Trains the fork that these arguments describe. If `run_dir` holds that fork already, it continues."""
    directory = RunDirectory(str(overrides.get("run_dir") or f"outputs/{folder_name()}"))
    overrides = {**overrides, "run_dir": str(directory.path)}
    if directory.config_file.exists():
        config, code = _same_fork(parent, directory, overrides, step, cooldown, choice, launcher)
        return train_run(directory, config, code, choice, launcher)
    saved = reopen(parent)
    with _removed_unless_started(directory) as made:
        with opened_checkpoint(parent, step) as checkpoint:
            refuse_edited_config(parent.path, checkpoint.manifest.get("config"))
            keys = _machine_of(parent, overrides, launcher) | overrides
            config = fork_config(saved, parent.path, keys, checkpoint.step, cooldown)
            with (code := code_for_run(parent, config, choice)).in_use():
                before = check_config(saved)
                settings = fork_settings(before, config)
                _write_fork(directory, checkpoint, before, settings, code, choice, made)
        train_run(directory, settings.as_dict(), code, choice, launcher)


def _machine_of(parent: StoredRun, overrides: Overrides, launcher: Launcher) -> dict[str, Any]:
    """Returns a fork's defaults for the machine keys, such as the parent's number of threads."""
    if launcher.cluster:
        return {"training.processes": "auto"}
    provenance = parent.provenance
    is_alike = provenance.get("processes") == overrides.get("training.processes", 1) == 1
    return {"training.threads": provenance["threads"]} if is_alike and "threads" in provenance else {}


@contextmanager
def _removed_unless_started(directory: RunDirectory) -> Iterator[list[set[Path]]]:
    """Takes back what the block has written if the fork is refused, so that a corrected command can follow.

    Before it writes anything, the block appends the folder's present entries to the list that is yielded.
    """
    new_folders = [path for path in (directory.path, *directory.path.parents) if not path.exists()]
    found: list[set[Path]] = []
    try:
        yield found
    except Exception as error:
        is_stopped = getattr(error, "exit_status", 0) > 128 and directory.config_file.exists()
        if found and not is_stopped and not directory.provenance["events"]:
            for path in set(directory.path.glob("*")) - found[0]:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            with suppress(OSError):
                for path in new_folders:
                    path.rmdir()
        raise


def _write_fork(
    directory: RunDirectory,
    checkpoint: OpenCheckpoint,
    before: Settings,
    settings: Settings,
    code: Code,
    choice: Choice,
    found: list[set[Path]],
) -> None:
    """Copies all that the fork needs from its parent. The config comes last, and makes the folder a run."""
    parent, origin = checkpoint.parent, Origin.of(directory)
    # An origin alone is what a command has left that was killed here.
    taken = [*(directory.path / name for name in _ENTRIES_OF_A_RUN), directory.config_file]
    taken += [] if origin.config_file.exists() else [origin.path, directory.path / "code.json"]
    _refuse_overwriting(taken)
    has_lock_file = (directory.path / ".lock").exists()
    with directory.locked():
        _refuse_overwriting(taken)
        found.append({path for path in directory.path.glob("*") if path.name != ".lock" or has_lock_file})
        copy = CodeCopy(parent.path)
        versions = [n for n, end in earlier_versions(copy) if end > checkpoint.step and choice == "saved"]
        config = before.as_dict() | {"run_dir": parent.config.get("run_dir")}
        checkpoint.write_origin(origin, config, with_code=bool(versions))
        copy_assets(parent, directory)
        if not settings.stats.file and not directory.stats_file.exists():
            with suppress(FileNotFoundError):
                shutil.copyfile(parent.stats_file, directory.stats_file)
        first_sources = code.sources | (copy.read(versions[0]) if versions else {})
        CodeCopy(directory.path).keep(first_sources, checkpoint.step)
        directory.write_config(settings.as_dict())


def _refuse_overwriting(paths: list[Path]) -> None:
    if path := next(filter(Path.exists, paths), None):
        raise InputError(f"{path} would be overwritten. Give the fork another run_dir.")


def _same_fork(
    parent: StoredRun,
    fork: StoredRun,
    overrides: Overrides,
    step: int | None,
    cooldown: int | None,
    choice: Choice,
    launcher: Launcher,
) -> tuple[dict[str, Any], Code]:
    """Returns the config and the code to continue `fork` with, or refuses if the command means another run.

    The parent may have trained on since, or may be gone.
    """
    saved, origin = reopen(fork), Origin.of(fork)
    recorded = saved.get("fork", {})
    cure = f"Give the fork another run_dir. To continue the run that is there: {resume_command(fork.path)}"
    if recorded.get("step") is None or not origin.config_file.exists():
        raise InputError(f"run_dir={fork.path} holds a run already. {cure}")
    if parent.config_file.exists():
        is_same_parent = _is_same_run(parent, origin)
    else:
        is_same_parent = str(parent.path) == recorded["parent"]
    if not is_same_parent:
        raise InputError(f"run_dir={fork.path} holds a fork of another run, {recorded['parent']}. {cure}")
    keys = _machine_of(origin, overrides, launcher) | dict(overrides)
    config = fork_config(
        origin.config, parent.path, keys, recorded["step"] if step is None else step, cooldown
    )
    with (code := code_for_run(fork, config, choice)).in_use():
        config = fork_settings(check_config(origin.config), config).as_dict()
        changes = differences_of_experiments(check_config(saved).as_dict(), config)
    if changes:
        lines = [line for line in changes if not line.lstrip().startswith("fork.before")] or changes
        raise InputError(
            "\n".join([f"run_dir={fork.path} holds another fork. These keys differ:", *lines, cure])
        )
    return config, code


def _is_same_run(first: StoredRun, second: StoredRun) -> bool:
    """Tells whether two folders hold one run, by where and when it began. Either may have been moved."""
    starts = [run.provenance["events"][:1] for run in (first, second)]
    return first.config.get("run_dir") == second.config.get("run_dir") and (
        not all(starts) or starts[0] == starts[1]
    )

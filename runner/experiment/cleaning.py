"""Finds the checkpoints and caches that finished runs no longer need, and removes them."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.base.errors import InputError
from runner.base.locks import Lock
from runner.config.options import children
from runner.store.checkpoints import (
    FROZEN,
    KEEP,
    is_kept,
    list_checkpoints,
    listed_files,
    read_checkpoint,
    read_manifest,
    retire,
)
from runner.store.model_file import read_model
from runner.store.stored_run import StoredRun, runs_in


@dataclass
class Leftovers:
    """Lists the files that one run no longer needs, with notes on the files that it must keep."""

    run: StoredRun
    sizes: dict[Path, int] = field(default_factory=dict)
    """The bytes of each file or folder that can go."""
    notes: list[str] = field(default_factory=list)


def runs_within(paths: Sequence[Path]) -> list[StoredRun]:
    """Returns each run at or below `paths` once. It follows no link out of them."""
    runs: dict[Path, StoredRun] = {}
    for path in paths:
        found = [run for run in runs_in(path) if run.path.is_relative_to(path) and _config_of(run)]
        if not found:
            raise InputError(f"{path} holds no run. Name a run directory, or a folder with runs in it.")
        runs |= {run.path: run for run in found}
    return list(runs.values())


def paths_in_use(runs: Sequence[StoredRun]) -> dict[Path, Path]:
    """Maps each path that a run depends on to that run. It reads these runs, and the runs beside them.

    Examples are a checkpoint in `init_from`, a statistics cache in `stats.file`, and the target of a link.
    """
    folders = {run.path for run in runs}
    for parent in {folder.parent for folder in folders}:
        for pattern in ("*/config.yaml", "*/*/config.yaml"):
            folders.update(file.parent for file in parent.glob(pattern))
    used = {}
    for run in map(StoredRun, sorted(folders)):
        links = [run.stats_file, run.checkpoints, *run.checkpoints.glob("*")]
        with suppress(OSError, RuntimeError):  # Another user's run may be unreadable.
            for path in (*_paths_in(_config_of(run)), *filter(Path.is_symlink, links)):
                used[path.resolve()] = run.path
    return used


def _config_of(run: StoredRun) -> dict[str, Any]:
    """Returns a run's config, or nothing if the file is that of another program."""
    with suppress(InputError, OSError):
        return run.config
    return {}


def _paths_in(value: Any) -> Iterator[Path]:
    if isinstance(value, str) and Path(value).is_absolute() and "\0" not in value and len(value) < 4096:
        yield Path(value)
    for _, item in children(value):
        yield from _paths_in(item)


def find_leftovers(run: StoredRun, used: dict[Path, Path], everything: bool) -> Leftovers:
    """Returns what a run can do without. `used` is the result of `paths_in_use`.

    Unless `everything` is asked for, the run keeps all that it needs to be extended, or forked from its end
    or from a step of `checkpoint.keep_every_steps`.
    """
    found = Leftovers(run)
    try:
        with _idle(run):
            pass
    except InputError as error:
        found.notes.append(str(error))
        return found

    inside = [path for path in used if run.path in path.parents]

    def is_free(path: Path) -> bool:
        user = next((used[p] for p in inside if p.is_relative_to(path) or path.is_relative_to(p)), None)
        if user:
            found.notes.append(f"{path.relative_to(run.path)} stays, since {user} uses it.")
        return not user and path.resolve() == path

    free = [folder for folder in _spare_checkpoints(found, everything) if is_free(folder)]
    folders = list_checkpoints(run.checkpoints)
    if free != folders:
        # Without its last checkpoint, an extended run would go back to an earlier one.
        if folders[-1] in free:
            free.remove(folders[-1])
            found.notes.append(f"checkpoints/{folders[-1].name} stays, since an earlier checkpoint does.")
    elif folders and _holds_only_its_own(run.checkpoints / FROZEN, folders[-1]):
        if not _needs_frozen(run):
            free.append(run.checkpoints / FROZEN)
        else:
            found.notes.append(f"checkpoints/{FROZEN} stays, since the model files need it.")
    # A removal that was interrupted has left these.
    free += [folder for folder in run.checkpoints.glob(".old_*/") if folder.resolve() == folder]
    # An index beside the cache shows that some run, wherever it lies, has named the cache in `stats.file`.
    is_shared = Path(f"{run.stats_file}.index.json").exists()
    caches = [run.index_file, *([run.stats_file] if everything and not is_shared else [])]
    for path in (*free, *(cache for cache in caches if cache.is_file() and is_free(cache))):
        found.sizes[path] = sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))
    return found


def _spare_checkpoints(found: Leftovers, everything: bool) -> list[Path]:
    """Returns the checkpoints that may be removed. If a model file is damaged, all must stay."""
    run, folders = found.run, list_checkpoints(found.run.checkpoints)
    spare = folders if everything else [folder for folder in folders[:-1] if not is_kept(folder)]
    if not spare:
        return []
    best = [
        run.best_file(k, int(each["step"])) for k in ("best", "best_ema") for each in run.summary.get(k, ())
    ]
    average = [run.average_file] if run.config["training"].get("ema_decay") else []
    try:
        for path in (run.model_file, *average, *best):
            read_model(path)
        if not everything:
            read_checkpoint(folders[-1])
    except InputError as error:
        found.notes.append(f"Its checkpoints stay, as they may be needed: {str(error).partition('. ')[0]}.")
        return []
    plain = [folder for folder in spare if _holds_only_its_own(folder, folder)]
    for folder in spare:
        if folder not in plain:
            found.notes.append(f"checkpoints/{folder.name} stays, since it is not as the run wrote it.")
    return plain


def _needs_frozen(run: StoredRun) -> bool:
    """Tells whether any model file in the run, such as a user's copy of a best one, lacks frozen weights."""
    for path in (*run.path.glob("*.safetensors"), *run.path.glob("best*/*.safetensors")):
        with suppress(InputError):
            if read_model(path).needs_frozen:
                return True
    return False


def _holds_only_its_own(folder: Path, checkpoint: Path) -> bool:
    """Tells whether `folder` is no link, and holds only plain files that belong to `checkpoint`."""
    with suppress(InputError, OSError):
        own = {*listed_files(checkpoint, read_manifest(checkpoint)), checkpoint / "manifest.json"}
        own.add(checkpoint / KEEP)
        is_plain = all(path in own and path.is_file() and not path.is_symlink() for path in folder.iterdir())
        return is_plain and folder.resolve() == folder
    return False


@contextmanager
def _idle(run: StoredRun) -> Iterator[None]:
    """Holds a finished run's lock. Raises an `InputError` that says why any other run is left alone."""

    def refuse_unfinished() -> None:
        if not run.is_finished:
            raise InputError("It is not finished, so nothing is removed.")

    refuse_unfinished()
    lock = Lock(run.path / ".lock")
    try:
        if not lock.acquire(timeout=0):
            raise InputError(f"It is in use, so nothing is removed. {lock.advice}".strip())
    except OSError as error:
        raise InputError(f"It cannot be written ({error.strerror}), so nothing is removed.") from None
    try:
        refuse_unfinished()
        yield
    finally:
        lock.release()


def remove(found: Leftovers) -> None:
    """Removes a run's leftovers, oldest first. Raises an `InputError` if the run has been started since."""
    with _idle(found.run):
        for path in filter(Path.exists, found.sizes):
            if path.is_dir():
                shutil.rmtree(retire(path))
            else:
                path.unlink()
        if any(path.parent == found.run.checkpoints for path in found.sizes):
            with suppress(OSError):  # It still holds something.
                found.run.checkpoints.rmdir()

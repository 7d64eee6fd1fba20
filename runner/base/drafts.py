"""Replaces a file or a folder atomically. A failure or a power cut leaves the old content or the new."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from runner.base.errors import InputError, RunError, known_cause
from runner.base.followed import steady
from runner.base.heartbeat import beat

_PREFIX = ".draft_"


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yields a path at which to write a file or a folder, which then takes the place of `target`.

    The path has the name of `target`, in a hidden folder beside it. If the block raises, `target` stays.
    """
    with drafts_in(target.parent) as folder:
        yield folder / target.name
        publish(folder / target.name, target)


@contextmanager
def drafts_in(folder: Path) -> Iterator[Path]:
    """Yields a new hidden folder in `folder`, for drafts that `publish` moves out. It is removed again."""
    place = steady(folder)
    place.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=_PREFIX, dir=place, ignore_cleanup_errors=True) as scratch:
        try:
            yield Path(scratch)
        except Exception as error:
            if not isinstance(error, InputError) and not known_cause(error):
                _raise_if_disk_is_full(Path(scratch), folder, error)
            raise


def _raise_if_disk_is_full(drafts: Path, folder: Path, error: Exception) -> None:
    """Raises a `RunError` if the drafts cannot grow. NetCDF and HDF5 do not say why a write has failed."""
    try:
        for path in filter(Path.is_file, drafts.rglob("*")):
            # Through a link, this would change a file that is no draft.
            if not path.is_symlink() and path.stat().st_nlink == 1:
                with path.open("ab") as file:
                    file.write(bytes(1 << 20))
    except OSError as cause:
        raise RunError(f"{folder} is full ({cause.strerror}). Free some space.") from error


def publish(draft: Path, target: Path) -> None:
    """Waits until a draft in a folder of `drafts_in` is on the disk, and renames it to `target`."""
    target = steady(target)
    for path in [*draft.rglob("*"), draft] if draft.is_dir() else [draft]:
        sync(path)
    if draft.is_dir() and target.is_dir():
        # A rename cannot replace a folder that holds files.
        earlier = target.rename(draft.with_name(f".earlier_{draft.name}"))
        try:
            draft.rename(target)
        except BaseException:
            if not target.exists():
                earlier.rename(target)
            raise
    else:
        draft.replace(target)
    sync(target.parent)


def sync(path: Path) -> None:
    """Waits until a file, or a folder's list of files, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
    beat()


def remove_drafts(folder: Path) -> None:
    """Removes the drafts that killed processes have left in `folder`. Nothing may be writing there."""
    for draft in folder.glob(f"{_PREFIX}*"):
        shutil.rmtree(draft, ignore_errors=True)

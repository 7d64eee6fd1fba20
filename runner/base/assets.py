"""Files that a run fetches once and then keeps, so that it continues without their source."""

import functools
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from runner.base.fingerprint import fingerprint

_folder: Path | None = None
_may_write = False


@contextmanager
def keeping_assets(folder: Path, may_write: bool) -> Iterator[None]:
    global _folder, _may_write
    previous, (_folder, _may_write) = (_folder, _may_write), (folder, may_write)
    try:
        yield
    finally:
        _folder, _may_write = previous


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="runner-assets-")


def kept(key: object, fill: Callable[[Path], object]) -> Path:
    """The run's folder for the JSON data `key`. If there is none yet, `fill` writes a new one's files.

    Outside training, a new one lasts as long as the process.
    """
    name = fingerprint(key)[:16]
    is_in_run = _folder is not None and (_may_write or (_folder / name).exists())
    folder = (_folder if _folder and is_in_run else Path(_scratch().name)) / name
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f".{name}.lock")):
            _fill_once(folder, fill)
    return folder


def _fill_once(folder: Path, fill: Callable[[Path], object]) -> None:
    if not folder.exists():
        with tempfile.TemporaryDirectory(prefix=".draft_", dir=folder.parent) as scratch:
            (draft := Path(scratch) / "files").mkdir()
            fill(draft)
            try:
                draft.rename(folder)
            except OSError:  # Where locks do not reach between nodes, another may have been first.
                if not folder.exists():
                    raise

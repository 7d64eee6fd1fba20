"""Keeps downloaded or derived files in the run directory, so that a run can resume without their source."""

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
    """Makes `kept` look in `folder` within the context. It adds new entries there only if `may_write`."""
    global _folder, _may_write
    previous = _folder, _may_write
    _folder, _may_write = folder, may_write
    try:
        yield
    finally:
        _folder, _may_write = previous


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """Returns a temporary folder that lasts as long as the process."""
    return tempfile.TemporaryDirectory(prefix="runner-assets-")


def kept(key: object, fill: Callable[[Path], object]) -> Path:
    """Returns a folder of files that are made once and then kept in the run directory, such as a tokenizer.

    Outside training, a folder that the run does not have yet is temporary, and lasts as long as the process.

    Args:
        key: JSON data that identifies the content. The same key gives the same folder.
        fill: Writes the files into the empty folder that it is given. It is only called if they are missing.
    """
    name = fingerprint(key)[:16]
    if _folder is not None and (_may_write or (_folder / name).exists()):
        folder = _folder / name
    else:
        folder = Path(_scratch().name) / name
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f".{name}.lock")):
            _fill_once(folder, fill)
    return folder


def _fill_once(folder: Path, fill: Callable[[Path], object]) -> None:
    """Fills a draft and renames it to `folder`, so that no process ever sees a partly written folder."""
    if not folder.exists():
        with tempfile.TemporaryDirectory(prefix=".draft_", dir=folder.parent) as scratch:
            draft = Path(scratch) / "files"
            draft.mkdir()
            fill(draft)
            try:
                draft.rename(folder)
            except OSError:  # If locks do not work across nodes, another process may have been first.
                if not folder.exists():
                    raise

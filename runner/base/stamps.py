"""Detects changes to files without reading them, and caches results for as long as files are unchanged."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from runner.base.heartbeat import beat

Stamp = tuple[int, int, int]
PathLike = str | os.PathLike[str]

_CACHE_VERSION = 1
"""Part of every cache key. Raise it when the form of a cached result changes, to invalidate all entries."""
_SETTLED_NS = 2e9
"""The age below which a file is not cached: it could change again within one tick of the file clock."""

_index: dict[str, Any] | None = None


def stamp(path: PathLike) -> Stamp | None:
    """Returns a file's size, modification time and change time (ctime), or None if it does not exist.

    The change time is included because no program can set it back, as `cp -p` does the modification time.
    """
    try:
        status = os.stat(path)  # noqa: PTH116  Making a Path takes longer than the call.
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def has_settled(found: Stamp | None) -> bool:
    """Tells whether a stamp is old enough that any further change of its file would give another stamp."""
    return found is not None and found[2] < time.time_ns() - _SETTLED_NS


@contextmanager
def using_file_cache(index: dict[str, Any]) -> Iterator[None]:
    """Makes `cached_for_files` read and add entries in `index` within the context."""
    global _index
    previous = _index
    _index = index
    try:
        yield
    finally:
        _index = previous


def cached_for_files(settings: object, files: Sequence[PathLike], compute: Callable[[], Any]) -> Any:
    """Returns `compute()`, from the cache if `settings` and the paths and stamps of `files` are unchanged.

    The result must be JSON data that depends only on `settings` and `files`, which must not be folders.
    Nothing is cached outside `using_file_cache`, or if a file is missing or has only just changed.
    """
    beat()
    if _index is None:
        return compute()
    stamps = [stamp(file) for file in files]
    if not stamps or not all(map(has_settled, stamps)):
        return compute()
    described = json.dumps([_CACHE_VERSION, settings, list(map(str, files)), stamps], sort_keys=True)
    key = hashlib.sha256(described.encode()).hexdigest()[:32]
    if key not in _index:
        _index[key] = compute()
    return _index[key]

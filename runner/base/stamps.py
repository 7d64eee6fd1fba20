"""What the file system knows of a file without reading it, and results that are kept while that stays."""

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

_LAYOUT = 1
"""Of all that is remembered. A new value makes every index be built again."""
_SETTLED_NS = 2e9
"""A younger file could change again within the tick of its file system's clock."""

_index: dict[str, Any] | None = None


def stamp(path: PathLike) -> Stamp | None:
    """None if it is gone. No program can set the last entry back, as `cp -p` does the one before."""
    try:
        status = os.stat(path)  # noqa: PTH116  A Path costs more than the call.
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


@contextmanager
def using_file_cache(index: dict[str, Any]) -> Iterator[None]:
    global _index
    previous, _index = _index, index
    try:
        yield
    finally:
        _index = previous


def cached_for_files(settings: object, files: Sequence[PathLike], compute: Callable[[], Any]) -> Any:
    """The JSON data that `compute` makes of `settings` and of `files`, which must not be folders."""
    beat()
    stamps = [stamp(file) for file in files] if _index is not None else []
    newest = time.time_ns() - _SETTLED_NS
    if _index is None or not stamps or not all(each and each[2] < newest for each in stamps):
        return compute()
    described = json.dumps([_LAYOUT, settings, list(map(str, files)), stamps], sort_keys=True)
    if (key := hashlib.sha256(described.encode()).hexdigest()[:32]) not in _index:
        _index[key] = compute()
    return _index[key]

"""Makes sure that opening an HDF5 or NetCDF file gives its present contents.

HDF5 shares its caches among a process's handles of one file. While an earlier handle is open, a file that
was overwritten, say between two runs in a notebook, would therefore still give its old values. NetCDF can
even crash if it opens a file with a scalar string that it has open already.
"""

import os
import weakref
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from runner.base.stamps import Stamp, stamp

T = TypeVar("T")


@dataclass
class _Opened:
    version: Stamp | None
    handles: weakref.WeakValueDictionary[int, Any] = field(default_factory=weakref.WeakValueDictionary)


_by_inode: dict[tuple[int, int], _Opened] = {}
_num_closings = 0


def _opened(path: Path) -> _Opened:
    status = path.stat()
    return _by_inode.setdefault((status.st_dev, status.st_ino), _Opened(stamp(path)))


def track(path: Path, handle: T) -> T:
    """Records a handle that stays open, so that `close_earlier` can close it, and returns it."""
    _opened(path).handles[id(handle)] = handle
    return handle


def close_earlier(path: Path, only_if_changed: bool = False) -> None:
    """Closes the tracked handles of a file that is about to be opened. xarray reopens its own when needed."""
    global _num_closings
    opened, version = _opened(path), stamp(path)
    if version != opened.version or not only_if_changed:
        opened.version = version
        for handle in list(opened.handles.values()):
            handle.close()
            _num_closings += 1


def generation() -> tuple[int, int]:
    """Returns a key for a cache of handles. It changes in a forked process, and when handles are closed."""
    return os.getpid(), _num_closings


def unshared_lock() -> Any:
    """Returns a `lock` for xarray's NetCDF engine that makes it open the file anew.

    With its default lock, xarray 2026.12 reuses any open handle of the same path, even if another file has
    taken that path. This lock is another object, but guards the same libraries.
    """
    from xarray.backends import locks

    return locks.combine_locks([locks.NETCDFC_LOCK, locks.HDF5_LOCK])

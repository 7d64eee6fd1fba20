"""Follows a folder that is renamed while this process writes into it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from runner.base.errors import InputError


class FolderLost(InputError):
    """Raised when a followed folder has been removed, or moved to where it cannot be found."""


class _Folder:
    """An open folder, which its inode identifies whatever its name is."""

    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        self._identity = os.fstat(self.descriptor)
        self.names = [path]
        """Every path that the folder was seen to have, with the latest at the end."""
        self._link = Path(f"/proc/{os.getpid()}/fd/{self.descriptor}")
        self._has_link = self._is_at(self._link)

    def present_path(self) -> Path:
        last = self.names[-1]
        if self._is_at(last):
            return last
        if found := next(filter(self._is_at, self._candidates()), None):
            self.names.append(found)
            return found
        raise FolderLost(
            f"{last} was removed during the run, or moved to another file system, so the run has stopped. "
            "If you have the folder elsewhere, resume it there."
        )

    def steady_path(self) -> Path:
        present = self.present_path()
        return self._link if self._has_link else present

    def _candidates(self) -> Iterator[Path]:
        with suppress(OSError):
            yield self._link.readlink()
        # Only Linux has the link, and it may not know of a rename on another node.
        with suppress(OSError):
            yield from (path for path in self.names[-1].parent.iterdir() if not path.is_symlink())

    def _is_at(self, path: Path) -> bool:
        with suppress(OSError):
            return os.path.samestat(path.stat(), self._identity)
        return False


_folders: list[_Folder] = []


@contextmanager
def following(path: Path) -> Iterator[None]:
    """Makes `present` and `steady` follow the existing folder `path` within the context."""
    folder = None if any(path in each.names for each in _folders) else _Folder(path)
    if folder:
        _folders.append(folder)
    try:
        yield
    finally:
        if folder:
            _folders.remove(folder)
            os.close(folder.descriptor)


def present(path: Path) -> Path:
    """Returns where `path` lies now, if it is in a followed folder. Any other path is returned as it is.

    Raises `FolderLost` if that folder is gone.
    """
    found = _find(path)
    return found[0].present_path() / found[1] if found else path


def steady(path: Path) -> Path:
    """Works like `present`, but on Linux the result stays valid when the folder is renamed again.

    Use it for writing, and not for messages: it is a path under `/proc`, valid while the folder is followed.
    """
    found = _find(path)
    return found[0].steady_path() / found[1] if found else path


def lost_folder() -> FolderLost | None:
    """Returns the error for a followed folder that is gone, or None if all are there."""
    try:
        for folder in _folders:
            folder.present_path()
    except FolderLost as error:
        return error
    return None


def _find(path: Path) -> tuple[_Folder, Path] | None:
    """Returns the followed folder that holds `path` under any of its names, and the path within it."""
    for folder in _folders:
        for name in reversed(folder.names):
            if path.is_relative_to(name):
                return folder, path.relative_to(name)
    return None

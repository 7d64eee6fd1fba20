"""Finds DeePMD-kit's systems, and opens their entries: in a folder of .npy or .raw files, or in HDF5.

No file is held open.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from runner.base.errors import suggest
from runner.base.hdf5 import check_stored_size
from runner.base.paths import in_order
from runner.base.stamps import cached_for_files
from runner.contracts import Arrays, InputError


class SystemStore(ABC):
    """Gives access to the entries of one system, by their names relative to it."""

    path: str
    entries: list[str]
    files: list[str]

    @property
    def set_folders(self) -> list[str]:
        """The names of the system's `set.*` folders."""
        return [entry for entry in self.entries if entry.startswith("set.") and "/" not in entry]

    @abstractmethod
    def words(self, entry: str) -> list[str]:
        """Returns the words of a text entry, such as `type.raw`."""

    @abstractmethod
    def array(self, entry: str) -> AbstractContextManager[Any]:
        """Opens an entry as an array that is read only where it is indexed."""

    @abstractmethod
    def start_of(self, array: Any) -> tuple[Path, int] | None:
        """Returns the file and the byte at which an open array starts, if it is stored plainly by rows."""

    @abstractmethod
    def place(self, entry: str) -> str:
        """Returns where an entry lies, with links to files and folders followed."""


class FolderStore(SystemStore):
    """A system in a folder, with its arrays in `set.*/*.npy`."""

    def __init__(self, folder: str, names: list[str]) -> None:
        """Lists the folder, which holds `names`.

        Paths stay strings: thousands of `Path`s would cost seconds.
        """
        self.path = folder
        names = [name for name in names if not name.startswith(".")]
        sets = [name for name in names if name.startswith("set.") and os.path.isdir(f"{folder}/{name}")]  # noqa: PTH112
        found = ((name, file) for name in sets for file in os.listdir(f"{folder}/{name}"))  # noqa: PTH208
        arrays = [f"{name}/{file}" for name, file in found if file.endswith(".npy") and file[0] != "."]
        self.entries = sorted([*names, *arrays])
        self.read_entries = [e for e in self.entries if e in ("type.raw", "type_map.raw") or "/" in e]
        self.files = [f"{folder}/{entry}" for entry in self.read_entries]

    def words(self, entry: str) -> list[str]:
        try:
            return Path(self.path, entry).read_text(encoding="utf-8-sig").split()
        except (OSError, UnicodeError) as error:
            raise InputError(f"{self.path}/{entry}: cannot be read as UTF-8 text ({error}).") from None

    @contextmanager
    def array(self, entry: str) -> Iterator[Any]:
        try:
            array = np.lib.format.open_memmap(Path(self.path, entry), mode="r")
        except (OSError, ValueError) as error:
            raise InputError(
                f"{self.path}/{entry}: not a whole .npy file of numbers ({error}). Write or copy it again."
            ) from None
        yield array

    def start_of(self, array: Any) -> tuple[Path, int] | None:
        return (Path(array.filename), array.offset) if array.flags.c_contiguous else None

    def place(self, entry: str) -> str:
        return os.path.realpath(f"{self.path}/{entry}")


class RawStore(FolderStore):
    """A system that has only text files, with a frame on each line. It is one set, held in memory."""

    def __init__(self, folder: str, names: list[str]) -> None:
        super().__init__(folder, names)
        tables = [name for name in self.entries if name.endswith(".raw") and name not in self.read_entries]
        self.entries += [f"./{name}" for name in tables]
        self.read_entries += tables
        self.files += [f"{folder}/{name}" for name in tables]
        self._tables: Arrays = {}

    @contextmanager
    def array(self, entry: str) -> Iterator[Any]:
        if entry not in self._tables:
            try:
                self._tables[entry] = np.loadtxt(Path(self.path, entry), ndmin=2, encoding="utf-8-sig")
            except (OSError, ValueError) as error:
                raise InputError(f"{Path(self.path, entry)}: not a table of numbers ({error}).") from None
        yield self._tables[entry]

    def start_of(self, array: Any) -> None:
        return None


class Hdf5Store(SystemStore):
    """A system in a group of an HDF5 file."""

    def __init__(self, file: Path, group: str, entries: list[str]) -> None:
        self.file, self.group, self.entries, self.files = file, group, entries, [str(file)]
        self.path = f"{file}#{group.rstrip('/')}"

    def words(self, entry: str) -> list[str]:
        with self.array(entry) as array:
            return [w.decode() if isinstance(w, bytes) else str(w) for w in np.ravel(array[()]).tolist()]

    @contextmanager
    def array(self, entry: str) -> Iterator[Any]:
        with _open_hdf5(self.file) as file:
            if not isinstance(array := file[self.group].get(entry), h5py.Dataset):
                raise InputError(f"{self.path}/{entry}: is no array. Export the system again.")
            check_stored_size(array)
            yield array

    def start_of(self, array: Any) -> tuple[Path, int] | None:
        offset = array.id.get_offset()
        is_plain = offset is not None and array.id.get_storage_size() == array.nbytes
        return (Path(array.file.filename), offset) if is_plain else None

    def place(self, entry: str) -> str:
        return f"{self.file.resolve()}#{self.group.rstrip('/')}/{entry}"


@contextmanager
def _open_hdf5(path: Path) -> Iterator[h5py.File]:
    try:
        with h5py.File(path, "r", locking=False) as file:
            yield file
    except OSError as error:
        raise InputError(f"{path}: not a whole HDF5 file ({error}). Write or copy it again.") from None


def folder_stores(root: Path, numeric_order: bool = True) -> list[FolderStore]:
    """Returns every system in or below `root`, in the order of their paths. Links add no second copy."""
    stores, seen = [], set()
    for folder, children, files in os.walk(root, followlinks=True):
        if (place := os.path.realpath(folder)) in seen:
            children.clear()
            continue
        seen.add(place)
        has_sets = any(child.startswith("set.") for child in children)
        if "type.raw" in files:
            is_raw = "coord.raw" in files and not has_sets
            stores.append((RawStore if is_raw else FolderStore)(folder, children + files))
        elif has_sets:
            raise InputError(
                f"{folder}: has set.* folders but no type.raw. Add that file, with the type number of each "
                "atom."
            )
        below = (child for child in children if not child.startswith(("set.", ".")))
        children[:] = in_order(below, numeric_order)
    return stores


def hdf5_stores(path: Path, group: str, numeric_order: bool = True) -> list[SystemStore]:
    """Returns every system in or below one group of the file."""
    systems = cached_for_files(["hdf5 systems", group], [path], lambda: _hdf5_systems(path, group))
    entries = dict(systems)
    names = in_order(entries) if numeric_order else list(entries)
    return [Hdf5Store(path, name, entries[name]) for name in names]


def _hdf5_systems(path: Path, group: str) -> list[Any]:
    """Returns the name and the entries of each system's group, as JSON data."""

    def entries(system: h5py.Group) -> list[str]:
        sets = [name for name in system if name.startswith("set.")]
        return sorted([*system, *(f"{name}/{entry}" for name in sets for entry in system[name])])

    with _open_hdf5(path) as file:
        if group not in file or not isinstance(top := file[group], h5py.Group):
            raise InputError(f"{path}: has no group '{group}'. {suggest(group, file)}")
        names = ["."]
        top.visit(names.append)
        groups = [top[name] for name in sorted(names) if not name.endswith(".npy")]
        return [[g.name, entries(g)] for g in groups if isinstance(g, h5py.Group) and "type.raw" in g]

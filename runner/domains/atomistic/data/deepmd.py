"""Reads DeePMD-kit's systems: folders of .npy or .raw files, or their mirror in HDF5.

No file is held open.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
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
from runner.domains.atomistic.data.conventions import ReadOptions, converted
from runner.domains.atomistic.data.frames import FrameSet, StoredFrame, standard_name

MOST_UNNAMED_TYPES = 256


class SystemStore(ABC):
    """Gives access to the entries of one system, by their names relative to it."""

    path: str
    entries: list[str]
    files: list[str]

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
            raise InputError(f"{self.path}/{entry}: not a whole .npy file of numbers ({error}).") from None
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
        raise InputError(f"{path}: not a whole HDF5 file ({error}).") from None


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
            raise InputError(f"{folder}: has set.* folders but no type.raw.")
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


def read_sets(store: SystemStore, reading: ReadOptions) -> list["DeepmdSet"]:
    """Returns the sets of one system, in the order of their names."""
    settings = ["deepmd", store.path, store.entries, reading.stored_as]
    types, names, counts = cached_for_files(settings, store.files, lambda: _index(store, reading))
    by_set = dict(counts)
    folders = in_order(by_set, reading.numeric_order)
    return [DeepmdSet(store, folder, np.array(types), names, reading, by_set[folder]) for folder in folders]


def _index(store: SystemStore, reading: ReadOptions) -> list[Any]:
    """Checks a system, and returns its types, their names and each set's `counts`, as JSON data."""
    types = _integers(store.words("type.raw"), f"{store.path}/type.raw", smallest=0)
    names = store.words("type_map.raw") if "type_map.raw" in store.entries else None
    if names is not None and not 0 < len(set(names)) == len(names):
        raise InputError(f"{store.path}/type_map.raw: expected distinct names, found {names}.")
    folders = [entry for entry in store.entries if entry.startswith("set.") and "/" not in entry]
    if isinstance(store, RawStore):
        folders = ["."]
    if not folders:
        raise InputError(f"{store.path}: has no set.* folder, so no frames.")
    sets = [DeepmdSet(store, folder, types, names, reading) for folder in folders]
    if len({frames.is_mixed for frames in sets}) > 1:
        raise InputError(f"{store.path}: real_atom_types.npy must be in all sets or in none.")
    return [types.tolist(), names, [[folder, s.counts] for folder, s in zip(folders, sets, strict=True)]]


def _integers(values: Any, where: str, smallest: int) -> np.ndarray:
    """Returns the values as integers from `smallest` upwards, or raises an error that names `where`."""
    try:
        numbers = np.array(values, dtype=np.float64)
    except ValueError as error:
        raise InputError(f"{where}: expected integers separated by white space ({error}).") from None
    if (
        not numbers.size
        or not ((numbers == numbers.round()) & (smallest <= numbers) & (numbers < 2**31)).all()
    ):
        raise InputError(f"{where}: expected integers from {smallest} upwards.")
    return numbers.astype(np.int64)


class DeepmdSet(FrameSet):
    """One `set.*` of a system, whose frames all have room for equally many atoms."""

    def __init__(
        self,
        store: SystemStore,
        folder: str,
        types: np.ndarray,
        names: list[str] | None,
        reading: ReadOptions,
        counts: list[Any] | None = None,
    ) -> None:
        """Opens the set `folder`. `counts` are its cached numbers of frames, types and atoms by frame."""
        self.store, self.types, self.names = store, types, names
        self.path = f"{store.path}/{folder}".removesuffix("/.")
        self.periodic = ("nopbc" not in store.entries,) * 3
        # In reverse order, so that atom_x wins over atomic_x.
        stems = {
            entry: entry[len(folder) + 1 :].rsplit(".", 1)[0]
            for entry in reversed(store.entries)
            if entry.startswith(f"{folder}/")
        }
        self.stored_as, self.tells_charges = reading.stored_as, reading.charge_and_spin
        self._factors = reading.factors({})
        self.stored_names = {stem: standard_name(stem, self.stored_as) for stem in stems.values()}
        self.entries = {name: entry for entry, stem in stems.items() if (name := self.stored_names[stem])}
        self.first_with = dict.fromkeys(self.entries, 0)
        self._on_disk: dict[str, tuple[Path, int, np.dtype, int]] = {}
        self.is_mixed = "real_atom_types" in self.entries
        self.counts = counts or self._count()
        self.num_frames, self.num_types, sizes = self.counts
        self.sizes = np.full(self.num_frames, sizes)

    def _count(self) -> list[Any]:
        """Reads the `counts` from the files."""
        types, names = self.types, self.names
        self.num_frames = self._count_frames()
        every_type = self._whole("real_atom_types", len(types), smallest=-1) if self.is_mixed else types[None]
        self.num_types = int(every_type.max()) + 1
        if self.num_types > max(len(names or ()), MOST_UNNAMED_TYPES):
            raise InputError(
                f"{self.locate('type')}: type {self.num_types - 1} has no name. Number the types from 0, "
                "in the order of type_map.raw."
            )
        return [self.num_frames, self.num_types, (every_type >= 0).sum(1).tolist()]

    def _count_frames(self) -> int:
        if "coord" not in self.entries:
            raise InputError(f"{self.path}: has no coord.npy, so no frames.")
        if self.periodic[0] and "box" not in self.entries:
            raise InputError(f"{self.path}: has no box.npy. Add it, or an empty file nopbc beside type.raw.")
        with self.store.array(self.entries["coord"]) as coord:
            num_frames = coord.shape[0] if coord.ndim > 1 else 1
            if not coord.size or coord.size != num_frames * 3 * len(self.types):
                raise InputError(
                    f"{self.locate('coord')}, frame 0: the shape is {coord.shape}, but the {len(self.types)} "
                    f"atoms of type.raw need (frames, {3 * len(self.types)})."
                )
        return num_frames

    def _rows(self, name: str, rows: int | slice) -> np.ndarray:
        """Reads some frames of an array, and notes where on disk it starts."""
        with self.store.array(self.entries[name]) as array:
            if array.dtype.kind not in "fiub":
                raise InputError(f"{self.locate(name)}: holds {array.dtype}, not real numbers.")
            if not array.size or array.size % self.num_frames:
                raise InputError(
                    f"{self.locate(name)}, frames 0 to {self.num_frames - 1}: the shape {array.shape} does "
                    f"not divide into the {self.num_frames} frames of coord.npy."
                )
            if start := self.store.start_of(array):
                self._on_disk[name] = *start, array.dtype, array.size // self.num_frames
            if array.shape[:1] != (self.num_frames,):
                array = np.reshape(array, (self.num_frames, -1))
            return np.array(array[rows])

    def _row(self, name: str, index: int) -> np.ndarray:
        """Reads one frame of an array.

        The headers are parsed only once, as that takes longer than a frame.
        """
        if name not in self._on_disk:
            return self._rows(name, index)
        file, start, dtype, width = self._on_disk[name]
        size = width * dtype.itemsize
        descriptor = os.open(file, os.O_RDONLY)
        try:  # Five times as fast as np.fromfile.
            content = os.pread(descriptor, size, start + index * size)
        finally:
            os.close(descriptor)
        if len(content) < size:
            raise InputError(f"{self.locate(name)}, frame {index}: the file has been cut short. Restore it.")
        return np.frombuffer(content, dtype)

    def _whole(self, name: str, width: int, smallest: int) -> np.ndarray:
        """Reads all frames of an array of integers, as (frames, width)."""
        values = self._rows(name, slice(None)).reshape(self.num_frames, -1)
        if values.shape[1] != width:
            raise InputError(f"{self.locate(name)}, frame 0: has {values.shape[1]} numbers, not {width}.")
        return _integers(values, self.locate(name), smallest)

    def load(self, index: int, names: Collection[str]) -> StoredFrame:
        wanted = {"coord", *names}
        if self.periodic[0]:
            wanted.add("box")
        arrays = {name: self._row(name, index) for name in sorted(wanted & self.entries.keys())}
        types = self._row("real_atom_types", index).ravel().astype(np.int64) if self.is_mixed else self.types
        return StoredFrame(types, self.periodic, converted(arrays, self._factors))

    def locate(self, name: str) -> str:
        if name == "type" and self.is_mixed:
            name = "real_atom_types"
        if name in ("type", "type_map"):
            return f"{self.store.path}/{name}.raw"
        entry = self.entries.get(name, "").removeprefix("./")
        return f"{self.store.path}/{entry}" if entry else self.path

    def place(self) -> str:
        return self.store.place(self.entries["coord"])

    def copies(self) -> np.ndarray:
        if "numb_copy" not in self.entries:
            return super().copies()
        return self._whole("numb_copy", 1, smallest=0).ravel()

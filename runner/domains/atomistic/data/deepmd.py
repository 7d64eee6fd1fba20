"""Checks DeePMD-kit's systems and reads their frames. `deepmd_stores.py` opens the files."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from runner.base.paths import in_order
from runner.base.stamps import cached_for_files
from runner.contracts import InputError
from runner.domains.atomistic.data.conventions import ReadOptions, converted
from runner.domains.atomistic.data.deepmd_stores import RawStore, SystemStore
from runner.domains.atomistic.data.frames import FrameSet, StoredFrame, standard_name

MOST_UNNAMED_TYPES = 256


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
    folders = ["."] if isinstance(store, RawStore) else store.set_folders
    if not folders:
        raise InputError(
            f"{store.path}: has no set.* folder, so no frames. Put its arrays into a folder such as set.000."
        )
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
        every_type = (
            self._all_integers("real_atom_types", len(types), smallest=-1) if self.is_mixed else types[None]
        )
        self.num_types = int(every_type.max()) + 1
        if self.num_types > max(len(names or ()), MOST_UNNAMED_TYPES):
            raise InputError(
                f"{self.locate('type')}: type {self.num_types - 1} has no name. Number the types from 0, "
                "in the order of type_map.raw."
            )
        return [self.num_frames, self.num_types, (every_type >= 0).sum(1).tolist()]

    def _count_frames(self) -> int:
        if "coord" not in self.entries:
            raise InputError(f"{self.path}: has no coord.npy, so no frames. Add it, or remove this set.")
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

    def _all_integers(self, name: str, width: int, smallest: int) -> np.ndarray:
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
        return self._all_integers("numb_copy", 1, smallest=0).ravel()

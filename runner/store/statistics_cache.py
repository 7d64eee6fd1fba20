"""Keeps data statistics in `stats.h5`, keyed by the data's fingerprint and every setting that matters.

Readers take no lock. A writer copies the file, adds to the copy and renames it, so no reader sees a part.
"""

import hashlib
import io
import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from runner.base.errors import InputError
from runner.base.fingerprint import fingerprint
from runner.base.followed import present
from runner.base.locks import Lock
from runner.contracts import Arrays
from runner.store.files import safe_name, write_atomically
from runner.store.upgrade import FORMAT, refuse_unknown_format

log = logging.getLogger(__name__)
_MAX_ENTRY_BYTES = 16 << 30


@dataclass(frozen=True)
class Entry:
    """Identifies one statistic in the cache: its name, and the JSON data that its values depend on."""

    name: str
    key: Mapping[str, Any]

    @property
    def group(self) -> str:
        """The path of its HDF5 group."""
        return f"{safe_name(self.name)}/{fingerprint([self.name, self.key])}"


def _checksum(arrays: Arrays) -> str:
    digest = hashlib.sha256()
    for name, values in arrays.items():
        digest.update(f"{name}{values.shape}{values.dtype}".encode() + values.tobytes())
    return digest.hexdigest()


class StatisticsFile:
    """A statistics cache, which any number of runs may use at once."""

    def __init__(self, path: Path) -> None:
        self._path = path

    @property
    def path(self) -> Path:
        return present(self._path)

    def read(self, entries: Sequence[Entry]) -> list[Arrays | None]:
        """Returns the arrays of each entry, or None for one that is absent, incomplete or altered."""
        try:
            with h5py.File(self.path, "r", locking=False) as file:
                self._check_ownership(file)
                return [_read_group(file, entry.group) for entry in entries]
        except OSError:
            return [None] * len(entries)

    def add(self, entries: Sequence[Entry], values: Sequence[Arrays]) -> None:
        """Adds the `values` of these entries, and keeps all intact entries that the file has."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with Lock(self.path.with_name(f".{self.path.name}.lock")):
                # Another run may have added the same while this one was measuring.
                found = self.read(entries)
                if None in found:
                    write_atomically(self.path, self._with_entries(entries, values))
        except (PermissionError, NotADirectoryError, FileExistsError, IsADirectoryError) as error:
            raise InputError(
                f"stats.file={self.path} cannot be written ({error}). Choose another."
            ) from error

    def _with_entries(self, entries: Sequence[Entry], values: Sequence[Arrays]) -> bytes:
        """Returns the bytes of the file with these entries added."""
        groups = self._intact_groups()
        for entry, arrays in zip(entries, values, strict=True):
            groups[entry.group] = json.dumps(entry.key, sort_keys=True), arrays
        buffer = io.BytesIO()
        with h5py.File(buffer, "w") as file:
            file.attrs["runner_format"] = FORMAT
            for name, (key, arrays) in groups.items():
                group = file.create_group(name)
                group.attrs.update(key=key, names=json.dumps(list(arrays)), sha256=_checksum(arrays))
                for index, array in enumerate(arrays.values()):
                    group[str(index)] = array
        return buffer.getvalue()

    def _intact_groups(self) -> dict[str, tuple[str, Arrays]]:
        """Returns the key and arrays of each intact entry. A file that cannot be read is set aside."""
        if not self.path.exists():
            return {}
        if self.path.is_dir():
            raise IsADirectoryError("it is a folder")
        try:
            with h5py.File(self.path, "r", locking=False) as file:
                found = {f"{a}/{b}": _read_group(file, f"{a}/{b}") for a in file for b in file[a]}
                return {name: (file[name].attrs["key"], v) for name, v in found.items() if v is not None}
        except (OSError, KeyError, RuntimeError):
            aside = self.path.replace(self.path.with_name(f"{self.path.name}.damaged"))
            log.warning(
                "%s cannot be read, so it is rebuilt. The old file is kept as %s.", self.path, aside.name
            )
            return {}

    def _check_ownership(self, file: h5py.File) -> None:
        if "runner_format" not in file.attrs:
            raise InputError(f"stats.file={self.path} is another program's file. Choose a new path.")
        refuse_unknown_format(int(file.attrs["runner_format"]), self.path)


def _read_group(file: h5py.File, name: str) -> Arrays | None:
    try:
        group = file[name]
        datasets = {key: group[str(index)] for index, key in enumerate(json.loads(group.attrs["names"]))}
        if sum(dataset.nbytes for dataset in datasets.values()) > _MAX_ENTRY_BYTES:
            return None
        arrays = {key: np.asarray(dataset[()]) for key, dataset in datasets.items()}
        return arrays if _checksum(arrays) == group.attrs["sha256"] else None
    except (KeyError, OSError, ValueError, RuntimeError):
        return None

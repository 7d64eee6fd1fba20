"""`index.json`: the data files' indexes and fingerprints, so that a later start need not read the files."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from runner.base.errors import InputError
from runner.base.fingerprint import fingerprint
from runner.store.files import read_json, to_json, write_atomically
from runner.store.upgrade import FORMAT


class IndexFile:
    """Only a short cut: whatever is wrong with it, the work is just done again."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.entries = self._read()
        self._num_stored = len(self.entries)

    def _read(self) -> dict[str, Any]:
        with suppress(InputError, KeyError):
            stored = read_json(self._path, "index")
            if stored["sha256"] == fingerprint(stored["entries"]):
                return stored["entries"]
        return {}

    def save(self) -> None:
        if len(self.entries) > self._num_stored:
            with suppress(OSError), FileLock(self._path.with_name(f".{self._path.name}.lock")):
                self._write(self._read() | self.entries)  # Runs may share the file.

    def _write(self, entries: Mapping[str, Any]) -> None:
        content = {"format": FORMAT, "sha256": fingerprint(entries), "entries": entries}
        write_atomically(self._path, to_json(content).encode())
        self._num_stored = len(self.entries)

"""Writes log files in the JSON Lines format, such as `metrics.jsonl`."""

import os
from pathlib import Path
from typing import Any

from runner.store.files import to_json

LogEntry = dict[str, Any]


class LogFile:
    """Appends log entries to a file, one JSON object on each line.

    Opening the file cuts it back to `keep_bytes`, its length at the checkpoint from which the run continues.
    The run will write the later entries again.
    """

    def __init__(self, path: Path, keep_bytes: int) -> None:
        self._file = path.open("a+b")
        self._file.seek(0)
        # Only whole lines are kept, even if the file is shorter than expected.
        self._file.truncate(self._file.read(keep_bytes).rfind(b"\n") + 1)

    def add(self, entry: LogEntry) -> None:
        """Appends an entry, and flushes it so that other processes can read it at once."""
        self._file.write(to_json(entry).encode() + b"\n")
        self._file.flush()

    def sync(self) -> int:
        """Forces the entries onto the disk, and returns the file's length in bytes."""
        os.fsync(self._file.fileno())
        return os.fstat(self._file.fileno()).st_size

    def close(self) -> None:
        """Closes the file."""
        self._file.close()

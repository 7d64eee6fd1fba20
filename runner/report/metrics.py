"""Files of one JSON object a line, such as `metrics.jsonl`."""

import os
from pathlib import Path
from typing import Any

from runner.store.files import to_json

LogEntry = dict[str, Any]


class LogFile:
    def __init__(self, path: Path, keep_bytes: int) -> None:
        """Drops the rows after the checkpoint from which the run continues, as they will be written again."""
        self._file = path.open("a+b")
        self._file.seek(0)
        # Up to the end of a line, even if the file was cut.
        self._file.truncate(self._file.read(keep_bytes).rfind(b"\n") + 1)

    def add(self, row: LogEntry) -> None:
        self._file.write(to_json(row).encode() + b"\n")
        self._file.flush()

    def sync(self) -> int:
        """Makes the rows so far durable, and returns their length in bytes."""
        os.fsync(self._file.fileno())
        return os.fstat(self._file.fileno()).st_size

    def close(self) -> None:
        self._file.close()

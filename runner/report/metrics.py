"""Files of one JSON object a line, such as `metrics.jsonl`."""

import json
import os
from pathlib import Path
from typing import Any

from runner.store.files import to_json

Row = dict[str, Any]


def read_rows(path: Path) -> list[Row]:
    """Leaves out a last line that a running or killed job has not finished."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines if line.strip()]


class RowFile:
    def __init__(self, path: Path, keep_bytes: int) -> None:
        """Drops the rows after the checkpoint from which the run continues, as they will be written again."""
        self._file = path.open("ab")
        self._file.truncate(min(keep_bytes, path.stat().st_size))

    def add(self, row: Row) -> None:
        self._file.write(to_json(row).encode() + b"\n")
        self._file.flush()

    def sync(self) -> int:
        """Makes the rows so far durable, and returns their length in bytes."""
        os.fsync(self._file.fileno())
        return os.fstat(self._file.fileno()).st_size

    def close(self) -> None:
        self._file.close()

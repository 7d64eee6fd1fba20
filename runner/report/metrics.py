"""`metrics.jsonl`: one JSON object a line."""

import json
import os
from pathlib import Path
from typing import Any

Row = dict[str, Any]


def read_rows(path: Path) -> list[Row]:
    """Leaves out a last line that a running or killed job has not finished."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines if line.strip()]


class MetricsFile:
    def __init__(self, path: Path, keep_bytes: int) -> None:
        """Drops the rows after the checkpoint from which the run continues, as they will be written again."""
        self.path = path
        self._file = path.open("ab")
        self._file.truncate(min(keep_bytes, path.stat().st_size))
        self.rows = read_rows(path)

    def add(self, line: str) -> None:
        self._file.write(line.encode() + b"\n")
        self._file.flush()
        self.rows.append(json.loads(line))

    def sync(self) -> int:
        """Makes the rows so far durable, and returns their length in bytes."""
        os.fsync(self._file.fileno())
        return os.fstat(self._file.fileno()).st_size

    def close(self) -> None:
        self._file.close()

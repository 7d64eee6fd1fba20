"""Reads and writes a run's files. A crash in writing leaves the old content or the new, never a part."""

import hashlib
import json
import math
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from runner.base.drafts import replacing
from runner.base.errors import InputError
from runner.base.heartbeat import beat
from runner.store.upgrade import FORMAT, Kind, upgraded

_MAX_JSON_BYTES = 64 << 20


def write_durably(path: Path, content: bytes | Iterable[bytes]) -> str:
    """Writes a file, waits until it is on the disk, and returns the SHA-256 of its content."""
    digest = hashlib.sha256()
    with path.open("wb") as file:
        for part in [content] if isinstance(content, bytes) else content:
            file.write(part)
            digest.update(part)
            beat()
        file.flush()
        os.fsync(file.fileno())
    return digest.hexdigest()


def write_atomically(path: Path, content: bytes | Iterable[bytes]) -> None:
    """Writes a file beside `path`, and then renames it."""
    with replacing(path) as draft, draft.open("wb") as file:
        for part in [content] if isinstance(content, bytes) else content:
            file.write(part)
            beat()


def to_json(value: Any, indent: int | None = None) -> str:
    """Returns strict JSON, in which a number that is not finite becomes null."""
    return json.dumps(_finite(value), indent=indent, ensure_ascii=False)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_json(path: Path, value: dict[str, Any]) -> None:
    """Writes a JSON file atomically, marked with today's format."""
    write_atomically(path, (to_json({"format": FORMAT, **value}, indent=2) + "\n").encode())


class DamagedFile(InputError):
    """A stored file that is missing, cut short or altered."""


def read_json(
    path: Path, kind: Kind, is_intact: Callable[[dict[str, Any]], bool] | None = None
) -> dict[str, Any]:
    """Reads a JSON file that a run stored, and upgrades it to today's format.

    `is_intact` tests the content as it was stored, for a file that holds its own checksum.
    """
    try:
        with path.open("rb") as file:
            stored = json.loads(file.read(_MAX_JSON_BYTES))
        if int(stored["format"]) <= FORMAT and is_intact and not is_intact(stored):
            raise DamagedFile(f"{path} does not match its checksum.")
        return {"format": FORMAT, **upgraded(kind, stored, path)}
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamagedFile(f"{path} cannot be read ({error!r}).") from error


def safe_name(text: str) -> str:
    """Turns a name that a user chose into one harmless file name."""
    return re.sub(r"[^\w+-]", "_", text)[:120]

"""Computes digests that identify data by its content, regardless of its path and its file times."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from runner.base.heartbeat import beat
from runner.base.stamps import PathLike, cached_for_files

WHOLE_FILE_BYTES = 1 << 30
BLOCK_BYTES = 1 << 20


def fingerprint(settings: object, files: Iterable[PathLike] = ()) -> str:
    """Returns a digest (32 hex digits) of the JSON data `settings` and of the content of `files`, in order.

    The files' paths are not part of it. Of a file larger than 1 GiB, the digest covers the size and 1024
    evenly spaced blocks of 1 MiB.
    """
    paths = list(files)
    return cached_for_files(["fingerprint", settings], paths, lambda: _digest(settings, paths))


def _digest(settings: object, files: Iterable[PathLike]) -> str:
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for path in map(Path, files):
        size = path.stat().st_size
        digest.update(size.to_bytes(8, "little"))
        with path.open("rb") as file:
            for offset in _block_offsets(size):
                file.seek(offset)
                digest.update(file.read(BLOCK_BYTES))
                beat()
    return digest.hexdigest()[:32]


def _block_offsets(size: int) -> Iterable[int]:
    """Returns the offsets of the blocks to hash in a file of `size` bytes."""
    if size <= WHOLE_FILE_BYTES:
        return range(0, size, BLOCK_BYTES)
    num_blocks = WHOLE_FILE_BYTES // BLOCK_BYTES
    return (index * (size - BLOCK_BYTES) // (num_blocks - 1) for index in range(num_blocks))

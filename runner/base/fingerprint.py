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


def file_checksum(path: PathLike, max_bytes: int | None = None) -> str:
    """Returns the SHA-256 of a file. Of one larger than `max_bytes`, it reads that much in spaced blocks."""
    digest = hashlib.sha256()
    _add_blocks(digest, Path(path), max_bytes)
    return digest.hexdigest()


def _digest(settings: object, files: Iterable[PathLike]) -> str:
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for path in map(Path, files):
        digest.update(path.stat().st_size.to_bytes(8, "little"))
        _add_blocks(digest, path, WHOLE_FILE_BYTES)
    return digest.hexdigest()[:32]


def _add_blocks(digest: "hashlib._Hash", path: Path, max_bytes: int | None) -> None:
    with path.open("rb") as file:
        for offset in _block_offsets(path.stat().st_size, max_bytes):
            file.seek(offset)
            digest.update(file.read(BLOCK_BYTES))
            beat()


def _block_offsets(size: int, max_bytes: int | None) -> Iterable[int]:
    """Returns the offsets of the blocks to hash in a file of `size` bytes. They include both of its ends."""
    if max_bytes is None or size <= max(max_bytes, 2 * BLOCK_BYTES):
        return range(0, size, BLOCK_BYTES)
    num_blocks = max(max_bytes // BLOCK_BYTES, 2)
    return (index * (size - BLOCK_BYTES) // (num_blocks - 1) for index in range(num_blocks))

"""Refuses arrays whose header claims far more than their file holds, before memory is spent on them."""

from pathlib import Path
from typing import Any

from runner.base.errors import InputError

# Deflate shrinks nothing by more than about a thousand.
MOST_COMPRESSION = 2000
UNCHECKED_BYTES = 64 << 20


def check_stored_size(dataset: Any) -> None:
    """`dataset` is h5py's. The library would read all that was never written as zeros."""
    path, stored = Path(dataset.file.filename), dataset.id.get_storage_size()
    for name in {source.file_name for source in dataset.virtual_sources()} if dataset.is_virtual else ():
        source = path if name == "." else path.parent / name
        if not source.is_file():
            raise InputError(f"{path}: '{dataset.name}' lies in {source}, which is missing. Copy that too.")
        stored += source.stat().st_size
    if dataset.nbytes > MOST_COMPRESSION * stored + UNCHECKED_BYTES:
        raise InputError(
            f"{path}: '{dataset.name}' claims {dataset.nbytes} bytes, which the file does not hold. "
            "Export it again."
        )

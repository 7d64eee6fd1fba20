"""Detects incomplete HDF5 datasets, and files that HDF5 cannot open for want of a lock."""

import fcntl
from pathlib import Path
from typing import Any

from runner.base.errors import InputError

# Deflate compresses by a factor of about 1000 at most.
MAX_COMPRESSION_RATIO = 2000
UNCHECKED_BYTES = 64 << 20


def refuse_unlockable(path: Path) -> None:
    """Raises an `InputError` if HDF5 cannot lock a file, which NetCDF reports only as "HDF error"."""
    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            raise InputError(
                f"{path} cannot be read, and cannot be locked ({error.strerror}). If the file is intact, set "
                "HDF5_USE_FILE_LOCKING=FALSE in the environment before Python starts."
            ) from error


def check_stored_size(dataset: Any) -> None:
    """Raises an `InputError` if the shape of an `h5py.Dataset` claims far more data than its file holds.

    HDF5 reads unwritten data as zeros, without any error. It does the same for a virtual dataset whose
    source file is missing, so that is refused too.
    """
    path = Path(dataset.file.filename)
    stored = dataset.id.get_storage_size()
    if dataset.is_virtual:
        for name in {source.file_name for source in dataset.virtual_sources()}:
            file = path if name == "." else path.parent / name
            if not file.is_file():
                raise InputError(f"{path}: '{dataset.name}' lies in {file}, which is missing. Copy that too.")
            stored += file.stat().st_size
    if dataset.nbytes > MAX_COMPRESSION_RATIO * stored + UNCHECKED_BYTES:
        raise InputError(
            f"{path}: '{dataset.name}' claims {dataset.nbytes} bytes, which the file does not hold. The "
            "file is incomplete: write it again."
        )

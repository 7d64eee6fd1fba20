"""Explains the error that a full temporary folder gives while data is unpacked there."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from runner.base.errors import NO_SPACE, RunError


@contextmanager
def unpacking_to_scratch() -> Iterator[None]:
    """Turns a lack of room into a `RunError` that names the folder and the option `data.scratch_gb`."""
    try:
        yield
    except OSError as error:
        if error.errno not in NO_SPACE:
            raise
        raise RunError(
            f"The temporary folder {tempfile.gettempdir()} is full. Name another in TMPDIR, or lower "
            "data.scratch_gb."
        ) from error

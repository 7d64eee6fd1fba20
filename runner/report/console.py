"""The package's log, on the console and in `run.log`."""

import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

from tqdm import tqdm

_LOGGER = logging.getLogger("runner")


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        if (console := sys.stdout) is not None:
            encoding = getattr(console, "encoding", None) or "utf-8"
            with suppress(OSError, ValueError):  # A terminal that has gone away must not end the run.
                tqdm.write(
                    (prefix + record.getMessage()).encode(encoding, "replace").decode(encoding), console
                )
                console.flush()


@contextmanager
def _attached(handler: logging.Handler) -> Iterator[None]:
    level, propagates = _LOGGER.level, _LOGGER.propagate
    _LOGGER.addHandler(handler)
    _LOGGER.setLevel(logging.DEBUG)
    _LOGGER.propagate = False
    try:
        yield
    finally:
        _LOGGER.removeHandler(handler)
        _LOGGER.setLevel(level)
        _LOGGER.propagate = propagates
        handler.close()


@contextmanager
def logging_to_console(is_main: bool) -> Iterator[None]:
    """The other ranks would only repeat rank 0. Details, at level DEBUG, go to the file alone."""
    with _attached(_AboveProgressBar(logging.INFO) if is_main else logging.NullHandler()):
        yield


@contextmanager
def logging_to_file(path: Path) -> Iterator[None]:
    handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    with _attached(handler):
        yield


def in_a_line(values: Mapping[str, float | None], most: int = 4) -> str:
    """The first few that exist."""
    present = {name: value for name, value in values.items() if value is not None}
    return "  ".join(f"{name} {value:.4g}" for name, value in islice(present.items(), most))

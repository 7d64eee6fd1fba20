"""Sends the package's log messages to the console and to `run.log`."""

import logging
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import islice, takewhile
from pathlib import Path

from tqdm import tqdm

from runner.base.secrets import masked

_LOGGER = logging.getLogger("runner")


class _AboveProgressBar(logging.Handler):
    """Prints each message above the progress bar, and replaces characters that the console cannot show."""

    def emit(self, record: logging.LogRecord) -> None:
        console = sys.stdout
        if console is None:
            return
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        encoding = getattr(console, "encoding", None) or "utf-8"  # A redirected stdout may have none.
        with suppress(OSError, ValueError):  # A terminal that has gone away must not end the run.
            text = prefix + masked(record.getMessage())
            tqdm.write(text.encode(encoding, "replace").decode(encoding), console)
            console.flush()


class _WithoutSecrets(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return masked(super().format(record))


@contextmanager
def _attached(handler: logging.Handler) -> Iterator[None]:
    """Sends the package's messages to `handler`, and not to the root logger, within a `with` block."""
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
    """Prints messages from level INFO up, within a `with` block.

    Only the main rank prints, since the other ranks would repeat the same messages.
    """
    with _attached(_AboveProgressBar(logging.INFO) if is_main else logging.NullHandler()):
        yield


@contextmanager
def logging_to_file(path: Path) -> Iterator[None]:
    """Appends all messages to `path`, including those of level DEBUG, within a `with` block."""
    handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(_WithoutSecrets("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    with _attached(handler):
        yield


def printable(text: str) -> str:
    """Returns `text` with escapes such as `\\x1b` for its control characters, except line breaks and tabs."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def format_metrics(values: Mapping[str, float | None], limit: int = 4) -> str:
    """Formats the first `limit` values that are not None as one line, such as `loss 0.12  lr 0.001`.

    If the values begin with pairs of a metric and its baseline, up to five such pairs are shown.
    """
    present = {name: value for name, value in values.items() if value is not None}
    names = list(present)[:10]
    paired = takewhile(
        lambda pair: pair[1] == f"baseline/{pair[0]}", zip(names[::2], names[1::2], strict=False)
    )
    limit = max(limit, 2 * len(list(paired)))
    return "  ".join(f"{name} {value:.4g}" for name, value in islice(present.items(), limit))

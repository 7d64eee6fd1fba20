"""Defines the errors that are shown as a short message, without a traceback."""

import difflib
import errno
import importlib
import re
import signal
import sys
import traceback
from collections.abc import Iterable
from contextlib import suppress
from types import ModuleType

from runner.base.secrets import masked


class RunError(Exception):
    """Raised when a run cannot continue, for a reason that the message explains in full."""

    exit_status = 1
    on_all_ranks = False
    """Whether all ranks raise the error together, so that their collective calls still match."""
    between_steps = False
    """Whether the error came between two steps, so that the run's state is consistent and can be saved."""

    def __str__(self) -> str:
        return masked(super().__str__())


class InputError(RunError):
    """Raised for a mistake in the config or the data. The command ends with status 2 and no traceback.

    The message should name the key or file, say what is wrong, and say how to fix it.
    """

    exit_status = 2


def error_with_status(message: str, exit_status: int) -> RunError:
    """Returns an error with a given exit status, for a failure in another process or a stop by a signal."""
    error = InputError(message) if exit_status == InputError.exit_status else RunError(message)
    error.exit_status = exit_status
    return error


def explain(error: BaseException) -> tuple[str, int]:
    """Returns the message for the user and the exit status. Only an unexpected error gets a traceback."""
    if isinstance(error, RunError):
        return str(error), error.exit_status
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted without saving.", 128 + signal.SIGINT
    return masked(known_cause(error) or "".join(traceback.format_exception(error)).rstrip()), 1


def known_cause(error: BaseException) -> str | None:
    """Returns a message with advice if `error` means a full disk, a lack of memory or a lost connection.

    It matches the error's text, because C++ libraries raise the same exception type for all of these.
    """
    text = str(error).strip() if isinstance(error, OSError | RuntimeError | MemoryError) else ""
    line = text.partition("\n")[0][:300]
    is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    if "No usable temporary directory" in text:
        return f"The temporary folder is full ({line}). Free some space, or name another in TMPDIR."
    if "</torch_" in text:
        return f"Shared memory is full ({line}). Enlarge /dev/shm, or lower training.workers."
    if is_full or re.search("No space left on device|Disk quota exceeded|File too large", text):
        return f"The disk is full ({line}). Earlier checkpoints are intact: free some space, then resume."
    if isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory|bad_alloc", text):
        return (
            f"Out of memory ({line or 'on the host'}). Lower training.micro_batch_size, or try "
            "training.activation_checkpointing or a higher training.zero_stage: `tune` finds what fits."
        )
    if re.search("gloo/transport|NCCL (error|communicator)", text):
        return f"The connection to another rank was lost ({line}). The last checkpoint is intact."
    return None


def report(error: BaseException) -> int:
    """Prints the error's message to stderr, unless that is closed, and returns the exit status."""
    message, status = explain(error)
    prefix = "Error: " if status < 128 and (isinstance(error, RunError) or known_cause(error)) else ""
    with suppress(OSError):
        print(end="", flush=True)
    with suppress(OSError):
        print(prefix + message, file=sys.stderr, flush=True)
    return status


def suggest(word: object, choices: Iterable[object]) -> str:
    """Returns the end of an error message: the choice that is closest to `word`, and all valid choices."""
    names = [str(choice) for choice in choices]
    nearest = difflib.get_close_matches(str(word).lower(), names, n=1, cutoff=0.4)
    guess = f"Did you mean '{nearest[0]}'? " if nearest else ""
    return f"{guess}Valid: {', '.join(names) or 'none'}."


def import_extra(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency. If it is missing, raises an `InputError` with the install command."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"This needs the package {error.name}. In the project's folder, run: pip install '.[{extra}]'"
        ) from error

"""The failures that are told in a few lines, without a traceback."""

import difflib
import errno
import importlib
import signal
import sys
import traceback
from collections.abc import Iterable
from types import ModuleType


class RunError(Exception):
    """A run that cannot go on, for a reason that the message gives in full."""

    exit_status = 1
    on_all_ranks = False
    """Whether every rank raises it together, so that their collectives still match."""


class InputError(RunError):
    """A mistake in config or data. The message names the key or file, and the cure."""

    exit_status = 2


def error_with_status(message: str, exit_status: int) -> RunError:
    """An error that was raised in another process, or a stop by signal, whose status is 128 + its number."""
    error = InputError(message) if exit_status == InputError.exit_status else RunError(message)
    error.exit_status = exit_status
    return error


def explain(error: BaseException) -> tuple[str, int]:
    """What to tell the user, and the exit status. Only a failure that nobody foresaw gets a traceback."""
    if isinstance(error, RunError):
        return str(error), error.exit_status
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted without saving.", 128 + signal.SIGINT
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"The disk is full ({error}). Earlier checkpoints are intact: free some space, then resume.", 1
    return "".join(traceback.format_exception(error)).rstrip(), 1


def report(error: BaseException) -> int:
    """Tells the user, and returns the exit status."""
    message, status = explain(error)
    sys.stdout.flush()
    prefix = "Error: " if isinstance(error, RunError) and status < 128 else ""
    print(prefix + message, file=sys.stderr, flush=True)
    return status


def suggest(word: object, choices: Iterable[object]) -> str:
    """A sentence with the valid choice nearest to `word`, followed by all of them."""
    names = [str(choice) for choice in choices]
    nearest = difflib.get_close_matches(str(word).lower(), names, n=1, cutoff=0.4)
    guess = f"Did you mean '{nearest[0]}'? " if nearest else ""
    return f"{guess}Valid: {', '.join(names) or 'none'}."


def import_extra(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or says which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"This needs the package {error.name}. In the project's folder, run: pip install '.[{extra}]'"
        ) from error

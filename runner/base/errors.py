"""Defines the errors that are shown as a short message, without a traceback."""

import difflib
import errno
import importlib
import re
import signal
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import ModuleType

from runner.base.secrets import masked

NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
"""The error numbers of a full disk, an exceeded quota and a limit on the size of files."""
_NCCL = re.compile(r"NCCL (error|communicator)|\bnccl[A-Z]\w+(Error|Usage|Argument)\b|WorkNCCL\(")
_LOST = "The connection to another rank was lost ({}). The last checkpoint is intact."
_NO_MEMORY = (
    "Out of memory ({}). Lower training.micro_batch_size, or try training.activation_checkpointing or a "
    "higher training.zero_stage: `tune` finds what fits."
)
_NCCL_MESSAGES = {
    "/dev/shm|shared memory": (
        "NCCL cannot get shared memory ({}). Enlarge /dev/shm, in a container with --shm-size, or lower "
        "training.workers."
    ),
    "Duplicate GPU|Multiple Ranks are using the same GPU": (
        "NCCL has found two ranks on one GPU ({}). Start one rank for each GPU, and let each see all GPUs of "
        "its node: check CUDA_VISIBLE_DEVICES, and give srun --gpu-bind=none."
    ),
    "invalid device ordinal": (
        "NCCL cannot reach the GPU of another rank ({}). SLURM's --gpus-per-task hides the other GPUs of a "
        "node from each task: give srun --gpu-bind=none."
    ),
    "out of memory": _NO_MEMORY,
    "driver version is insufficient": (
        "NCCL needs a newer driver ({}). Update the driver, or install a torch built for an older CUDA."
    ),
    "no socket interface|No route to host|Network is unreachable|socket(Start|Poll)?Connect": (
        "NCCL cannot connect the ranks ({}). Unless another rank has failed first, set NCCL_SOCKET_IFNAME to "
        "a network interface that joins the nodes. `ip -brief address` lists them."
    ),
    "ibv_(reg_mr|create_cq|create_qp)": (
        "NCCL cannot set up InfiniBand ({}). Check that `ulimit -l` is unlimited within the job. "
        "NCCL_IB_DISABLE=1 uses the slower sockets."
    ),
    "ncclRemoteError|remote process exited|Connection (reset|closed)|Broken pipe|was aborted": _LOST,
    "": "NCCL has failed ({}). The last checkpoint is intact. Run again with NCCL_DEBUG=INFO for details.",
}
"""The message for an error of NCCL, by a pattern in its text. The first that matches applies."""
_STICKY = re.compile(
    "device-side assert|illegal memory access|illegal instruction was encountered|misaligned address|"
    "unspecified launch failure|launch timed out|uncorrectable (ECC|NVLink) error|hardware stack error|"
    "invalid program counter|not supported on global/shared address space"
)
"""CUDA's words for the errors after which every further call fails, until the process ends."""
_STICKY_ADVICE = (
    "After this error, only a new process can use the GPU. The usual cause is an index out of range, such as "
    "a label or token. A GPU reports it late: to find the line, run with CUDA_LAUNCH_BLOCKING=1 or "
    "training.device=cpu."
)


class RunError(Exception):
    """Raised when a run cannot continue for a known reason, such as a non-finite loss or a stop signal.

    The message explains the cause. The command line prints it without a traceback, and ends with
    `exit_status`.
    """

    exit_status = 1
    """The exit status of the command: 2 for an `InputError`, 128 + n after signal n, and otherwise 1."""
    on_all_ranks = False
    """Whether all ranks raise the error together, so that their collective calls still match."""
    between_steps = False
    """Whether the error came between two steps, so that the run's state is consistent and can be saved."""

    def __str__(self) -> str:
        return masked(super().__str__())


class InputError(RunError):
    """Raised for a mistake in the config or the data. It is a subclass of `RunError`.

    The command line prints the message without a traceback, and ends with status 2. Your own datasets and
    models may raise it too. The message should name the key or file, say what is wrong, and say how to fix
    it.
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
    message = known_cause(error) or "".join(traceback.format_exception(error)).rstrip()
    return masked(f"{message}\n{_STICKY_ADVICE}" if is_sticky(error) else message), 1


def is_sticky(error: BaseException) -> bool:
    """Tells whether `error`, or one that led to it, has made the GPU unusable for the rest of the process."""
    return bool(_STICKY.search("".join(_texts(error, set()))))


def _texts(error: BaseException | None, seen: set[int]) -> Iterator[str]:
    """Yields the text of `error` and of each error that led to it."""
    if error is not None and id(error) not in seen:
        seen.add(id(error))
        yield str(error)
        yield from _texts(error.__cause__ or error.__context__, seen)


def known_cause(error: BaseException) -> str | None:
    """Returns a message with advice if `error` means a full disk, a lack of memory or a failed connection.

    It matches the error's text, because C++ libraries raise the same exception type for all of these.
    """
    text = str(error).strip() if isinstance(error, OSError | RuntimeError | MemoryError) else ""
    if _NCCL.search(text):  # This comes first, since NCCL quotes the system's words for a full disk.
        return _explain_nccl(text)
    line = text.partition("\n")[0][:300]
    is_full = isinstance(error, OSError) and error.errno in NO_SPACE
    if "No usable temporary directory" in text:
        return f"The temporary folder is full ({line}). Free some space, or name another in TMPDIR."
    if "</torch_" in text:
        return f"Shared memory is full ({line}). Enlarge /dev/shm, or lower training.workers."
    if is_full or re.search("No space left on device|Disk quota exceeded|File too large", text):
        return f"The disk is full ({line}). Earlier checkpoints are intact: free some space, then resume."
    if isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory|bad_alloc", text):
        return _NO_MEMORY.format(line or "on the host")
    if "gloo/transport" in text and re.search("Unable to find (address|interface)|connectFullMesh", text):
        return (
            f"Gloo cannot connect the ranks ({line}). Unless another rank has failed first, set "
            "GLOO_SOCKET_IFNAME to a network interface that joins the nodes. `ip -brief address` lists them."
        )
    if "gloo/transport" in text:
        return _LOST.format(line)
    return None


def _explain_nccl(text: str) -> str:
    """Returns the message for an error of NCCL. torch puts the cause last, but before any C++ stack."""
    text = re.split(r"\n\s*(?:Exception raised from|frame #0)", text)[0]
    text = re.sub(r"NCCL error in: \S+ | \(run with NCCL_DEBUG=\w+ for details\)", "", text)
    text = " ".join(text.split()).removesuffix(" Last error:")
    message = next(message for pattern, message in _NCCL_MESSAGES.items() if re.search(pattern, text))
    return message.format(text if len(text) <= 800 else f"{text[:300]} ... {text[-500:]}")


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

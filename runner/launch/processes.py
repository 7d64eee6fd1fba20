"""Starts the ranks of one job on this machine, and watches over them. Imports no torch."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from runner.base.errors import RunError, error_with_status, explain, report
from runner.base.signals import STOP_SIGNALS, SignalWatch

_GRACE_SECONDS = 3
_served_folder: Path | None = None

QUIET_TORCH = {"TORCH_CPP_LOG_LEVEL": "ERROR"}
"""Every DDP rank would advise against the search for unused parameters, which exact resume needs."""


def under_launcher() -> bool:
    """Whether `torchrun`, or something like it, started this process."""
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))


def launch(module: str, job: Any, count: int, signals: SignalWatch) -> Any:
    """Runs `python -m module FOLDER` as `count` ranks, and returns what rank 0's `serve` got from `job`."""
    with tempfile.TemporaryDirectory(prefix="runner-") as name, ExitStack() as stack:
        folder = Path(name)
        (folder / "job.json").write_text(json.dumps(job))
        # The ranks inherit the mask, so a signal that comes while they start waits for their handlers.
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        workers = []
        try:
            for rank in range(count):
                command, environment = [sys.executable, "-m", module, name], _environment(rank, count)
                workers.append(
                    stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, env=environment))
                )
                stack.callback(workers[-1].kill)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
        _supervise(workers, signals)
        return _result(folder, [worker.poll() for worker in workers])


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def cores_of_rank(num_local_ranks: int) -> int:
    """SLURM may have bound each task to its own."""
    shared = count_cores() // num_local_ranks
    is_task = os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1" and "TORCHELASTIC_RUN_ID" not in os.environ
    return int(os.environ.get("SLURM_CPUS_PER_TASK", shared)) if is_task else shared


def _environment(rank: int, count: int) -> dict[str, str]:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return {
        "OMP_NUM_THREADS": str(max(count_cores() // count, 1)),
        "GLOO_SOCKET_IFNAME": loopback,
        **QUIET_TORCH,
        **os.environ,
        **dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(count)),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }


def _supervise(workers: list[subprocess.Popen[bytes]], signals: SignalWatch) -> None:
    """Returns when all have ended, or shortly after one has failed."""
    forwarded, deadline = False, float("inf")
    while None in (codes := [worker.poll() for worker in workers]) and time.monotonic() < deadline:
        if signals.received and not forwarded:
            forwarded = True
            for worker in workers:
                worker.send_signal(signals.received)
        if any(codes):
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        time.sleep(0.02)


def _result(folder: Path, codes: list[int | None]) -> Any:
    """Raises the first failure: the later ones only tell of a lost connection."""
    reports = {int(path.stem): json.loads(path.read_text()) for path in folder.glob("[0-9]*.json")}
    for rank, code in enumerate(codes):
        if code and rank not in reports:
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with status {code}"
            raise RunError(f"Rank {rank} {how}, so the others were ended. The last checkpoint is intact.")
    if failures := [each for each in reports.values() if each["status"]]:
        first = min(failures, key=lambda each: each["time"])
        raise error_with_status(first["message"], first["status"])
    return reports[0]["result"]


def serve(folder: Path, work: Callable[[Any, Path, SignalWatch], Any]) -> int:
    """A rank's side of `launch`: calls `work(job, rendezvous, signals)`, and returns its exit status."""
    global _served_folder
    _served_folder = folder
    threading.Thread(target=_exit_with_launcher, daemon=True).start()
    with SignalWatch() as signals:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        try:
            job = json.loads((folder / "job.json").read_text())
            return _hand_in(folder, status=0, result=work(job, folder / "rendezvous", signals))
        except (Exception, KeyboardInterrupt) as error:
            message, status = explain(error)
            return _hand_in(folder, status=status, message=message, time=time.time())


def _hand_in(folder: Path, **outcome: Any) -> int:
    draft = folder / f"draft-{os.environ['RANK']}"
    draft.write_text(json.dumps(outcome))
    draft.rename(folder / f"{os.environ['RANK']}.json")
    return outcome["status"]


def exit_at_once(error: RunError, tells: bool) -> None:
    """Ends this process from any thread, at once."""
    if _served_folder:
        _hand_in(_served_folder, status=error.exit_status, message=str(error), time=time.time())
    elif tells:
        report(error)
    else:
        time.sleep(1)  # Or the launcher could end the rank that tells, before it has.
    os._exit(error.exit_status)


def flush_output() -> None:
    """If its reader has gone, Python would complain of that as it exits."""
    try:
        print(end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def _exit_with_launcher() -> None:
    """The launcher holds the other end of standard input, and never writes to it."""
    os.read(0, 1)
    os._exit(1)

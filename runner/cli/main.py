"""Starts the program: chooses the command, and turns how it ended into an exit status."""

import io
import os
import select
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from runner.base.errors import report
from runner.base.signals import SignalWatch
from runner.config.training import Training
from runner.experiment.launcher import Launcher, RanksOutOfStep
from runner.launch import slurm
from runner.launch.processes import flush_output, under_launcher


def script() -> int:
    """Runs the console script `runner`, which finds modules in the working directory as `python -m` does."""
    sys.path.insert(0, str(Path.cwd()))
    return main(sys.argv[1:])


def main(arguments: list[str]) -> int:
    """Runs the command line `arguments`, and returns the exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")
    with SignalWatch() as signals:
        launcher = Launcher(signals, started_at=min(psutil.Process().create_time(), time.time()))
        if sys.orig_argv[len(sys.orig_argv) - len(arguments) :] != arguments:  # Another program calls this.
            launcher.command = [sys.executable, "-m", "runner", *arguments]
        status = _status_of(partial(_on_this_rank, arguments, launcher))
    flush_output()
    return status


def _on_this_rank(arguments: list[str], launcher: Launcher) -> int:
    """Runs the command. Under `torchrun` or `srun`, rank 0 does, and the other ranks run its jobs."""
    from_slurm = {} if under_launcher() else slurm.rank_variables()
    os.environ.update(from_slurm)
    if not under_launcher():
        return _dispatch(arguments, launcher)
    cluster = launcher.join(_minutes_to_meet(arguments))
    command = [str(Path.cwd()), *arguments]
    if from_slurm and any(other != command for other in cluster.channel.gather(command)):
        # SLURM tasks that were given different commands are separate runs.
        cluster.leave()
        for name in (*from_slurm, "SLURM_STEP_NUM_TASKS"):
            del os.environ[name]
        launcher.cluster = None
        return _dispatch(arguments, launcher)
    # Hydra on every rank would give each its own time stamp and directory.
    if cluster.rank == 0:
        status = cluster.channel.broadcast(_status_of(partial(_dispatch, arguments, launcher)))
    else:
        status = _status_of(launcher.follow)
    cluster.leave()
    return status


def _minutes_to_meet(arguments: list[str]) -> float:
    """Returns the timeout for the ranks to connect. No config is composed yet, so it reads the arguments."""
    for key, _, value in (argument.partition("=") for argument in reversed(arguments)):
        with suppress(ValueError):
            if key.lstrip("+") == "training.timeout_minutes" and float(value) > 0:
                return float(value)
    return Training().timeout_minutes


def _dispatch(arguments: list[str], launcher: Launcher) -> int:
    from runner.cli import commands, training

    if arguments and arguments[0] in commands.COMMANDS:
        return commands.run_command(arguments[0], arguments[1:], launcher)
    return training.run_hydra(arguments, launcher)


def _status_of(action: Callable[[], int]) -> int:
    """Calls `action`, reports any error to the user, and returns the exit status."""
    try:
        return action()
    except SystemExit as request:
        return request.code if isinstance(request.code, int) else int(request.code is not None)
    except RanksOutOfStep as failure:
        status = report(failure.__cause__ or failure)
        # An orderly exit would wait for ranks that are waiting for this one.
        os._exit(status)
    except BrokenPipeError as error:
        return 128 + signal.SIGPIPE if _has_lost_its_reader() else report(error)
    except (Exception, KeyboardInterrupt) as error:
        return report(error)


def _has_lost_its_reader() -> bool:
    """Tells whether standard output is a pipe whose reader has left, as `head` does."""
    poll = select.poll()
    poll.register(1, select.POLLERR)
    return bool(poll.poll(0))

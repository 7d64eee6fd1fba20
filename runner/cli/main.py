"""Chooses the verb, and turns how it ended into an exit status."""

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
from runner.experiment import Launcher, RanksOutOfStep
from runner.launch import slurm
from runner.launch.processes import flush_output, under_launcher


def script() -> int:
    """The command `runner`. Like `python -m runner`, it finds a user's modules in the working directory."""
    sys.path.insert(0, str(Path.cwd()))
    return main(sys.argv[1:])


def main(arguments: list[str]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")
    with SignalWatch() as signals:
        launcher = Launcher(signals, started_at=min(psutil.Process().create_time(), time.time()))
        status = _status_of(partial(_on_this_rank, arguments, launcher))
    flush_output()
    return status


def _on_this_rank(arguments: list[str], launcher: Launcher) -> int:
    os.environ.update(from_slurm := {} if under_launcher() else slurm.rank_variables())
    if not under_launcher():
        return _dispatch(arguments, launcher)
    cluster = launcher.join(_minutes_to_meet(arguments))
    if from_slurm and len(set(map(str, cluster.channel.gather([str(Path.cwd()), *arguments])))) > 1:
        # Tasks with commands of their own are runs of their own.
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
    """No config is composed before the ranks have met, so only the command itself can say."""
    for key, _, value in (argument.partition("=") for argument in reversed(arguments)):
        with suppress(ValueError):
            if key.lstrip("+") == "training.timeout_minutes" and float(value) > 0:
                return float(value)
    return Training().timeout_minutes


def _dispatch(arguments: list[str], launcher: Launcher) -> int:
    from runner.cli import training, verbs

    if arguments and arguments[0] in verbs.VERBS:
        return verbs.run_verb(arguments[0], arguments[1:], launcher)
    return training.run_hydra(arguments, launcher)


def _status_of(action: Callable[[], int]) -> int:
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
    (poll := select.poll()).register(1, select.POLLERR)
    return bool(poll.poll(0))

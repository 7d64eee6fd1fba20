"""Chooses the verb, and turns how it ended into an exit status."""

import os
import time
from collections.abc import Callable
from functools import partial

import psutil

from runner.base.errors import report
from runner.base.signals import SignalWatch
from runner.experiment import Launcher, RanksOutOfStep
from runner.parallel.launch import QUIET_TORCH, under_launcher


def main(arguments: list[str]) -> int:
    with SignalWatch() as signals:
        launcher = Launcher(signals, started_at=min(psutil.Process().create_time(), time.time()))
        if not under_launcher():
            return _status_of(partial(_dispatch, arguments, launcher))
        os.environ.update(QUIET_TORCH | dict(os.environ))
        from runner.parallel.cluster import join_cluster

        cluster = launcher.cluster = join_cluster()
        # Hydra on every rank would give each its own time stamp and directory.
        if cluster.rank == 0:
            status = cluster.channel.broadcast(_status_of(partial(_dispatch, arguments, launcher)))
        else:
            status = _status_of(launcher.follow)
        cluster.leave()
        return status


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
    except (Exception, KeyboardInterrupt) as error:
        return report(error)

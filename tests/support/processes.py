"""Starts new processes as forks of a server that has imported torch, which takes longer than most tests.

`subprocess` itself is left alone, so a test that needs a fresh interpreter can still start one.
"""

import faulthandler
import functools
import inspect
import multiprocessing.connection
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from multiprocessing import forkserver, reduction
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from runner.cli import tune
from runner.launch import pool, processes
from tests.support.folders import ROOT

TIMEOUT_SECONDS = 600

_CONTEXT = multiprocessing.get_context("forkserver")
_SERVER_ENVIRONMENT = {
    **processes.TORCH_DEFAULTS,
    **os.environ,
    "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
}


def start(function, *arguments):
    """Calls `function` in a new process, and returns that as a `multiprocessing.Process`."""
    _start_server()
    process = _CONTEXT.Process(target=function, args=arguments)
    process.start()
    return process


@functools.cache
def _start_server():
    if multiprocessing.parent_process():
        # A fork knows the address of its own server, but would start another.
        forkserver._forkserver.ensure_running = lambda: None
        return
    # Only a session that has tests of language models pays for the import of transformers.
    _CONTEXT.set_forkserver_preload([*{"transformers"} & sys.modules.keys(), "tests.support.preload"])
    with mock.patch.dict(os.environ, _SERVER_ENVIRONMENT, clear=True):
        forkserver.ensure_running()


def exit_codes(processes):
    """Waits for all processes. Once one has failed or is overdue, it ends the rest, which may wait for it."""
    running = list(processes)
    while running and multiprocessing.connection.wait([p.sentinel for p in running], TIMEOUT_SECONDS):
        running = [process for process in running if process.is_alive()]
        if any(process.exitcode for process in processes):
            break
    for process in running:
        process.join(5)
        process.kill()
        process.join()
    return [process.exitcode for process in processes]


def run_module(arguments, cwd, env):
    """Works like `subprocess.run` of `python -m ARGUMENTS`, with its output captured as text."""
    if not _may_fork(env):
        command = [sys.executable, "-m", *arguments]
        options = {"capture_output": True, "text": True, "timeout": TIMEOUT_SECONDS}
        return subprocess.run(command, cwd=cwd, env=env, **options)
    with tempfile.TemporaryDirectory() as name:
        paths = [Path(name) / "stdout", Path(name) / "stderr"]
        with paths[0].open("ab") as out, paths[1].open("ab") as errors:
            streams = {1: _Descriptor(out.fileno()), 2: _Descriptor(errors.fileno())}
            (code,) = exit_codes([start(_as_main, arguments, str(cwd), dict(env), streams)])
        return subprocess.CompletedProcess(arguments, code, *(path.read_bytes().decode() for path in paths))


def _may_fork(env):
    """Tells whether `env` agrees with the server on the variables that libraries read when imported."""
    names = (name for name in {*env, *_SERVER_ENVIRONMENT} if name.startswith(("OMP_", "HF_HUB_", "HF_HOME")))
    return all(env.get(name) == _SERVER_ENVIRONMENT.get(name) for name in names)


def speed_up_this_process():
    """Lets the ranks, sweep workers and trials that runner starts be forks too, and turns `fsync` off.

    A run calls `fsync` about forty times, which matters only if the power fails. Fresh interpreters still do.
    """
    # With this policy, a thread that wakes does not interrupt the running one. Where ranks share cores,
    # gloo's collectives then take a third of the time. All later threads and processes inherit it.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.fsync = os.fstat  # That still refuses a closed descriptor.
    for module in (processes, pool, tune):
        module.subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": ForkingPopen})


class ForkingPopen(subprocess.Popen):
    """Forks a command `python -m MODULE`, and starts any other command as usual.

    A fork is a child of the server, so it has no session of its own, and psutil does not list it as ours.
    """

    _fork = None

    def _execute_child(self, *values):
        given = SimpleNamespace(**inspect.signature(super()._execute_child).bind(*values).arguments)
        is_plain = not (given.preexec_fn or given.start_new_session)
        if not is_plain or "-m" not in given.args or not _may_fork(given.env or os.environ):
            return super()._execute_child(*values)
        arguments = list(given.args[given.args.index("-m") + 1 :])
        for number in given.pass_fds:  # The fork gets the descriptor under another number.
            arguments[arguments.index(str(number))] = _Descriptor(number)
        ends = (given.p2cread, given.c2pwrite, given.errwrite)
        streams = {stream: _Descriptor(stream if end == -1 else end) for stream, end in enumerate(ends)}
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
        place = str(given.cwd or Path.cwd()), dict(given.env or os.environ)
        self._fork = start(_as_child, os.getpid(), blocked, given.args, arguments, *place, streams)
        self.pid, self._child_created = self._fork.pid, True
        pipes = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
        return self._close_pipe_fds(*(getattr(given, name) for name in pipes))

    def _internal_poll(self, *arguments, **options):
        if self._fork is None:
            return super()._internal_poll(*arguments, **options)
        self.returncode = self._fork.exitcode
        return self.returncode

    def _wait(self, timeout):
        if self._fork is None:
            return super()._wait(timeout)
        self._fork.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode


class _Descriptor(int):
    """A file descriptor among the arguments of `start`. The new process gets a duplicate."""

    def __reduce__(self):
        return _detach, (reduction.DupFd(int(self)),)


def _detach(duplicate):
    return duplicate.detach()


def _as_child(launcher, blocked_signals, command, *arguments):
    """Runs `_as_main` with what a true child of `launcher` would have: its signal mask and its parent."""
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked_signals)
    own_id, true_parent = os.getpid(), os.getppid
    os.getppid = lambda: launcher if os.getpid() == own_id else true_parent()
    if "-u" in command:
        sys.stdout.reconfigure(line_buffering=True)
    if "faulthandler" in command:
        faulthandler.enable(2)
    _as_main(*arguments)


def _as_main(arguments, cwd, env, streams):
    for number, descriptor in streams.items():
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.path.insert(0, cwd)
    sys.argv[:] = map(str, arguments)
    runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)

"""New processes that have torch imported already, since importing it takes longer than most tests' work."""

import multiprocessing.connection
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

TIMEOUT_SECONDS = 600

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        *("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor.parallel"),
        *("torch.utils.tensorboard", "matplotlib.figure", "scipy.sparse.linalg", "hydra", "pytest"),
        *("ase.io", "xarray", "runner.jobs.dispatch", "runner.parallel.cluster"),
    ]
)


def start(function, *arguments):
    process = _CONTEXT.Process(target=function, args=arguments)
    process.start()
    return process


def exit_codes(processes):
    """Waits for all. Once one has failed or is overdue, the rest are ended, as they may wait for it."""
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
    """Like `subprocess.run` of `python -m ARGUMENTS`, with its output captured as text."""
    with tempfile.TemporaryDirectory() as name:
        streams = [Path(name) / "stdout", Path(name) / "stderr"]
        (code,) = exit_codes([start(_as_main, arguments, str(cwd), dict(env), streams)])
        return subprocess.CompletedProcess(arguments, code, *(path.read_bytes().decode() for path in streams))


def _as_main(arguments, cwd, env, streams):
    for descriptor, path in enumerate(streams, start=1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.path.insert(0, cwd)
    sys.argv[:] = arguments
    runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)

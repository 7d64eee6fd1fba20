"""`sweep.parallel` runs several jobs at once, with the results that they have in turn."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
import torch

from runner.launch import pool
from runner.store.stored_run import StoredRun, runs_in
from tests.support.folders import ROOT
from tests.support.project import MINE
from tests.support.runs import assert_same_bits, cli, environment, wait_for
from tests.support.sweeps import SWEEP, WITH_MISHAPS, ends, order_mishap, write_sweep_project

GRID = [*SWEEP, WITH_MISHAPS, "schedule.start_lr=0.1,0.2,0.3", "checkpoint.every_steps=2"]


@pytest.fixture
def project(tmp_path):
    return write_sweep_project(tmp_path)


def assert_as_in_turn(project):
    cli(*GRID, "hydra.sweep.dir=in_turn", cwd=project)
    for job in "012":
        assert_same_bits(project / "sweep" / job, project / "in_turn" / job)


def assert_ended(project, name):
    """Waits until the processes that met under this name are gone."""

    def is_gone(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(lambda: all(is_gone(int(path.name.rpartition("_")[2])) for path in project.glob(f"{name}_*")))


@pytest.mark.slow
def test_jobs_run_at_once_on_their_own_cores_and_a_crash_takes_no_other_job(project):
    order_mishap(project, 0.1, 3, "meet('met'); ctypes.string_at(0)")
    order_mishap(project, 0.2, 3, "meet('met')")
    note = "+hydra.callbacks.note._target_=tests.support.parts.NoteObjective"
    done = cli(*GRID, "sweep.parallel=2", note, cwd=project, status=1)
    first, second = (set(json.loads(path.read_text())) for path in project.glob("met_*"))
    assert first.isdisjoint(second) or len(os.sched_getaffinity(0)) == 1
    assert "job 0: The job's process was killed by SIGSEGV" in done.stderr
    summaries = [job.summary for job in runs_in(project / "sweep")]
    assert [each["status"] for each in summaries] == ["failed", "finished", "finished"]
    seen = {line for line in done.stdout.splitlines() if line.startswith("objective ")}
    assert seen == {"objective failed", *(f"objective {each['objective']}" for each in summaries[1:])}
    cli("resume", "sweep", "sweep.parallel=null", cwd=project)
    assert_as_in_turn(project)


@pytest.mark.slow
def test_a_signal_saves_every_running_job_and_a_kill_leaves_no_process(project):
    def signal_to_launcher(name, step, number, wait):
        order_mishap(project, 0.1, step, f"meet('{name}'); os.kill(os.getppid(), {number}); {wait}")
        order_mishap(project, 0.2, step, f"meet('{name}'); {wait}")

    until_told = "watch = signal.getsignal(15).__self__\nwhile not watch.received: time.sleep(0.01)"
    signal_to_launcher("stopped", 1, signal.SIGTERM, until_told)
    done = cli(*GRID, "sweep.parallel=2", cwd=project, status=128 + signal.SIGTERM)
    assert f"resume {project / 'sweep'}" in done.stderr
    assert [status for status, _ in ends(project / "sweep")] == ["stopped", "stopped", None]
    assert_ended(project, "stopped")

    signal_to_launcher("killed", 5, signal.SIGKILL, "time.sleep(3600)")
    cli("resume", "sweep", cwd=project, status=-signal.SIGKILL)
    assert_ended(project, "killed")
    cli("resume", "sweep", "sweep.parallel=null", cwd=project)
    assert_as_in_turn(project)


@pytest.mark.slow
def test_jobs_with_several_processes_run_in_parallel(project):
    keys = [*SWEEP, "seed=0,1", "training.processes=2", "hydra.job.chdir=true"]
    cli(*keys, "sweep.parallel=2", cwd=project)
    cli(*keys, "hydra.sweep.dir=in_turn", cwd=project)
    for job in "01":
        assert StoredRun(project / "sweep" / job).provenance["processes"] == 2
        assert_same_bits(project / "sweep" / job, project / "in_turn" / job)


@pytest.mark.slow
def test_auto_gives_each_job_a_share_of_the_cores_and_survives_an_exit(project):
    variables = {name: value for name, value in environment().items() if name != "OMP_NUM_THREADS"}
    order_mishap(project, 0.2, 1, "os._exit(0)")
    done = cli(*GRID, "training.threads=null", "sweep.parallel=auto", cwd=project, env=variables, status=1)
    assert "job 1: The job's process ended with status 0" in done.stderr
    cores = len(os.sched_getaffinity(0))
    assert {job.provenance["threads"] for job in runs_in(project / "sweep")} == {cores // min(cores, 3)}
    assert [status for status, _ in ends(project / "sweep")] == ["finished", "failed", "finished"]


@pytest.mark.slow
def test_torchrun_refuses_parallel_jobs_and_halves_in_turn(project):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "--", "runner", *GRID]
    options = {
        "cwd": project,
        "env": environment(GLOO_SOCKET_IFNAME="lo"),
        "capture_output": True,
        "text": True,
    }
    assert (
        "sweep.parallel=2: the processes of torchrun"
        in subprocess.run([*torchrun, "sweep.parallel=2"], **options).stderr
    )
    subprocess.run([*torchrun, "sweep.halving=3"], check=True, **options)
    assert sorted(ends(project / "sweep")) == [("finished", 6), ("stopped", 1), ("stopped", 1)]


@pytest.mark.parametrize(
    ("count", "shares"), [(1, [[2, 3, 6, 7, 9]]), (2, [[2, 3], [6, 7]]), (6, [[2], [3], [6], [7], [9], [2]])]
)
def test_only_the_allowed_cores_are_divided(monkeypatch, count, shares):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {9, 2, 3, 6, 7})
    monkeypatch.setattr(pool, "_first_sibling", lambda core: core)
    assert pool.divide_cores(count) == shares


@pytest.mark.gpu
def test_each_job_gets_a_device_of_its_own(project):
    if (count := torch.accelerator.device_count()) < 2:
        pytest.skip("needs two devices")
    note = "meet('met'); Path(f'device_{self.rate}').write_text(str(next(model.parameters()).device.index))"
    for rate in (0.1, 0.2):
        order_mishap(project, rate, 1, note)
    variables = environment(PYTHONPATH=os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")]))
    keys = [
        *MINE,
        "-m",
        WITH_MISHAPS,
        "schedule.start_lr=0.1,0.2",
        "training.device=auto",
        "training.batch_size=1",
    ]
    cli(*keys, "sweep.parallel=auto", "hydra.sweep.dir=sweep", cwd=project, env=variables)
    assert sorted(int(path.read_text()) for path in project.glob("device_*")) == [0, count // 2]
    assert ends(project / "sweep") == [("finished", 6)] * 2
    done = cli(*keys, "sweep.parallel=2", f"training.processes={count}", cwd=project, env=variables, status=2)
    assert f"needs {2 * count} GPUs" in done.stderr

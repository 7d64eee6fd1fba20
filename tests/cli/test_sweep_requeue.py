"""With `training.requeue`, a sweep requeues its SLURM job once, after all of its runs have saved."""

import json
import os
import signal
import sys

import pytest
from hydra.experimental.callback import Callback

from tests.support.runs import cli
from tests.support.sweeps import SWEEP, WITH_MISHAPS, ends, order_mishap, write_sweep_project

GRID = [*SWEEP, WITH_MISHAPS, "schedule.start_lr=0.1,0.2", "training.requeue=true"]
REQUEUED = 128 + signal.SIGUSR1
# It notes the status and the step that each run has at the moment of the call.
SCONTROL = f"""#!{sys.executable}
import json, sys
from pathlib import Path

if sys.argv[1] == "requeue":
    runs = [json.loads(path.read_text()) for path in sorted(Path().glob("sweep/*/summary.json"))]
    with open("requeued", "a") as file:
        print(json.dumps([f"{{run['status']}} at {{run['step']}}" for run in runs]), file=file)
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "scontrol").write_text(SCONTROL)
    (tmp_path / "scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    return write_sweep_project(tmp_path)


def requeues(project):
    file = project / "requeued"
    return list(map(json.loads, file.read_text().splitlines())) if file.exists() else []


class SignalAfterJob(Callback):
    def __init__(self, name):
        self.number = signal.Signals[name]

    def on_job_end(self, **_):
        os.kill(os.getpid(), self.number)


def after_a_job(name):
    return f"+hydra.callbacks.signal={{_target_:{__name__}.SignalAfterJob,name:{name}}}"


@pytest.mark.slow
def test_parallel_jobs_have_all_saved_before_the_one_requeue(project):
    order_mishap(project, 0.1, 3, "meet('met'); os.kill(os.getppid(), signal.SIGUSR1); time.sleep(1)")
    order_mishap(project, 0.2, 2, "meet('met'); time.sleep(4)")
    cli(*GRID, "sweep.parallel=2", cwd=project, status=REQUEUED)
    assert requeues(project) == [["stopped at 3", "stopped at 2"]]


@pytest.mark.slow
def test_a_warning_between_two_jobs_requeues(project, monkeypatch):
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    cli(*GRID, after_a_job("SIGUSR1"), cwd=project, status=REQUEUED)
    assert requeues(project) == [["finished at 6"]]
    cli(*GRID, cwd=project)
    assert (ends(project / "sweep"), len(requeues(project))) == ([("finished", 6)] * 2, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "keys"), [("SIGTERM", []), ("SIGINT", []), ("SIGUSR1", ["training.requeue=false"])]
)
def test_a_sweep_that_is_cancelled_or_has_not_asked_for_it_is_not_requeued(project, name, keys):
    cli(*GRID, *keys, after_a_job(name), cwd=project, status=128 + signal.Signals[name])
    assert requeues(project) == []


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["null", "1"])
def test_max_minutes_requeues_unless_a_later_turn_makes_no_step(project, monkeypatch, parallel):
    keys = [*GRID, f"sweep.parallel={parallel}", "training.max_minutes=1e-6"]
    cli(*keys, cwd=project, status=REQUEUED)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert "Ask SLURM for more time" in cli(*keys, cwd=project, status=1).stderr
    assert requeues(project) == [["stopped at 0"]]

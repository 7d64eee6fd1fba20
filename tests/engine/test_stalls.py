"""No stall outlasts `training.timeout_minutes`, and no slow work is taken for one."""

import hashlib
import os
import re
import signal
import subprocess
import threading
import time
from types import FunctionType, SimpleNamespace

import psutil
import pytest
import torch
import yaml

import runner
from runner.base.errors import explain
from runner.contracts import beat
from runner.launch import network
from runner.launch.watchdog import Watchdog
from runner.store.checkpoints import list_checkpoints
from tests.support.marks import slow
from tests.support.parts import Points, own
from tests.support.processes import TIMEOUT_SECONDS, ForkingPopen
from tests.support.runs import (
    TINY_DARCY,
    assert_same_bits,
    command,
    compose,
    environment,
    last_checkpoint,
    summary,
    train,
    train_all,
    wait_for,
)

STALL = {"_target_": "tests.support.parts.Stall"}


def stalling(folder, *keys):
    config = compose(folder, "training.steps=8", "training.batch_size=4", "checkpoint.every_steps=3", *keys)
    config["training"]["callbacks"] = [STALL]
    model = {"_target_": "torch.nn.Linear", "in_features": 3, "out_features": 1}
    return own(config) | {"model": model, "data": {"_target_": "runner.data.Datasets", "train": STALL}}


@pytest.mark.parametrize(
    ("place", "told", "saved_step"),
    [
        ("step", r"(?s)Rank 0 has stalled in:.*after_update.*in now", 3),
        slow("spin", r"(?s)Rank 0 has stalled in:.*after_update.*in now", 3),
        slow("worker", r"(?s)Loader worker 0 has stalled.*in now.*in __getitem__.*saved at step 4", 4),
        ("death", r"(?s)Loader worker 0 was killed by SIGKILL.*saved at step", None),
    ],
)
def test_one_process_names_the_place_and_resumes(tmp_path, monkeypatch, place, told, saved_step):
    keys = ["training.workers=1", "training.timeout_minutes=0.04"]
    runner.run(stalling(tmp_path / "unbroken"))
    monkeypatch.setenv("STALL", f"{place} 0")
    with pytest.raises(runner.RunError, match=told):
        runner.run(stalling(tmp_path / "run", *keys))
    assert saved_step in (None, last_checkpoint(tmp_path / "run").content["state"]["cursor"]["step"])
    assert summary(tmp_path / "run")["status"] == "failed"
    monkeypatch.delenv("STALL")
    runner.run(stalling(tmp_path / "run"))
    assert_same_bits(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("place", "told"),
    [
        ("start", r"(?s)^Rank 1 has stalled in:.*in __init__.*in now"),
        ("spin", r"(?s)^Rank 1 has stalled in:.*in now"),
        ("freeze", "^Rank 1 does not answer"),
        ("worker", r"(?s)^Rank 1: Loader worker 0 has stalled.*saved at step 8"),
    ],
)
def test_the_stalled_rank_of_two_is_named(tmp_path, monkeypatch, place, told):
    monkeypatch.setenv("STALL", f"{place} 1")
    keys = ["training.processes=2", "training.workers=1", "training.timeout_minutes=0.1", "training.steps=20"]
    with pytest.raises(runner.RunError, match=told) as caught:
        runner.run(stalling(tmp_path, *keys))
    assert "Rank 0" not in str(caught.value)
    assert summary(tmp_path)["error"] == str(caught.value)


def start(folder, config, **variables):
    (folder / "run").mkdir()
    (folder / "run" / "config.yaml").write_text(yaml.safe_dump(config))
    options = {"env": environment(**variables), "stderr": subprocess.PIPE, "text": True}
    return ForkingPopen(command("resume", "run"), cwd=folder, **options)


@pytest.mark.slow
def test_a_call_that_hangs_with_the_gil_is_ended_and_shown(tmp_path):
    config = stalling(tmp_path / "run", "training.timeout_minutes=0.05")
    with start(tmp_path, config, STALL="gil 0") as job:
        told = job.communicate(timeout=TIMEOUT_SECONDS)[1]
    assert job.returncode == -signal.SIGKILL
    assert re.search(r"(?s)training.timeout_minutes.* in now\n.* in after_update", told)


class Suspend:
    def after_update(self, model, progress, outcome):
        if progress.step == 4:
            time.sleep(1)
            os.kill(os.getpid(), signal.SIGSTOP)


@pytest.mark.slow
def test_a_suspended_process_goes_on_though_its_children_have_not_paused(tmp_path):
    config = stalling(tmp_path / "run", "training.timeout_minutes=0.05", "training.workers=1")
    config["training"]["callbacks"] = [{"_target_": "tests.engine.test_stalls.Suspend"}]
    with start(tmp_path, config) as job:
        try:
            wait_for(lambda: psutil.Process(job.pid).status() == psutil.STATUS_STOPPED, job)
            runner.run(stalling(tmp_path / "unbroken"))
            time.sleep(17)  # The sentinel allows ten seconds more than the timeout.
        finally:
            job.send_signal(signal.SIGCONT)
        assert (job.communicate(timeout=TIMEOUT_SECONDS)[1], job.returncode) == ("", 0)
    assert_same_bits(tmp_path / "run", tmp_path / "unbroken")


def test_waiting_for_other_ranks_does_not_count_a_suspension(monkeypatch):
    now = [0.0]

    def sleep(seconds):
        now[0] += seconds if now[0] else 86400

    monkeypatch.setattr(network, "time", SimpleNamespace(monotonic=lambda: now[0], sleep=sleep))
    list(network.polls(60))
    assert 50 < now[0] - 86400 < 60


def compute(done):
    while not done:
        sum(range(1000))


def repeat_short_calls(done):
    while not done:
        hashlib.pbkdf2_hmac("sha256", b"", b"", 5_000)


def stand_in_one_call(done):
    while not done:
        hashlib.pbkdf2_hmac("sha256", b"", b"", 9_000_000)  # It uses the CPU without the GIL, as `item` does.


def spin_in(module):
    return FunctionType(compute.__code__.replace(co_filename=module.__file__), globals())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("work", "device_type", "is_stall"),
    [
        (compute, "cuda", False),
        (repeat_short_calls, "cuda", False),
        (stand_in_one_call, "cpu", False),
        (stand_in_one_call, "cuda", True),
        (spin_in(torch.distributed.distributed_c10d), "cpu", True),
        (spin_in(torch.cuda), "cuda", True),
    ],
)
def test_before_training_a_busy_cpu_is_progress_unless_it_only_waits(work, device_type, is_stall):
    store, done, stalls = torch.distributed.HashStore(), [], []

    def give_up(error, should_report):
        stalls.append(error)
        done.append(True)
        time.sleep(0.1)

    def rank(number, function):
        with Watchdog(0.015, number, 2, store, give_up, device_type).watching(owns_process=False):
            function(done)

    def idle(done):
        while not done:
            time.sleep(0.05)

    timer = threading.Timer(30 if is_stall else 3, done.append, [True])
    other = threading.Thread(target=rank, args=(1, idle))
    timer.start()
    other.start()
    rank(0, work)
    other.join()
    timer.cancel()
    assert bool(stalls) == is_stall


class Slow(Points):
    """Rank 0's own work takes longer than the timeout, but it shows that it goes on."""

    def fingerprint(self):
        for _ in range(25):
            time.sleep(0.1)
            beat()
        return "slow"


class Busy(Points):
    """Rank 0 computes for longer than the timeout, while the other rank waits for it."""

    def fingerprint(self):
        end = time.monotonic() + 2.5
        while time.monotonic() < end:
            pass
        return "busy"


@pytest.mark.slow
@pytest.mark.parametrize("work", ["Slow", "Busy"])
def test_slow_work_that_advances_is_no_stall(tmp_path, work):
    config = own(compose(tmp_path, "training.steps=2", "training.timeout_minutes=0.035"))
    config["data"]["train"]["_target_"] = f"tests.engine.test_stalls.{work}"
    assert train_all([config], 2)[0]["status"] == "finished"


class HangUp:
    def after_update(self, model, progress, outcome):
        os.kill(os.getpid(), signal.SIGHUP)


def test_a_closed_terminal_saves_unless_under_nohup(tmp_path):
    keys = [*TINY_DARCY, "training.callbacks=[{_target_:tests.engine.test_stalls.HangUp}]"]
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        with pytest.raises(runner.RunError, match=r"Stopped by SIGHUP\. Saved at step 1"):
            train(tmp_path, *keys)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        assert train(tmp_path, *keys)["status"] == "finished"
    finally:
        signal.signal(signal.SIGHUP, before)


@pytest.mark.slow
def test_saving_by_the_clock_changes_no_bit(tmp_path):
    keys = [*TINY_DARCY, "model.dropout=0.1", "checkpoint.keep=null"]
    minutes = {"often": 1e-9, "never": 100}
    train_all(
        [compose(tmp_path / name, *keys, f"checkpoint.every_minutes={m}") for name, m in minutes.items()], 2
    )
    assert [len(list_checkpoints(tmp_path / name / "checkpoints")) for name in minutes] == [6, 1]
    assert_same_bits(tmp_path / "often", tmp_path / "never")


def test_running_out_of_memory_is_told_in_a_line():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(1 << 50)
    for error in (
        caught.value,
        MemoryError(),
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate"),
    ):
        message, status = explain(error)
        assert (message.startswith("Out of memory"), message.count("\n"), status) == (True, 0, 1)

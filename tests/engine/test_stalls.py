"""No stall outlasts `training.timeout_minutes`, and no slow work is taken for one."""

import os
import signal
import time

import pytest
import torch

import runner
from runner.base.errors import explain
from runner.contracts import beat
from runner.store.checkpoints import list_checkpoints
from tests.support.parts import Points, own
from tests.support.runs import (
    TINY_DARCY,
    assert_same_bits,
    compose,
    last_checkpoint,
    summary,
    train,
    train_all,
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
        ("spin", r"(?s)Rank 0 has stalled in:.*after_update.*in now", 3),
        ("worker", r"(?s)Loader worker 0 has stalled.*in now.*in __getitem__.*saved at step 4", 4),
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


class Slow(Points):
    """Rank 0's own work takes longer than the timeout, but it shows that it goes on."""

    def fingerprint(self):
        for _ in range(25):
            time.sleep(0.1)
            beat()
        return "slow"


def test_slow_work_that_advances_is_no_stall(tmp_path):
    config = own(compose(tmp_path, "training.steps=2", "training.timeout_minutes=0.035"))
    config["data"]["train"]["_target_"] = "tests.engine.test_stalls.Slow"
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

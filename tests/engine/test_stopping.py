"""Signals, kills, a full disk, and a second process."""

import json
import os
import random
import resource
import signal
import socket
import subprocess
import sys

import psutil
import pytest

import runner
from runner.base.signals import STOP_SIGNALS
from runner.data import workers
from tests.support import processes
from tests.support.parts import own, run_until_killed, snapshot
from tests.support.runs import (
    QUIET,
    TINY_DARCY,
    assert_same_bits,
    cli,
    command,
    compose,
    environment,
    last_checkpoint,
    rows,
    summary,
    train,
    train_all,
    wait_for,
)

ENDLESS = [*TINY_DARCY, *QUIET, "training.device=cpu", "training.steps=100000", "run_dir=run"]


@pytest.mark.parametrize("number", STOP_SIGNALS)
def test_a_loader_worker_outlasts_a_signal_that_comes_while_it_starts(monkeypatch, number):
    set_up = workers._set_up_worker

    def signal_first(*arguments):
        os.kill(os.getpid(), number)
        set_up(*arguments)

    monkeypatch.setattr(workers, "_set_up_worker", signal_first)
    pool = workers.Workers(["a", "b"], [1, 0], count=1, pin_memory=False, timeout_seconds=60)
    try:
        assert [pool.take(), pool.take()] == ["b", "a"]
    finally:
        pool.close(has_failed=False)


def has_rows(folder, count=1):
    path = folder / "metrics.jsonl"
    return path.exists() and path.read_bytes().count(b"\n") >= count


def all_gone(members):
    def is_alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(map(is_alive, members))


@pytest.fixture
def start(tmp_path):
    """Starts commands in process groups of their own, and ends what is left of them afterwards."""
    started = []

    def popen(arguments):
        pipes = {"stderr": subprocess.PIPE, "stdout": subprocess.DEVNULL, "text": True}
        started.append(
            subprocess.Popen(arguments, cwd=tmp_path, env=environment(), start_new_session=True, **pipes)
        )
        return started[-1]

    yield popen
    for process in started:
        if process.poll() is None:
            kill_tree(process)


def kill_tree(process):
    for member in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
        member.kill()
    process.wait()


def faulty(folder, fault):
    config = compose(folder, "training.steps=8", "training.batch_size=4", "checkpoint.every_steps=3")
    return own(config, {"_target_": "Faulty", "fault": fault, "at": 5}, count=12)


def test_a_signal_to_one_rank_saves_all_at_the_same_step(tmp_path):
    (result,) = train_all([faulty(tmp_path, "SIGUSR1")], 2, may_fail=True)
    assert result["exit_status"] == 128 + signal.SIGUSR1
    assert (summary(tmp_path)["status"], summary(tmp_path)["step"]) == ("stopped", 5)
    assert last_checkpoint(tmp_path).folder.name == "step_00000005"


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGUSR1"])
def test_a_signal_in_one_process_saves_and_resumes_exactly(tmp_path, name):
    with pytest.raises(runner.RunError, match=f"Stopped by {name}. Saved at step 5") as stop:
        runner.run(faulty(tmp_path / "run", name))
    assert stop.value.exit_status == 128 + getattr(signal, name)
    runner.run(faulty(tmp_path / "run", name))
    runner.run(faulty(tmp_path / "unbroken", "none"))
    assert rows(tmp_path / "run") == rows(tmp_path / "unbroken")


@pytest.mark.slow
@pytest.mark.parametrize(("send", "number"), [(os.killpg, signal.SIGTERM), (os.kill, signal.SIGINT)])
def test_a_signal_to_the_launcher_or_the_whole_job(tmp_path, start, send, number):
    job = start(command(*ENDLESS, "training.processes=2", "training.zero_stage=2", "training.workers=1"))
    wait_for(lambda: has_rows(tmp_path / "run"), job)
    assert "in use by a live run" in cli(*ENDLESS, cwd=tmp_path, status=2).stderr
    children = psutil.Process(job.pid).children(recursive=True)
    send(job.pid, number)
    told = job.communicate(timeout=processes.TIMEOUT_SECONDS)[1]
    assert (job.returncode, len(told.splitlines())) == (128 + number, 1), told
    assert (
        last_checkpoint(tmp_path / "run").content["state"]["cursor"]["step"]
        == summary(tmp_path / "run")["step"]
    )
    assert (
        json.loads((tmp_path / "run" / "provenance.json").read_text())["events"][-1]["reason"] == number.name
    )
    wait_for(lambda: all_gone(children))


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["rank", "launcher"])
def test_a_death_leaves_no_orphan(tmp_path, start, victim):
    job = start(
        command(*ENDLESS, "training.processes=2", "training.workers=1", "validation.every_steps=100000")
    )
    wait_for(lambda: has_rows(tmp_path / "run"), job)
    launcher = psutil.Process(job.pid)
    children = launcher.children(recursive=True)
    (launcher if victim == "launcher" else launcher.children()[0]).kill()
    told = job.communicate(timeout=processes.TIMEOUT_SECONDS)[1]
    wait_for(lambda: all_gone(children))
    if victim == "rank":
        assert (job.returncode, summary(tmp_path / "run")["status"]) == (1, "failed")
        assert "was killed by SIGKILL" in told


class Leave:
    def after_update(self, model, progress, outcome):
        os._exit(0)


def test_ranks_that_leave_with_status_0_are_no_success(tmp_path):
    config = own(compose(tmp_path, "training.processes=2"))
    config["training"]["callbacks"] = [{"_target_": f"{__name__}.Leave"}]
    with pytest.raises(runner.RunError, match="ended with status 0"):
        runner.run(config)


@pytest.mark.slow
def test_an_exception_on_one_rank_is_the_one_reported(tmp_path):
    config = faulty(tmp_path, "exception")
    config["training"]["processes"] = 2
    with pytest.raises(runner.RunError, match="the model's own bug"):
        runner.run(config)
    assert "the model's own bug" in summary(tmp_path)["error"]


@pytest.mark.slow
def test_twenty_four_kills_change_no_bit(tmp_path):
    def config(name):
        keys = ["training.steps=150", "checkpoint.every_steps=2", "logging.every_steps=1"]
        composed = compose(tmp_path / name, *keys, "validation.every_steps=7")
        return own(composed, {"_target_": "Net", "dropout": 0.2}, jitter=0.1)

    runner.run(config("unbroken"))
    folder, generator, kills_in_saves = tmp_path / "run", random.Random(0), 0
    for _ in range(24):
        killed = processes.start(run_until_killed, config("run"), generator.randrange(180))
        assert processes.exit_codes([killed]) == [-signal.SIGKILL]
        kills_in_saves += any(folder.glob("checkpoints/.draft_*"))
    assert kills_in_saves
    assert summary(folder)["step"] > 10
    runner.run(config("run"))
    assert_same_bits(folder, tmp_path / "unbroken")
    assert [row["step"] for row in rows(folder) if row["split"] == "train"] == list(range(1, 151))


@pytest.mark.slow
def test_a_full_disk_is_told_and_harms_no_checkpoint(tmp_path):
    keys = [*TINY_DARCY, "checkpoint.keep=1", "model.n_hidden=16"]
    train(tmp_path / "run", *keys, "training.stop_at_step=2")
    before = snapshot(tmp_path / "run" / "checkpoints")
    done = subprocess.run(
        command("resume", tmp_path / "run"),
        env=environment(),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)),
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr.count("\n")) == (1, 1), done.stderr
    assert "The disk is full" in done.stderr
    assert snapshot(tmp_path / "run" / "checkpoints") == before
    train(tmp_path / "run", *keys)
    train(tmp_path / "unbroken", *keys)
    assert_same_bits(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.slow
def test_two_torchrun_nodes_train_one_run_and_survive_a_kill(tmp_path, start):
    keys = [
        *TINY_DARCY,
        "model.dropout=0.1",
        "training.steps=80",
        "checkpoint.every_steps=5",
        "sharding=zero2",
    ]

    def nodes():
        with socket.create_server(("127.0.0.1", 0)) as server:
            place = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={server.getsockname()[1]}"]
        torchrun = [sys.executable, "-m", "torch.distributed.run", *place]
        job = ["-m", "runner", *keys, *QUIET, "training.device=cpu", "run_dir=run"]
        return [start([*torchrun, f"--node-rank={node}", *job]) for node in range(2)]

    first, second = nodes()
    wait_for(lambda: has_rows(tmp_path / "run", 10), first)
    kill_tree(second)
    first.communicate(timeout=processes.TIMEOUT_SECONDS)
    assert (first.returncode != 0, summary(tmp_path / "run")["status"]) == (True, "failed")
    for node in nodes():
        told = node.communicate(timeout=processes.TIMEOUT_SECONDS)[1]
        assert node.returncode == 0, told
    train_all([compose(tmp_path / "unbroken", *keys)], 2)
    assert_same_bits(tmp_path / "run", tmp_path / "unbroken")
    assert not (tmp_path / "outputs").exists()


@pytest.mark.slow
def test_a_sweep_under_torchrun_has_one_folder(tmp_path, start):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    job = start(
        [
            *torchrun,
            "-m",
            "--",
            "runner",
            "multirun_sweeps=seeds",
            *TINY_DARCY,
            *QUIET,
            "training.device=cpu",
            "sharding=zero3",
        ]
    )
    told = job.communicate(timeout=processes.TIMEOUT_SECONDS)[1]
    assert job.returncode == 0, told
    (sweep,) = (tmp_path / "outputs").iterdir()
    assert [summary(sweep / str(number))["status"] for number in range(3)] == ["finished"] * 3

"""Locks, with and without a working `flock`."""

import errno
import fcntl
import multiprocessing
import os
import re
import socket
from contextlib import ExitStack

import pytest

from runner.base import locks
from runner.base.errors import InputError
from runner.base.locks import AbandonedLock, Lock
from runner.store.index_file import IndexFile
from tests.support.compared import train

FLOCK = fcntl.flock
JOB = {"SLURM_JOB_ID": "7", "SLURM_CLUSTER_NAME": "north"}
ELEMENT = JOB | {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "3"}
RESTARTED = {"SLURM_RESTART_COUNT": "1"}


@pytest.fixture
def move_to(monkeypatch):
    """Makes this process seem to run on another node, in a SLURM job, where `flock` fails with `error`."""

    def move(host, variables=(), error=errno.ENOSYS):
        def flock(*_):
            raise OSError(error, os.strerror(error))

        monkeypatch.setattr(fcntl, "flock", flock if error else FLOCK)
        monkeypatch.setattr(socket, "gethostname", lambda: host)
        for name in ELEMENT | RESTARTED:
            monkeypatch.delenv(name, raising=False)
        for name, value in dict(variables).items():
            monkeypatch.setenv(name, value)

    return move


def in_child(function, *arguments):
    child = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    child.start()
    return child


def die_holding(path):
    in_child(lambda: os._exit(Lock(path).acquire(0))).join()


def is_free(path):
    with ExitStack() as stack:
        stack.callback((lock := Lock(path)).release)
        return lock.acquire(timeout=0)


@pytest.mark.parametrize("error", [0, errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP])
def test_one_process_at_a_time_holds_a_lock(tmp_path, move_to, monkeypatch, error):
    def count():
        for _ in range(20):
            with Lock(tmp_path / ".lock"):
                counter.write_text(str(int(counter.read_text()) + 1))

    move_to("node1", error=error)
    monkeypatch.setattr(locks, "_POLL_SECONDS", 0.001)
    (counter := tmp_path / "count").write_text("0")
    die_holding(tmp_path / ".lock")
    for child in [in_child(count) for _ in range(3)]:
        child.join()
    assert counter.read_text() == "60"


@pytest.mark.parametrize(
    ("holder", "taker", "is_reclaimed"),
    [
        (JOB, JOB | RESTARTED, True),
        (ELEMENT, ELEMENT | RESTARTED, True),
        (JOB, JOB, False),
        (JOB | RESTARTED, JOB | RESTARTED, False),
        (JOB | RESTARTED, JOB, False),
        (JOB, JOB | RESTARTED | {"SLURM_JOB_ID": "8"}, False),
        (JOB, JOB | RESTARTED | {"SLURM_CLUSTER_NAME": "south"}, False),
        (ELEMENT, ELEMENT | RESTARTED | {"SLURM_ARRAY_TASK_ID": "4"}, False),
        ({}, RESTARTED, False),
    ],
)
def test_only_a_later_start_of_its_job_takes_another_nodes_lock(
    tmp_path, move_to, holder, taker, is_reclaimed
):
    move_to("node1", holder)
    die_holding(tmp_path / ".lock")
    move_to("node2", taker)
    assert is_free(tmp_path / ".lock") == is_reclaimed


@pytest.mark.parametrize(("holder", "taker"), [(0, errno.ENOLCK), (errno.ENOLCK, 0)])
def test_nodes_with_and_without_flock_exclude_each_other(tmp_path, move_to, holder, taker):
    move_to("node1", error=holder)
    with Lock(tmp_path / ".lock"):
        move_to("node2", error=taker)
        assert not is_free(tmp_path / ".lock")
    assert is_free(tmp_path / ".lock")


@pytest.mark.parametrize("error", [0, errno.ENOSYS])
def test_a_forked_worker_does_not_release_its_parents_lock(tmp_path, move_to, error):
    move_to("node1", error=error)
    with Lock(tmp_path / ".lock") as lock:
        in_child(lock.release).join()
        assert not is_free(tmp_path / ".lock")


@pytest.mark.slow
def test_a_live_holder_is_waited_for_however_long_it_works(tmp_path, move_to, monkeypatch):
    monkeypatch.setattr(locks, "_TOUCH_SECONDS", 0.01)
    monkeypatch.setattr(locks, "SILENCE_SECONDS", 1)
    move_to("node1")
    with Lock(path := tmp_path / ".lock"):
        move_to("node2")
        os.utime(path, (0, 0))  # As after a long suspension.
        assert not Lock(path).acquire(timeout=1.5)


@pytest.mark.parametrize("name", [".lock", ".lock.gate"])
def test_waiting_for_a_dead_node_ends_with_the_path_to_remove(tmp_path, move_to, monkeypatch, name):
    monkeypatch.setattr(locks, "SILENCE_SECONDS", 0.1)
    move_to("node1")
    die_holding(tmp_path / name) if name == ".lock" else (tmp_path / name).mkdir()
    move_to("node2")
    with pytest.raises(AbandonedLock, match=re.escape(f"{tmp_path / name} is held by")):
        Lock(tmp_path / ".lock").acquire()


def test_an_abandoned_lock_of_the_index_costs_only_the_index(tmp_path, move_to, monkeypatch, caplog):
    monkeypatch.setattr(locks, "SILENCE_SECONDS", 0.1)
    (lock := tmp_path / ".index.json.lock").write_text("123\nnode1\n")
    move_to("node2")
    index = IndexFile(tmp_path / "index.json")
    index.entries["file"] = 1
    index.save()
    assert str(lock) in caplog.text and not (tmp_path / "index.json").exists()


@pytest.mark.slow
def test_a_requeued_job_continues_the_run_of_its_dead_node(tmp_path, move_to):
    move_to("node1", JOB)
    train(run := tmp_path / "run", training__stop_at_step=2)
    die_holding(run / ".lock")
    move_to("node2")
    with pytest.raises(InputError, match=r"run/\.lock is held by process \d+ on node1 \(SLURM job 7\)"):
        train(run)
    move_to("node2", JOB | RESTARTED)
    assert train(run) == train(tmp_path / "unbroken")

import json

import psutil
import pytest
import torch

from runner.launch.threads import choose_threads
from tests.support.runs import TINY_DARCY, train


@pytest.fixture
def loads(monkeypatch):
    """Of a machine with two cores, in percent."""
    loads, before = [0, 0], torch.get_num_threads()
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(psutil, "cpu_percent", lambda *_, **__: loads)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1}, raising=False)
    torch.set_num_threads(2)
    yield loads
    torch.set_num_threads(before)


@pytest.mark.parametrize(("busy", "threads"), [([5, 10], 2), ([100, 0], 1), ([45, 55], 1), ([100, 100], 1)])
def test_only_free_cores_are_taken(loads, busy, threads):
    loads[:] = busy
    assert choose_threads(2, None) == threads


def test_a_run_keeps_the_threads_of_its_first_start(loads, tmp_path):
    loads[0] = 100
    train(tmp_path, *TINY_DARCY, "training.stop_at_step=1")
    loads[0] = 0
    train(tmp_path, *TINY_DARCY)
    events = json.loads((tmp_path / "provenance.json").read_text())["events"]
    assert [event["threads"] for event in events if event["event"] == "start"] == [1, 1]

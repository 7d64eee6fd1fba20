"""Two nodes, and a link that fails."""

import subprocess
import sys
import time
from contextlib import ExitStack

import psutil
import pytest

from runner.store.stored_run import StoredRun
from tests.support.namespaces import host, ip, on
from tests.support.processes import TIMEOUT_SECONDS
from tests.support.runs import (
    QUIET,
    TINY_DARCY,
    assert_same_bits,
    compose,
    environment,
    summary,
    train_all,
    wait_for,
)

TIMEOUT = 30


def end(process):
    if process.poll() is None:
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            member.kill()


@pytest.mark.slow
def test_both_nodes_end_when_their_link_is_cut_and_go_on_exactly(tmp_path):
    keys = [
        *TINY_DARCY,
        "model.dropout=0.1",
        "training.steps=150",
        "checkpoint.every_steps=5",
        "sharding=zero2",
    ]
    keys += [f"training.callbacks=[{{_target_:tests.support.parts.Gate,file:'{tmp_path}/open'}}]"]
    job = ["-m", "runner", *keys, *QUIET, "training.device=cpu", "run_dir=run"]
    job += [f"training.timeout_minutes={TIMEOUT / 60}"]
    with host() as first, host() as second, ExitStack() as stack:

        def start(node, name):
            place = ["--nnodes=2", f"--node-rank={node}", "--master-addr=192.0.2.1", "--master-port=29500"]
            command = on(name, sys.executable, "-m", "torch.distributed.run", *place, *job)
            variables = environment(GLOO_SOCKET_IFNAME="wire")
            with (tmp_path / f"told{node}").open("w") as told:
                process = stack.enter_context(
                    subprocess.Popen(command, cwd=tmp_path, env=variables, stderr=told)
                )
            stack.callback(end, process)
            return process

        ip("-n", first, "link", "add", "wire", "type", "veth", "peer", "wire", "netns", second)
        for number, name in enumerate((first, second), 1):
            ip("-n", name, "address", "add", f"192.0.2.{number}/24", "dev", "wire")
            ip("-n", name, "link", "set", "wire", "up")
        nodes = [start(*each) for each in enumerate((first, second))]
        wait_for(lambda: any(row["step"] > 12 for row in StoredRun(tmp_path / "run").rows), nodes[0])
        ranks = [rank for node in nodes for rank in psutil.Process(node.pid).children()]
        ip("-n", second, "link", "set", "wire", "down")
        cut_at = time.time()
        assert all(node.wait(TIMEOUT_SECONDS) for node in nodes)
        assert not any(rank.is_running() for rank in ranks)
        assert (tmp_path / "run" / "summary.json").stat().st_mtime - cut_at < TIMEOUT + 5
        assert "Rank 1 does not answer" in summary(tmp_path / "run")["error"]
        assert "Rank 0 does not answer" in (tmp_path / "told1").read_text()

        ip("-n", second, "link", "set", "wire", "up")
        (tmp_path / "open").touch()
        nodes = [start(*each) for each in enumerate((first, second))]
        assert [node.wait(TIMEOUT_SECONDS) for node in nodes] == [0, 0]
    train_all([compose(tmp_path / "unbroken", *keys)], 2)
    assert_same_bits(tmp_path / "run", tmp_path / "unbroken")

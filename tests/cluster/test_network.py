"""Two nodes: the interface between them, and a link that fails."""

import subprocess
import sys
import time
from contextlib import ExitStack

import psutil
import pytest

from runner.launch.processes import TORCH_DEFAULTS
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

TIMEOUT = 20
JOIN = """
import os
from runner.parallel.rendezvous import join_cluster

cluster = join_cluster(float(os.environ.get("MINUTES", 5)))
print(os.environ["GLOO_SOCKET_IFNAME"], os.environ.get("NCCL_SOCKET_IFNAME"), *cluster.channel.sum([1.0]))
cluster.leave()
"""


def end(process):
    if process.poll() is None:
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            member.kill()


def connect(first, second):
    """Joins two hosts by `wire`. Each also has `aside`, which comes first and reaches no other host."""
    for name in (first, second):
        ip("-n", name, "link", "add", "aside", "type", "veth", "peer", "nowhere")
    ip("-n", first, "link", "add", "wire", "type", "veth", "peer", "wire", "netns", second)
    for number, name in enumerate((first, second), 1):
        for interface, network in (("aside", "198.51.100"), ("wire", "192.0.2")):
            ip("-n", name, "address", "add", f"{network}.{number}/24", "dev", interface)
            ip("-n", name, "link", "set", interface, "up")


def without_interface(**more):
    inherited = {name: value for name, value in environment().items() if not name.endswith("_SOCKET_IFNAME")}
    return inherited | more


def join(folder, *ranks):
    """Starts one rank for each pair of a host and its variables, and returns what each has printed."""
    with ExitStack() as stack:
        processes = []
        for rank, (name, more) in enumerate(ranks):
            place = {
                "RANK": str(rank),
                "WORLD_SIZE": str(len(ranks)),
                "LOCAL_RANK": "0",
                "MASTER_PORT": "29500",
            }
            options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            command, variables = (
                on(name, sys.executable, "-c", JOIN),
                without_interface(**place, **more, **TORCH_DEFAULTS),
            )
            process = subprocess.Popen(command, cwd=folder, env=variables, **options)
            processes.append(stack.enter_context(process))
            stack.callback(end, process)
        return [process.communicate(timeout=TIMEOUT_SECONDS)[0].strip() for process in processes]


@pytest.mark.slow
def test_ranks_on_one_node_stay_on_the_loopback(tmp_path):
    with host() as first, host() as second:
        connect(first, second)
        assert join(tmp_path, *[(first, {"MASTER_ADDR": "192.0.2.1"})] * 2) == ["lo lo 2.0"] * 2


@pytest.mark.slow
def test_a_node_whose_own_name_means_the_loopback_finds_the_way_to_the_others(tmp_path):
    with host() as first, host() as second:
        connect(first, second)
        itself, other = (first, {"MASTER_ADDR": "127.0.1.1"}), (second, {"MASTER_ADDR": "192.0.2.1"})
        assert join(tmp_path, itself, itself, other) == ["wire None 3.0"] * 3


@pytest.mark.slow
def test_an_interface_that_reaches_no_other_node_is_named(tmp_path):
    with host() as first, host() as second:
        connect(first, second)
        variables = {"MASTER_ADDR": "192.0.2.1", "GLOO_SOCKET_IFNAME": "aside", "MINUTES": "0.2"}
        printed = join(tmp_path, (first, variables), (second, variables))
    assert "gloo cannot connect them through the network interface aside" in " ".join(printed)


@pytest.mark.slow
def test_both_nodes_end_when_their_link_is_cut_and_go_on_exactly(tmp_path):
    keys = [
        *TINY_DARCY,
        "model.dropout=0.1",
        "training.steps=60",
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
            with (tmp_path / f"told{node}").open("w") as told:
                process = stack.enter_context(
                    subprocess.Popen(command, cwd=tmp_path, env=without_interface(), stderr=told)
                )
            stack.callback(end, process)
            return process

        connect(first, second)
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

"""The end of a rank's process."""

import os
import subprocess
import sys

import pytest

from tests.support import processes

# On a busy machine, gloo's thread may free a collective's tensor long after the result has arrived.
# Here the thread is kept busy in the middle of that, while the main thread ends the program.
LATE_THREAD = """
import threading, time, weakref
from pathlib import Path
import torch
from runner.parallel.rendezvous import join_cluster

cluster = join_cluster(1, Path("rendezvous"))
is_freeing = threading.Event()

def free_slowly():
    if threading.current_thread() is not threading.main_thread():
        is_freeing.set()
        end = time.monotonic() + 2
        while time.monotonic() < end:
            pass
        print("freed")

while not is_freeing.is_set():
    tensor = torch.ones(1_000_000)
    weakref.finalize(tensor, free_slowly).atexit = False
    torch.distributed.all_reduce(tensor, async_op=True)
    del tensor
    is_freeing.wait(1)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux shows the states of threads.")
def test_a_rank_ends_cleanly_while_gloo_is_still_freeing_a_tensor(tmp_path):
    rank = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [sys.executable, "-c", LATE_THREAD],
        cwd=tmp_path,
        env=os.environ | rank,
        capture_output=True,
        text=True,
        timeout=processes.TIMEOUT_SECONDS,
    )
    assert (done.returncode, done.stdout) == (0, "freed\n"), done.stderr

"""Connects the processes that were launched together."""

import atexit
import os
import socket
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from runner.base.errors import InputError, RunError
from runner.launch.network import LOOPBACK, choose_interfaces, polls, reach
from runner.launch.processes import exit_at_once
from runner.launch.watchdog import Watchdog, name_ranks
from runner.parallel.cluster import NO_TIMEOUT, Cluster


def join_cluster(minutes: float, file: Path | None = None) -> Cluster:
    """Connects to the other ranks, which `torchrun`'s environment variables describe.

    The ranks meet through `file` if it is given, and else at MASTER_ADDR:MASTER_PORT. A rank that has not
    arrived within `minutes` is named in a `RunError`.
    """
    if dist.is_initialized():
        raise InputError("runner connects the ranks itself. Remove your own call of init_process_group.")
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store: Any
    store, address = (dist.FileStore(str(file), -1), "") if file else _connect(rank, minutes)
    store.set_timeout(NO_TIMEOUT)
    store = dist.PrefixStore(f"runner {os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    # A launcher's store may outlive this command and serve the next, so each set of arrivals gets a prefix.
    store = dist.PrefixStore(str((store.add("arrivals", 1) - 1) // size), store)
    keys = [f"rank {other}" for other in range(size)]
    store.set(keys[rank], address)
    _wait_for_ranks(store, keys, minutes)
    choose_interfaces(address, (store.get(key).decode() for key in keys))
    watchdog = Watchdog(minutes, rank, size, dist.PrefixStore("joining", store.clone()), _give_up_joining)
    with watchdog.watching(owns_process=False):
        try:
            dist.init_process_group("gloo", timeout=NO_TIMEOUT, world_size=size, rank=rank, store=store)
        except RuntimeError as error:
            raise _no_connection(str(error).splitlines()[0]) from error
    atexit.register(_wait_for_gloo_threads)
    return Cluster(int(os.environ["LOCAL_RANK"]), int(os.environ.get("LOCAL_WORLD_SIZE", 1)), store)


def _connect(rank: int, minutes: float) -> tuple[dist.Store, str]:
    """Opens the TCP store, which rank 0 serves unless `torchrun` does. It also returns the result of `reach`.

    If the address is the loopback, the store listens only there. torch would listen on every interface.
    """
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    is_server = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    try:
        address = "" if is_server else reach(host, port, 60 * minutes)
        listener = socket.create_server((host, port)).detach() if is_server and host == LOOPBACK else None
        timeout = timedelta(minutes=minutes)
        return dist.TCPStore(host, port, None, is_server, timeout, False, master_listen_fd=listener), address
    except (RuntimeError, OSError) as error:
        problem = "cannot listen" if is_server else f"found no rank 0 within {_as_option(minutes)}"
        raise RunError(
            f"Rank {rank} {problem} at {host}:{port} ({str(error).splitlines()[0]}). "
            "Set MASTER_ADDR and MASTER_PORT to an address and a free port of rank 0 that all ranks reach."
        ) from error


def _wait_for_ranks(store: dist.Store, keys: list[str], minutes: float) -> None:
    """Waits until each rank has set its key. The store's own timeout would count a suspension of the job."""
    with suppress(RuntimeError):  # Rank 0 has given up first, and its store is gone.
        if any(store.check(keys) for _ in polls(60 * minutes)):
            return
        if late := [rank for rank, key in enumerate(keys) if not store.check([key])]:
            raise RunError(f"{name_ranks(late)} has not started within {_as_option(minutes)}.")
    raise RunError(f"Not all ranks have started within {_as_option(minutes)}.")


def _give_up_joining(stall: RunError, should_report: bool) -> None:
    exit_at_once(_no_connection("no answer within training.timeout_minutes"), should_report)


def _no_connection(cause: str) -> RunError:
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "of the host's name")
    return RunError(
        f"The ranks have met, but gloo cannot connect them through the network interface {interface} "
        f"({cause}). Set GLOO_SOCKET_IFNAME to an interface on which the nodes reach all ports of each other."
    )


def _wait_for_gloo_threads() -> None:
    """Delays Python's shutdown until gloo's worker threads are idle.

    A worker frees a collective's tensors after it has delivered the result, and takes the GIL for that. If
    Python shuts down in between, a finished run ends with SIGABRT. `destroy_process_group` does not help,
    since the threads live as long as any model or device mesh refers to their group.
    """
    idle_checks = 0
    while idle_checks < 3:  # A busy thread also sleeps now and then, while it waits for the GIL.
        time.sleep(0.01)
        idle_checks = 0 if _is_gloo_busy() else idle_checks + 1


def _is_gloo_busy() -> bool:
    """Returns whether Linux lists a worker thread of gloo as running, or as waiting for a core."""
    for status in Path("/proc/self/task").glob("*/stat"):
        with suppress(OSError):  # The thread has ended.
            if b"(pt_gloo_runloop) R" in status.read_bytes():
                return True
    return False


def _as_option(minutes: float) -> str:
    return f"training.timeout_minutes={minutes:g}"

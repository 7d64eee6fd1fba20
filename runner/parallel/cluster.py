"""Connects the processes that were launched together, and creates their process groups."""

import atexit
import os
import socket
import time
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from runner.base.errors import InputError, RunError
from runner.config.options import OptionError
from runner.config.training import Training
from runner.launch.slurm import LOOPBACK
from runner.launch.watchdog import name_ranks
from runner.parallel.devices import claim_device
from runner.parallel.world import AXES, Channel, World

_DEFAULT_GROUP_TIMEOUT = timedelta(days=7)
"""On the default group, ranks wait while one of them works. The watchdog tells such a wait from a stall."""


class Cluster:
    """The connected processes. They may run many jobs in turn, each with a `World` of its own."""

    def __init__(self, local_rank: int, num_local_ranks: int, store: Any) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.local_rank, self.num_local_ranks = local_rank, num_local_ranks
        self.channel = Channel(dist.group.WORLD)
        self._groups: dict[object, Any] = {}
        # The clone has its own connection, since the process groups may block the original one.
        self._store = store.clone()
        self._num_jobs = 0

    def new_store(self) -> dist.Store:
        """Returns an empty key-value store for the next job. All ranks must call it once for each job."""
        self._num_jobs += 1
        return dist.PrefixStore(f"job {self._num_jobs}", self._store)

    def world(self, training: Training) -> World:
        """Arranges the ranks as a (pipeline, data, context, tensor) grid. All ranks must call it."""
        with self.channel.failing_together():
            device = claim_device(training.device, self.local_rank)
        backend = training.backend or dist.get_default_backend_for_device(device)
        if not dist.is_backend_available(backend):
            raise OptionError(
                "training.backend", backend, "torch has no such backend here. Try null or gloo."
            )
        # This is longer than the watchdog's limit, because the watchdog can name the cause of a stall.
        timeout = timedelta(minutes=2 * training.timeout_minutes + 1)
        context = training.context_parallel
        everyone = np.arange(self.size)
        grid = everyone.reshape(training.pipeline_parallel, -1, context, training.tensor_parallel)
        return World(
            device=device,
            rank=self.rank,
            size=self.size,
            num_local_ranks=self.num_local_ranks,
            axes=dict(zip(AXES, grid.shape, strict=True)),
            device_group=self._group_along(everyone, 0, backend, timeout),
            context_group=self._group_along(grid, 2, backend, timeout) if context > 1 else None,
            host=Channel(self._group_along(everyone, 0, "gloo", timeout, "host")),
            background=Channel(self._group_along(everyone, 0, "gloo", timeout, "background")),
            no_timeout=self.channel,
            subworld=partial(self._subworld, device, backend, timeout),
        )

    def _subworld(
        self, device: torch.device, backend: str, timeout: timedelta, ranks: np.ndarray
    ) -> World | None:
        """Implements `World.subworld`. `ranks` has the shape (subworlds, replicas, shards, tensor)."""
        axes = {"replica": 1, "shard": 2, "tensor": 3}
        axes = {name: axis for name, axis in axes.items() if ranks.shape[axis] > 1 or name == "shard"}
        # Every rank takes part in creating every group, even one that it does not belong to.
        groups = [self._group_along(ranks, axis, backend, timeout) for axis in axes.values()]
        subworlds = ranks.reshape(len(ranks), -1)
        device_group = self._group_along(subworlds, 1, backend, timeout)
        host = self._group_along(subworlds, 1, "gloo", timeout, "host")
        if self.rank not in ranks:
            return None
        ((index, rank),) = np.argwhere(subworlds == self.rank).tolist()
        members = torch.tensor(subworlds[index]).reshape([ranks.shape[axis] for axis in axes.values()])
        return World(
            device=device,
            rank=rank,
            size=subworlds.shape[1],
            mesh=dist.DeviceMesh.from_group(groups, device.type, mesh=members, mesh_dim_names=tuple(axes)),
            device_group=device_group,
            host=Channel(host),
        )

    def leave(self) -> None:
        """Waits for all ranks, and destroys the process groups.

        Call it only after work that all ranks have ended together. After a failure on some ranks it would
        wait for ranks that are gone, so the process should just exit.
        """
        self.channel.max([0])
        dist.destroy_process_group()

    def _group_along(
        self, ranks: np.ndarray, axis: int, backend: str, timeout: timedelta, purpose: str = ""
    ) -> Any:
        """Returns the process group of the ranks that differ from this one only along `axis` of `ranks`.

        Groups are reused, also by later jobs, unless they are for another `purpose`.
        """
        members = np.moveaxis(ranks, axis, -1).reshape(-1, ranks.shape[axis]).tolist()
        key = (str(members), backend, timeout, purpose)
        if key not in self._groups:
            self._groups[key] = dist.new_subgroups_by_enumeration(members, timeout, backend)[0]
        return self._groups[key]


def join_cluster(minutes: float, file: Path | None = None) -> Cluster:
    """Connects to the other ranks, which `torchrun`'s environment variables describe.

    The ranks meet through `file` if it is given, and else at MASTER_ADDR:MASTER_PORT. A rank that has not
    arrived within `minutes` is named in a `RunError`.
    """
    if dist.is_initialized():
        raise InputError("runner connects the ranks itself. Remove your own call of init_process_group.")
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    timeout = timedelta(minutes=minutes)
    store = dist.FileStore(str(file), -1) if file else _connect(rank, timeout)
    store = dist.PrefixStore(f"runner {os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    # A launcher's store may outlive this command and serve the next, so each set of arrivals gets a prefix.
    store = dist.PrefixStore(str((store.add("arrivals", 1) - 1) // size), store)
    store.set(f"rank {rank}", "")
    try:
        store.wait([f"rank {other}" for other in range(size)], timeout)
    except RuntimeError:
        with suppress(RuntimeError):
            if late := [other for other in range(size) if not store.check([f"rank {other}"])]:
                raise RunError(f"{name_ranks(late)} has not started within {_as_option(timeout)}.") from None
        raise RunError(f"Not all ranks have started within {_as_option(timeout)}.") from None
    dist.init_process_group("gloo", timeout=_DEFAULT_GROUP_TIMEOUT, world_size=size, rank=rank, store=store)
    atexit.register(_wait_for_gloo_threads)
    return Cluster(int(os.environ["LOCAL_RANK"]), int(os.environ.get("LOCAL_WORLD_SIZE", 1)), store)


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


def _connect(rank: int, timeout: timedelta) -> dist.Store:
    """Opens the TCP store, which rank 0 serves unless `torchrun` does.

    If the address is the loopback, the store listens only there. torch would listen on every interface.
    """
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    is_server = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    try:
        listener = socket.create_server((host, port)).detach() if is_server and host == LOOPBACK else None
        return dist.TCPStore(host, port, None, is_server, timeout, False, master_listen_fd=listener)
    except (RuntimeError, OSError) as error:
        problem = "cannot listen" if is_server else f"found no rank 0 within {_as_option(timeout)}"
        raise RunError(
            f"Rank {rank} {problem} at {host}:{port} ({str(error).splitlines()[0]}). "
            "MASTER_ADDR and MASTER_PORT choose another place."
        ) from error


def _as_option(timeout: timedelta) -> str:
    return f"training.timeout_minutes={timeout.total_seconds() / 60:g}"

"""The processes that were launched together, and their groups. One cluster may run many jobs."""

import os
import socket
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from runner.base.errors import RunError
from runner.config.options import OptionError
from runner.config.training import Training
from runner.launch.slurm import LOOPBACK
from runner.launch.watchdog import name_ranks
from runner.parallel.devices import claim_device
from runner.parallel.world import AXES, Channel, World

_PATIENCE = timedelta(days=7)
"""Of the default group, on which ranks wait for one's own work. The watchdog tells that from a stall."""


class Cluster:
    def __init__(self, local_rank: int, num_local_ranks: int, store: Any) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.local_rank, self.num_local_ranks = local_rank, num_local_ranks
        self.channel = Channel(dist.group.WORLD)
        self._groups: dict[object, Any] = {}
        # A connection of its own, since the groups may wait on theirs.
        self._store, self._num_jobs = store.clone(), 0

    def new_store(self) -> dist.Store:
        """An empty one for each job."""
        self._num_jobs += 1
        return dist.PrefixStore(f"job {self._num_jobs}", self._store)

    def world(self, training: Training) -> World:
        """Arranges the ranks as (stage, data, context, tensor)."""
        with self.channel.failing_together():
            device = claim_device(training.device, self.local_rank)
        backend = training.backend or dist.get_default_backend_for_device(device)
        if not dist.is_backend_available(backend):
            raise OptionError(
                "training.backend", backend, "torch has no such backend here. Try null or gloo."
            )
        # The watchdog comes first, as it can name the cause.
        timeout = timedelta(minutes=2 * training.timeout_minutes + 1)
        stages = training.pipeline_parallel
        context = training.context_parallel
        tensor = training.tensor_parallel
        ranks = np.arange(self.size).reshape(stages, -1, context, tensor)
        everyone = ranks.reshape(-1)
        return World(
            device=device,
            rank=self.rank,
            size=self.size,
            num_local_ranks=self.num_local_ranks,
            axes=dict(zip(AXES, ranks.shape, strict=True)),
            device_group=self._group_along(everyone, 0, backend, timeout),
            context_group=self._group_along(ranks, 2, backend, timeout) if context > 1 else None,
            host=Channel(self._group_along(everyone, 0, "gloo", timeout, "host")),
            background=Channel(self._group_along(everyone, 0, "gloo", timeout, "background")),
            no_timeout=self.channel,
            divide=partial(self._part, device, backend, timeout),
        )

    def _part(
        self, device: torch.device, backend: str, timeout: timedelta, ranks: np.ndarray
    ) -> World | None:
        axes = {"replica": 1, "shard": 2, "tensor": 3}
        axes = {name: axis for name, axis in axes.items() if ranks.shape[axis] > 1 or name == "shard"}
        groups = [self._group_along(ranks, axis, backend, timeout) for axis in axes.values()]
        parts = ranks.reshape(len(ranks), -1)
        whole = self._group_along(parts, 1, backend, timeout)
        host = self._group_along(parts, 1, "gloo", timeout, "host")
        if self.rank not in ranks:
            return None
        ((part, rank),) = np.argwhere(parts == self.rank).tolist()
        members = torch.tensor(parts[part]).reshape([ranks.shape[axis] for axis in axes.values()])
        mesh = dist.DeviceMesh.from_group(groups, device.type, mesh=members, mesh_dim_names=tuple(axes))
        return World(
            device=device, rank=rank, size=parts.shape[1], mesh=mesh, device_group=whole, host=Channel(host)
        )

    def leave(self) -> None:
        """Only after work that all ranks ended together. After any other, the process just exits."""
        self.channel.max([0])
        dist.destroy_process_group()

    def _group_along(
        self, ranks: np.ndarray, axis: int, backend: str, timeout: timedelta, use: str = ""
    ) -> Any:
        members = np.moveaxis(ranks, axis, -1).reshape(-1, ranks.shape[axis]).tolist()
        key = (str(members), backend, timeout, use)
        if key not in self._groups:
            self._groups[key] = dist.new_subgroups_by_enumeration(members, timeout, backend)[0]
        return self._groups[key]


def join_cluster(minutes: float, file: Path | None = None) -> Cluster:
    """Meets the other ranks that the environment describes, in `torchrun`'s variables, or through `file`."""
    rank, size, timeout = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), timedelta(minutes=minutes)
    store = dist.FileStore(str(file), -1) if file else _connect(rank, timeout)
    store = dist.PrefixStore(f"runner {os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    # A launcher's store may outlive this command, and serve the next.
    store = dist.PrefixStore(str((store.add("arrivals", 1) - 1) // size), store)
    store.set(f"rank {rank}", "")
    try:
        store.wait([f"rank {other}" for other in range(size)], timeout)
    except RuntimeError:
        with suppress(RuntimeError):
            if late := [other for other in range(size) if not store.check([f"rank {other}"])]:
                raise RunError(f"{name_ranks(late)} has not started within {_limit(timeout)}.") from None
        raise RunError(f"Not all ranks have started within {_limit(timeout)}.") from None
    dist.init_process_group("gloo", timeout=_PATIENCE, world_size=size, rank=rank, store=store)
    return Cluster(int(os.environ["LOCAL_RANK"]), int(os.environ.get("LOCAL_WORLD_SIZE", 1)), store)


def _connect(rank: int, timeout: timedelta) -> dist.Store:
    """Rank 0 serves the store, unless `torchrun` does. For one node it listens on no network."""
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    serves = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    try:
        listener = socket.create_server((host, port)).detach() if serves and host == LOOPBACK else None
        return dist.TCPStore(host, port, None, serves, timeout, False, master_listen_fd=listener)
    except (RuntimeError, OSError) as error:
        problem = "cannot listen" if serves else f"found no rank 0 within {_limit(timeout)}"
        raise RunError(
            f"Rank {rank} {problem} at {host}:{port} ({str(error).splitlines()[0]}). "
            "MASTER_ADDR and MASTER_PORT choose another place."
        ) from error


def _limit(timeout: timedelta) -> str:
    return f"training.timeout_minutes={timeout.total_seconds() / 60:g}"

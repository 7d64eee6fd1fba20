"""The processes that were launched together, and their groups. One cluster may run many jobs."""

import os
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from runner.base.options import OptionError
from runner.base.settings import Training
from runner.parallel.devices import claim_device
from runner.parallel.world import Channel, World

# Waits on the default group are for rank 0's own work, such as statistics, which may take any time.
# A rank that dies closes its sockets, which ends them at once.
_PATIENCE = timedelta(days=7)


class Cluster:
    def __init__(self, local_rank: int, num_local_ranks: int) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.local_rank, self.num_local_ranks = local_rank, num_local_ranks
        self.channel = Channel(dist.group.WORLD)
        self._groups: dict[object, Any] = {}

    def world(self, training: Training) -> World:
        """Arranges the ranks as (replica, shard, tensor); neighbouring shard ranks form a context group."""
        try:
            training.check_processes(self.size)
        except OptionError as error:
            raise error.within("training") from None
        with self.channel.failing_together():
            device = claim_device(training.device, self.local_rank)
        backend = training.backend or dist.get_default_backend_for_device(device)
        if not dist.is_backend_available(backend):
            raise OptionError(
                "training.backend", backend, "torch has no such backend here. Try null or gloo."
            )
        timeout = timedelta(minutes=training.timeout_minutes)
        tensor, context = training.tensor_parallel, training.context_parallel
        # DDP cannot hold split layers, so beside them FSDP2 stands in for it, with shards of one.
        replicas = self.size // tensor if tensor > 1 and training.zero_stage == 0 else training.replicas
        ranks = np.arange(self.size).reshape(replicas, -1, tensor)
        axes = {"replica": 0, "shard": 1, "tensor": 2}
        names = tuple(name for name, axis in axes.items() if ranks.shape[axis] > 1 or name == "shard")
        mesh = dist.DeviceMesh.from_group(
            [self._group_along(ranks, axes[name], backend, timeout) for name in names],
            device.type,
            mesh=torch.from_numpy(ranks).reshape([ranks.shape[axes[name]] for name in names]),
            mesh_dim_names=names,
        )
        by_context = ranks.reshape(-1, context, tensor)
        return World(
            device=device,
            rank=self.rank,
            size=self.size,
            num_local_ranks=self.num_local_ranks,
            axes=dict(zip(("data", "context", "tensor"), by_context.shape, strict=True)),
            mesh=mesh,
            device_group=self._group_along(ranks.reshape(-1), 0, backend, timeout),
            context_group=self._group_along(by_context, 1, backend, timeout) if context > 1 else None,
            host=Channel(self._group_along(ranks.reshape(-1), 0, "gloo", timeout, "host")),
            background=Channel(self._group_along(ranks.reshape(-1), 0, "gloo", timeout, "background")),
            untimed=self.channel,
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


def join_cluster(init_method: str = "env://") -> Cluster:
    """Meets the other ranks that the environment describes, in `torchrun`'s variables."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", init_method, _PATIENCE, size, rank)
    return Cluster(int(os.environ["LOCAL_RANK"]), int(os.environ.get("LOCAL_WORLD_SIZE", 1)))

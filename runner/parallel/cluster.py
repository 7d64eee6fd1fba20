"""Gives the connected processes their devices and process groups."""

from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from runner.base.errors import RunError
from runner.config.options import OptionError
from runner.config.training import Training
from runner.parallel.devices import claim_device, device_identity, is_accelerator, refuse_unfit_devices
from runner.parallel.mesh import Mesh
from runner.parallel.world import Channel, World

NO_TIMEOUT = timedelta(days=365)
"""The timeout of all process groups. The watchdog ends a stall, and names its cause. Unlike the groups'
own clocks, it does not count the time for which a scheduler has suspended the job."""
_HOST = torch.device("cpu")


class Cluster:
    """The connected processes. They may run many jobs in turn, each with a `World` of its own."""

    def __init__(self, local_rank: int, num_local_ranks: int, store: Any) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.local_rank, self.num_local_ranks = local_rank, num_local_ranks
        self.channel = Channel(dist.group.WORLD)
        self._groups: dict[tuple[str, str, torch.device, str], Any] = {}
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
        everyones_devices = self.channel.gather((device.type, device_identity(device)))
        with self.channel.failing_together():
            refuse_unfit_devices(everyones_devices)
        backend = training.backend or dist.get_default_backend_for_device(device)
        if not dist.is_backend_available(backend):
            raise OptionError(
                "training.backend", backend, "this build of torch has no such backend. Use null or gloo."
            )
        mesh, everyone = Mesh.of(training, self.size, self.rank), np.arange(self.size)
        return World(
            device=device,
            rank=self.rank,
            size=self.size,
            num_local_ranks=self.num_local_ranks,
            mesh=mesh,
            device_group=self._group_along(everyone, 0, backend, device),
            host=Channel(self._group_along(everyone, 0, "gloo", _HOST, "host")),
            background=Channel(self._group_along(everyone, 0, "gloo", _HOST, "background")),
            no_timeout=self.channel,
            subworld=partial(self._subworld, device, backend),
        )

    def _subworld(self, device: torch.device, backend: str, ranks: np.ndarray) -> World | None:
        """Implements `World.subworld`."""
        ranks = ranks[:, None, :, None] if ranks.ndim == 2 else ranks
        axes = {"replica": 1, "shard": 2, "tensor": 3}
        axes = {name: axis for name, axis in axes.items() if ranks.shape[axis] > 1 or name == "shard"}
        # Every rank takes part in creating every group, even one that it does not belong to.
        groups = [self._group_along(ranks, axis, backend, device) for axis in axes.values()]
        subworlds = ranks.reshape(len(ranks), -1)
        device_group = self._group_along(subworlds, 1, backend, device)
        host = self._group_along(subworlds, 1, "gloo", _HOST, "host")
        if self.rank not in ranks:
            return None
        ((index, rank),) = np.argwhere(subworlds == self.rank).tolist()
        members = torch.tensor(subworlds[index]).reshape([ranks.shape[axis] for axis in axes.values()])
        return World(
            device=device,
            rank=rank,
            size=subworlds.shape[1],
            device_mesh=dist.DeviceMesh.from_group(
                groups, device.type, mesh=members, mesh_dim_names=tuple(axes)
            ),
            device_group=device_group,
            host=Channel(host),
        )

    def limit_waits(self, minutes: float | None) -> None:
        """Gives the collectives on the devices a timeout while no watchdog runs. None takes it away again."""
        for (*_, purpose), group in self._groups.items():
            if group is not None and not purpose:
                with suppress(RuntimeError):  # The backend cannot change its timeout.
                    group.set_timeout(NO_TIMEOUT if minutes is None else timedelta(minutes=minutes))

    def leave(self) -> None:
        """Waits for all ranks, and destroys the process groups.

        Call it only after work that all ranks have ended together. After a failure on some ranks it would
        wait for ranks that are gone, so the process should just exit.
        """
        self.channel.max([0])
        dist.destroy_process_group()

    def _group_along(
        self, ranks: np.ndarray, axis: int, backend: str, device: torch.device, purpose: str = ""
    ) -> Any:
        """Returns the process group of the ranks that differ from this one only along `axis` of `ranks`.

        Groups are reused, also by later jobs, unless they are for another `purpose`.
        """
        members = np.moveaxis(ranks, axis, -1).reshape(-1, ranks.shape[axis]).tolist()
        key = (str(members), backend, device, purpose)
        if key not in self._groups:
            group = self._groups[key] = dist.new_subgroups_by_enumeration(members, NO_TIMEOUT, backend)[0]
            if is_accelerator(device) and self.rank in ranks and ranks.shape[axis] > 1:
                _try_out(group, device)
        return self._groups[key]


def _try_out(group: Any, device: torch.device) -> None:
    """Counts the ranks of a new group on their devices.

    NCCL connects a group only in its first collective. A bad link would otherwise show after the data has
    been read, or hours into the run.
    """
    count = torch.ones((), device=device)
    dist.all_reduce(count, group=group)
    if count.item() != (size := dist.get_world_size(group)):
        raise RunError(
            f"A link between the devices is faulty: a test all-reduce has counted {count.item():g} of {size} "
            "ranks. Set NCCL_DEBUG=INFO to see the links, or NCCL_P2P_DISABLE=1 to avoid the direct ones."
        )

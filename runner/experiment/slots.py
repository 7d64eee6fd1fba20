"""Divides this machine among the jobs that `sweep.parallel` runs at once."""

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import yaml

from runner.base.errors import RunError
from runner.config.options import OptionError, convert
from runner.config.overrides import apply
from runner.config.training import Training
from runner.launch.pool import Worker, WorkerDied, divide_cores
from runner.launch.processes import OWN_DEVICES, count_cores
from runner.store.stored_run import StoredRun


@dataclass(frozen=True)
class Slot:
    """Holds the resources of one running job: a worker process with its own cores and accelerators."""

    worker: Worker
    threads: int
    """The number of threads of each of a job's processes, unless the user has chosen one."""
    devices: Sequence[int] = ()

    def start(self, config: dict[str, Any], **arguments: Any) -> None:
        """Lets the worker run the job of `config`. The `arguments` are those of `job_worker`."""
        first = StoredRun(config["run_dir"]).provenance.get("threads")
        if first and not (config.get("training", {}).get("threads") or "OMP_NUM_THREADS" in os.environ):
            # Rounding depends on the number of threads, so a job keeps that of its first start if it can.
            config = apply(config, {"training.threads": min(first, self.threads)})
        variables = {OWN_DEVICES: ",".join(map(str, self.devices))} if self.devices else {}
        # JSON would turn the numbers among the keys of a mapping into text.
        self.worker.ask({"config": yaml.safe_dump(config, sort_keys=False), **arguments}, variables)


def open_slots(
    folder: Path, parallel: int | Literal["auto"], configs: Sequence[dict[str, Any]]
) -> list[Slot]:
    """Returns equal slots for at most `parallel` of a sweep's jobs, each large enough for any of them.

    The caller must close their workers.
    """
    jobs = [convert("training", config["training"], Training) for config in configs] or [Training()]
    ranks = max(job.min_world_size if job.processes == "auto" else job.processes for job in jobs)
    device = next((job.device for job in jobs if job.device != "cpu"), None)
    if parallel == "auto":
        with closing(_slots(folder, 1, ranks)[0].worker) as probe:
            num_devices = _count_accelerators([probe], device)
        chosen = os.environ.get("OMP_NUM_THREADS", "")
        threads = max(job.threads or (int(chosen) if chosen.isdecimal() else 1) for job in jobs)
        count = max(num_devices // ranks if num_devices else count_cores() // (ranks * threads), 1)
        slots = _slots(folder, min(count, len(jobs)), ranks)
    else:
        slots = _slots(folder, min(parallel, len(jobs)), ranks)
        num_devices = _count_accelerators([slot.worker for slot in slots], device)
    size = num_devices // len(slots)
    if num_devices and size < ranks:
        for slot in slots:
            slot.worker.close()
        problem = (
            f"that needs {len(slots) * ranks} GPUs, {ranks} for each job, and {num_devices} are visible."
        )
        raise OptionError(
            "sweep.parallel", parallel, f"{problem} Try sweep.parallel=auto, or fewer processes."
        )
    return [Slot(slot.worker, slot.threads, range(i * size, (i + 1) * size)) for i, slot in enumerate(slots)]


def _slots(folder: Path, count: int, ranks: int) -> list[Slot]:
    shares = divide_cores(count)
    threads = max(len(shares[0]) // ranks, 1)
    return [
        Slot(Worker("runner.experiment.job_worker", cores, threads, folder / f"worker_{index}.log"), threads)
        for index, cores in enumerate(shares)
    ]


def _count_accelerators(workers: Sequence[Worker], device: str | None) -> int:
    """Asks the workers, which must import torch in any case. That spares the launcher the import."""
    if device is None:
        return 0
    for worker in workers:
        worker.ask({"device": device})
    try:
        return min([worker.answer()["count"] for worker in workers])
    except WorkerDied as death:
        raise RunError(
            f"A worker {death} as it started: see {workers[0].log_file.parent}/worker_*.log."
        ) from None

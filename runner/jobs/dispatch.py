"""Runs one job, given as plain data, on this rank."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from runner.base.assets import keeping_assets
from runner.base.errors import RunError
from runner.base.signals import SignalWatch
from runner.base.stamps import using_file_cache
from runner.config.check import check_config
from runner.config.options import OptionError
from runner.config.recipes import locate
from runner.config.settings import Settings
from runner.contracts import Sliceable
from runner.jobs.context import Context
from runner.jobs.generation import generate
from runner.jobs.inspection import inspect
from runner.jobs.saved import evaluate, export_program, predict
from runner.jobs.survey import survey
from runner.jobs.train import train
from runner.launch.processes import exit_at_once
from runner.launch.threads import choose_threads
from runner.launch.watchdog import Watchdog
from runner.parallel.devices import (
    claim_device,
    device_type,
    is_accelerator,
    keep_freed_memory,
    refuse_unusable_gpu,
)
from runner.parallel.host_generators import restoring_host_generators
from runner.parallel.switches import torch_switches
from runner.parallel.world import Channel, World
from runner.report.console import logging_to_console
from runner.store.code_import import Code, code_in_use
from runner.store.provenance import record_failure
from runner.store.run_directory import RunDirectory
from runner.store.user_modules import sources_for

if TYPE_CHECKING:
    from runner.parallel.cluster import Cluster

_JOBS: dict[str, Callable[..., Any]] = {
    "train": train,
    "evaluate": evaluate,
    "predict": predict,
    "generate": generate,
    "export": export_program,
    "inspect": inspect,
    "survey": survey,
}
"""The jobs by name. Each takes a `Context` and the job's own arguments, and returns JSON data."""


def count_threads(context: Context, job: str) -> int | None:
    """Returns the job's number of CPU threads, or None to leave that to torch."""
    if threads := context.settings.training.threads:
        return threads
    if context.world.size > 1 or is_accelerator(context.world.device):
        return None
    first_start = context.directory.provenance if job == "train" else {}
    used_before = first_start.get("threads") if first_start.get("processes") == 1 else None
    return choose_threads(torch.get_num_threads(), used_before)


@contextmanager
def _restoring_generators(device: torch.device) -> Iterator[None]:
    """Gives the calling program its global random number generators back as they were."""
    devices = [device] if is_accelerator(device) else []
    with restoring_host_generators(), torch.random.fork_rng(devices, device_type=device.type):
        yield


def run_on_rank(
    job: Mapping[str, Any], cluster: "Cluster | None", signals: SignalWatch, settings: Settings | None = None
) -> Any:
    """Runs a job that `Launcher.start` has described, under a watchdog, and returns its result.

    The process that made the job passes its `settings`, so that the config is not checked again.
    """
    code = code_in_use() or (
        Code.from_json(job["code"]) if "code" in job else Code(sources_for(job["config"]))
    )
    with code.in_use():
        return _run_watched(job, cluster, signals, settings or check_config(job["config"]))


def _run_watched(
    job: Mapping[str, Any], cluster: "Cluster | None", signals: SignalWatch, settings: Settings
) -> Any:
    name, owns_process = job["name"], job.get("owns_process", False)
    with watched(name, settings, cluster, owns_process):
        world = make_world(name, settings, cluster)
        if world.size == 1 and owns_process:
            keep_freed_memory(world.device)
        context = Context(settings, world, signals, job["started_at"])
        with (
            nullcontext() if owns_process else _restoring_generators(world.device),
            logging_to_console(world.is_main),
            set_up_for(name, context, count_threads(context, name)),
        ):
            try:
                return _JOBS[name](context, **job["arguments"])
            except SystemExit as request:  # It would end a whole sweep, and could pass for a success.
                cure = "Raise an exception instead. A callback ends its run by returning True."
                raise RunError(f"Your code has called sys.exit({request.code!r}). {cure}") from request


def watched(
    job: str, settings: Settings, cluster: "Cluster | None", owns_process: bool
) -> AbstractContextManager[None]:
    """Returns a context that ends the job if it stalls. All ranks must call it."""
    rank, size, store = (cluster.rank, cluster.size, cluster.new_store()) if cluster else (0, 1, None)

    def give_up(error: RunError, tells: bool) -> None:
        if rank == 0 and job == "train":
            record_failure(RunDirectory(str(settings.run_dir)), str(error))
        exit_at_once(error, tells)

    kind = "cpu" if settings.training.device == "cpu" else device_type("auto")
    watchdog = Watchdog(settings.training.timeout_minutes, rank, size, store, give_up, kind)
    return watchdog.watching(owns_process or size > 1)


def make_world(job: str, settings: Settings, cluster: "Cluster | None") -> World:
    """Returns this rank's view of the job's ranks, with its device. All ranks must call it."""
    training = settings.training
    if job == "train":
        with (cluster.channel if cluster else Channel()).failing_together():
            refuse_unusable_gpu(training.device)
    if training.context_parallel != 1 and _has_sliceable_models(settings):
        training = replace(training, context_parallel=1)  # Ranks that hold slices count as data parallel.
    elif training.context_parallel == "auto":
        problem = "only a language model supports auto. Give a number."
        raise OptionError("training.context_parallel", "auto", problem)
    elif training.context_parallel > 1 and training.expert_parallel > 1:
        problem = "can be combined with context_parallel only in a language model. Set one of them to 1."
        raise OptionError("training.expert_parallel", training.expert_parallel, problem)
    return cluster.world(training) if cluster else World(device=claim_device(training.device, 0))


def _has_sliceable_models(settings: Settings) -> bool:
    kinds = (locate(task.model["_target_"]) for task in settings.each_task().values())
    return all(isinstance(kind, type) and issubclass(kind, Sliceable) for kind in kinds)


@contextmanager
def set_up_for(job: str, context: Context, threads: int | None) -> Iterator[None]:
    """Gives torch's global switches, the assets and the cache of file indexes the values of one job."""
    with (
        keeping_assets(context.directory.assets, may_write=job == "train"),
        torch_switches(context.settings.training, context.dtype, threads),
        using_file_cache(context.index.entries),
    ):
        yield

"""The device of this process, and torch's global switches."""

import ctypes
import gc
import os
import platform
import resource
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from runner.base.errors import suggest
from runner.config.options import OptionError
from runner.config.training import Training


def device_type(requested: str) -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    # Apple's GPUs have no float64, in which scores and energies are summed.
    present = ["cpu"] if accelerator is None or accelerator.type == "mps" else ["cpu", accelerator.type]
    if requested == "auto":
        return present[-1]
    if requested not in present:
        problem = f"this machine has no such device. {suggest(requested, ['auto', *present])}"
        raise OptionError("training.device", requested, problem)
    return requested


def count_devices(requested_device: str) -> int:
    """The ranks that this machine could hold: one for each accelerator, or one on a CPU."""
    return 1 if device_type(requested_device) == "cpu" else torch.accelerator.device_count()


def claim_device(requested: str, local_rank: int) -> torch.device:
    if (kind := device_type(requested)) == "cpu":
        return torch.device("cpu")
    if local_rank >= (count := torch.accelerator.device_count()):
        problem = f"this node has {count} visible {kind} devices, one for each process. Start fewer."
        raise OptionError("training.processes", f"{local_rank + 1} or more", problem)
    torch.accelerator.set_device_index(local_rank)
    torch.get_device_module(kind).init()
    torch.accelerator.reset_peak_memory_stats()
    return torch.device(kind, local_rank)


def keep_freed_memory(device: torch.device) -> None:
    """glibc hands each large tensor back to the system, and faulting it in again can be a third of a step.

    This lasts for the process, and fragments the heap under sharding. glibc's own MALLOC_ variables win.
    """
    trim_threshold, mmap_max = -1, -4
    is_tuned = any(name.startswith("MALLOC_") for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_tuned and not is_accelerator(device):
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, -1)


def is_accelerator(device: torch.device) -> bool:
    return device.type != "cpu"


def device_name(device: torch.device) -> str:
    namer = getattr(torch.get_device_module(device), "get_device_name", None)
    return f"{device.type} ({namer(device)})" if namer else device.type


def seed_generators(device: torch.device, key: int) -> None:
    """Seeds what dropout draws from; far cheaper than `torch.manual_seed`."""
    torch.default_generator.manual_seed(key)
    if is_accelerator(device):
        torch.get_device_module(device).manual_seed(key)


def synchronise(device: torch.device) -> None:
    if is_accelerator(device):
        torch.accelerator.synchronize(device)


def peak_memory_bytes(device: torch.device) -> int:
    if is_accelerator(device):
        return torch.accelerator.max_memory_allocated(device)
    if sys.platform == "linux":  # Its getrusage starts from the launching process's peak.
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def free_memory_bytes(device: torch.device, num_local_ranks: int) -> int:
    """What this rank could still allocate."""
    if is_accelerator(device):
        return torch.get_device_module(device).mem_get_info(device)[0]
    return psutil.virtual_memory().available // num_local_ranks


@contextmanager
def torch_switches(training: Training, dtype: torch.dtype, threads: int | None) -> Iterator[None]:
    """Sets torch's process-wide state for one job only, as the jobs of a sweep share a process."""
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(dtype)
        if threads is not None:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn]
        for backend in backends:
            stack.callback(setattr, backend, "allow_tf32", backend.allow_tf32)
            backend.allow_tf32 = training.tf32
        if training.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            stack.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
            torch.use_deterministic_algorithms(True)
        if training.gc_every_steps is not None and gc.isenabled():
            stack.callback(gc.enable)
            gc.disable()
        if training.compile:
            from torch._dynamo import config

            # Blocks of one class share this limit, and past it they would run eagerly.
            stack.enter_context(config.patch(recompile_limit=256))
        if training.detect_anomaly:
            stack.enter_context(torch.autograd.set_detect_anomaly(True))
        yield


def empty_cache(device: torch.device) -> None:
    if is_accelerator(device):
        torch.accelerator.empty_cache()


def device_usage(device: torch.device) -> dict[str, float]:
    if not is_accelerator(device):
        return {}
    usage = {
        "device_allocated_mb": torch.accelerator.memory_allocated(device) / 1e6,
        "device_reserved_mb": torch.accelerator.memory_reserved(device) / 1e6,
    }
    with suppress(AttributeError, ModuleNotFoundError):  # It needs the vendor's management library.
        usage["device_percent"] = torch.get_device_module(device).utilization(device)
    return usage


@contextmanager
def recording_allocations(device: torch.device, path: Path) -> Iterator[None]:
    """On CUDA, writes the allocator's history for PyTorch's memory viewer."""
    if device.type != "cuda":
        yield
        return
    torch.cuda.memory._record_memory_history()
    try:
        yield
        torch.cuda.memory._dump_snapshot(str(path))
    finally:
        torch.cuda.memory._record_memory_history(None)

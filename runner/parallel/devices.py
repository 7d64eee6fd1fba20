"""Selects and queries the device of this process."""

import ctypes
import os
import platform
import random
import resource
import socket
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from runner.base.errors import RunError, suggest
from runner.config.options import OptionError
from runner.launch import gpus
from runner.launch.processes import OWN_DEVICES


def device_type(requested: str) -> str:
    """Returns the device type that `training.device` selects. `auto` prefers an accelerator to the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    # Apple's GPUs have no float64, in which metrics and energies are summed.
    present = ["cpu"] if accelerator is None or accelerator.type == "mps" else ["cpu", accelerator.type]
    if requested == "auto":
        return present[-1]
    if requested not in present:
        problem = f"this machine has no such device. {suggest(requested, ['auto', *present])}"
        if requested == "cuda":
            problem = _describe_unusable_gpu() or problem
        raise OptionError("training.device", requested, problem)
    return requested


def refuse_unusable_gpu(requested: str) -> None:
    """Raises an error if `auto` would fall back to the CPU on a machine whose GPU torch cannot use."""
    if requested == "auto" and device_type(requested) == "cpu" and (problem := _describe_unusable_gpu()):
        raise OptionError("training.device", requested, problem)


def _describe_unusable_gpu() -> str | None:
    """Says why torch offers no GPU and what to do, or returns None if the machine has none to offer."""
    if gpus.are_hidden():
        return None
    # torch counts GPUs through the vendor's management library, which works with a driver that is too old.
    gpu = gpus.installed_gpu() or ("counted by torch" if torch.cuda.device_count() else None)
    if not gpu:
        return None
    cause = "it is reported as unavailable"
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
    limits = "".join(f" {name} is {value}." for name, value in gpus.visible_devices().items())
    return (
        f"{socket.gethostname()} has a GPU ({gpu}), but torch {torch.__version__} cannot use it: {cause}."
        f"{limits} Install a build of torch that fits the driver, or set training.device=cpu to use the CPU."
    )


def count_devices(requested_device: str) -> int:
    """Returns how many ranks this machine can hold: one for each accelerator, or one on the CPU."""
    return 1 if device_type(requested_device) == "cpu" else len(_own_devices())


def count_accelerators(requested_device: str) -> int:
    """Returns how many accelerators `training.device` selects. That is 0 for the CPU or a missing device."""
    with suppress(OptionError):
        return 0 if device_type(requested_device) == "cpu" else len(_own_devices())
    return 0


def _own_devices() -> list[int]:
    """Returns the indices of the job's accelerators: all that are visible, or its share in a sweep."""
    if share := os.environ.get(OWN_DEVICES):
        return [int(index) for index in share.split(",")]
    return list(range(torch.accelerator.device_count()))


def claim_device(requested: str, local_rank: int) -> torch.device:
    """Returns this rank's device. An accelerator is also made current, and its peak memory is reset.

    A scheduler may show each rank only its own accelerators, so the local rank wraps around their number.
    """
    if (kind := device_type(requested)) == "cpu":
        return torch.device("cpu")
    indices = _own_devices()
    index = indices[local_rank % len(indices)]
    torch.accelerator.set_device_index(index)
    torch.get_device_module(kind).init()
    torch.accelerator.reset_peak_memory_stats()
    return torch.device(kind, index)


def device_identity(device: torch.device) -> str:
    """Returns a text that is equal in two processes if their devices are the same piece of hardware."""
    get_properties = getattr(torch.get_device_module(device), "get_device_properties", None)
    properties = get_properties(device) if get_properties else None
    if uuid := getattr(properties, "uuid", None):
        return f"{socket.gethostname()} {uuid} {getattr(properties, 'pci_bus_id', '')}"
    node = os.environ.get("GROUP_RANK") or os.environ.get("SLURM_NODEID")  # Containers may share a host name.
    return f"{socket.gethostname()} {node} {gpus.visible_devices()} {device}"


def refuse_unfit_devices(devices: Sequence[tuple[str, str]]) -> None:
    """Refuses mixed device types or a shared accelerator. `devices` has each rank's type and identity."""
    main_kind = devices[0][0]
    users: dict[str, int] = {}
    for rank, (kind, identity) in enumerate(devices):
        if kind != main_kind:
            problem = f"rank 0 has found the device {main_kind}, but rank {rank} the device {kind}"
            raise RunError(f"training.device: {problem}. Check the drivers of their nodes.")
        if kind != "cpu" and (first := users.setdefault(identity, rank)) != rank:
            problem = f"ranks {first} and {rank} would share one {kind} device"
            cure = "Start fewer processes, or give the job one device for each."
            raise OptionError("training.processes", len(devices), f"{problem}. {cure}")


def keep_freed_memory(device: torch.device) -> None:
    """Tells glibc to keep freed memory, which speeds up training on the CPU.

    By default glibc returns each large tensor to the system, and the page faults of the next one can take a
    third of a step. The setting lasts for the process, and fragments the heap under sharding. It is skipped
    if the user has set any of glibc's MALLOC_ variables.
    """
    trim_threshold, mmap_max = -1, -4  # M_TRIM_THRESHOLD and M_MMAP_MAX in malloc.h.
    is_tuned = any(name.startswith("MALLOC_") for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_tuned and not is_accelerator(device):
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, -1)


def is_accelerator(device: torch.device) -> bool:
    """Returns whether `device` is anything other than the CPU."""
    return device.type != "cpu"


def device_name(device: torch.device) -> str:
    """Returns the device's type for the log, with its product name if it has one."""
    get_name = getattr(torch.get_device_module(device), "get_device_name", None)
    return f"{device.type} ({get_name(device)})" if get_name else device.type


def seed_generators(device: torch.device, seed: int) -> None:
    """Seeds the generators that dropout draws from. It is far cheaper than `torch.manual_seed`."""
    torch.default_generator.manual_seed(seed)
    if is_accelerator(device):
        torch.get_device_module(device).manual_seed(seed)


def generator_states(device: torch.device) -> dict[str, Any]:
    """Returns the states of the global generators of Python, NumPy and torch, as plain data."""
    kind, keys, *rest = np.random.get_state()
    states = {"python": random.getstate(), "numpy": (kind, np.asarray(keys).tobytes(), *rest)}
    in_torch = {"host": torch.get_rng_state()}
    if is_accelerator(device):
        in_torch["device"] = torch.get_device_module(device).get_rng_state(device)
    return states | {name: state.numpy().tobytes() for name, state in in_torch.items()}


def restore_generators(device: torch.device, states: Mapping[str, Any]) -> None:
    """Sets the generators that have an entry in `states`, which is part of a result of `generator_states`."""
    for name, state in states.items():
        if name == "python":
            random.setstate(state)
        elif name == "numpy":
            kind, keys, position, has_normal, normal = state
            np.random.set_state((kind, np.frombuffer(keys, np.uint32), position, has_normal, normal))
        elif name == "host":
            torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
        else:
            values = torch.frombuffer(bytearray(state), dtype=torch.uint8)
            torch.get_device_module(device).set_rng_state(values, device)


def synchronise(device: torch.device) -> None:
    """Waits until the device has finished all queued work."""
    if is_accelerator(device):
        torch.accelerator.synchronize(device)


def peak_memory_bytes(device: torch.device) -> int:
    """Returns the peak allocated memory of an accelerator, or on the CPU this process's peak RSS."""
    if is_accelerator(device):
        return torch.accelerator.max_memory_allocated(device)
    if sys.platform == "linux":  # There, getrusage starts from the peak of the launching process.
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def free_memory_bytes(device: torch.device, num_local_ranks: int) -> int:
    """Returns how much this rank could still allocate. On the CPU, a node's ranks share equally."""
    if is_accelerator(device):
        return torch.get_device_module(device).mem_get_info(device)[0]
    return psutil.virtual_memory().available // num_local_ranks


def empty_cache(device: torch.device) -> None:
    """Returns the allocator's unused cached memory to the device."""
    if is_accelerator(device):
        torch.accelerator.empty_cache()


def device_usage(device: torch.device) -> dict[str, float]:
    """Returns the memory and utilisation metrics of an accelerator. There are none for the CPU."""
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
    """Records CUDA's allocations to `path`, for PyTorch's memory viewer. Other devices record nothing."""
    if device.type != "cuda":
        yield
        return
    torch.cuda.memory._record_memory_history()
    try:
        yield
        torch.cuda.memory._dump_snapshot(str(path))
    finally:
        torch.cuda.memory._record_memory_history(None)

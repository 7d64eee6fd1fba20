"""Gives the checks of custom parts their samples and their tolerance, and keeps them from leaving a trace."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from runner.base.seeds import derive_key
from runner.config.training import Training
from runner.contracts import Source
from runner.data.loader import Request
from runner.data.plan import Cursor
from runner.data.shards import Shards
from runner.data.task_data import TaskData
from runner.parallel.model import ShardedModel

_MAX_ENTRIES = 1 << 16


def few_ids(source: Source, count: int) -> list[int]:
    """Returns up to `count` different sample ids. They are the same in every run, and cheap to read."""
    if isinstance(source, Shards):
        return list(range(min(count, len(source))))
    generator = np.random.default_rng(derive_key("probe"))
    return generator.choice(len(source), min(count, len(source)), replace=False).tolist()


def request_for(data: TaskData, ids: list[int], split: str = "train") -> Request:
    """Returns the request for a batch of these samples. A training batch is loaded as in the first step."""
    cursor = Cursor(step=1) if split == "train" else None
    return Request(data=data.name, split=split, ids=ids, update_key=0, cursor=cursor)


def running_eagerly(training: Training) -> AbstractContextManager[Any]:
    """Turns compilation off, since a test's batch sizes would decide how later batches are compiled."""
    return torch.compiler.set_stance("force_eager") if training.compile else nullcontext()


@contextmanager
def probing(model: ShardedModel, training: Training) -> Iterator[None]:
    """Lets a test call the model without leaving a trace. All ranks must call the model equally often."""
    with model.evaluating(), running_eagerly(training):
        yield


@contextmanager
def restoring_state(module: nn.Module) -> Iterator[Callable[[], bool]]:
    """Undoes all changes to a module's mode, attributes and buffers within the context.

    It also removes new forward hooks. A model may note in an attribute that it has registered them, as those
    of transformers do, and would otherwise register them twice.

    It yields a function that tells whether any buffer has changed so far.
    """
    attributes = [(vars(inner), dict(vars(inner))) for inner in module.modules()]
    attributes += [(inner._buffers, dict(inner._buffers)) for inner in module.modules()]
    buffers = [(buffer, buffer.detach().clone()) for buffer in module.buffers()]
    hooks = [
        (table, set(table)) for m in module.modules() for table in (m._forward_pre_hooks, m._forward_hooks)
    ]
    try:
        yield lambda: not all(map(torch.equal, module.buffers(), (values for _, values in buffers)))
    finally:
        for current, before in attributes:
            current.clear()
            current.update(before)
        for buffer, values in buffers:
            buffer.data.copy_(values)
        for table, known in hooks:
            for key in table.keys() - known:
                del table[key]


def describe_error(error: Exception) -> str:
    """Returns the type and the first line of an error that a test's pass has raised."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__} ({first_line[:300]})"


def real_tensors(tree: Any) -> list[Tensor]:
    """Returns the floating-point and complex tensors in nested containers."""
    tensors = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))
    return [tensor for tensor in tensors if tensor.is_floating_point() or tensor.is_complex()]


def spaced_entries(tensor: Tensor) -> Tensor:
    """Returns a limited number of evenly spaced entries, as a copy on the CPU in double precision."""
    entries = tensor.detach().flatten()[:: tensor.numel() // _MAX_ENTRIES | 1].cpu()
    return entries.to(torch.complex128 if entries.is_complex() else torch.float64, copy=True)


def rounding_tolerance(training: Training) -> float:
    """Returns the relative difference up to which two results count as equal in the run's precision."""
    if training.precision == "fp64":
        return 1e-9
    return 1e-4 if training.precision == "fp32" and not training.tf32 else 1e-2

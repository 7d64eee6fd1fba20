"""Loads pretrained weights so that each rank of a sharded model reads only its own part."""

from typing import Protocol, runtime_checkable

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode


@runtime_checkable
class LazyLoader(Protocol):
    """The dispatch mode under which the engine builds a model that it is going to shard."""

    def load_later(self, tensor: Tensor, values: Tensor) -> bool:
        """Notes that `tensor` is to hold `values`, without copying them. Returns False if it cannot."""


def load_lazily(tensor: Tensor, values: Tensor) -> None:
    """Works like `tensor.copy_(values)`, but may delay the copy until the model is sharded.

    Use it in `Task.load_pretrained`, so that each rank reads only its own part of the weights. `values` must
    not change afterwards. The tensors of a memory-mapped file are the usual case.
    """
    mode = _get_current_dispatch_mode()
    if not (isinstance(mode, LazyLoader) and mode.load_later(tensor, values)):
        with torch.no_grad():
            tensor.copy_(values)

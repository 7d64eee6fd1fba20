"""Runs a whole model on one rank that cannot hold its weights, by fetching each when an operator needs it."""

import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from runner.base.heartbeat import beat


class StreamedWeights(TorchDispatchMode):
    """Frees the parameters of `module`, and gives them the values in `weights` while they are in use.

    The weights that were used last stay on `device`, up to `max_bytes`. Run the model within `streaming()`.
    """

    def __init__(
        self, module: nn.Module, weights: Mapping[str, Tensor], device: torch.device, max_bytes: int
    ) -> None:
        super().__init__()
        self._weights, self._max_bytes = weights, max_bytes
        self._contents = weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[str, torch.dtype]]()
        """The name and dtype of the weight that each storage is for."""
        self._loaded: dict[torch.UntypedStorage, int] = {}
        """The size of each storage that has its values, in the order of their last use."""
        for name, parameter in module.named_parameters():
            parameter.data = torch.empty(parameter.shape, dtype=parameter.dtype, device=device)
            parameter.untyped_storage().resize_(0)
            self._contents[parameter.untyped_storage()] = name, parameter.dtype
        for each in module.modules():
            each.register_forward_pre_hook(lambda inner, _: self._load(list(inner.parameters(recurse=False))))

    @contextmanager
    def streaming(self) -> Iterator[None]:
        """Fetches weights for the forward and backward passes within a `with` block."""

        # A custom kernel is no operator. It reads its module's weights, or those that autograd has saved.
        def unpack(tensor: Tensor) -> Tensor:
            self._load(tensor)
            return tensor

        with self, saved_tensors_hooks(Tensor.detach, unpack):
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._load((args, kwargs))
        result = func(*args, **kwargs or {})
        # Autograd saves autocast's copy of each weight, so those must be freed as well.
        if func is torch.ops.aten._to_copy.default and (storages := self._storages(args[0])):
            is_whole = args[0].is_contiguous() and args[0].nbytes == storages[0].nbytes()
            if is_whole and result.is_contiguous() and args[0].dtype.itemsize > result.dtype.itemsize:
                self._contents[result.untyped_storage()] = self._contents[storages[0]][0], result.dtype
                self._loaded[result.untyped_storage()] = result.nbytes
        return result

    def _storages(self, tree: Any) -> list[torch.UntypedStorage]:
        """Returns the storages of the weights, and of the views of weights, among the leaves of `tree`."""
        tensors = [leaf for leaf in tree_leaves(tree) if type(leaf) in (Tensor, nn.Parameter)]
        storages = [tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided]
        return [storage for storage in storages if storage in self._contents]

    def _load(self, tree: Any) -> None:
        """Gives the weights in `tree` their values, and frees others to make room."""
        needed = self._storages(tree)
        for storage in needed:
            if storage in self._loaded:
                self._loaded[storage] = self._loaded.pop(storage)
                continue
            name, dtype = self._contents[storage]
            values = self._weights[name].detach()
            self._loaded[storage] = values.numel() * dtype.itemsize
            storage.resize_(self._loaded[storage])
            values.new_empty(0, dtype=dtype).set_(storage).view(values.shape).copy_(values)
            beat()
        for storage in [each for each in self._loaded if each not in needed] if needed else ():
            if sum(self._loaded.values()) <= self._max_bytes:
                break
            del self._loaded[storage]
            storage.resize_(0)

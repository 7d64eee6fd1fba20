"""Builds a model without holding its weights: each keeps only the way to make it."""

import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from runner.base.heartbeat import beat

Fill = Callable[[tuple[slice, ...]], Tensor]
"""Gives the entries that an index selects."""

aten = torch.ops.aten
_DRAWS = (aten.uniform_.default, aten.normal_.default)
_CONSTANTS = (aten.zero_.default, aten.fill_.Scalar)
_SCALINGS = (aten.mul_.Tensor, aten.div_.Tensor, aten.add_.Tensor)


class Deferred(TorchDispatchMode):
    """While it is active, a parameter that is overwritten whole gives up its memory.

    Draws are really made, and the generator's state is noted, so every value is that of a plain build. Any
    other use of the parameter brings its values back. The meta device could promise neither.
    """

    def __init__(self) -> None:
        super().__init__()
        self._fills: dict[torch.UntypedStorage, tuple[torch.Size, torch.dtype, Fill]] = {}
        self.draws = 0
        """A digest of the generator's states, which differs between ranks if a model seeds it by chance."""

    def fill_of(self, parameter: Tensor) -> Fill | None:
        entry = self._fills.get(parameter.untyped_storage())
        return entry[2] if entry else None

    def defer(self, parameter: Tensor, fill: Fill) -> None:
        self._fills[parameter.untyped_storage()] = parameter.shape, parameter.dtype, fill
        parameter.untyped_storage().resize_(0)
        beat()

    def can_defer(self, tensor: object) -> bool:
        if type(tensor) is not nn.Parameter or not tensor.is_cpu or tensor.layout != torch.strided:
            return False
        storage = tensor.untyped_storage()
        is_alone = storage in self._fills or storage.nbytes() == tensor.nbytes > 0
        return is_alone and tensor.is_contiguous() and storage.resizable()

    def load_later(self, tensor: Tensor, values: Tensor) -> bool:
        """Notes that `tensor` is to hold `values`, without copying them. Returns False if it cannot."""
        if not self.can_defer(tensor) or values.shape != tensor.shape:
            return False
        self.defer(tensor, self.fill_of(values) or values.__getitem__)
        return True

    def cast(self, tensor: Tensor, dtype: torch.dtype) -> None:
        fill = self.fill_of(tensor)
        tensor.data = torch.empty(tensor.shape, dtype=dtype) if fill else tensor.data.to(dtype)
        if fill:
            self.defer(tensor, fill)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_plain = all(isinstance(each, int | float | None) for each in (*args[1:], *kwargs.values()))
        if is_plain and args and self.can_defer(parameter := args[0]):
            shape, dtype, before = parameter.shape, parameter.dtype, self.fill_of(parameter)

            def apply(values: Tensor) -> Tensor:
                return func(values, *args[1:], **kwargs)

            fill: Fill | None = None
            if func in _DRAWS:
                state = torch.get_rng_state()
                self.draws = zlib.crc32(state.numpy().tobytes(), self.draws)
                apply(torch.empty(shape, dtype=dtype))
                fill = partial(_redraw, apply, shape, dtype, state)
            elif func in _CONSTANTS:
                fill = apply(torch.empty((), dtype=dtype)).expand(shape).__getitem__
            elif func in _SCALINGS and before:
                fill = lambda index: apply(before(index).to(dtype, copy=True))  # noqa: E731
            if fill:
                self.defer(parameter, fill)
                return parameter
        for leaf in tree_leaves((args, kwargs)):
            if type(leaf) in (Tensor, nn.Parameter) and leaf.layout == torch.strided:
                self._bring_back(leaf.untyped_storage())
        return func(*args, **kwargs)

    def _bring_back(self, storage: torch.UntypedStorage) -> None:
        if entry := self._fills.pop(storage, None):
            shape, dtype, fill = entry
            storage.resize_(shape.numel() * dtype.itemsize)
            torch.empty(0, dtype=dtype).set_(storage).view(shape).copy_(fill(()))


def _redraw(
    draw: Callable[[Tensor], Tensor], shape: torch.Size, dtype: torch.dtype, state: Tensor, index: Any
) -> Tensor:
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(state)
        return draw(torch.empty(shape, dtype=dtype))[index]

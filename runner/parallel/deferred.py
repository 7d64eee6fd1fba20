"""Deferred initialisation: builds a model without holding its weights, and notes how to compute each one."""

import gc
import weakref
import zlib
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from runner.base.heartbeat import beat

Fill = Callable[[tuple[slice, ...]], Tensor]
"""Takes an index into a parameter, and returns the initial values there. The index `()` selects them all."""

aten = torch.ops.aten
_DRAWS = (aten.uniform_.default, aten.normal_.default)
_CONSTANTS = (aten.zero_.default, aten.fill_.Scalar)
_SCALINGS = (aten.mul_.Tensor, aten.div_.Tensor, aten.add_.Tensor)


class Deferred(TorchDispatchMode):
    """A context in which a parameter that is overwritten completely frees its memory, and keeps a `Fill`.

    Random draws are really made, and the generator's state is noted, so every value equals that of a plain
    build. Any other use of a deferred parameter restores its values first. Building on the meta device could
    promise neither.
    """

    def __init__(self) -> None:
        super().__init__()
        self._fills: dict[torch.UntypedStorage, tuple[torch.Size, torch.dtype, Fill]] = {}
        self._parameters = weakref.WeakValueDictionary[int, Tensor]()
        """Each parameter that has been deferred, for as long as anything else holds it."""
        self.rng_digest = 0
        """A checksum of the generator's states. It differs between ranks if the model reseeds at random."""

    def fill_of(self, parameter: Tensor) -> Fill | None:
        """Returns the function that computes the values of `parameter`, or None if it holds them itself."""
        entry = self._fills.get(parameter.untyped_storage())
        return entry[2] if entry else None

    def _defer(self, parameter: Tensor, fill: Fill) -> None:
        self._fills[parameter.untyped_storage()] = parameter.shape, parameter.dtype, fill
        self._parameters[id(parameter)] = parameter
        parameter.untyped_storage().resize_(0)
        beat()

    def _can_defer(self, tensor: object) -> bool:
        """Returns whether `tensor` is a plain CPU parameter that covers its whole storage."""
        if type(tensor) is not nn.Parameter or not tensor.is_cpu or tensor.layout != torch.strided:
            return False
        storage = tensor.untyped_storage()
        covers_storage = storage in self._fills or storage.nbytes() == tensor.nbytes > 0
        return covers_storage and tensor.is_contiguous() and storage.resizable()

    def load_later(self, tensor: Tensor, values: Tensor) -> bool:
        """Notes that `tensor` is to hold `values`, without copying them. Returns False if it cannot."""
        if not self._can_defer(tensor) or values.shape != tensor.shape:
            return False
        self._defer(tensor, self.fill_of(values) or values.__getitem__)
        return True

    def cast(self, tensor: Tensor, dtype: torch.dtype) -> None:
        """Changes the dtype of `tensor` in place. A deferred parameter stays deferred."""
        if fill := self.fill_of(tensor):
            tensor.data = torch.empty(tensor.shape, dtype=dtype)
            self._defer(tensor, fill)
        else:
            tensor.data = tensor.data.to(dtype)

    def restore_held(self, except_for: Iterable[Tensor] = ()) -> None:
        """Gives their values back to the deferred parameters that still exist, other than `except_for`.

        A model may hold a module outside its `state_dict`, such as a teacher in a list. No shard is made of
        that module's weights, so it must keep them.
        """
        spared = {parameter.untyped_storage() for parameter in except_for}

        def held() -> set[torch.UntypedStorage]:
            return {p.untyped_storage() for p in self._parameters.values()} & self._fills.keys() - spared

        if held():
            gc.collect()  # A module that was discarded may linger in a reference cycle.
        for storage in held():
            self._materialise(storage)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        takes_scalars = all(isinstance(each, int | float | None) for each in (*args[1:], *kwargs.values()))
        if takes_scalars and args and self._can_defer(args[0]):
            scalars = args[1:]  # A fill must not keep its parameter alive.
            fill = self._fill_after(func, args[0], lambda values: func(values, *scalars, **kwargs))
            if fill:
                self._defer(args[0], fill)
                return args[0]
        for leaf in tree_leaves((args, kwargs)):
            if type(leaf) in (Tensor, nn.Parameter) and leaf.layout == torch.strided:
                self._materialise(leaf.untyped_storage())
        return func(*args, **kwargs)

    def _fill_after(self, operator: Any, parameter: Tensor, apply: Callable[[Tensor], Tensor]) -> Fill | None:
        """Returns the `Fill` of `parameter` after an in-place `operator`, or None if that must run now.

        `apply` runs the operator, with its other arguments, on any tensor.
        """
        shape, dtype = parameter.shape, parameter.dtype
        if operator in _DRAWS:
            state = torch.get_rng_state()
            self.rng_digest = zlib.crc32(state.numpy().tobytes(), self.rng_digest)
            apply(torch.empty(shape, dtype=dtype))  # Advances the generator as a plain build would.
            return partial(_redraw, apply, shape, dtype, state)
        if operator in _CONSTANTS:
            return apply(torch.empty((), dtype=dtype)).expand(shape).__getitem__
        if operator in _SCALINGS and (before := self.fill_of(parameter)):
            return lambda index: apply(before(index).to(dtype, copy=True))
        return None

    def _materialise(self, storage: torch.UntypedStorage) -> None:
        """Gives a deferred parameter its memory and values back. Any other storage is left alone."""
        if entry := self._fills.pop(storage, None):
            shape, dtype, fill = entry
            storage.resize_(shape.numel() * dtype.itemsize)
            torch.empty(0, dtype=dtype).set_(storage).view(shape).copy_(fill(()))


def _redraw(
    draw: Callable[[Tensor], Tensor], shape: torch.Size, dtype: torch.dtype, state: Tensor, index: Any
) -> Tensor:
    """Repeats a whole draw from the generator's earlier `state`, and returns the entries at `index`."""
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(state)
        return draw(torch.empty(shape, dtype=dtype))[index]

"""Finds out which outputs of its planned modules a pipeline stage must send on.

The code between the planned modules runs again on every later stage. So an output is needed there if that
code has read it, or if the model still holds it and may read it later. Any other output has only been passed
from one planned module to the next.
"""

import weakref
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

_READ_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cpu")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point),
}


class Usage:
    """Records what the model does with one output. `watch` makes it."""

    def __init__(self, handle: Tensor) -> None:
        self._handle = weakref.ref(handle)
        self.is_read = False

    @property
    def is_unneeded(self) -> bool:
        """Whether the model no longer holds the output, and has passed it to planned modules only."""
        return not self.is_read and self._handle() is None


class _Handle(Tensor):
    """Stands for an output in the model's code, and passes every operation on to it.

    Autograd saves the output and not its handle, so the handle lives only as long as the model holds it.
    """

    output: Tensor
    usage: Usage

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def read(handle: _Handle) -> Tensor:
            handle.usage.is_read |= func not in _READ_NO_VALUES
            return handle.output

        args, kwargs = tree_map_only(_Handle, read, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # TorchScript and `torch.vmap` call operators without going through `__torch_function__`.
        return cls.__torch_function__(func, types, args, kwargs)


def watch(output: Tensor) -> tuple[Tensor, Usage]:
    """Returns a tensor to give the model in place of `output`, and the record of its use."""
    handle = output.as_subclass(_Handle)
    handle.output, handle.usage = output, Usage(handle)
    return handle, handle.usage


def unwatched(argument: Any) -> Any:
    """Returns an argument for a planned module, with the outputs themselves in place of their handles.

    Containers that the module might change keep their handles, which then count as read.
    """
    if type(argument) is tuple:
        return tuple(map(unwatched, argument))
    return argument.output if isinstance(argument, _Handle) else argument

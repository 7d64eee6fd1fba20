"""Defines context parallelism for models in which the tokens of a sample meet only in attention.

The ranks of a group collate the same samples. Each keeps one *slice* of the tokens, and computes the loss of
that slice alone. To the engine the slices are data-parallel micro-batches, so the size of the groups can
change from step to step. The task needs `Task.slices_tokens`, and the model's class must be `Sliceable`.
"""

from collections.abc import Callable
from typing import Protocol, runtime_checkable

from torch import Tensor

Exchange = Callable[[Tensor], Tensor]
"""A differentiable all-to-all among the ranks that share the tokens of a micro-batch.

Its argument has the shape (`Draw.num_slices`, ...), which must be the same on all of these ranks. Entry i
goes to the rank with slice i, and entry i of the result comes from that rank.
"""


@runtime_checkable
class Sliceable(Protocol):
    """A model that supports context parallelism: each rank runs it on one slice of a micro-batch's tokens.

    The tokens may meet only in attention. The task must set `Task.slices_tokens`.
    """

    def use_exchange(self, exchange: Exchange) -> None:
        """Receives the function by which its attention reaches the other slices, before any pass.

        It raises an `InputError` if the model combines tokens in another way. A call without a slice, as in
        `generate`, must still work.
        """

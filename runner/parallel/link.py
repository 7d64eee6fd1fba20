"""Carries activations and their gradients between the ranks of a pipeline.

A message is a list of `Output`s. Its header, with the shapes, travels first and between the hosts, so each
micro-batch may have its own. The tensors travel by broadcast, which every backend has.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from runner.base.errors import InputError
from runner.parallel.exchange import Flat, allocated, described, from_flat, to_flat
from runner.parallel.world import World

KEY = "training.pipeline_parallel"


@dataclass
class Output:
    """The return value of the planned module `name`."""

    name: str
    leaves: Flat
    dropped: list[int] = field(default_factory=list)
    """The indices of the leaves that no later stage reads. They are not sent, and have NaN in their place."""
    generators: dict[str, Any] = field(default_factory=dict)
    """The states in which the module left the random number generators that it drew from."""

    @classmethod
    def of(cls, name: str, value: Any) -> "Output":
        """Flattens `value`, and refuses parts that cannot be sent."""
        try:
            return cls(name, to_flat(value))
        except TypeError as error:
            raise InputError(f"{KEY}: {name} returns {error}. Return tensors, in tuples or dicts.") from error

    def value(self) -> Any:
        """Returns the leaves in their original structure."""
        return from_flat(self.leaves)

    def tensors_to_send(self) -> list[Tensor]:
        """Returns the tensors among the leaves, except the dropped ones."""
        return [x for i, x in enumerate(self.leaves) if isinstance(x, Tensor) and i not in self.dropped]

    def drop(self, index: int) -> None:
        """Replaces a floating-point leaf by NaNs that take no memory, and leaves it out of messages."""
        leaf = self.leaves[index]
        self.leaves[index] = leaf.new_full((), torch.nan).expand(leaf.shape)
        self.dropped.append(index)

    def cloned(self) -> "Output":
        """Returns a copy with its own tensors, since the model may go on to change an output in place."""
        leaves = [
            leaf.clone() if isinstance(leaf, Tensor) and index not in self.dropped else leaf
            for index, leaf in enumerate(self.leaves)
        ]
        return replace(self, leaves=leaves, dropped=list(self.dropped))


def tensors_of(message: Sequence[Output]) -> list[Tensor]:
    """Returns the tensors that travel with a message."""
    return [tensor for output in message for tensor in output.tensors_to_send()]


class Link:
    """Passes messages among the ranks of `world`: one sends a message, and all others receive it.

    NCCL matches operations by their order alone. So all ranks must handle the messages of a link in the same
    order, whichever way each of them goes.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        self._sending: deque[Any] = deque()
        """The operations that have been started, and that hold on to their copies of the tensors."""

    def send(self, message: Sequence[Output]) -> None:
        """Starts to send a copy of `message`, and returns without waiting for a receiver."""
        self._forget_sent()
        header = [(each.name, described(each.leaves), each.dropped, each.generators) for each in message]
        self._sending += self._world.host.start_broadcast(header)
        self._sending += self._world.start_broadcast(tensors_of(message))

    def receive(self, source: int | None = None) -> list[Output]:
        """Waits for the next message from the rank `source` of the link. Of two ranks, that is the other."""
        world = self._world
        source = 1 - world.rank if source is None else source
        header: list[Any] = world.host.broadcast([], source)
        message = []
        for name, leaves, dropped, generators in header:
            message.append(Output(name, allocated(leaves, world.device), generators=generators))
            for index in dropped:
                message[-1].drop(index)
        world.broadcast(tensors_of(message), source)
        self._forget_sent()
        return message

    def _forget_sent(self) -> None:
        while self._sending and self._sending[0].is_completed():
            self._sending.popleft().wait()  # This raises the operation's error, if it has one.

    def finish(self) -> None:
        """Waits until all messages have been sent. On an accelerator, the stream waits for the tensors."""
        while self._sending:
            self._sending.popleft().wait()

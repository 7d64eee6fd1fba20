"""Sends rows, or nested tensors of any shapes and dtypes, from each rank to any others in one all-to-all."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten, treespec_dumps, treespec_loads

from runner.parallel.shards import bytes_of, flatten, total_numel, unflatten_into
from runner.parallel.world import World

Flat = list[Any]
"""A nested value as a list: its structure as text, and then its leaves."""


def to_flat(value: Any) -> Flat:
    """Flattens a pytree. It raises a `TypeError` for a part that cannot be sent."""
    leaves, spec = tree_flatten(value)
    for leaf in leaves:
        if not isinstance(leaf, Tensor | int | float | str | None):
            raise TypeError(f"a {type(leaf).__name__}, which cannot be sent")
    try:
        return [treespec_dumps(spec), *leaves]
    except NotImplementedError as error:
        raise TypeError("a container of a custom class, which cannot be sent") from error


def from_flat(flat: Flat) -> Any:
    """Inverts `to_flat`."""
    return tree_unflatten(flat[1:], treespec_loads(flat[0]))


def tensors_in(flat: Flat) -> list[Tensor]:
    """Returns the leaves that are tensors."""
    return [leaf for leaf in flat if isinstance(leaf, Tensor)]


def described(flat: Flat) -> Flat:
    """Returns `flat` with the tuple (shape, dtype, requires_grad) in place of each tensor."""
    return [(tuple(x.shape), x.dtype, x.requires_grad) if isinstance(x, Tensor) else x for x in flat]


def allocated(flat: Flat, device: torch.device) -> Flat:
    """Inverts `described`: returns `flat` with an uninitialised tensor on `device` for each description."""
    return [
        torch.empty(x[0], dtype=x[1], device=device, requires_grad=x[2]) if isinstance(x, tuple) else x
        for x in flat
    ]


def exchange(world: World, outgoing: Sequence[Mapping[int, Flat]]) -> list[dict[int, Flat]]:
    """Sends the numbered values `outgoing[rank]` to each rank, and returns those that came from each.

    The shapes travel first, between the hosts. A tensor arrives without a graph, but keeps its
    `requires_grad`. All ranks must call it.
    """

    def as_bytes(values: Mapping[int, Flat]) -> list[Tensor]:
        return [bytes_of(tensor) for flat in values.values() for tensor in tensors_in(flat)]

    headers = world.host.gather([{n: described(flat) for n, flat in each.items()} for each in outgoing])
    incoming = [{n: allocated(x, world.device) for n, x in each[world.rank].items()} for each in headers]
    sent, received = list(map(as_bytes, outgoing)), list(map(as_bytes, incoming))
    empty = torch.empty(0, dtype=torch.uint8, device=world.device)
    message = flatten([part for parts in sent for part in parts], empty)
    if world.size > 1:
        sizes = list(map(total_numel, received))
        message, own = empty.new_empty(sum(sizes)), message
        dist.all_to_all_single(message, own, sizes, list(map(total_numel, sent)), world.device_group)
    unflatten_into(message, [part for parts in received for part in parts])
    return incoming


class AllToAll(torch.autograd.Function):
    """A differentiable all-to-all of `rows`. `sent` and `received` give the number of rows for each rank.

    All ranks must join its backward pass, even one whose own rows need no gradient. `anchor` is any tensor
    that does need one, and so keeps the function in that rank's graph.
    """

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, anchor: Tensor, sent: list[int], received: list[int], group: Any
    ) -> Tensor:
        ctx.way_back = received, sent, group
        result = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group)
        # Activation checkpointing recomputes up to the last saved tensor, and every rank must get this far.
        ctx.save_for_backward(rows.new_empty(0))
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return AllToAll.apply(gradient, *ctx.saved_tensors, *ctx.way_back), None, None, None, None

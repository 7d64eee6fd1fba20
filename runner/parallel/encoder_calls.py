"""Finds the arguments that a model will give its encoder, and assigns their images to ranks."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby, islice
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from runner.parallel.exchange import Flat, described, tensors_in
from runner.parallel.shards import bytes_of

Attributes = dict[nn.Module, dict[str, Any]]
"""Values for some attributes of some modules."""
_ABSENT = object()
_TABLES = "_buffers", "_forward_pre_hooks", "_forward_hooks"


@contextmanager
def overriding(attributes: Attributes) -> Iterator[None]:
    """Gives the modules these attributes within the context."""
    before = [(vars(m), name, vars(m).get(name, _ABSENT)) for m, own in attributes.items() for name in own]
    for module, own in attributes.items():
        vars(module).update(own)
    try:
        yield
    finally:
        for current, name, value in before:
            current[name] = value
            if value is _ABSENT:
                del current[name]


@contextmanager
def leaving_unchanged(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Lets the modules work on copies of their tables of attributes, buffers and hooks within the context."""
    originals = list(map(vars, modules))
    for module, own in zip(modules, originals, strict=True):
        tables = {name: own[name].copy() for name in _TABLES if isinstance(own.get(name), dict)}
        object.__setattr__(module, "__dict__", own | tables)
    try:
        yield
    finally:
        for module, own in zip(modules, originals, strict=True):
            object.__setattr__(module, "__dict__", own)


class EndOfPreview(BaseException):
    """Ends a preview. A model's `except Exception` must not catch it."""


def _end_preview(*arguments: Any, **keywords: Any) -> None:
    raise EndOfPreview


def preview_attributes(
    model: nn.Module, encoders: Collection[nn.Module], at_encoder: Callable[..., None], device: torch.device
) -> Attributes:
    """Returns the attributes with which `model`, once it is distributed, runs a *preview*.

    A preview is the start of the plain model's `forward`, with zeros for its weights. So it needs no other
    rank, in any layout. It calls `at_encoder(encoder, *arguments, **keywords)` in place of an encoder. Any
    other layer with weights ends it, except an embedding, which language models look up before they encode.
    """
    zero = cache(lambda dtype: torch.zeros((), dtype=dtype, device=device))
    inside = {inner for encoder in encoders for inner in encoder.modules()}
    attributes: Attributes = {}
    for module in model.modules():
        own = {n: p if p is None else zero(p.dtype).expand(p.shape) for n, p in module._parameters.items()}
        is_passed = isinstance(module, nn.Embedding) or any(each in encoders for each in module.modules())
        ends = not is_passed and any(weight is not None for weight in own.values())
        forward = _end_preview if ends else module.forward
        attributes[module] = {
            "forward": partial(at_encoder, module) if module in encoders else forward,
            "_parameters": module._parameters if module in inside else own,
            "_forward_pre_hooks": OrderedDict() if ends else module._forward_pre_hooks.copy(),
            "_forward_hooks": module._forward_hooks.copy(),
        }
    return attributes


def rows_of(flat: Flat, rows: slice) -> Flat:
    """Returns `flat` with only these `rows` of each tensor."""
    if rows == slice(None):
        return flat
    return [leaf[rows] if isinstance(leaf, Tensor) else leaf for leaf in flat]


def joined(flats: Sequence[Flat]) -> Flat:
    """Concatenates the tensors of equally structured values into new ones. A single value is copied."""
    if len(flats) == 1:
        return [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in flats[0]]
    return [torch.cat(each) if isinstance(each[0], Tensor) else each[0] for each in zip(*flats, strict=True)]


def num_rows(flat: Flat) -> int:
    """Returns the length of the first axis if all tensors have the same, and else 0."""
    lengths = {len(tensor) if tensor.ndim else 0 for tensor in tensors_in(flat)}
    return lengths.pop() if len(lengths) == 1 else 0


def is_identical(one: Flat, other: Flat) -> bool:
    """Returns whether two values have the same structure and the same bits."""
    pairs = zip(tensors_in(one), tensors_in(other), strict=True)
    return described(one) == described(other) and all(torch.equal(*map(bytes_of, pair)) for pair in pairs)


def treats_rows_independently(encoder: nn.Module, arguments: Flat, run: Callable[[Flat], Flat]) -> bool:
    """Tests whether each row of the encoder's output depends only on the same row of its `arguments`.

    `run` calls the encoder, with the same random numbers each time.
    """

    def wave(like: Tensor) -> Tensor:
        return torch.arange(like.numel(), device=like.device).cos().view(like.shape).to(like.dtype)

    def shifted(weight: Any) -> Any:  # A layer that starts at zero would hide the mixing before it.
        return weight + wave(weight) / 256 if weight is not None and weight.requires_grad else weight

    first = rows_of(arguments, slice(1))
    pixels = max(tensors_in(first), key=lambda tensor: (tensor.is_floating_point(), tensor.numel()))
    changed = (pixels + wave(pixels).abs()) / 2 if pixels.is_floating_point() else pixels.long().flip(-1) // 2
    other = [changed.to(pixels.dtype) if leaf is pixels else leaf for leaf in first]

    def is_close(one: Tensor, two: Tensor) -> bool:
        tolerance = 1e-6 if one.dtype == torch.float64 else 0.05
        return bool((one.double() - two.double()).norm() <= tolerance * two.double().norm())

    weights = {
        m: {"_parameters": {n: shifted(p) for n, p in m._parameters.items()}} for m in encoder.modules()
    }
    try:
        with overriding(weights):
            beside = [rows_of(run(joined([first, second])), slice(1)) for second in (first, other)]
        # Without dropout, the rows must also be the same in any place, and in a call of any length.
        rows = joined([arguments, other])
        with overriding({module: {"training": False} for module in encoder.modules()}):
            singly = joined([run(joined([rows_of(rows, slice(n, n + 1))])) for n in range(num_rows(rows))])
            count, together = num_rows(rows), run(rows)
    except Exception:  # The encoder does not accept such rows.
        return False
    has_rows = num_rows(together) == count and described(together) == described(singly)
    return has_rows and is_identical(*beside) and all(map(is_close, tensors_in(singly), tensors_in(together)))


@dataclass(frozen=True)
class Call:
    """Describes one micro-batch's call of an encoder. It holds no tensors, so all ranks can have it."""

    index: int
    """The number of the micro-batch."""
    settings: tuple[Any, ...]
    """The encoder's number, whether it is in training mode, and the dtype of autocast or None."""
    arguments: tuple[Any, ...]
    """The `described` arguments."""
    num_rows: int
    """The number of images, or 0 if the call must stay whole."""


class ImageSpan(NamedTuple):
    """A range of consecutive images within one call of an encoder."""

    call: Any
    rows: slice


def assign_images(calls: Mapping[Any, Call], num_ranks: int, size: int | None) -> list[list[list[ImageSpan]]]:
    """Returns the encoder's micro-batches of at most `size` images, indexed as `[rank][micro_batch]`.

    The costliest images are assigned first, each to the rank with the least work so far. An image's cost is
    its number of input values. Only images of one shape share a micro-batch. A call that must stay whole
    counts as one image. A span names its call by the key in `calls`.
    """
    images, costs = defaultdict[Any, list[tuple[Any, int]]](list), {}
    for key, call in calls.items():
        kind: Any = key
        shapes = [leaf[0] for leaf in call.arguments if isinstance(leaf, tuple)]
        if call.num_rows:
            kind = call.settings, *((x[0][1:], x[1]) if isinstance(x, tuple) else x for x in call.arguments)
        costs[kind] = sum(map(prod, shapes)) / (call.num_rows or 1)
        images[kind] += [(key, row) for row in range(call.num_rows or 1)]
    loads = np.zeros(num_ranks)
    micro_batches: list[list[list[ImageSpan]]] = [[] for _ in loads]
    for kind in sorted(images, key=lambda kind: -costs[kind]):
        counts, waiting = np.zeros(num_ranks, int), iter(images[kind])
        for _ in images[kind]:
            counts[rank := loads.argmin()] += 1
            loads[rank] += costs[kind]
        # Images of one kind are interchangeable. Consecutive ones make few spans.
        for own, count in zip(micro_batches, counts.tolist(), strict=True):
            share = islice(waiting, count)
            while members := list(islice(share, size)):
                own.append([])
                for key, group in groupby(members, lambda member: member[0]):
                    rows = [row for _, row in group]
                    own[-1].append(
                        ImageSpan(key, slice(rows[0], rows[-1] + 1) if calls[key].num_rows else slice(None))
                    )
    return micro_batches

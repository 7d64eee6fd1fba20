"""Collates the samples of a user's dataset, which are pairs or dicts, into inputs and a target."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only
from torch.utils.data import default_collate

from runner.base.errors import InputError, suggest
from runner.config.options import OptionError
from runner.contracts import Batch, Draw
from runner.data.options import DatasetsOptions


def collate_samples(
    samples: list[Any], options: DatasetsOptions, draw: Draw, hides_target: bool = False
) -> tuple[Any, Any]:
    """Returns the inputs and the target of a batch, with floating-point tensors converted to `draw.dtype`.

    If the samples are dicts, the target is the entry `options.target`. With `hides_target`, that entry must
    exist and is removed from the inputs. Otherwise the inputs keep it, and a missing target is None.
    """
    collate = options.collate if draw.training else options.val_collate or options.collate
    batch = (collate or _stack)(samples)
    if isinstance(batch, Mapping):
        if hides_target and options.target not in batch:
            problem = f"the samples have no such entry. {suggest(options.target, batch)}"
            raise OptionError("data.target", options.target, problem)
        inputs = dict(batch)
        target = inputs.pop(options.target) if hides_target else inputs.get(options.target)
        batch = inputs, target
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        kind = type(samples[0]).__name__
        raise InputError(f"data: a sample must be a pair (input, target) or a dict, not a {kind}.")
    inputs, target = (
        _map_tensors(lambda x: x.to(draw.dtype) if x.is_floating_point() else x, each) for each in batch
    )
    return inputs, target


def _map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Applies `function` to each tensor in `value`. A lone tensor does without torch's slow pytree."""
    return function(value) if isinstance(value, Tensor) else tree_map_only(Tensor, function, value)


def _stack(samples: list[Any]) -> Any:
    """Stacks the samples with torch's `default_collate`."""
    try:
        if isinstance(samples[0], Mapping):
            # Tokenizers give lists of numbers, which default_collate would transpose.
            samples = [{key: _list_to_tensor(value) for key, value in sample.items()} for sample in samples]
        return default_collate(samples)
    except (RuntimeError, KeyError) as error:
        raise InputError(
            f"data: the samples cannot be stacked ({error}). Pad them in data.collate."
        ) from error


def _list_to_tensor(value: Any) -> Any:
    """Converts a list of numbers, which may be nested, to a tensor. Any other value is returned as it is."""
    first = value
    while isinstance(first, list) and first:
        first = first[0]
    return torch.tensor(value) if isinstance(value, list) and isinstance(first, int | float) else value


def cut_samples(batch: Batch, positions: list[int], num_samples: int) -> Batch:
    """Keeps the rows at `positions` of each tensor, and each plain list, that has a row for each sample."""

    def is_plain_list(value: Any) -> bool:
        # torch collates texts into a tuple, whereas a tuple of numbers is more likely a shape.
        kinds = str | int | float if isinstance(value, list) else str
        return isinstance(value, list | tuple) and all(isinstance(item, kinds) for item in value)

    def cut(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value[positions] if value.shape[:1] == (num_samples,) else value
        has_rows = is_plain_list(value) and len(value) == num_samples
        return [value[each] for each in positions] if has_rows else value

    return tree_map(cut, batch, is_leaf=is_plain_list)


def picked_output(output: Any, entry: str | int | None) -> Any:
    """Returns the entry of a model's output that `data.output` names, in at least float32."""
    if entry is not None:
        try:
            is_attribute = isinstance(entry, str) and not isinstance(output, Mapping)
            if isinstance(output, Tensor):
                raise TypeError
            output = getattr(output, str(entry)) if is_attribute else output[entry]
        except (LookupError, AttributeError, TypeError):
            cure = suggest(str(entry), output) if isinstance(output, Mapping) else ""
            problem = f"the model's output, a {type(output).__name__}, has no such entry. {cure}"
            raise OptionError("data.output", entry, problem.strip()) from None
    # Losses and metrics are computed outside autocast, in full precision.
    return _map_tensors(lambda x: x.float() if x.dtype in (torch.half, torch.bfloat16) else x, output)


def has_class_labels(target: Any) -> bool:
    """Returns whether the target is an int64 tensor with a sample axis."""
    return isinstance(target, Tensor) and target.dtype == torch.long and target.ndim > 0


def count_labels(target: Any, ignore_index: int) -> Tensor:
    """Returns for each sample how many of its class labels differ from `ignore_index`, as (samples,)."""
    if not has_class_labels(target):
        raise OptionError(
            "training.weighting", "label", "needs a target of class labels, as int64. Set it to sample."
        )
    return (target != ignore_index).reshape(len(target), -1).sum(1)

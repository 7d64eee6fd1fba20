"""Joins a user's samples, which are pairs or dicts, into the inputs and the target."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import default_collate

from runner.base.errors import InputError, suggest
from runner.config.options import OptionError
from runner.data.options import DatasetsOptions


def join(
    samples: list[Any], options: DatasetsOptions, dtype: torch.dtype, hides_target: bool = False
) -> tuple[Any, Any]:
    """Of dicts, the inputs are all entries, unless it `hides_target`, which they must then have."""
    joined = (options.collate or _stack)(samples)
    if isinstance(joined, Mapping):
        if hides_target and options.target not in joined:
            problem = f"the samples have no such entry. {suggest(options.target, joined)}"
            raise OptionError("data.target", options.target, problem)
        inputs = dict(joined)
        joined = inputs, inputs.pop(options.target) if hides_target else inputs.get(options.target)
    if not isinstance(joined, tuple | list) or len(joined) != 2:
        kind = type(samples[0]).__name__
        raise InputError(f"data: a sample must be a pair (input, target) or a dict, not a {kind}.")
    return tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, tuple(joined))


def _stack(samples: list[Any]) -> Any:
    try:
        if isinstance(samples[0], Mapping):  # Lists of numbers, as tokenizers give, would be transposed.
            samples = [{key: _as_tensor(value) for key, value in sample.items()} for sample in samples]
        return default_collate(samples)
    except (RuntimeError, KeyError) as error:
        raise InputError(f"data: the samples differ in form ({error}). Pad them in data.collate.") from error


def _as_tensor(value: Any) -> Any:
    first = value
    while isinstance(first, list) and first:
        first = first[0]
    return torch.tensor(value) if isinstance(value, list) and isinstance(first, int | float) else value


def has_classes(target: Any) -> bool:
    return isinstance(target, Tensor) and target.dtype == torch.long and target.ndim > 0


def count_labels(target: Any, ignored: int) -> Tensor:
    """For each row of the target."""
    if not has_classes(target):
        raise OptionError(
            "training.weighting", "label", "needs a target of class labels, as int64. Use sample."
        )
    return (target != ignored).reshape(len(target), -1).sum(1)

"""Finds out which value became NaN or infinite, and builds an error that all ranks raise together."""

import math
from collections.abc import Mapping
from itertools import compress

import torch
from torch import Tensor

from runner.base.errors import RunError
from runner.parallel.model import ShardedModel
from runner.parallel.shards import local
from runner.parallel.world import raised_by_all

_MAX_NAMES = 4


def refuse_non_finite_weights(model: ShardedModel, step: int) -> None:
    """Raises a `RunError` if any parameter is not finite. All ranks must call it.

    Buffers are not checked, since some of them, such as attention masks, hold infinities on purpose.
    """
    if names := _non_finite_names(model, model.parameters):
        raise _non_finite_error(f"weights in {names}", step)


def diagnose(model: ShardedModel, losses: Mapping[str, float], step: int) -> RunError:
    """Returns the error for an update that is not finite. All ranks must call it.

    The error names the earliest cause. Non-finite weights come first, and their error is raised at once. The
    `losses` come next, and the gradients last.
    """
    refuse_non_finite_weights(model, step)
    if bad_losses := [name for name, value in losses.items() if not math.isfinite(value)]:
        return _non_finite_error(", ".join(bad_losses), step)
    bad_gradients = _non_finite_names(model, model.gradients())
    return _non_finite_error(f"gradient of {bad_gradients}" if bad_gradients else "gradient norm", step)


def _non_finite_names(model: ShardedModel, tensors: Mapping[str, Tensor]) -> str:
    """Lists the first few tensors that are not finite on some rank, as text. All ranks must call it."""
    flags = [~local(tensor).isfinite().all() for tensor in tensors.values()]
    # Stacked, the flags come from the device in one transfer.
    names = model.union_over_ranks(set(compress(tensors, torch.stack(flags).tolist() if flags else [])))
    text = ", ".join(names[:_MAX_NAMES])
    if len(names) > _MAX_NAMES:
        text += f" and {len(names) - _MAX_NAMES} more"
    return text


def _non_finite_error(what: str, step: int) -> RunError:
    return raised_by_all(
        RunError(
            f"Non-finite {what} after {step} steps. This state was not saved, so any checkpoint is good. "
            "If your data may hold NaN, look at it with `inspect`. Otherwise try a lower schedule.start_lr, "
            "gradient clipping or a higher precision. debug=anomaly finds the operation that caused it."
        )
    )

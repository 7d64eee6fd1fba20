"""Names what went non-finite, and stops all ranks together."""

import math
from collections.abc import Mapping
from itertools import compress

import torch
from torch import Tensor

from runner.base.errors import RunError
from runner.parallel.model import ShardedModel
from runner.parallel.shards import local
from runner.parallel.world import raised_by_all


def _non_finite_names(model: ShardedModel, tensors: Mapping[str, Tensor]) -> str:
    """Collective."""
    flags = [~local(tensor).isfinite().all() for tensor in tensors.values()]
    names = model.union_over_ranks(set(compress(tensors, torch.stack(flags).tolist() if flags else [])))
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _failure(what: str, step: int) -> RunError:
    return raised_by_all(
        RunError(
            f"Non-finite {what} after {step} steps. Nothing of it was saved: the last checkpoint is good. "
            "Try a lower schedule.start_lr, clipping or more precision; debug=anomaly traces it."
        )
    )


def refuse_non_finite_weights(model: ShardedModel, step: int) -> None:
    """Collective. Buffers may hold infinities on purpose, as masks do."""
    if names := _non_finite_names(model, model.parameters):
        raise _failure(f"weights in {names}", step)


def diagnose(model: ShardedModel, losses: Mapping[str, float], step: int) -> RunError:
    """The error for an update that is not finite, blaming the earliest cause. Collective."""
    refuse_non_finite_weights(model, step)
    if names := [name for name, value in losses.items() if not math.isfinite(value)]:
        error = _failure(", ".join(names), step)
        if not step and model.world.axes["pipeline"] > 1:
            cause = "In a pipeline, clone a module's output for the next module if it is also used later."
            error.args = (f"{error} {cause}",)
        return error
    names_or_none = _non_finite_names(model, model.gradients())
    return _failure(f"gradient of {names_or_none}" if names_or_none else "gradient norm", step)

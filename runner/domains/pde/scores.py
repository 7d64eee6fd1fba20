"""Metrics of fields, as sums over samples that add across batches and ranks."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from runner.contracts import Arrays

VARIANCE_FLOOR = 1e-7
"""The constant that The Well adds to the variance in its VRMSE."""


def error_sums(
    prediction: Tensor, target: Tensor, known: Tensor | None, areas: Tensor | None
) -> dict[str, Tensor]:
    """Returns each error's sum over the samples, stacked on its count.

    The fields are (B, frames, *points, C). `known` broadcasts to that shape, and is false at padding and at
    missing cells. `areas` is (B, *points, 1), and weights all errors but `squares`.
    """
    target = target.double().flatten(2, -2)
    error, real = prediction.flatten(2, -2) - target, torch.ones_like(target[:, :1, :, :1])
    if known is not None:
        error, real = torch.where(known.flatten(2, -2), error, 0), known.flatten(2, -2).double()
    weights = real if areas is None else real * areas.flatten(1, -2)[:, None]
    squares, norms = (error.square() * weights).sum(2), (target.square() * weights).sum(2)
    points, total = real.sum(2), weights.sum(2)
    mean = (target * weights).sum(2, keepdim=True) / total[:, :, None]
    variance = ((target - mean).square() * weights).sum(2) / (total * (points - 1).clamp_min(1) / points)

    def relative(*axes: int) -> Tensor:
        """Sums the relative L2 error over `axes` of (B, frames, C), leaving out fields that are all zero."""
        top, bottom = (each.sum(axes) if axes else each for each in (squares, norms))
        return torch.stack([torch.where(bottom > 0, (top / bottom).sqrt(), 0), (bottom > 0).double()]).sum(1)

    def with_count(values: Tensor, counts: Tensor) -> Tensor:
        return torch.stack(torch.broadcast_tensors(values, counts)).sum(1)

    return {
        "rel_l2": relative(1, 2),
        "by_step": relative(2),
        "by_channel": relative(1),
        "nrmse": relative(),
        "vrmse": with_count((squares / total / (variance + VARIANCE_FLOOR)).sqrt(), torch.ones_like(points)),
        "squares": with_count(error.square().sum(2), points),
        "area_squares": with_count(squares, total),
    }


def scores_of(
    sums: Arrays, prefix: str, channels: Sequence[str], has_areas: bool
) -> tuple[dict[str, float], dict[str, float]]:
    """Returns the overall metrics, and those of each channel and step, from the sums under `prefix`."""
    with np.errstate(invalid="ignore", divide="ignore"):
        means = {
            key[len(prefix) :]: pair[0] / pair[1] for key, pair in sums.items() if key.startswith(prefix)
        }
    counted = sums[f"{prefix}nrmse"][1] > 0
    # Each holds the sums and the counts, by frame and channel.
    squares = {"rmse": sums[f"{prefix}squares"]} | (
        {"area_rmse": sums[f"{prefix}area_squares"]} if has_areas else {}
    )
    whole = {
        "rel_l2": means["rel_l2"],
        **{key: _root_mean(pair) for key, pair in squares.items()},
        "nrmse": means["nrmse"][counted].mean() if counted.any() else np.nan,
        "vrmse": means["vrmse"].mean(),
    }
    parts = {}
    if len(channels) > 1:
        for number, name in enumerate(channels):
            parts[f"rel_l2/{name}"] = float(means["by_channel"][number])
            parts |= {f"{key}/{name}": _root_mean(pair[..., number]) for key, pair in squares.items()}
            parts[f"vrmse/{name}"] = float(means["vrmse"][:, number].mean())
    if len(means["by_step"]) > 1:
        parts |= {f"rel_l2/step_{step}": float(value) for step, value in enumerate(means["by_step"], 1)}
    return {key: float(value) for key, value in whole.items()}, parts


def _root_mean(pair: np.ndarray) -> float:
    return float(np.sqrt(pair[0].sum() / pair[1].sum()))

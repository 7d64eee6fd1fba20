"""Metrics in physical units, as sums over forecasts that add across batches and ranks."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from runner.contracts import Arrays
from runner.domains.weather.diagnostics import cell_weights, rank_shares
from runner.domains.weather.directions import difference, ensemble_mean
from runner.domains.weather.loss import kernel_score

BASELINES = ("persistence", "climatology")
OBJECTIVE = "normalised_rmse"
ENSEMBLE_HEADLINE = ("crps", "persistence_mae", "spread_skill")
"""The metrics that come first for an ensemble, since the console shows only the first few."""


def sum_scores(
    members: Tensor,
    target: Tensor,
    persistence: Tensor,
    climatology: Tensor,
    area: Tensor,
    *,
    turns: Tensor | None = None,
    is_fair: bool = True,
) -> dict[str, Tensor]:
    """Returns each metric's area-weighted mean, summed over the forecasts with any target, as (steps, F).

    `members` is (B, steps, E, F, H, W). The other arguments broadcast to (B, steps, F, H, W). All are
    float64. `turns` marks directions, as for `difference`. The CRPS may be fair only if the members are
    independent draws.
    """
    weights, size = cell_weights(target, area), members.shape[2]
    sums = {"count": (weights.sum((-2, -1)) > 0).double()}
    if size > 1:
        sums["outliers"] = rank_shares(members, target, area, [0, size], turns).sum(-1)
    target = torch.where(target.isnan(), climatology, target)

    def mean(values: Tensor) -> Tensor:
        return (weights * values).sum((-2, -1))

    observed, centre = difference(target, climatology, turns), ensemble_mean(members, turns)
    for prefix, forecast in (("", centre), ("persistence_", persistence), ("climatology_", climatology)):
        error = difference(forecast, target, turns)
        sums |= {
            f"{prefix}mse": mean(error.square()),
            f"{prefix}mae": mean(error.abs()),
            f"{prefix}bias": mean(error),
        }
        if forecast is not climatology:
            expected = difference(forecast, climatology, turns)
            norm = (mean(expected.square()) * mean(observed.square())).sqrt()
            sums[f"{prefix}acc"] = mean(expected * observed) / norm.masked_fill(norm == 0, 1)
    errors = (members - target[:, :, None]).flatten(0, 1)
    crps = kernel_score(errors, float(is_fair), lambda plain: difference(plain, 0, turns).abs())
    sums["crps"] = mean(crps.view_as(target))
    if size > 1:
        sums["variance"] = mean(difference(members, centre[:, :, None], turns).square().sum(2) / (size - 1))
    return {key: values.sum(0) for key, values in sums.items()}


def lead_suffix(leads: Callable[[int], str], step: int) -> str:
    """Returns the end of a metric's name for a step, such as `/12h`. `leads` is `Form.describe_lead`."""
    return f"/{leads(step + 1).replace(' ', '')}" if step else ""


def finish_scores(
    sums: Arrays,
    names: Sequence[str],
    scales: Sequence[float],
    leads: Callable[[int], str],
    num_members: int,
    are_independent: bool = True,
) -> dict[str, float]:
    """Turns sums into metrics named `<metric>/<field>`, with `lead_suffix` added after the first step.

    Roots are taken last, after the mean over forecasts. Only independent members have a `debiased_rmse`.
    """
    scores: dict[str, float] = {}
    normalised = []
    for step, place in np.argwhere(sums["count"] > 0):
        means = {key: float(values[step, place] / sums["count"][step, place]) for key, values in sums.items()}
        rmse = math.sqrt(means["mse"])
        values = {"rmse": rmse} | {f"{name}_rmse": math.sqrt(means[f"{name}_mse"]) for name in BASELINES}
        values |= {f"skill_vs_{b}": 1 - rmse / values[f"{b}_rmse"] for b in BASELINES if values[f"{b}_rmse"]}
        values |= {key: value for key, value in means.items() if key.endswith(("mae", "bias", "acc", "crps"))}
        if "variance" in means:
            values["spread"] = math.sqrt(means["variance"])
            if rmse:
                values["spread_skill"] = math.sqrt(1 + 1 / num_members) * values["spread"] / rmse
            if are_independent:
                values["debiased_rmse"] = math.sqrt(max(0, means["mse"] - means["variance"] / num_members))
            values["outlier_ratio"] = means["outliers"] * (num_members + 1) / 2
        if means.get("true_power"):
            values["small_scale_power"] = means["power"] / means["true_power"]
        if "spread_skill" in values:
            values = {key: values[key] for key in ENSEMBLE_HEADLINE} | values
        scores |= {f"{key}/{names[place]}{lead_suffix(leads, step)}": value for key, value in values.items()}
        normalised.append(rmse / scales[place])
    return ({OBJECTIVE: float(np.mean(normalised))} if normalised else {}) | scores

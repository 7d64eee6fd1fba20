"""The forecast loss: errors of normalised fields, for one member or an ensemble."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from runner.base.errors import suggest
from runner.contracts import OptionError, sample_losses
from runner.domains.constants import constant
from runner.domains.weather.form import COMPONENTS, Form, Variables
from runner.domains.weather.options import ESFMOptions, ForecastLossOptions

VARIANCE_FLOOR = 1e-6


def kernel_score(errors: Tensor, alpha: float, distance: Callable[[Tensor], Tensor] = torch.abs) -> Tensor:
    """Returns the CRPS, (N, ...), of members whose errors are (N, E, ...).

    With `alpha` 1 it is the fair CRPS (Ferro, 2014; Lang et al., 2024), and with 0 the plain one. Another
    `distance` of a difference gives another kernel score, such as the energy score.
    """
    size, score = errors.shape[1], distance(errors).mean(1)
    if size == 1:
        return score
    # Sorting would take fewer operations, but would push equal members apart, such as those on a bound.
    pairs = sum(distance(errors[:, n:] - errors[:, :-n]).sum(1) for n in range(1, size))
    return score - (1 - (1 - alpha) / size) / (size * (size - 1)) * pairs


def spectral_crps(errors: Tensor, weights: Tensor, alpha: float) -> Tensor:
    """Returns each field's CRPS summed over its Fourier coefficients, (F,), given errors (N, E, F, H, W).

    The CRPS of single cells is blind to how a member's errors are arranged, and accepts a chequerboard.
    `weights` is (N, F, H, W), and 0 where a target is missing.
    """
    spectra = torch.view_as_real(torch.fft.rfft2(errors * weights[:, None], norm="ortho"))
    # The coefficients shrink only with the root of the share of cells that have a target.
    coverage = (weights > 0).to(errors.dtype).mean((2, 3))
    return (kernel_score(spectra, alpha).sum((2, 3, 4)) * coverage.sqrt()).sum(0)


def energy_score(errors: Tensor, weights: Tensor, alpha: float) -> Tensor:
    """Returns the energy score of each cell's fields, as (N, 1, H, W).

    It is the only term that sees how the errors of two fields go together. `errors` is (N, E, F, H, W). The
    `weights`, (N, F, H, W), say how much each field counts in the distance, and are 0 without a target.
    """
    shares = functional.normalize(weights, dim=1)[:, None]
    scores = kernel_score(errors * shares, alpha, lambda apart: torch.linalg.vector_norm(apart, dim=2))
    return scores[:, None]


@constant
def _as_fields(values: tuple[float, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.tensor(values, dtype=dtype)[:, None, None].to(device)


class ForecastLoss:
    """A weighted sum of pointwise errors (`loss=forecast`), with one loss term for each variable."""

    def __init__(self, **options: Any) -> None:
        self.options = self._given = ForecastLossOptions.parse(options)

    def fit(self, forms: Sequence[Form], model: ESFMOptions) -> None:
        """Chooses the terms that the options leave open, and refuses options that could have no effect."""
        self.options, outputs = self._given.for_model(model), [form.outputs for form in forms]
        units = {form.level_units for form in forms if form.outputs.atmos} - {"hPa"}
        if units and self.options.level_weights == "pressure":
            problem = "the data's levels are not pressure levels. Give a weight for each level instead."
            raise OptionError("loss.level_weights", "pressure", problem)
        for group in ("surf", "atmos"):
            key = f"{group}_var_weights"
            names = sorted({name for variables in outputs for name in getattr(variables, group)})
            directions = {
                name for form in forms for name, _ in form.directions if name + COMPONENTS[0] in names
            }
            for name, weight in getattr(self.options, key).items():
                if name in directions:
                    components = dict.fromkeys((name + end for end in COMPONENTS), weight)
                    self.options = replace(self.options, **{key: components | getattr(self.options, key)})
                elif name not in names and name not in ForecastLossOptions.defaults()[key]:
                    problem = f"the model predicts no variable of this name. {suggest(name, names)}"
                    raise OptionError(f"loss.{key}.{name}", weight, problem)
        levels = sorted({f"{level:g}" for variables in outputs for level in variables.levels})
        given = self.options.level_weights
        if given and (not levels or (isinstance(given, dict) and given.keys() - levels)):
            raise OptionError(
                "loss.level_weights", given, f"the predicted levels are {', '.join(levels) or 'none'}."
            )

    def counts(self, num_labels: np.ndarray, variables: Variables) -> dict[str, float]:
        """Returns each term's divisor, given the number of cells with a target, (B, steps, F)."""
        return {name: float(num_labels[..., span].sum()) for name, span in variables.spans.items()}

    def _level_weights(self, levels: Sequence[float]) -> list[float]:
        if isinstance(given := self.options.level_weights, dict):
            return [given.get(f"{level:g}", 1) for level in levels]
        return [level * len(levels) / sum(levels) for level in levels]

    def variable_weights(self, variables: Variables) -> dict[str, float]:
        """Returns the factor on each variable's mean error."""
        o = self.options
        weights = {name: o.surf_weight * o.surf_var_weights.get(name, 1) for name in variables.surf}
        weights |= {name: o.atmos_weight * o.atmos_var_weights.get(name, 1) for name in variables.atmos}
        return {name: o.dataset_weight / len(weights) * weight for name, weight in weights.items()}

    def sums(self, members: Tensor, target: Tensor, area: Tensor, variables: Variables) -> dict[str, Tensor]:
        """Returns each variable's sum of errors over the cells with a target.

        `members` is (N, E, F, H, W), and `target` (N, F, H, W).
        """
        o, is_missing = self.options, target.isnan()
        weights = area * ~is_missing if o.latitude_weight else (~is_missing).to(members.dtype)
        target, alpha = target.masked_fill(is_missing, 0), o.almost_fair_crps_alpha or 0
        by_level = [1.0] * len(variables.fields)
        if o.level_weights and variables.atmos:
            by_level[len(variables.surf) :] = self._level_weights(variables.levels) * len(variables.atmos)
        by_cell = self._pointwise(members, target)
        if o.energy_score_weight:
            by_name = self.variable_weights(variables)
            factors = tuple(
                by_name[name] * w for (name, _), w in zip(variables.members, by_level, strict=True)
            )
            counted = _as_fields(factors, members.device, members.dtype) * ~is_missing
            by_cell = by_cell + o.energy_score_weight * energy_score(
                members - target[:, None], counted, alpha
            )
        by_field = (by_cell * weights).sum((0, 2, 3))
        if o.spectral_crps_weight:
            by_field = by_field + o.spectral_crps_weight * spectral_crps(
                members - target[:, None], weights, alpha
            )
        if o.level_weights:
            by_field = by_field * _as_fields(tuple(by_level), members.device, by_field.dtype).flatten()
        return {name: by_field[span].sum() for name, span in variables.spans.items()}

    def _pointwise(self, members: Tensor, target: Tensor) -> Tensor:
        o = self.options
        error = target - members.mean(1)
        terms = []
        if o.mae_weight:
            absolute = error.abs() if o.mae_on_ensemble_mean else (members - target[:, None]).abs().mean(1)
            terms.append(o.mae_weight * absolute)
        if o.mse_weight:
            terms.append(o.mse_weight * error.square())
        if o.kernel_crps_weight:
            terms.append(
                o.kernel_crps_weight * kernel_score(members - target[:, None], o.almost_fair_crps_alpha or 0)
            )
        if o.nll_weight or o.crps_weight or o.stats_loss_weight:
            spread = (members.var(1, correction=0) + VARIANCE_FLOOR).sqrt()
            z = error / spread
            bell = torch.exp(-z.square() / 2)
            if o.nll_weight:
                terms.append(o.nll_weight * (spread.log() + (math.log(2 * math.pi) + z.square()) / 2))
            if o.crps_weight:
                crps = z * torch.erf(z / math.sqrt(2)) + (math.sqrt(2) * bell - 1) / math.sqrt(math.pi)
                terms.append(o.crps_weight * spread * crps)
            if o.stats_loss_weight:
                terms.append(o.stats_loss_weight * ((1 - bell).square() + spread.sqrt()))
        return sum(terms[1:], terms[0]) if terms else torch.zeros_like(error)


class CustomLoss:
    """Gives a custom `loss(prediction, target)`, on normalised (N, F, H, W), the methods of `ForecastLoss`.

    The loss also gets `members`, (N, E, F, H, W), and `weights`, shaped like the target, if it names them.
    """

    TERM = "forecast"

    def __init__(self, loss: Any) -> None:
        self._loss = loss
        self._takes = list(inspect.signature(getattr(loss, "forward", loss)).parameters)[2:]

    def fit(self, forms: Sequence[Form], model: ESFMOptions) -> None:
        """Refuses to train members from noise by their mean alone, which would teach them to agree."""
        if model.has_noise and "members" not in self._takes:
            problem = (
                "a loss that sees only the ensemble mean would remove the spread. Give your loss an "
                "argument `members`."
            )
            raise OptionError("model.num_ensemble", model.num_ensemble, problem)

    def counts(self, num_labels: np.ndarray, variables: Variables) -> dict[str, float]:
        """Returns the number of forecast steps that have any target."""
        return {self.TERM: float(num_labels.any(-1).sum())}

    def variable_weights(self, variables: Variables) -> dict[str, float]:
        """Returns the weight of the only term."""
        return {self.TERM: 1.0}

    def sums(self, members: Tensor, target: Tensor, area: Tensor, variables: Variables) -> dict[str, Tensor]:
        """Returns the sum of the samples' losses.

        A missing target and its prediction are both 0. A loss with a value for each cell is averaged by area.
        """
        is_missing = target.isnan()
        members, weights = members.masked_fill(is_missing[:, None], 0), area * ~is_missing
        totals = weights.mean((1, 2, 3), keepdim=True)
        given = {"members": members, "weights": weights / totals.masked_fill(totals == 0, 1)}

        def loss(prediction: Tensor, rest: dict[str, Tensor]) -> Tensor:
            values = self._loss(prediction, rest["target"], **{k: rest[k] for k in given if k in self._takes})
            is_pointwise = values.shape == prediction.shape and "weights" not in self._takes
            return values * rest["weights"] if is_pointwise else values

        losses = sample_losses(loss, members.mean(1), given | {"target": target.nan_to_num()}, len(target))
        return {self.TERM: torch.where(totals.flatten() > 0, losses, 0).sum()}

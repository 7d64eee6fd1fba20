"""The options of `loss=forecast`."""

from dataclasses import replace
from typing import Any, Literal, Self

from runner.config.options import OptionError, Options, option
from runner.domains.weather.options.model import ESFMOptions

JOINT_TERMS = ("spectral_crps_weight", "energy_score_weight")
ENSEMBLE_TERMS = ("nll_weight", "crps_weight", "kernel_crps_weight", "stats_loss_weight", *JOINT_TERMS)


class ForecastLossOptions(Options):
    """The weights of the loss terms, of the variables and of the levels."""

    kinds = ("weather",)

    mae_weight: float | None = option(
        None,
        "The weight of the mean absolute error. null takes 1 for a single member, and 0 for an ensemble, "
        "whose spread it would shrink.",
        minimum=0,
    )
    mse_weight: float = option(
        0.0,
        "The weight of the mean squared error. For an ensemble, it is that of the ensemble mean.",
        minimum=0,
    )
    mae_on_ensemble_mean: bool = option(
        True, "Takes the absolute error of the ensemble mean, in place of each member's."
    )
    nll_weight: float = option(0.0, "The weight of the Gaussian negative log-likelihood.", minimum=0)
    crps_weight: float = option(0.0, "The weight of the Gaussian CRPS.", minimum=0)
    kernel_crps_weight: float | None = option(
        None,
        "The weight of the ensemble (kernel) CRPS, which assumes no distribution. null takes 1 for an "
        "ensemble that has no other probabilistic term, and otherwise 0.",
        minimum=0,
    )
    almost_fair_crps_alpha: float | None = option(
        None,
        "The α of the almost fair CRPS: 0 gives the plain ensemble CRPS, and 1 the fair CRPS. null takes 1 "
        "with `model.ensemble=noise`. For fixed members, it takes the α that estimates the plain CRPS of "
        "their whole table.",
        minimum=0,
        maximum=1,
    )
    spectral_crps_weight: float | None = option(
        None,
        "The weight of the CRPS of each field's Fourier coefficients, which gives single members a "
        "realistic structure. null takes `kernel_crps_weight` with `model.ensemble=noise`, and otherwise 0.",
        minimum=0,
    )
    energy_score_weight: float | None = option(
        None,
        "The weight of the energy score over the fields of each cell, which teaches the correlations "
        "between their errors. null takes `kernel_crps_weight` with `model.ensemble=noise`, and otherwise 0.",
        minimum=0,
    )
    stats_loss_weight: float = option(0.0, "The weight of AtmoRep's statistical loss.", minimum=0)
    latitude_weight: bool = option(True, "Weights each cell by its area, as `data.areas` defines it.")
    surf_var_weights: dict[str, float] = option(
        {"2t": 3.0, "msl": 1.5, "10u": 0.77, "10v": 0.66},
        "The weight of each surface variable, by its name in the model. Variables that are not listed have "
        "weight 1.",
        minimum=0,
    )
    atmos_var_weights: dict[str, float] = option(
        {"z": 2.8, "t": 1.7, "u": 0.87, "q": 0.78, "v": 0.6},
        "The weight of each upper-air variable, by its name in the model. Variables that are not listed "
        "have weight 1.",
        minimum=0,
    )
    level_weights: Literal["pressure"] | dict[str, float] | None = option(
        None,
        "The weight of each level, such as {850: 2}. Levels that are not listed have weight 1. `pressure` "
        "weights the levels in proportion to their pressure.",
        minimum=0,
    )
    surf_weight: float = option(0.25, "A factor on all surface variables.", minimum=0)
    atmos_weight: float = option(1.0, "A factor on all upper-air variables.", minimum=0)
    dataset_weight: float = option(2.0, "A factor on the whole loss.", above=0)

    def idle(self) -> dict[str, str]:
        needs = {"mae_on_ensemble_mean": "a mae_weight"} if not self.mae_weight else {}
        if self.kernel_crps_weight == 0 and not any(getattr(self, key) for key in JOINT_TERMS):
            needs["almost_fair_crps_alpha"] = "a kernel_crps_weight"
        return needs

    def for_model(self, model: ESFMOptions) -> Self:
        """Returns these options with each null filled in for the model, and refuses terms that it lacks."""
        is_single = model.num_ensemble == 1
        terms = [key for key in ENSEMBLE_TERMS if getattr(self, key)]
        if terms and is_single:
            problem = "this term needs model.num_ensemble of 2 or more."
            raise OptionError(f"loss.{terms[0]}", getattr(self, terms[0]), problem)
        kernel = self.kernel_crps_weight
        if kernel is None:
            kernel = float(not is_single and set(terms) <= set(JOINT_TERMS))
            if self.almost_fair_crps_alpha is not None and not kernel:
                problem = "it needs a kernel_crps_weight, and model.num_ensemble of 2 or more."
                raise OptionError("loss.almost_fair_crps_alpha", self.almost_fair_crps_alpha, problem)
        usual: dict[str, Any] = {
            "mae_weight": float(not (terms or kernel)),
            "kernel_crps_weight": kernel,
            **dict.fromkeys(JOINT_TERMS, kernel * model.has_noise),
            # With this α, E members that are drawn from N fixed ones estimate the plain CRPS of all N.
            "almost_fair_crps_alpha": 1.0
            if model.has_noise
            else 1 - model.num_ensemble / model.ensemble_rows,
        }
        filled = replace(self, **{key: value for key, value in usual.items() if getattr(self, key) is None})
        if not any(getattr(filled, key) for key in ("mae_weight", "mse_weight", *ENSEMBLE_TERMS)):
            raise OptionError(
                "loss.mae_weight", self.mae_weight, "every term has weight 0. Give one a weight."
            )
        return filled

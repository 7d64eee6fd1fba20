"""The options of `loss=forecast`."""

from typing import Literal

from runner.config.options import OptionError, Options, option

ENSEMBLE_TERMS = ("nll_weight", "crps_weight", "kernel_crps_weight", "stats_loss_weight")


class ForecastLossOptions(Options):
    """The weights of the loss terms, of the variables and of the levels."""

    kinds = ("weather",)

    mae_weight: float = option(1.0, "The weight of the mean absolute error.", minimum=0)
    mse_weight: float = option(0.0, "The weight of the squared error of the mean.", minimum=0)
    mae_on_ensemble_mean: bool = option(
        True, "Takes the absolute error of the ensemble mean, in place of each member's."
    )
    nll_weight: float = option(0.0, "The weight of the Gaussian negative log-likelihood.", minimum=0)
    crps_weight: float = option(0.0, "The weight of the Gaussian CRPS.", minimum=0)
    kernel_crps_weight: float = option(0.0, "The weight of the CRPS of the members themselves.", minimum=0)
    almost_fair_crps_alpha: float = option(
        1.0,
        "Moves the kernel CRPS from the plain ensemble CRPS at 0 to the fair one at 1.",
        minimum=0,
        maximum=1,
    )
    stats_loss_weight: float = option(0.0, "The weight of AtmoRep's statistical loss.", minimum=0)
    latitude_weight: bool = option(True, "Weighs the cells by `data.areas`.")
    surf_var_weights: dict[str, float] = option(
        {"2t": 3.0, "msl": 1.5, "10u": 0.77, "10v": 0.66},
        "The weights of surface variables, by the model's names. Others weigh 1.",
        minimum=0,
    )
    atmos_var_weights: dict[str, float] = option(
        {"z": 2.8, "t": 1.7, "u": 0.87, "q": 0.78, "v": 0.6},
        "The weights of atmospheric variables, by the model's names. Others weigh 1.",
        minimum=0,
    )
    level_weights: Literal["pressure"] | dict[str, float] | None = option(
        None,
        "Weighs the levels in proportion to their pressure, or as given by level in hPa. Others weigh 1.",
        minimum=0,
    )
    surf_weight: float = option(0.25, "A factor on all surface variables.", minimum=0)
    atmos_weight: float = option(1.0, "A factor on all atmospheric variables.", minimum=0)
    dataset_weight: float = option(2.0, "A factor on the whole loss.", above=0)

    def idle(self) -> dict[str, str]:
        needs = {"mae_on_ensemble_mean": "mae_weight", "almost_fair_crps_alpha": "kernel_crps_weight"}
        return {key: f"a {weight}" for key, weight in needs.items() if not getattr(self, weight)}

    def check(self) -> None:
        if not any(getattr(self, key) for key in ("mae_weight", "mse_weight", *ENSEMBLE_TERMS)):
            raise OptionError("mae_weight", self.mae_weight, "every term has weight 0. Give one a weight.")

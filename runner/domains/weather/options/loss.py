"""The options of `loss=forecast`."""

from typing import Literal

from runner.config.options import OptionError, Options, option

ENSEMBLE_TERMS = ("nll_weight", "crps_weight", "kernel_crps_weight", "stats_loss_weight")


class ForecastLossOptions(Options):
    kinds = ("weather",)

    mae_weight: float = option(1.0, "Weight of the mean absolute error.", minimum=0)
    mse_weight: float = option(0.0, "Weight of the squared error of the mean.", minimum=0)
    mae_on_ensemble_mean: bool = option(True, "Take the absolute error of the mean, or else of each member.")
    nll_weight: float = option(0.0, "Weight of the Gaussian negative log-likelihood.", minimum=0)
    crps_weight: float = option(0.0, "Weight of the Gaussian CRPS.", minimum=0)
    kernel_crps_weight: float = option(0.0, "Weight of the CRPS of the members themselves.", minimum=0)
    almost_fair_crps_alpha: float = option(
        1.0, "1 makes the kernel CRPS fair, 0 the plain ensemble CRPS.", minimum=0, maximum=1
    )
    stats_loss_weight: float = option(0.0, "Weight of AtmoRep's statistical loss.", minimum=0)
    latitude_weight: bool = option(True, "Weigh the cells by `data.areas`.")
    surf_var_weights: dict[str, float] = option(
        {"2t": 3.0, "msl": 1.5, "10u": 0.77, "10v": 0.66},
        "Weights of surface variables, by the model's name for them; others weigh 1.",
        minimum=0,
    )
    atmos_var_weights: dict[str, float] = option(
        {"z": 2.8, "t": 1.7, "u": 0.87, "q": 0.78, "v": 0.6},
        "Weights of atmospheric variables, by the model's name for them; others weigh 1.",
        minimum=0,
    )
    level_weights: Literal["pressure"] | dict[str, float] | None = option(
        None, "In proportion to the pressure, or by level in hPa, where others weigh 1.", minimum=0
    )
    surf_weight: float = option(0.25, "Factor on all surface variables.", minimum=0)
    atmos_weight: float = option(1.0, "Factor on all atmospheric variables.", minimum=0)
    dataset_weight: float = option(2.0, "Factor on the whole loss.", above=0)

    def idle(self) -> dict[str, str]:
        needs = {"mae_on_ensemble_mean": "mae_weight", "almost_fair_crps_alpha": "kernel_crps_weight"}
        return {key: f"a {weight}" for key, weight in needs.items() if not getattr(self, weight)}

    def check(self) -> None:
        if not any(getattr(self, key) for key in ("mae_weight", "mse_weight", *ENSEMBLE_TERMS)):
            raise OptionError("mae_weight", self.mae_weight, "every term has weight 0. Give one a weight.")

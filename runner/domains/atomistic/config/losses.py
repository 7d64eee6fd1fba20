"""The options of the atomistic losses. A term's weight is limit + (start − limit) · lr / start_lr."""

from typing import Any, Literal

from runner.config.options import OptionError, Options, option


def _start(default: float, term: str) -> Any:
    return option(default, f"The weight of the {term} at the starting learning rate.", minimum=0)


def _limit(default: float, term: str) -> Any:
    return option(default, f"The weight of the {term} as the learning rate falls to zero.", minimum=0)


class LossOptions(Options):
    """The base class of the options of every loss for atoms."""

    kinds = ("atoms",)

    def weights(self, term: str) -> tuple[float, float]:
        """Returns a term's weight at the starting learning rate, and its limit."""
        return getattr(self, f"start_pref_{term}"), getattr(self, f"limit_pref_{term}")


class EnergyTermsOptions(LossOptions):
    """The options that `loss=ener` and `loss=ener_spin` share."""

    start_pref_e: float = _start(0.02, "energy error")
    limit_pref_e: float = _limit(1.0, "energy error")
    start_pref_v: float = _start(0.0, "virial error")
    limit_pref_v: float = _limit(0.0, "virial error")
    start_pref_ae: float = _start(0.0, "error of atomic energies")
    limit_pref_ae: float = _limit(0.0, "error of atomic energies")
    loss_func: Literal["mse", "mae", "smooth_mae"] = option(
        "mse",
        "The penalty on errors. mse squares them, mae takes their absolute value, and smooth_mae is mae "
        "with a quadratic part within beta of zero.",
    )
    beta: list[float] = option(
        [0.005, 0.03, 0.02],
        "The errors at which smooth_mae turns from quadratic to linear: [energy in eV/atom, force in eV/Å, "
        "virial in eV/atom].",
        above=0,
    )
    optional_terms: list[Literal["v", "ae", "h"]] = option(
        [],
        "The terms to leave out without a warning if the data has no labels for them: v (virials), ae "
        "(atomic energies) and h (Hessians).",
    )
    intensive_ener_virial: bool = option(
        False,
        "Divides the squared errors of a frame's energy and virial by N², not by N, where N is its number "
        "of atoms.",
    )
    enable_atom_ener_coeff: bool = option(
        False,
        "Multiplies each atomic energy by the data's atom_ener_coeff, before they are summed to the total.",
    )

    def idle(self) -> dict[str, str]:
        return {} if self.loss_func == "smooth_mae" else {"beta": "loss_func=smooth_mae"}

    def check(self) -> None:
        if self.intensive_ener_virial and self.loss_func != "mse":
            raise OptionError("intensive_ener_virial", True, "applies only to loss_func=mse.")
        if len(self.beta) != 3:
            raise OptionError("beta", self.beta, "give three numbers: [energy, force, virial].")


class EnerLossOptions(EnergyTermsOptions):
    """The options of `loss=ener`."""

    start_pref_f: float = _start(1000.0, "force error")
    limit_pref_f: float = _limit(1.0, "force error")
    start_pref_pf: float = _start(0.0, "force error weighted by atom_pref")
    limit_pref_pf: float = _limit(0.0, "force error weighted by atom_pref")
    start_pref_h: float = _start(0.0, "Hessian error")
    limit_pref_h: float = _limit(0.0, "Hessian error")
    start_pref_gf: float = _start(0.0, "error of generalised forces (needs drdq)")
    limit_pref_gf: float = _limit(0.0, "error of generalised forces (needs drdq)")
    use_huber: bool = option(False, "Uses the Huber function in place of the squared error.")
    huber_delta: float | list[float] = option(
        0.01,
        "The error at which the Huber function turns linear: one number, or [energy in eV/atom, force in "
        "eV/Å, virial in eV/atom].",
        above=0,
    )
    f_use_norm: bool = option(
        False,
        "Penalises the length of each atom's force error, not its three components. It needs mae, "
        "smooth_mae or use_huber.",
    )
    relative_f: float | None = option(
        None,
        "Makes force errors relative, by dividing each by the length of the true force plus this value, in "
        "eV/Å.",
        above=0,
    )

    def idle(self) -> dict[str, str]:
        idle = super().idle()
        if not any(self.weights("f") + self.weights("pf")):
            idle["f_use_norm"] = idle["relative_f"] = "a weight on forces"
        if not self.use_huber:
            idle["huber_delta"] = "use_huber=true"
        return idle

    def check(self) -> None:
        super().check()
        if isinstance(self.huber_delta, list) and len(self.huber_delta) != 3:
            raise OptionError("huber_delta", self.huber_delta, "give one number or [energy, force, virial].")
        if self.f_use_norm and not self.use_huber and self.loss_func == "mse":
            raise OptionError("f_use_norm", True, "needs loss_func=mae or smooth_mae, or use_huber=true.")
        if self.use_huber and (self.loss_func != "mse" or self.intensive_ener_virial):
            raise OptionError("use_huber", True, "needs loss_func=mse and intensive_ener_virial=false.")
        for term in ("pf", "h", "gf"):
            if self.use_huber and any(self.weights(term)):
                raise OptionError(
                    "use_huber",
                    True,
                    f"the Huber function cannot be used for the term '{term}'. Set use_huber=false, or set "
                    f"start_pref_{term} and limit_pref_{term} to 0.",
                )


class EnerSpinLossOptions(EnergyTermsOptions):
    """The options of `loss=ener_spin`."""

    start_pref_fr: float = _start(1000.0, "force error")
    limit_pref_fr: float = _limit(1.0, "force error")
    start_pref_fm: float = _start(10000.0, "error of magnetic forces")
    limit_pref_fm: float = _limit(10.0, "error of magnetic forces")


class TensorLossOptions(LossOptions):
    """The options of `loss=tensor`, for dipoles and polarisabilities."""

    pref: float = option(1.0, "The weight of the error of a frame's dipole or polarisability.", minimum=0)
    pref_atomic: float = option(
        1.0, "The weight of the error of each atom's dipole or polarisability.", minimum=0
    )
    enable_atomic_weight: bool = option(False, "Multiplies each atom's error by the data's atom_weight.")

    def idle(self) -> dict[str, str]:
        return {} if self.pref_atomic else {"enable_atomic_weight": "pref_atomic above 0"}


class DosLossOptions(LossOptions):
    """The options of `loss=dos`, for densities of states."""

    start_pref_dos: float = _start(0.0, "error of a frame's density of states")
    limit_pref_dos: float = _limit(0.0, "error of a frame's density of states")
    start_pref_cdf: float = _start(0.0, "error of a frame's cumulative density of states")
    limit_pref_cdf: float = _limit(0.0, "error of a frame's cumulative density of states")
    start_pref_ados: float = _start(1.0, "error of each atom's density of states")
    limit_pref_ados: float = _limit(1.0, "error of each atom's density of states")
    start_pref_acdf: float = _start(0.0, "error of each atom's cumulative density of states")
    limit_pref_acdf: float = _limit(0.0, "error of each atom's cumulative density of states")


class PropertyLossOptions(LossOptions):
    """The options of `loss=property`."""

    loss_func: Literal["smooth_mae", "mae", "mse", "mape"] = option(
        "smooth_mae",
        "The penalty on the error, which is measured in standard deviations of the labels. mape instead "
        "divides the error by the label.",
    )
    beta: float = option(
        1.0,
        "The error at which smooth_mae turns from quadratic to linear, in standard deviations of the labels.",
        above=0,
    )

    def idle(self) -> dict[str, str]:
        return {} if self.loss_func == "smooth_mae" else {"beta": "loss_func=smooth_mae"}


class DenoiseLossOptions(LossOptions):
    """The options of `loss=denoise`."""

    noise_std: float = option(
        0.1, "The standard deviation of the Gaussian displacement along each axis, in Å.", above=0
    )
    corrupt_ratio: float = option(0.5, "The probability that an atom is displaced.", above=0, maximum=1)
    beta: float = option(1.0, "The error at which the loss turns from quadratic to linear, in Å.", above=0)

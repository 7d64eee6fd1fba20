"""The options of `model=dpa4`."""

from typing import Any

from runner.config.options import OptionError, option
from runner.domains.atomistic.config.models import ModelOptions, WallOptions

DESCRIPTOR, FITTING_NET = "network.atomic_model.descriptor", "network.atomic_model.fitting_net"
"""The paths of DeePMD-kit's two modules in the model."""
SET_ELSEWHERE = {
    "type": "it is always DPA-4's",
    "rcut": "use model.rcut",
    "sel": "DPA-4 uses all neighbours",
    "precision": "use training.precision",
    "use_amp": "the model runs outside autocast",
    "seed": "use the run's seed",
    "trainable": "use training.freeze",
    "rcond": "the output bias is fitted here",
}
"""The keys of DeePMD-kit's sections that are not passed on, each with the reason."""


class BridgingOptions(WallOptions):
    """The section `model.short_range`, in which DPA-4's own ZBL bridging can take the place of the wall."""

    bridging: list[float] | None = option(
        None,
        "The inner and outer radius of DeePMD-kit's bridging_method=zbl, in Å. null turns the bridging off.",
        above=0,
    )

    @property
    def blends(self) -> bool:
        return self.bridging is not None

    def check(self) -> None:
        if (radii := self.bridging) is not None and not (len(radii) == 2 and radii[0] < radii[1]):
            raise OptionError("bridging", self.bridging, "expected [inner, outer], such as [0.5, 0.8].")
        if self.blends and self.zbl:
            raise OptionError("zbl", True, "bridging has the ZBL repulsion already. Give one of them.")


class Dpa4Options(ModelOptions):
    """The options of DPA-4. DeePMD-kit checks the keys of `descriptor` and `fitting_net`."""

    family_class = "runner.domains.atomistic.families.dpa4.family.Dpa4Family"

    rcut: float = option(6.0, "The cut-off radius, in Å.", above=0)
    descriptor: dict[str, Any] = option(
        {"channels": 64, "lmax": 3, "n_blocks": 3},
        "The section descriptor of a DeePMD-kit input. Add any of its other keys with a +, as in "
        "+model.descriptor.n_radial=8.",
        binds=DESCRIPTOR,
    )
    fitting_net: dict[str, Any] = option(
        {"neuron": [0]}, "The section fitting_net of a DeePMD-kit input.", binds=FITTING_NET
    )
    short_range: BridgingOptions = option({}, "The repulsive wall, or DPA-4's own ZBL bridging.")
    case_index: int = option(
        0,
        "The position of this task in a new model's case embedding, whose length is "
        "fitting_net.dim_case_embd.",
        minimum=0,
        binds=(),
    )
    version: float | None = option(
        None, "The version of DeePMD-kit's descriptor, which decides some formulas. null takes the latest."
    )

    def check(self) -> None:
        super().check()
        for section in ("descriptor", "fitting_net"):
            for key, value in getattr(self, section).items():
                if key in SET_ELSEWHERE:
                    raise OptionError(f"{section}.{key}", value, f"{SET_ELSEWHERE[key]}. Remove it.")
        for key in ("numb_fparam", "numb_aparam", "atom_ener"):
            if value := self.fitting_net.get(key):
                raise OptionError(f"fitting_net.{key}", value, "is not supported for DPA-4. Remove it.")
        if self.case_index >= (self.fitting_net.get("dim_case_embd") or self.case_index + 1):
            raise OptionError("case_index", self.case_index, "must be below fitting_net.dim_case_embd.")

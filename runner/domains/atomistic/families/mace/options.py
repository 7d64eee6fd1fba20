"""The options of `model=mace`."""

from runner.config.options import option
from runner.domains.atomistic.config.models import LimitOptions


class MaceOptions(LimitOptions):
    """The options of the MACE network, under mace-torch's names."""

    kinds = ("atoms",)
    family_class = "runner.domains.atomistic.families.mace.family.MaceFamily"

    type_map: list[str] | None = option(None, "Chemical symbols; null takes the data's.", adapted=True)
    elements: list[str] | None = option(
        None, "All elements that the network has weights for; null takes the type map."
    )
    rcut: float = option(5.0, "MACE's r_max, in Å.", above=0)
    hidden_irreps: str = option("32x0e", "Features of an atom, such as 128x0e+128x1o.")
    num_interactions: int = option(2, "The number of layers.", minimum=1)
    max_ell: int = option(3, "Highest degree of the spherical harmonics.", minimum=0)
    correlation: int = option(3, "Body order of a layer, less one.", minimum=1)
    num_bessel: int = option(8, "The number of radial basis functions.", minimum=1)
    num_polynomial_cutoff: int = option(5, "Degree of the radial functions' polynomial envelope.", minimum=1)
    radial_MLP: list[int] = option([64, 64, 64], "Widths of the radial net.", minimum=1)
    MLP_irreps: str = option("16x0e", "Width of the last read-out.")
    interaction_first: str = option(
        "RealAgnosticResidualInteractionBlock", "MACE's class of the first layer."
    )
    interaction: str = option("RealAgnosticResidualInteractionBlock", "MACE's class of the other layers.")
    avg_num_neighbors: float | None = option(
        None, "Divides the summed messages; null takes the training data's mean.", above=0
    )

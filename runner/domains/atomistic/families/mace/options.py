"""The options of `model=mace`."""

from typing import Literal

from runner.config.options import OptionError, option
from runner.domains.atomistic.config.models import LimitOptions


class MaceOptions(LimitOptions):
    """The options of the MACE network, under mace-torch's names."""

    kinds = ("atoms",)
    family_class = "runner.domains.atomistic.families.mace.family.MaceFamily"

    type_map: list[str] | None = option(
        None, "The chemical symbols of the atom types. null takes them from the data.", adapted=True
    )
    elements: list[str] | None = option(
        None, "All elements that the network has weights for. null takes the type map."
    )
    rcut: float = option(5.0, "The cut-off radius (MACE's r_max), in Å.", above=0)
    hidden_irreps: str = option(
        "32x0e", "The irreducible representations of an atom's features, such as 128x0e+128x1o."
    )
    num_interactions: int = option(2, "The number of message-passing layers.", minimum=1)
    max_ell: int = option(3, "The highest degree of the spherical harmonics.", minimum=0)
    correlation: int = option(3, "The body order of each layer, minus one.", minimum=1)
    num_bessel: int = option(8, "The number of radial basis functions.", minimum=1)
    num_polynomial_cutoff: int = option(
        5, "The degree of the polynomial envelope of the radial functions.", minimum=1
    )
    radial_MLP: list[int] = option([64, 64, 64], "The widths of the radial net's hidden layers.", minimum=1)
    MLP_irreps: str = option("16x0e", "The hidden features of the last read-out.")
    interaction_first: str = option(
        "RealAgnosticResidualInteractionBlock", "The name of MACE's class for the first interaction layer."
    )
    interaction: str = option(
        "RealAgnosticResidualInteractionBlock", "The name of MACE's class for the other interaction layers."
    )
    avg_num_neighbors: float | None = option(
        None,
        "The number by which the summed messages are divided. null takes the mean number of neighbours in "
        "the training data.",
        above=0,
    )
    pair_repulsion: bool = option(False, "Adds MACE's own ZBL repulsion.")
    distance_transform: Literal["Agnesi", "Soft"] | None = option(
        None, "Transforms distances by the elements' covalent radii, before the radial basis."
    )
    radial_type: Literal["bessel", "gaussian", "chebyshev"] = option(
        "bessel", "The kind of radial basis functions."
    )
    apply_cutoff: bool = option(
        True, "Applies the envelope before the radial net. false applies it afterwards."
    )
    edge_irreps: str | None = option(None, "The features that enter a message. null takes hidden_irreps.")
    use_edge_irreps_first: bool = option(False, "Makes the first layer use the scalars of edge_irreps too.")
    use_reduced_cg: bool = option(True, "Uses the smaller product basis, if cuequivariance is installed.")
    use_so3: bool = option(False, "Ignores parity, so that mirror images may differ.")
    use_agnostic_product: bool = option(False, "Gives all elements the same weights in the product basis.")
    use_last_readout_only: bool = option(False, "Reads the energy from the last layer alone.")
    readout: str = option("NonLinearReadoutBlock", "The name of MACE's class for the last read-out.")
    gate: Literal["silu", "tanh", "abs"] | None = option("silu", "The activation of the last read-out.")
    heads: list[str] | None = option(None, "The names of all heads that the network has weights for.")
    head: str | None = option(None, "The head to train and predict with, if there are several.", adapted=True)

    def check(self) -> None:
        if self.heads == []:
            raise OptionError("heads", self.heads, "give at least one name, or null.")

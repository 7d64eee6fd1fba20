"""The options of `model=moments`."""

from runner.config.options import option
from runner.domains.atomistic.config.models import DESCRIPTOR, FittingOptions, ModelOptions


class MomentsOptions(ModelOptions):
    """The options of the moments network."""

    family_class = "runner.domains.atomistic.families.moments.family.MomentsFamily"

    rcut: float = option(4.5, "Cut-off radius, in Å.", above=0, binds=DESCRIPTOR)
    max_degree: int = option(
        4, "Highest degree of the spherical harmonics.", minimum=1, maximum=8, binds="descriptor"
    )
    num_basis: int = option(
        10, "The number of Bessel functions of a distance.", minimum=1, binds="descriptor"
    )
    radial_width: int = option(
        32, "The number of learnt functions of a distance.", minimum=1, binds="descriptor"
    )
    channels: int = option(
        8, "The number of products of each degree and order.", minimum=1, binds="descriptor"
    )
    fitting: FittingOptions = option(
        {"neuron": [64, 64], "activation_function": "silu", "resnet_dt": False}, "The head.", binds="fitting"
    )

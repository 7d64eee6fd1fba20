"""The options of `model=moments`."""

from runner.config.options import option
from runner.domains.atomistic.config.models import DESCRIPTOR, FittingOptions, ModelOptions


class MomentsOptions(ModelOptions):
    """The options of the moments network."""

    family_class = "runner.domains.atomistic.families.moments.family.MomentsFamily"

    rcut: float = option(4.5, "The cut-off radius, in Å.", above=0, binds=DESCRIPTOR)
    max_degree: int = option(
        4, "The highest degree of the spherical harmonics.", minimum=1, maximum=8, binds="descriptor"
    )
    num_basis: int = option(
        10, "The number of Bessel functions in which a distance is expanded.", minimum=1, binds="descriptor"
    )
    radial_width: int = option(32, "The number of learnt radial functions.", minimum=1, binds="descriptor")
    channels: int = option(
        8,
        "The number of invariant products of moments, for each degree and body order.",
        minimum=1,
        binds="descriptor",
    )
    fitting: FittingOptions = option(
        {"neuron": [64, 64], "activation_function": "silu", "resnet_dt": False},
        "The head, which turns each atom's features into its output.",
        binds="fitting",
    )

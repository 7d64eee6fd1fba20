"""The options of `model=sevennet`."""

from typing import Literal

from runner.config.options import option
from runner.domains.atomistic.config.models import LimitOptions


class SevenNetOptions(LimitOptions):
    """The options of the SevenNet network. The published model decides its sizes."""

    kinds = ("atoms",)
    family_class = "runner.domains.atomistic.families.sevennet.family.SevenNetFamily"

    # No path is allowed: sevenn unpickles what it is given, and a model file from anywhere sets this option.
    pretrained: Literal["7net-0", "7net-l3i5"] = option(
        "7net-0", "Which published model to use. Its weights come with the sevenn package."
    )
    rcut: float = option(5.0, "The cut-off radius, in Å. It must be that of the published model.", above=0)
    type_map: list[str] | None = option(
        None,
        "The chemical symbols of the atom types. null takes those of the data, followed by the model's "
        "other elements.",
        adapted=True,
    )

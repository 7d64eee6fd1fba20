"""Lists the options class of each exported name, where the engine looks for it. Imports no torch.

Names and defaults are DeePMD-kit's wherever it has the option.
"""

from runner.domains.atomistic.config.data import AtomsOptions, EmtOptions
from runner.domains.atomistic.config.exports import EXPORT_FORMATS
from runner.domains.atomistic.config.losses import (
    DenoiseLossOptions,
    DosLossOptions,
    EnerLossOptions,
    EnerSpinLossOptions,
    PropertyLossOptions,
    TensorLossOptions,
)
from runner.domains.atomistic.families.dpa1.options import Dpa1Options
from runner.domains.atomistic.families.dpa3.options import Dpa3Options
from runner.domains.atomistic.families.dpa4.options import Dpa4Options
from runner.domains.atomistic.families.mace.options import MaceOptions
from runner.domains.atomistic.families.moments.options import MomentsOptions
from runner.domains.atomistic.families.se_a.options import SeAOptions
from runner.domains.atomistic.families.sevennet.options import SevenNetOptions

__all__ = [
    "EXPORT_FORMATS",
    "AtomsOptions",
    "DenoiseLossOptions",
    "DosLossOptions",
    "Dpa1Options",
    "Dpa3Options",
    "Dpa4Options",
    "EmtOptions",
    "EnerLossOptions",
    "EnerSpinLossOptions",
    "MaceOptions",
    "MomentsOptions",
    "PropertyLossOptions",
    "SeAOptions",
    "SevenNetOptions",
    "TensorLossOptions",
]

"""The options of the atomistic parts. Names and defaults are DeePMD-kit's wherever it has the option."""

from runner.domains.atomistic.options.data import AtomsOptions, EmtOptions
from runner.domains.atomistic.options.exports import EXPORT_FORMATS
from runner.domains.atomistic.options.losses import (
    DenoiseLossOptions,
    DosLossOptions,
    EnerLossOptions,
    EnerSpinLossOptions,
    PropertyLossOptions,
    TensorLossOptions,
)
from runner.domains.atomistic.options.message_passing import Dpa3Options, MaceOptions
from runner.domains.atomistic.options.models import Dpa1Options, SeAOptions

__all__ = [
    "EXPORT_FORMATS",
    "AtomsOptions",
    "DenoiseLossOptions",
    "DosLossOptions",
    "Dpa1Options",
    "Dpa3Options",
    "EmtOptions",
    "EnerLossOptions",
    "EnerSpinLossOptions",
    "MaceOptions",
    "PropertyLossOptions",
    "SeAOptions",
    "TensorLossOptions",
]

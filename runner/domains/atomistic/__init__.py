"""Interatomic potentials and other models of atoms, with DeePMD-kit's data formats and maths.

Each folder imports only those before it: `config`, `data`, `graph`, `model`, `fused`, `families`,
`convert`, `training`, `export`. A new potential is a folder in `families`, and `model/family.py` says what
it must supply.
"""

from runner.base.exports import lazy_exports

__getattr__, __all__ = lazy_exports(
    __name__,
    {
        "Atoms": "data.datasets",
        "Emt": "data.datasets",
        "Moments": "families.moments.model",
        "SeA": "families.se_a.model",
        "Dpa1": "families.dpa1.model",
        "Dpa3": "families.dpa3.model",
        "Dpa4": "families.dpa4.model",
        "Mace": "families.mace.model",
        "SevenNet": "families.sevennet.model",
        "Potential": "families.own.model",
        "Graph": "graph",
        "EnerLoss": "training.losses.energy",
        "EnerSpinLoss": "training.losses.energy",
        "TensorLoss": "training.losses.observables",
        "DosLoss": "training.losses.observables",
        "PropertyLoss": "training.losses.observables",
        "DenoiseLoss": "training.losses.observables",
        "Calculator": "export.calculator",
        "convert_deepmd": "convert.experiment",
    },
)

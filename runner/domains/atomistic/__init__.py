"""Interatomic potentials and other models of atoms, on DeePMD-kit's data and with its maths."""

from runner.base.exports import lazy_exports

__getattr__, __all__ = lazy_exports(
    __name__,
    {
        "Atoms": "data.datasets",
        "Emt": "data.datasets",
        "SeA": "model.deepmd",
        "Dpa1": "model.deepmd",
        "Dpa3": "model.deepmd",
        "Mace": "model.mace",
        "Potential": "model.potential",
        "Graph": "graph",
        "EnerLoss": "losses.energy",
        "EnerSpinLoss": "losses.energy",
        "TensorLoss": "losses.observables",
        "DosLoss": "losses.observables",
        "PropertyLoss": "losses.observables",
        "DenoiseLoss": "losses.denoise",
        "Calculator": "calculator",
        "convert_deepmd": "convert.experiment",
    },
)

"""Neural operators for partial differential equations, on grids and meshes."""

from runner.base.exports import lazy_exports

__getattr__, __all__ = lazy_exports(
    __name__,
    {
        "Transolver": "transolver",
        "FNO": "fno",
        "Normalised": "normalised",
        "RelativeL2": "losses",
        "MSE": "losses",
        "Darcy": "darcy",
        "Burgers": "burgers",
        "Fields": "fields",
        "Trajectories": "fields",
    },
)

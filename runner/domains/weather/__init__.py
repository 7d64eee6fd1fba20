"""Earth-system forecasts from grids, swaths and stations, with the ESFM family of models."""

from runner.base.exports import lazy_exports

__getattr__, __all__ = lazy_exports(
    __name__,
    {
        "ESFM": "model.esfm",
        "Forecaster": "model.forecaster",
        "ForecastLoss": "loss",
        "GridData": "datasets",
        "SimulatedAtmosphere": "datasets",
        "StationData": "datasets",
    },
)

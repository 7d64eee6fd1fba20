"""The options of the weather domain."""

from runner.domains.weather.options.data import (
    GridDataOptions,
    SimulatedAtmosphereOptions,
    StationDataOptions,
)
from runner.domains.weather.options.loss import ForecastLossOptions
from runner.domains.weather.options.model import ESFMOptions

__all__ = [
    "ESFMOptions",
    "ForecastLossOptions",
    "GridDataOptions",
    "SimulatedAtmosphereOptions",
    "StationDataOptions",
]

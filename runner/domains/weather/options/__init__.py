"""The options of the weather domain."""

from runner.domains.weather.options.data import SimulatedAtmosphereOptions
from runner.domains.weather.options.files import GridDataOptions
from runner.domains.weather.options.loss import ForecastLossOptions
from runner.domains.weather.options.model import ESFMOptions
from runner.domains.weather.options.stations import StationDataOptions

__all__ = [
    "ESFMOptions",
    "ForecastLossOptions",
    "GridDataOptions",
    "SimulatedAtmosphereOptions",
    "StationDataOptions",
]

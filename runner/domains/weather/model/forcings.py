"""Forcings that follow from the place and the time alone, so that no file has to hold their future."""

import math

import numpy as np
import torch
from torch import Tensor

from runner.domains.constants import constant
from runner.domains.weather.clock import GREGORIAN, YEAR_DAYS
from runner.domains.weather.form import Form
from runner.domains.weather.grid import Grid

_J2000_HOURS = 262_980
"""Noon on 2000-01-01, in hours since 1970."""


@constant
def _places(grid_digest: str, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the latitudes and longitudes in radians, each (H, W)."""
    grid = Grid.with_digest(grid_digest)
    lat, lon = (
        torch.from_numpy(np.deg2rad(each)).to(device) for each in np.broadcast_arrays(grid.lat, grid.lon)
    )
    return lat, lon


def computed_forcings(hours: Tensor, form: Form) -> Tensor:
    """Returns the fields of `form.computed`, (B, C, H, W), at the float64 `hours` since 1970, (B,)."""
    lat, lon = _places(form.grid.digest, hours.device)
    hours = hours[:, None, None]
    year = 2 * math.pi * hours / (24 * YEAR_DAYS[GREGORIAN])
    local_time = 2 * math.pi * (hours % 24) / 24 + lon
    fields = {
        "cos_solar_zenith": _cos_solar_zenith((hours - _J2000_HOURS) / 24, local_time, lat),
        "sin_day_of_year": year.sin(),
        "cos_day_of_year": year.cos(),
        "sin_local_time": local_time.sin(),
        "cos_local_time": local_time.cos(),
    }
    return torch.stack([fields[name].expand(-1, *lat.shape) for name in form.computed], 1)


def _cos_solar_zenith(days: Tensor, local_time: Tensor, lat: Tensor) -> Tensor:
    """Returns the cosine of the sun's zenith angle, by the Astronomical Almanac's approximate formulas.

    `days` counts from J2000. `local_time` is the mean solar time, as an angle from midnight.
    """
    mean_longitude = torch.deg2rad(280.460 + 0.9856474 * days)
    anomaly = torch.deg2rad(357.528 + 0.9856003 * days)
    longitude = mean_longitude + torch.deg2rad(1.915 * anomaly.sin() + 0.020 * (2 * anomaly).sin())
    tilt = math.radians(23.439)
    declination = torch.asin(math.sin(tilt) * longitude.sin())
    right_ascension = torch.atan2(math.cos(tilt) * longitude.sin(), longitude.cos())
    hour_angle = local_time - math.pi + mean_longitude - right_ascension
    return lat.sin() * declination.sin() + lat.cos() * declination.cos() * hour_angle.cos()

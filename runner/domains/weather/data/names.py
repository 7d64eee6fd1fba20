"""Matches the variables that a config lists with the names that WeatherBench 2, the CDS and CMIP use."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from runner.contracts import OptionError
from runner.domains.weather.options.files import FileOptions

GRAVITY = 9.80665

SYNONYMS: dict[str, dict[str, tuple[str, ...]]] = {
    "surf": {
        "2t": ("t2m", "2m_temperature", "tas"),
        "10u": ("u10", "10m_u_component_of_wind", "uas"),
        "10v": ("v10", "10m_v_component_of_wind", "vas"),
        "msl": ("mean_sea_level_pressure", "psl"),
        "sst": ("sea_surface_temperature",),
        "ci": ("sea_ice_cover",),
    },
    "atmos": {
        "z": ("geopotential",),
        "u": ("u_component_of_wind", "ua"),
        "v": ("v_component_of_wind", "va"),
        "t": ("temperature", "ta"),
        "q": ("specific_humidity", "hus"),
    },
    "static": {
        "lsm": ("land_sea_mask",),
        "z": ("geopotential_at_surface",),
        "slt": ("soil_type",),
    },
}

FACTORS: dict[str, dict[tuple[str, str], float]] = {
    "surf": {},
    "atmos": {("zg", "z"): GRAVITY},
    "static": {("orog", "z"): GRAVITY, ("sftlf", "lsm"): 0.01},
}
"""The factor for each (name in a file, model's name) whose units differ."""
CONVERTED_UNITS = {"z": "m2 s-2", "lsm": "1"}
DIRECTIONS = dict.fromkeys(("wdir", "wdir10", "10wdir", "dwi"), "wind_from_direction") | {
    "mwd": "sea_surface_wave_from_direction",
    "mdww": "sea_surface_wind_wave_from_direction",
    "mdts": "sea_surface_swell_wave_from_direction",
}
"""The CF standard names of GRIB's directions, for which ecCodes gives none."""


@dataclass(frozen=True)
class Request:
    """One entry of `surf_vars`, `atmos_vars` or `static_vars`."""

    group: str
    listed: str
    """The name as the config has it."""
    label: str
    """The name in metrics and forecasts: the listed one, unless that stands for other units."""
    name: str
    """The name that the model has."""
    spellings: dict[str, float]
    """The names to look for in a file, best first, each with the factor on its values."""


def resolve(group: str, label: str, mapping: Mapping[str, str]) -> Request:
    """Returns the request for the variable that is listed as `label`.

    `mapping` goes from the file's names to the model's, and comes before the built-in synonyms.
    """
    synonyms = SYNONYMS[group]
    usual = next((name for name, others in synonyms.items() if label in others), label)
    name = mapping.get(label, usual)
    mapped = [spelling for spelling, target in mapping.items() if target == name]
    converted = [spelling for spelling, target in FACTORS[group] if target == name]
    candidates = [*mapped, label] if label == name else [label, *mapped]
    candidates += [name, *synonyms.get(name, ()), *converted]
    spellings = {
        spelling: FACTORS[group].get((spelling, name), 1.0)
        for spelling in candidates
        if mapping.get(spelling, name) == name
    }
    return Request(group, label, name if (label, name) in FACTORS[group] else label, name, spellings)


def requests_of(options: FileOptions) -> list[Request]:
    """Returns the listed variables: surface, then upper-air, then static, each sorted by the model's name."""
    requests: list[Request] = []
    for group in ("surf", "atmos", "static"):
        labels = getattr(options, f"{group}_vars")
        resolved = [resolve(group, label, options.variable_name_mapping) for label in labels]
        for request in sorted(resolved, key=lambda request: request.name):
            for other in requests:
                may_share = (other.group, group) == ("atmos", "static")
                if not may_share and (other.name == request.name or other.label == request.label):
                    problem = (
                        f"'{request.listed}' and '{other.listed}' of {other.group}_vars are one variable to "
                        "the model."
                    )
                    raise OptionError(f"data.{group}_vars", labels, f"{problem} List it once, or rename one.")
            requests.append(request)
    return requests


def plain_units(units: str) -> str:
    """Reduces a unit's spelling, so that `m s**-1`, `m s-1` and `m/s` compare equal."""
    return re.sub(r"-1|\W", "", units.lower())


def units_differ(first: str, second: str) -> bool:
    """Tells whether two units are both known, and differ in more than their spelling."""
    return bool(first and second) and plain_units(first) != plain_units(second)


def standard_name(name: str, attributes: Mapping[str, Any]) -> str:
    """Returns a variable's CF standard name, or ''. A compass direction's ends in `_direction`."""
    stated = str(attributes.get("standard_name", ""))
    if stated not in ("", "unknown"):
        return stated
    units = plain_units(str(attributes.get("units", "")))
    if name in DIRECTIONS and (not units or units.startswith("deg")):
        return DIRECTIONS[name]
    return "compass_direction" if re.fullmatch("deg(rees?)?_?true", units) else ""

"""Reads what a file states about the period of time that each of a variable's values covers."""

import re
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from runner.base.errors import import_extra
from runner.domains.weather.clock import HOUR, to_seconds
from runner.domains.weather.data.axes import attribute, holds_dates
from runner.domains.weather.data.times import LEADS, seconds_of_text

UNKNOWN = -(2**62)
"""The start of a simulation whose files do not state it. It lies before every time."""
SHORTEST_MONTH = 27 * 24 * HOUR
STEP_RANGES = "step_ranges"
"""The key in a GRIB dataset's `encoding` of a function that returns `read_step_ranges` of its file."""
SUMMED_SECONDS = "summed_seconds"
"""The attribute with the length of a sum that ends at its time stamp."""

_SINCE_START = re.compile(
    r"tot_prec|(rain|snow|prec|graupel)_(gsp|con)|runoff_[sg]|rain(c|nc|sh)|(snow|graupel|hail)nc|(sf|ud)roff",
    re.I,
)
"""The variables that ICON, WRF and MPAS sum from the start of a simulation."""
_MEANS_SINCE_START = re.compile(r"a(sob|thb)_[st]|a([sl]hfl|[uv]mfl|swdir|swdif[du])_s", re.I)
"""The fluxes that ICON averages from the start of a simulation."""
_ECMWF_SUMS = re.compile(r"tp|cp|lsp|sf|e|pev|s?s?ro|s[st]rd?c?|t[st]rc?|tisr|fdir|sshf|slhf")
"""ECMWF's sums. Its older GRIB marks them as instants, and `grib_to_netcdf` does not mark them at all."""


class Periods(NamedTuple):
    """The periods of one variable in one file. The arrays have a time in seconds for each of its values."""

    method: str = ""
    """CF's method in time, such as `sum`, `mean` or `maximum`. It is empty for values at an instant."""
    basis: Literal["ranges", "bounds", "model", "lost", ""] = ""
    """Where `starts` and `ends` come from: GRIB's step ranges, CF's time bounds, or a model's convention.

    They are None if they are `lost`, as in GRIB that was converted, and for a file that says nothing.
    """
    starts: Any = None
    ends: Any = None
    origins: Any = None
    """The start of the forecast or the simulation, or `UNKNOWN`."""


def find_periods(dataset: Any, name: str, time: Any, where: dict[str, int]) -> Periods:
    """Returns the periods of the variable `name`, whose coordinate is `time`, at the indices `where`."""

    def seconds(variable: Any, *last: str) -> np.ndarray:
        sizes = {**time.sizes, **{dim: variable.sizes[dim] for dim in last}}
        dates = variable.to_base_variable().set_dims(sizes).transpose(*sizes).isel(where).values
        return to_seconds(dates.ravel())[0]

    variable = dataset.variables[name]
    times, calendar = to_seconds(np.ravel(time.isel(where).values))
    if (reference := _reference_time(dataset, time)) is not None:
        origins = seconds(reference)
    else:
        stated = seconds_of_text(attribute(dataset, "SIMULATION_START_DATE"), calendar)
        origins = np.full(len(times), UNKNOWN if stated is None else stated)
    method, step_type = _method(variable, time), attribute(variable, "GRIB_stepType")

    if STEP_RANGES in dataset.encoding and step_type in ("accum", "avg"):
        ranges = dataset.encoding[STEP_RANGES]()
        kind = variable.attrs["GRIB_paramId"], variable.attrs["GRIB_typeOfLevel"], step_type
        # cfgrib fills a step that has no message with NaN. Here it becomes an empty period.
        starts = [
            ranges.get((*kind, *pair), pair[1]) for pair in zip(origins.tolist(), times.tolist(), strict=True)
        ]
        return Periods("sum" if step_type == "accum" else "mean", "ranges", np.array(starts), times, origins)
    if (bounds := _bounds(dataset, time)) is not None:
        starts, ends = np.sort(seconds(bounds, *set(bounds.dims) - set(time.dims)).reshape(-1, 2)).T
        # CAM gives bounds to instants too. But a monthly file in which nothing has a method holds means.
        is_unmarked = not any("cell_methods" in each.attrs for each in dataset.variables.values())
        if is_unmarked and np.median(ends - starts) >= SHORTEST_MONTH:
            method = "mean"
        if method:
            return Periods(method, "bounds", starts, ends, origins)
    if method in ("", "mean") and _MEANS_SINCE_START.fullmatch(name):
        return Periods("mean", "lost", origins=origins)
    if method not in ("", "sum"):
        return Periods(method, origins=origins)
    if (usual := _usual_starts(dataset, name, times, origins)) is not None:
        return Periods("sum", "model", usual, times, origins)
    is_from_grib = step_type or "grib_to_netcdf" in attribute(dataset, "history")
    if step_type == "accum" or (
        is_from_grib and step_type in ("", "instant") and _ECMWF_SUMS.fullmatch(name)
    ):
        return Periods("sum", "lost", origins=origins)
    return Periods(method, origins=origins)


def _method(variable: Any, time: Any) -> str:
    """Returns the last method that `cell_methods` applies in time, or '' for `point` and for none."""
    axes = "|".join(map(re.escape, ("time", "valid_time", *time.dims)))
    stated = re.sub(r"\(.*?\)", " ", attribute(variable, "cell_methods"))
    methods = re.findall(rf"\b(?:{axes}):\s*(?:\w+:\s*)*(\w+)", stated, re.I)
    method = (
        methods[-1].lower() if methods else "mean" if attribute(variable, "time_rep") == "averaged" else ""
    )
    return "" if method.startswith(("point", "instant")) else "sum" if method.startswith("accum") else method


def _reference_time(dataset: Any, time: Any) -> Any:
    """Returns the coordinate with the start of each forecast, or None."""
    has_lead = any(lead in dataset.variables for lead in LEADS) and "valid_time" in dataset.variables
    for key, variable in dataset.variables.items():
        is_start = attribute(variable, "standard_name") == "forecast_reference_time" or (
            key == "time" and has_lead
        )
        if (
            is_start
            and variable is not time
            and set(variable.dims) <= set(time.dims)
            and holds_dates(variable)
        ):
            return variable
    return None


def _bounds(dataset: Any, time: Any) -> Any:
    bounds = dataset.variables.get(attribute(time, "bounds"))
    if bounds is None or not holds_dates(bounds) or bounds.isnull().any():
        return None
    fits = bounds.ndim == time.ndim + 1 and set(time.dims) < set(bounds.dims) and bounds.size == 2 * time.size
    return bounds if fits else None


def _usual_starts(dataset: Any, name: str, times: np.ndarray, origins: np.ndarray) -> np.ndarray | None:
    """Returns the start of each sum, if the variable is one that a model is known to sum in one way."""
    variable = dataset.variables[name]
    if length := variable.attrs.get(SUMMED_SECONDS):
        return times - length
    if name in ("PREC_ACC_C", "PREC_ACC_NC", "SNOW_ACC_NC"):
        length = round(60 * float(attribute(dataset, "PREC_ACC_DT") or 0))
        return last_resets(times, length, np.where(origins == UNKNOWN, 0, origins)) if length else None
    is_wrf_sum = "MemoryOrder" in variable.attrs and attribute(variable, "description").startswith(
        "ACCUMULATED"
    )
    return origins if is_wrf_sum or _SINCE_START.fullmatch(name) else None


def last_resets(times: np.ndarray, every: int, first: Any = 0) -> np.ndarray:
    """Returns the latest time before each of `times` that lies a multiple of `every` seconds from `first`."""
    return first + (times - 1 - first) // every * every


def read_step_ranges(path: Path) -> dict[tuple[Any, ...], int]:
    """Returns the time at which the step range of each message in a GRIB file starts, in seconds.

    The key is the parameter, the type of level, the type of step, the forecast's start and the range's end.
    cfgrib keeps only the end. Of messages that differ only in the start it reads the first, as is done here.
    """
    cfgrib = import_extra("cfgrib", "grib")
    ranges: dict[tuple[Any, ...], int] = {}
    for _, message in cfgrib.FileStream(str(path), errors="raise").items():
        if message.get("stepType") in ("accum", "avg"):
            origin = cfgrib.cfmessage.from_grib_date_time(message)
            start, end = (
                origin + round(HOUR * cfgrib.cfmessage.from_grib_step(message, f"{key}:int"))
                for key in ("startStep", "endStep")
            )
            ranges.setdefault(
                (message["paramId"], message["typeOfLevel"], message["stepType"], origin, end), start
            )
    return ranges

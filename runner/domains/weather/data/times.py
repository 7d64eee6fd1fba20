"""Gives a dataset the CF times at which its fields are valid."""

import re
from typing import Any

import numpy as np

from runner.base.errors import import_extra
from runner.contracts import OptionError

_LEADS = ("step", "prediction_timedelta", "lead_time")


def add_valid_times(dataset: Any, axis: str | None, units: str | None) -> None:
    """Adds the coordinate `valid_time`: from the variable `axis`, or as a forecast's start plus its lead."""
    variables, coders = dataset.variables, import_extra("xarray", "weather").coders
    if axis in variables:
        dataset.coords["valid_time"] = _decoded(variables, str(axis), units, coders)
    leads = [
        v for k, v in variables.items() if k in _LEADS or v.attrs.get("standard_name") == "forecast_period"
    ]
    start = variables.get("time")
    if "valid_time" in variables or start is None or not leads or start.attrs.get("standard_name") == "time":
        return
    if not (leads[0].ndim or start.attrs.get("standard_name") == "forecast_reference_time"):
        return
    lead = coders.CFTimedeltaCoder(decode_via_units=True).decode(leads[0].to_base_variable().copy())
    if lead.dtype.kind == "m" and not set(lead.dims) & set(start.dims):
        if start.dtype.kind != "M":  # cftime dates add only Python's own time spans.
            lead = lead.copy(data=lead.values.astype("m8[us]").astype(object))
        dataset.coords["valid_time"] = start.to_base_variable() + lead


def _decoded(variables: Any, axis: str, units: str | None, coders: Any) -> Any:
    time = variables[axis].to_base_variable().copy()
    if time.dtype.kind not in "iuf":
        return time
    unit, _, origin = (units or str(time.attrs.get("units", ""))).partition(" since ")
    if origin in variables:
        numbers = re.findall(r"\d+", str(np.ravel(variables[origin].values.astype(str))[0]))
        origin = "-".join(numbers[:3]) + " " + ":".join([*numbers[3:6], "0", "0"][:3])
    time.attrs["units"] = f"{unit} since {origin}"
    try:
        return coders.CFDatetimeCoder().decode(time).load()
    except (ValueError, OverflowError):
        problem = f"say what '{axis}' counts, as in 'data.time_units=hours since 1996-01-05'."
        raise OptionError("data.time_units", units, problem) from None

"""The options of the weather data sets that read files."""

import re
from types import MappingProxyType
from typing import Literal

from runner.config.options import REQUIRED, OptionError, option
from runner.domains.weather.options.data import SampleOptions

ACCUMULATION = re.compile(
    r"as_stored|since_start|(?P<kind>last|reset)_(?P<hours>[1-9]\d*(\.\d+)?|0\.\d*[1-9])h"
)
"""The rules of `accumulations`."""
Calendar = Literal[
    "standard",
    "gregorian",
    "proleptic_gregorian",
    "julian",
    "noleap",
    "365_day",
    "all_leap",
    "366_day",
    "360_day",
]


class FileOptions(SampleOptions):
    """The options that grids and stations have in common."""

    without_training = MappingProxyType({"needs_windows": False})

    path: str | list[str] = option(
        REQUIRED,
        "The files, Zarr stores, folders of them, glob patterns or URLs to read.",
        path=True,
        machine=True,
    )
    numeric_order: bool = option(
        True, "Sorts the files of a folder or a pattern by their numbers, 9 before 10. False sorts as text."
    )
    needs_windows: bool = option(
        True,
        "Requires the files to hold every window. `evaluate` and `predict` turn it off for other files than "
        "the training files; `predict` then starts from their latest states if they lack the validation "
        "window.",
    )
    lead_months: int | None = option(
        None,
        "Steps by this many calendar months, in place of `lead_hours`. null does so if `lead_hours` is "
        "about whole months, on monthly data.",
        minimum=0,
    )
    time_axis: str | None = option(None, "The variable with the times, in files that have no CF time.")
    time_units: str | None = option(
        None,
        "The units of the times, in place of the files' own, such as `hours since 1996-01-05`. A variable "
        "that holds the date as text may stand for the date.",
    )
    calendar: Calendar | None = option(None, "The calendar of the times, in place of the files' own.")
    accumulations: dict[str, str] = option(
        {},
        "What each stored value of a named variable sums, where the files do not say: `last_1h` the hour "
        "before it, `reset_24h` the time since 00 UTC (both with any hours), or `since_start` the whole "
        "forecast. A sample gets the sum over its lead step, or with `as_stored` the stored value.",
    )
    train_window: list[str] | None = option(
        REQUIRED, "The first and last day of training, written as 2019-03-01, in UTC."
    )
    val_window: list[str] | None = option(None, "The first and last day of validation.")
    test_window: list[str] | None = option(
        None, "The first and last day of the test, which is scored once at the end."
    )
    skip_intervals: list[list[str]] = option(
        [], "The intervals that training leaves out, each as its first and last day."
    )
    surf_vars: list[str] = option([], "The surface variables, by the file's or the model's name.")
    static_vars: list[str] = option([], "The fields that have no time axis. They are only inputs.")
    atmos_vars: list[str] = option([], "The variables on levels: pressures, model levels, heights or depths.")
    atmos_levels: list[float] | None = option(
        None, "The input levels, in hPa if they are pressures. null takes all levels in the files."
    )
    output_levels: list[float] | None = option(None, "The levels to predict. null takes the input levels.")
    input_only: list[str] = option([], "The listed variables that are not predicted (forcings).")
    output_only: list[str] = option(
        [], "The listed variables that are predicted, but not given to the model."
    )
    variable_name_mapping: dict[str, str] = option({}, "The model's name for each name in the file.")
    valid_ranges: dict[str, list[float]] = option(
        {}, "Treats each named variable as missing outside [lowest, highest]."
    )
    cf_valid_range: bool = option(True, "Values outside a file's own valid range are missing.")
    conventions: bool = option(
        True,
        "Follows what the files state about time bounds, accumulations, coordinates and kinds of levels, and "
        "reads all files below a folder. Refuses station tables at irregular minutes, and ISD cells that "
        "would be read as plain numbers. False takes time stamps and numbers as they are stored.",
    )
    directions: list[str] | None = option(
        None,
        "The listed variables that are angles, such as the wind's direction. null finds them by their CF "
        "standard name, or by a name such as `wind_dir`.",
    )
    select: dict[str, int | float | str] = option(
        {}, "The value to read on each further axis, such as {number: 0}."
    )
    normalisation_file: str | None = option(
        None,
        "A JSON file with `locations` and `scales`, which replace the measured ones.",
        path=True,
        machine=True,
    )
    climatology_file: str | None = option(
        None,
        "A file with the climatology for the metrics, by `dayofyear` and `hour`.",
        path=True,
        machine=True,
    )
    cache_mb: float = option(
        8.0, "The memory in which each process keeps states that it has read, in MB.", minimum=0, machine=True
    )
    scratch_gb: float = option(
        2.0,
        "The room that each process may use in the temporary folder, in GB, to decompress chunks that span "
        "many times.",
        minimum=0,
        machine=True,
    )
    max_open_files: int = option(
        16, "The number of files that each process keeps open.", minimum=1, machine=True
    )

    def idle(self) -> dict[str, str]:
        idle = super().idle() | ({"lead_hours": "lead_months=null"} if self.lead_months else {})
        return idle | ({} if self.conventions else {"accumulations": "conventions=true"})

    def check(self) -> None:
        super().check()
        if self.train_window is None and self.needs_windows:
            raise OptionError("train_window", None, "expected two dates, as [2019-03-01,2019-03-24].")
        for name, rule in self.accumulations.items():
            if not ACCUMULATION.fullmatch(rule):
                problem = "expected since_start, as_stored, or last_1h or reset_24h with any hours."
                raise OptionError(f"accumulations.{name}", rule, problem)
        windows = {key: getattr(self, key) for key in ("train_window", "val_window", "test_window")}
        windows |= {f"skip_intervals.{index}": pair for index, pair in enumerate(self.skip_intervals)}
        for key, window in windows.items():
            if window is not None and len(window) != 2:
                raise OptionError(key, window, "expected two dates, as [2019-03-01,2019-03-24].")
        for key in ("atmos_levels", "output_levels"):
            if getattr(self, key) is not None and not (getattr(self, key) and self.atmos_vars):
                raise OptionError(key, getattr(self, key), "needs atmos_vars and a level, or else null.")
        for name, bounds in self.valid_ranges.items():
            if len(bounds) != 2 or bounds[0] >= bounds[1]:
                raise OptionError(f"valid_ranges.{name}", bounds, "expected [lowest, highest].")
        self._check_variables()

    def _check_variables(self) -> None:
        names = [*self.surf_vars, *self.atmos_vars]
        for key in ("input_only", "output_only", "valid_ranges", "directions", "accumulations"):
            if unknown := set(getattr(self, key) or ()) - set(names):
                problem = f"{min(unknown)} is in neither surf_vars nor atmos_vars."
                raise OptionError(key, getattr(self, key), problem)
        for key in ("input_only", "output_only"):
            if names and set(getattr(self, key)) == set(names):
                raise OptionError(key, getattr(self, key), "must leave at least one variable.")
        if both := set(self.input_only) & set(self.output_only):
            raise OptionError("output_only", self.output_only, f"{min(both)} is in input_only too.")


class GridDataOptions(FileOptions):
    """The options of `data=grid`."""

    boundary_path: str | list[str] | None = option(
        None,
        "The files of the driving model, which give the `boundary_cells`. null takes them from `path`.",
        path=True,
        machine=True,
    )

    def check(self) -> None:
        super().check()
        if self.boundary_path and not self.boundary_cells:
            raise OptionError("boundary_path", self.boundary_path, "needs a model with boundary_cells.")

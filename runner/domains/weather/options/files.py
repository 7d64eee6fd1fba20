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
        True,
        "Sorts the files of a folder or a pattern by their numbers, so that 9 comes before 10. False sorts "
        "them as text.",
    )
    needs_windows: bool = option(
        True,
        "Requires the files to cover the training, validation and test windows. `evaluate` and `predict` "
        "turn this off when they are given new files. If those lack the validation window, `predict` starts "
        "from their latest states.",
    )
    lead_months: int | None = option(
        None,
        "The time step in calendar months, in place of `lead_hours`. null steps by months if the data is "
        "monthly and `lead_hours` is close to a whole number of months.",
        minimum=0,
    )
    time_axis: str | None = option(
        None, "The name of the variable that holds the times, for files without a CF time coordinate."
    )
    time_units: str | None = option(
        None,
        "Replaces the units of the files' times, such as `hours since 1996-01-05`. In place of the date, "
        "you can name a variable that holds the date as text.",
    )
    calendar: Calendar | None = option(None, "Replaces the calendar of the files' times.")
    accumulations: dict[str, str] = option(
        {},
        "The period over which each named variable is accumulated, for files that do not state it. "
        "`last_1h` is the hour before each value, and `reset_24h` the time since 00 UTC; both take any "
        "number of hours. `since_start` is the time since the forecast began. The model then gets the sum "
        "over each time step. `as_stored` gives it the values unchanged.",
    )
    train_window: list[str] | None = option(
        REQUIRED, "The first and last day of training, written as 2019-03-01, in UTC."
    )
    val_window: list[str] | None = option(None, "The first and last day of validation.")
    test_window: list[str] | None = option(
        None, "The first and last day of the test split, which is evaluated once, after training."
    )
    skip_intervals: list[list[str]] = option(
        [], "The periods that training leaves out, each as [first day, last day]."
    )
    surf_vars: list[str] = option([], "The surface variables, by their names in the files or in the model.")
    static_vars: list[str] = option(
        [], "The fields that do not change in time, such as a land-sea mask. They are only inputs."
    )
    atmos_vars: list[str] = option(
        [], "The variables that have levels: pressure levels, model levels, heights or depths."
    )
    atmos_levels: list[float] | None = option(
        None, "The input levels, in hPa if they are pressures. null takes all levels in the files."
    )
    output_levels: list[float] | None = option(None, "The levels to predict. null takes the input levels.")
    input_only: list[str] = option(
        [], "Those of `surf_vars` and `atmos_vars` that are given to the model but not predicted (forcings)."
    )
    output_only: list[str] = option(
        [], "Those of `surf_vars` and `atmos_vars` that are predicted but not given to the model."
    )
    variable_name_mapping: dict[str, str] = option(
        {}, "Renames variables, as {name in the files: name in the model}."
    )
    valid_ranges: dict[str, list[float]] = option(
        {}, "Treats each named variable as missing outside [lowest, highest]."
    )
    cf_valid_range: bool = option(
        True,
        "Treats values outside a variable's CF attribute `valid_range` as missing. `valid_min` and "
        "`valid_max` count too.",
    )
    conventions: bool = option(
        True,
        "Follows the files' metadata on time bounds, accumulations, coordinates and kinds of levels, and "
        "reads subfolders too. It also refuses station reports at irregular minutes, and coded cells of "
        "NOAA's ISD that would pass for numbers. False takes time stamps and values as they are stored.",
    )
    directions: list[str] | None = option(
        None,
        "The listed variables that are angles, such as the wind's direction. null finds them by their CF "
        "standard name, or by a name such as `wind_dir`.",
    )
    select: dict[str, int | float | str] = option(
        {}, "Selects one value on each extra axis of the files, such as {number: 0} for an ensemble member."
    )
    normalisation_file: str | None = option(
        None,
        "A JSON file with each field's mean and standard deviation, under `locations` and `scales`. They "
        "replace those of the training data.",
        path=True,
        machine=True,
    )
    climatology_file: str | None = option(
        None,
        "A file with the climatology that the metrics use. It has the axes `dayofyear` and `hour`, as in "
        "WeatherBench 2.",
        path=True,
        machine=True,
    )
    cache_mb: float = option(
        8.0,
        "The size of each process's cache of the states that it has read, in MB.",
        minimum=0,
        machine=True,
    )
    scratch_gb: float = option(
        2.0,
        "The disk space that each process may use in the temporary folder, in GB. Chunks that hold many "
        "time steps are decompressed there once, which speeds up random access.",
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
                problem = (
                    "expected since_start, as_stored, last_Nh or reset_Nh, where N is a number of hours."
                )
                raise OptionError(f"accumulations.{name}", rule, problem)
        windows = {key: getattr(self, key) for key in ("train_window", "val_window", "test_window")}
        windows |= {f"skip_intervals.{index}": pair for index, pair in enumerate(self.skip_intervals)}
        for key, window in windows.items():
            if window is not None and len(window) != 2:
                raise OptionError(key, window, "expected two dates, as [2019-03-01,2019-03-24].")
        for key in ("atmos_levels", "output_levels"):
            if getattr(self, key) is not None and not (getattr(self, key) and self.atmos_vars):
                raise OptionError(
                    key,
                    getattr(self, key),
                    "list at least one level and name variables in atmos_vars, or give null.",
                )
        for name, bounds in self.valid_ranges.items():
            if len(bounds) != 2 or bounds[0] >= bounds[1]:
                raise OptionError(f"valid_ranges.{name}", bounds, "expected [lowest, highest].")
        self._check_variables()

    def _check_variables(self) -> None:
        names = [*self.surf_vars, *self.atmos_vars]
        for key in ("input_only", "output_only", "valid_ranges", "directions", "accumulations"):
            if unknown := set(getattr(self, key) or ()) - set(names):
                problem = (
                    f"{min(unknown)} is in neither surf_vars nor atmos_vars. List it there, or remove it "
                    "here."
                )
                raise OptionError(key, getattr(self, key), problem)
        for key in ("input_only", "output_only"):
            if names and set(getattr(self, key)) == set(names):
                raise OptionError(key, getattr(self, key), "must leave at least one variable.")
        if both := set(self.input_only) & set(self.output_only):
            raise OptionError(
                "output_only",
                self.output_only,
                f"{min(both)} is in input_only too. List it in only one of them.",
            )


class GridDataOptions(FileOptions):
    """The options of `data=grid`."""

    boundary_path: str | list[str] | None = option(
        None,
        "The files of the driving model, from which the `boundary_cells` are read. null reads them from "
        "`path`.",
        path=True,
        machine=True,
    )

    def check(self) -> None:
        super().check()
        if self.boundary_path and not self.boundary_cells:
            raise OptionError(
                "boundary_path",
                self.boundary_path,
                "it needs a model that has a boundary. Set data.boundary_cells, or leave this out.",
            )

"""The options of the weather data sets."""

from types import MappingProxyType
from typing import Literal

from runner.config.options import REQUIRED, OptionError, Options, option

Region = Literal["tropics", "extra_tropics", "northern_hemisphere", "southern_hemisphere", "europe"]


class MaskingOptions(Options):
    """The options that hide parts of the training inputs."""

    spatial: float = option(0.0, "The fraction of training samples that lose areas.", minimum=0, maximum=1)
    vertical: float = option(0.0, "The fraction of training samples that lose levels.", minimum=0, maximum=1)
    variable: float = option(
        0.0, "The fraction of training samples that lose whole variables.", minimum=0, maximum=1
    )
    version: Literal[1, 2, 3] = option(
        3,
        "Version 1 masks patches and levels of some variables, and 2 of all. Version 3 is like 2, with "
        "rectangles in place of patches.",
    )
    prob_mask_var: float = option(
        0.2, "The probability that a variable is picked for masking.", minimum=0, maximum=1
    )
    prob_mask_spatial: float = option(0.5, "The fraction of the area that is masked.", minimum=0, maximum=1)
    prob_mask_vertical: float = option(0.3, "The probability that a level is masked.", minimum=0, maximum=1)
    contiguous_spatial_mask_ratio: float = option(
        0.2, "The fraction of the area that one rectangle covers.", above=0, maximum=1
    )

    def idle(self) -> dict[str, str]:
        is_patchy = self.spatial or self.vertical
        needs = {
            "version": (is_patchy, "a spatial or vertical share"),
            "prob_mask_var": (self.variable or (is_patchy and self.version == 1), "a variable share"),
            "prob_mask_spatial": (self.spatial, "a spatial share"),
            "prob_mask_vertical": (self.vertical, "a vertical share"),
            "contiguous_spatial_mask_ratio": (
                self.spatial and self.version == 3,
                "a spatial share, version 3",
            ),
        }
        return {key: need for key, (is_met, need) in needs.items() if not is_met}

    def check(self) -> None:
        if self.spatial + self.vertical + self.variable > 1 + 1e-9:
            raise OptionError("spatial", self.spatial, "spatial + vertical + variable must not exceed 1.")


class SampleOptions(Options):
    """The options that say how any series is cut into samples, and how those are scored."""

    kinds = ("weather",)

    lead_hours: float = option(
        6.0, "The hours between the input states, and from the last input to the target.", above=0
    )
    history: int = option(2, "The number of states in the input.", minimum=1)
    rollout_steps: int = option(1, "The number of steps that training forecasts from each input.", minimum=1)
    rollout_growth: int | None = option(
        None, "Starts training with one step, and adds a step after every n updates.", minimum=1
    )
    val_rollout_steps: int | None = option(
        None, "The number of steps that are scored. null takes `rollout_steps`.", minimum=1
    )
    bounds: dict[str, list[float | None]] = option(
        {}, "Keeps the forecast of each named variable within [lowest, highest]. null leaves a side open."
    )
    areas: Literal["cells", "cosine"] = option(
        "cells", "Weighs the cells in the loss and the metrics by their true areas, or by cos(latitude)."
    )
    regions: list[Region] | dict[str, list[float]] | None = option(
        None,
        "The regions that are also scored by themselves: WeatherBench 2's, or your own as {NAME: [south, "
        "north, west, east]}.",
    )
    start_hours: list[int] | None = option(
        None, "Only forecasts that start at these hours UTC are scored and written.", minimum=0, maximum=23
    )
    forecast_layout: Literal["cf", "weatherbench2"] = option(
        "cf", "The names of axes and variables in the file that `predict` writes.", machine=True
    )
    masking: MaskingOptions = option({}, "Hides parts of the inputs from the model in training.")
    climatology_seasons: int | None = option(
        None,
        "The number of parts of the year in the climatology. null takes up to 24 for three years of data or "
        "more, and otherwise 1.",
        minimum=1,
    )
    climatology_harmonics: int | None = option(
        None,
        "The number of annual harmonics to fit in place of seasons. null takes 3 for less than three years "
        "of data that cover the seasons.",
        minimum=0,
        maximum=5,
    )
    climatology_harmonics_gb: float = option(
        16.0, "`climatology_harmonics=null` takes harmonics only if they need at most so many GB.", above=0
    )
    climatology_hours: Literal[1, 2, 3, 4, 6, 8, 12, 24] | None = option(
        None,
        "The number of hours of the day that share a mean in the climatology. null gives each hour its own.",
    )
    plot_levels: list[float] | None = option(
        None, "The levels to plot, in hPa. null takes the middle one.", machine=True
    )
    max_memory_gb: float = option(
        16.0, "The most memory that a climatology or a station table may take, in GB.", above=0, machine=True
    )

    def idle(self) -> dict[str, str]:
        return {"rollout_growth": "rollout_steps of 2 or more"} if self.rollout_steps == 1 else {}

    def check(self) -> None:
        if self.climatology_seasons and self.climatology_harmonics:
            raise OptionError(
                "climatology_harmonics", self.climatology_harmonics, "unset climatology_seasons."
            )
        for name, pair in self.bounds.items():
            if len(pair) != 2 or (pair[0] is not None and pair[1] is not None and pair[0] >= pair[1]):
                raise OptionError(f"bounds.{name}", pair, "expected [lowest, highest], such as [0, null].")
        boxes = self.regions if isinstance(self.regions, dict) else {}
        for name, box in boxes.items():
            if len(box) not in (2, 4) or not -90 <= box[0] <= box[1] <= 90:
                raise OptionError(f"regions.{name}", box, "expected [south, north, west, east] in degrees.")


class SimulatedAtmosphereOptions(SampleOptions):
    """The options of `data=atmosphere`."""

    num_train: int = option(2048, "The number of training samples.", minimum=1)
    num_val: int = option(
        64, "The number of validation samples, which follow the training samples in time.", minimum=0
    )
    num_test: int = option(0, "The number of test samples, which follow the validation samples.", minimum=0)
    num_latitudes: int = option(16, "The number of rows of the global grid.", minimum=2)
    num_longitudes: int | None = option(
        None, "The number of columns of the global grid. null takes twice the rows.", minimum=2
    )
    surf_vars: list[str] = option(["2t", "msl"], "The surface variables, out of 2t and msl.")
    atmos_vars: list[str] = option(["t", "z"], "The variables on pressure levels, out of t and z.")
    atmos_levels: list[float] = option(
        [500.0, 850.0], "The pressure levels in hPa. The list may be empty.", above=0
    )
    seed: int = option(0, "The seed of the weather. The run's own seed does not change the data.", minimum=0)
    climatology_harmonics: int | None = option(
        0,
        "The number of annual harmonics in the climatology. This atmosphere has no seasons.",
        minimum=0,
        maximum=5,
    )

    def check(self) -> None:
        super().check()
        for key in ("surf_vars", "atmos_vars"):
            names, known = getattr(self, key), self.defaults()[key]
            if not set(names) <= set(known):
                raise OptionError(key, names, f"the simulated atmosphere has {' and '.join(known)}.")
        if not (self.surf_vars or (self.atmos_vars and self.atmos_levels)):
            raise OptionError("surf_vars", self.surf_vars, "no variable is left. Name one.")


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
        "The units of `time_axis`, such as `hours since 1996-01-05`. A variable that holds the date as text "
        "may stand for the date.",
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
    atmos_vars: list[str] = option([], "The variables on pressure levels.")
    atmos_levels: list[float] | None = option(
        None, "The input levels in hPa. null takes all levels in the files.", above=0
    )
    output_levels: list[float] | None = option(
        None, "The levels to predict, in hPa. null takes the input levels.", above=0
    )
    input_only: list[str] = option([], "The listed variables that are not predicted (forcings).")
    output_only: list[str] = option(
        [], "The listed variables that are predicted, but not given to the model."
    )
    variable_name_mapping: dict[str, str] = option({}, "The model's name for each name in the file.")
    valid_ranges: dict[str, list[float]] = option(
        {}, "Treats each named variable as missing outside [lowest, highest]."
    )
    cf_valid_range: bool = option(True, "Values outside a file's own valid range are missing.")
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
        return super().idle() | ({"lead_hours": "lead_months=null"} if self.lead_months else {})

    def check(self) -> None:
        super().check()
        if self.train_window is None and self.needs_windows:
            raise OptionError("train_window", None, "expected two dates, as [2019-03-01,2019-03-24].")
        if self.time_units and not self.time_axis:
            raise OptionError("time_units", self.time_units, "name its variable in time_axis.")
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
        for key in ("input_only", "output_only", "valid_ranges"):
            if unknown := set(getattr(self, key)) - set(names):
                problem = f"{min(unknown)} is in neither surf_vars nor atmos_vars."
                raise OptionError(key, getattr(self, key), problem)
        for key in ("input_only", "output_only"):
            if names and set(getattr(self, key)) == set(names):
                raise OptionError(key, getattr(self, key), "must leave at least one variable.")
        if both := set(self.input_only) & set(self.output_only):
            raise OptionError("output_only", self.output_only, f"{min(both)} is in input_only too.")


class GridDataOptions(FileOptions):
    """The options of `data=grid`."""


class StationDataOptions(FileOptions):
    """The options of `data=stations`. Its own keys say how a table is read."""

    station_column: str = option("station", "The table's column with the name of the station.")
    time_column: str = option("time", "The column with the time, which is UTC unless it has an offset.")
    lat_column: str | None = option(None, "The column with degrees north. null tries `lat` and `latitude`.")
    lon_column: str | None = option(None, "The column with degrees east. null tries `lon` and `longitude`.")
    time_format: str | None = option(
        None, "The format of the times, as for strptime, such as %d.%m.%Y %H:%M. null means ISO 8601."
    )
    encoding: str = option("utf-8", "The text encoding of the table, such as cp1252 or utf-16.")
    decimal: Literal[".", ","] = option(".", "The decimal mark of the table's numbers.")
    missing_values: list[float | str] = option(
        ["NA", "N/A", "#N/A", "NaN", "null"],
        "The values that stand for a missing report, besides an empty cell.",
    )

    def check(self) -> None:
        super().check()
        try:
            "".encode(self.encoding)
        except LookupError:
            raise OptionError("encoding", self.encoding, "Python knows no such text encoding.") from None

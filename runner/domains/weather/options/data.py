"""The options of the weather data sets."""

from types import MappingProxyType
from typing import Literal

from runner.config.options import REQUIRED, OptionError, Options, option

Region = Literal["tropics", "extra_tropics", "northern_hemisphere", "southern_hemisphere", "europe"]


class MaskingOptions(Options):
    spatial: float = option(0.0, "Share of training samples that lose areas.", minimum=0, maximum=1)
    vertical: float = option(0.0, "Share of training samples that lose levels.", minimum=0, maximum=1)
    variable: float = option(0.0, "Share of training samples that lose variables.", minimum=0, maximum=1)
    version: Literal[1, 2, 3] = option(
        3, "1: patches and levels of some variables; 2: of all; 3: as 2, with rectangles for patches."
    )
    prob_mask_var: float = option(0.2, "Chance that a variable is picked.", minimum=0, maximum=1)
    prob_mask_spatial: float = option(0.5, "Share of the area that is masked.", minimum=0, maximum=1)
    prob_mask_vertical: float = option(0.3, "Chance that a level is masked.", minimum=0, maximum=1)
    contiguous_spatial_mask_ratio: float = option(
        0.2, "Share of the area that one rectangle covers.", above=0, maximum=1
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
    """How any series is cut into samples."""

    kinds = ("weather",)

    lead_hours: float = option(6.0, "Hours between the inputs, and from the last to the target.", above=0)
    history: int = option(2, "States in the input.", minimum=1)
    rollout_steps: int = option(1, "Steps that training forecasts from each input.", minimum=1)
    rollout_growth: int | None = option(
        None, "Training starts with one step, and adds one after every so many updates.", minimum=1
    )
    val_rollout_steps: int | None = option(None, "Steps that are scored; null: the same.", minimum=1)
    bounds: dict[str, list[float | None]] = option(
        {}, "[lowest, highest] forecast by variable; null is open."
    )
    areas: Literal["cells", "cosine"] = option(
        "cells", "Weights of the loss and the scores: true areas, or cos(latitude)."
    )
    regions: list[Region] | dict[str, list[float]] | None = option(
        None, "Also scored apart: WeatherBench 2's, or your own as {NAME: [south, north, west, east]}."
    )
    start_hours: list[int] | None = option(
        None, "Only forecasts that start at these hours UTC are scored and written.", minimum=0, maximum=23
    )
    forecast_layout: Literal["cf", "weatherbench2"] = option(
        "cf", "The names of axes and variables in the file that `predict` writes.", machine=True
    )
    masking: MaskingOptions = option({}, "Inputs that training hides from the model.")
    climatology_seasons: int | None = option(
        None, "Parts of the year in the climatology; null: up to 24 from three years on, else 1.", minimum=1
    )
    climatology_harmonics: int | None = option(
        None,
        "Annual harmonics in their place; null: 3 for less than three years that cover the seasons.",
        minimum=0,
        maximum=5,
    )
    climatology_hours: Literal[1, 2, 3, 4, 6, 8, 12, 24] | None = option(
        None, "Hours of the day that the climatology takes together; null: none, each has its own mean."
    )
    plot_levels: list[float] | None = option(
        None, "Levels to map, in hPa; null: the middle one.", machine=True
    )
    max_memory_gb: float = option(
        16.0, "Refuse a climatology or a station table that needs more, in GB.", above=0, machine=True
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
        for name, box in self.regions.items() if isinstance(self.regions, dict) else ():
            if len(box) not in (2, 4) or not -90 <= box[0] <= box[1] <= 90:
                raise OptionError(f"regions.{name}", box, "expected [south, north, west, east] in degrees.")


class SimulatedAtmosphereOptions(SampleOptions):
    num_train: int = option(2048, "Training samples.", minimum=1)
    num_val: int = option(64, "Validation samples, which follow them in time.", minimum=0)
    num_test: int = option(0, "Test samples, which follow those of validation.", minimum=0)
    num_latitudes: int = option(16, "Rows of the globe.", minimum=2)
    num_longitudes: int | None = option(None, "Columns of the globe; null: twice the rows.", minimum=2)
    surf_vars: list[str] = option(["2t", "msl"], "Surface variables, out of 2t and msl.")
    atmos_vars: list[str] = option(["t", "z"], "Variables on the levels, if there are any, out of t and z.")
    atmos_levels: list[float] = option([500.0, 850.0], "Pressure levels in hPa; may be empty.", above=0)
    seed: int = option(0, "Picks the weather, whatever the run's seed.", minimum=0)
    climatology_harmonics: int | None = option(0, "This atmosphere has no seasons.", minimum=0, maximum=5)

    def check(self) -> None:
        super().check()
        for key in ("surf_vars", "atmos_vars"):
            names, known = getattr(self, key), self.defaults()[key]
            if not set(names) <= set(known):
                raise OptionError(key, names, f"the simulated atmosphere has {' and '.join(known)}.")
        if not (self.surf_vars or (self.atmos_vars and self.atmos_levels)):
            raise OptionError("surf_vars", self.surf_vars, "no variable is left. Name one.")


class FileOptions(SampleOptions):
    """What grids and stations have in common."""

    without_training = MappingProxyType({"needs_windows": False})

    path: str | list[str] = option(
        REQUIRED, "Files, Zarr stores, folders of them, glob patterns or URLs.", path=True, machine=True
    )
    needs_windows: bool = option(
        True, "Off, files that lack the windows give their latest states. `predict data.path=` turns it off."
    )
    lead_months: int | None = option(
        None,
        "Calendar months in place of `lead_hours`; null: if that is months on monthly data.",
        minimum=0,
    )
    time_axis: str | None = option(None, "The variable with the times, in files that have no CF time.")
    time_units: str | None = option(
        None, "Its units, as `hours since 1996-01-05`, or since a variable's text."
    )
    train_window: list[str] | None = option(
        REQUIRED, "First and last day of training, as 2019-03-01, in UTC."
    )
    val_window: list[str] | None = option(None, "First and last day of validation.")
    test_window: list[str] | None = option(None, "First and last day of the test, scored once at the end.")
    skip_intervals: list[list[str]] = option([], "Pairs of first and last day that training leaves out.")
    surf_vars: list[str] = option([], "Surface variables, by the file's or the model's name.")
    static_vars: list[str] = option([], "Fields without time, which are inputs only.")
    atmos_vars: list[str] = option([], "Variables on pressure levels.")
    atmos_levels: list[float] | None = option(None, "Input levels in hPa; null: all in the files.", above=0)
    output_levels: list[float] | None = option(None, "Levels to predict; null: the input's.", above=0)
    input_only: list[str] = option([], "Those of the variables that are not predicted.")
    output_only: list[str] = option([], "Those of the variables that the model is not shown.")
    variable_name_mapping: dict[str, str] = option({}, "The model's name for each name in the file.")
    valid_ranges: dict[str, list[float]] = option({}, "[lowest, highest] by variable; the rest is missing.")
    cf_valid_range: bool = option(True, "Values outside a file's own valid range are missing.")
    select: dict[str, int | float | str] = option({}, "The value to read on other axes, as {number: 0}.")
    normalisation_file: str | None = option(
        None, "JSON with `locations` and `scales` to use in place of measured ones.", path=True, machine=True
    )
    climatology_file: str | None = option(
        None, "The climatology of the scores, by `dayofyear` and `hour`.", path=True, machine=True
    )
    cache_mb: float = option(8.0, "Memory in each process for states already read.", minimum=0, machine=True)
    scratch_gb: float = option(
        2.0,
        "Room in the temporary folder for unpacked chunks of many times, in each process.",
        minimum=0,
        machine=True,
    )
    max_open_files: int = option(16, "Files that each process keeps open.", minimum=1, machine=True)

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
    pass


class StationDataOptions(FileOptions):
    station_column: str = option("station", "The table's column with the name of the station.")
    time_column: str = option("time", "The column with the time, which is UTC unless it has an offset.")
    lat_column: str | None = option(None, "The column with degrees north; null: lat or latitude.")
    lon_column: str | None = option(None, "The column with degrees east; null: lon or longitude.")
    time_format: str | None = option(None, "As for strptime, such as %d.%m.%Y %H:%M; null: ISO 8601.")
    encoding: str = option("utf-8", "Of the table's text, such as cp1252 or utf-16.")
    decimal: Literal[".", ","] = option(".", "The decimal mark of the table's numbers.")
    missing_values: list[float | str] = option(
        ["NA", "N/A", "#N/A", "NaN", "null"], "What stands for no report, besides an empty cell."
    )

    def check(self) -> None:
        super().check()
        try:
            "".encode(self.encoding)
        except LookupError:
            raise OptionError("encoding", self.encoding, "Python knows no such text encoding.") from None

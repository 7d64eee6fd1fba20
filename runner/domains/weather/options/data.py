"""The options that all weather data sets have, and those of the simulated atmosphere."""

from typing import Literal

from runner.config.options import OptionError, Options, option

Region = Literal["tropics", "extra_tropics", "northern_hemisphere", "southern_hemisphere", "europe"]


class MaskingOptions(Options):
    """The options that hide parts of the training inputs."""

    spatial: float = option(
        0.0, "The fraction of training samples in which areas of the input are hidden.", minimum=0, maximum=1
    )
    vertical: float = option(
        0.0, "The fraction of training samples in which levels of the input are hidden.", minimum=0, maximum=1
    )
    variable: float = option(
        0.0,
        "The fraction of training samples in which whole input variables are hidden.",
        minimum=0,
        maximum=1,
    )
    version: Literal[1, 2, 3] = option(
        3,
        "The masking scheme. Version 1 hides patches or levels of some variables, and version 2 those of "
        "all variables. Version 3 is like 2, but hides rectangles in place of patches.",
    )
    prob_mask_var: float = option(
        0.2, "The probability that a variable is picked for masking.", minimum=0, maximum=1
    )
    prob_mask_spatial: float = option(0.5, "The fraction of the area that is masked.", minimum=0, maximum=1)
    prob_mask_vertical: float = option(0.3, "The probability that a level is masked.", minimum=0, maximum=1)
    contiguous_spatial_mask_ratio: float = option(
        0.2, "The fraction of the area that one rectangle of version 3 covers.", above=0, maximum=1
    )

    def idle(self) -> dict[str, str]:
        is_patchy = self.spatial or self.vertical
        needs = {
            "version": (is_patchy, "masking.spatial or masking.vertical"),
            "prob_mask_var": (self.variable or (is_patchy and self.version == 1), "masking.variable"),
            "prob_mask_spatial": (self.spatial, "masking.spatial"),
            "prob_mask_vertical": (self.vertical, "masking.vertical"),
            "contiguous_spatial_mask_ratio": (
                self.spatial and self.version == 3,
                "masking.spatial and version 3",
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
        6.0,
        "The time step in hours: between the input states, and from the last input to the forecast.",
        above=0,
    )
    history: int = option(2, "The number of past states in the model's input.", minimum=1)
    rollout_steps: int = option(
        1, "The number of steps that training forecasts autoregressively from each input.", minimum=1
    )
    rollout_growth: int | None = option(
        None,
        "Lengthens the roll-out during training: it starts with one step, and gains a step every n updates, "
        "up to `rollout_steps`.",
        minimum=1,
    )
    val_rollout_steps: int | None = option(
        None,
        "The number of steps that validation and the test forecast. null takes `rollout_steps`.",
        minimum=1,
    )
    bounds: dict[str, list[float | None]] = option(
        {},
        "Clamps the forecast of each named variable to [lowest, highest], such as {tp: [0, null]} for rain. "
        "null leaves a side open.",
    )
    inward_gradient: bool = option(
        True,
        "Gives a value that `bounds` has clamped only a weak gradient, and only one that leads back inside. "
        "False passes every gradient, which can push ensemble members outwards without end.",
    )
    computed_forcings: list[Literal["solar_zenith", "day_of_year", "local_time"]] = option(
        [],
        "Extra inputs that the model computes itself, from each cell's position and the time of the "
        "forecast.",
    )
    boundary_cells: int = option(
        0,
        "For a limited-area model, the width of the lateral boundary in cells. The model is given this "
        "outer ring at each step, and the loss and the metrics leave it out.",
        minimum=0,
    )
    areas: Literal["cells", "cosine"] = option(
        "cells",
        "How cells are weighted in the loss and the metrics: by their true areas (`cells`), or by "
        "cos(latitude).",
    )
    regions: list[Region] | dict[str, list[float]] | None = option(
        None,
        "The regions that get metrics of their own. List WeatherBench 2's by name, or define your own as "
        "{NAME: [south, north, west, east]} in degrees.",
    )
    start_hours: list[int] | None = option(
        None,
        "Evaluates and writes only the forecasts that start at these hours UTC. null takes all.",
        minimum=0,
        maximum=23,
    )
    forecast_layout: Literal["cf", "weatherbench2"] = option(
        "cf",
        "The convention for the names of axes and variables in the file that `predict` writes.",
        machine=True,
    )
    masking: MaskingOptions = option({}, "Hides parts of the inputs from the model in training.")
    climatology_seasons: int | None = option(
        None,
        "The number of parts of the year that each get their own mean in the climatology. null takes up to "
        "24 for three or more years of data, and otherwise 1.",
        minimum=1,
    )
    climatology_harmonics: int | None = option(
        None,
        "The number of annual harmonics that the climatology fits, in place of seasonal means. null takes 3 "
        "if the data covers most of the year but less than three years.",
        minimum=0,
        maximum=5,
    )
    climatology_harmonics_gb: float = option(
        16.0,
        "With `climatology_harmonics=null`, harmonics are fitted only if they need at most this many GB.",
        above=0,
    )
    climatology_weighs_months: bool = option(
        True,
        "How the months with data are counted, which decides how many harmonics can be fitted. True counts "
        "a month by the fraction of it that has data. False counts every month with any data, so the fit "
        "can oscillate in a gap.",
    )
    climatology_hours: Literal[1, 2, 3, 4, 6, 8, 12, 24] | None = option(
        None,
        "The number of hours of the day that share a mean in the climatology. null gives each hour its own.",
    )
    fair_crps: bool | None = option(
        None,
        "Whether the metric `crps` is the fair CRPS or the plain one. null takes the fair CRPS only with "
        "`model.ensemble=noise`, since it makes fixed members look too good.",
    )
    seasonless_acc: bool = option(
        False,
        "Reports the anomaly correlation (ACC) and the skill against the climatology even if that lacks the "
        "seasons. The seasonal cycle then counts as skill in both.",
    )
    plot_levels: list[float] | None = option(
        None, "The levels to plot. null takes the middle one.", machine=True
    )
    max_memory_gb: float = option(
        16.0, "The most memory that a climatology or a station table may take, in GB.", above=0, machine=True
    )

    def idle(self) -> dict[str, str]:
        needs = {"rollout_growth": "rollout_steps of 2 or more"} if self.rollout_steps == 1 else {}
        return needs | ({} if self.bounds else {"inward_gradient": "bounds"})

    def check(self) -> None:
        if self.climatology_seasons and self.climatology_harmonics:
            raise OptionError(
                "climatology_harmonics",
                self.climatology_harmonics,
                "harmonics replace seasonal means, so unset climatology_seasons.",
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
    surf_vars: list[str] = option(["2t", "msl"], "The surface variables. The choices are 2t and msl.")
    atmos_vars: list[str] = option(["t", "z"], "The variables on pressure levels. The choices are t and z.")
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
    seasonless_acc: bool = option(
        True,
        "Reports the anomaly correlation (ACC) against a climatology without seasons, which is right for "
        "this atmosphere.",
    )

    def check(self) -> None:
        super().check()
        for key in ("surf_vars", "atmos_vars"):
            names, known = getattr(self, key), self.defaults()[key]
            if not set(names) <= set(known):
                raise OptionError(key, names, f"the simulated atmosphere has only {' and '.join(known)}.")
        if not (self.surf_vars or (self.atmos_vars and self.atmos_levels)):
            raise OptionError("surf_vars", self.surf_vars, "no variable is left. Name one.")

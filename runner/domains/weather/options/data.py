"""The options that all weather data sets have, and those of the simulated atmosphere."""

from typing import Literal

from runner.config.options import OptionError, Options, option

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
    inward_gradient: bool = option(
        True,
        "A value beyond its bound gets only a weak gradient that leads back inside. False passes every "
        "gradient, which can push members outward without end.",
    )
    computed_forcings: list[Literal["solar_zenith", "day_of_year", "local_time"]] = option(
        [], "The inputs that the model computes itself, from each cell's place and the time of the forecast."
    )
    boundary_cells: int = option(
        0,
        "The width of a region's outer ring, in cells. The ring is given at each step, and is left out of "
        "the loss and the metrics.",
        minimum=0,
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
    climatology_weighs_months: bool = option(
        True,
        "Counts a month by the share of it that has data, to decide how many harmonics can be fitted. False "
        "counts each month with any data, so that the fit can run wild in a gap.",
    )
    climatology_hours: Literal[1, 2, 3, 4, 6, 8, 12, 24] | None = option(
        None,
        "The number of hours of the day that share a mean in the climatology. null gives each hour its own.",
    )
    fair_crps: bool | None = option(
        None,
        "Makes the metric `crps` the fair CRPS, or else the plain one. null takes the fair one for members "
        "from noise only, since it flatters fixed members.",
    )
    seasonless_acc: bool = option(
        False,
        "Reports the ACC and the skill against a climatology that lacks the seasons, which flatters both.",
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
    seasonless_acc: bool = option(True, "Reports the ACC, which no seasons can flatter in this atmosphere.")

    def check(self) -> None:
        super().check()
        for key in ("surf_vars", "atmos_vars"):
            names, known = getattr(self, key), self.defaults()[key]
            if not set(names) <= set(known):
                raise OptionError(key, names, f"the simulated atmosphere has {' and '.join(known)}.")
        if not (self.surf_vars or (self.atmos_vars and self.atmos_levels)):
            raise OptionError("surf_vars", self.surf_vars, "no variable is left. Name one.")

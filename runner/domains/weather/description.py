"""What the task knows about one weather source. The data object makes it, and the task reads it."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from runner.base.errors import suggest
from runner.contracts import OptionError, Purpose
from runner.domains.weather.areas import cell_areas, region_masks
from runner.domains.weather.data.boundary import Boundary
from runner.domains.weather.data.climatology_file import ClimatologyFile
from runner.domains.weather.data.samples import Forecasts
from runner.domains.weather.data.series import Series
from runner.domains.weather.form import Form
from runner.domains.weather.options.data import SampleOptions


@dataclass(kw_only=True)
class WeatherDescription:
    """One source's series, form and splits, and the options by which its samples are used and scored."""

    series: Series
    form: Form
    train: Forecasts | None
    """None if a trained model is used without its training data."""
    val: Forecasts | None
    test: Forecasts | None
    options: SampleOptions
    boundary: Boundary | None = None
    purpose: Purpose = "training"
    normalisation_file: str | None = None
    climatology_file: ClimatologyFile | None = None
    reader_options: dict[str, Any] = field(default_factory=dict)
    """The options, other than defaults, that a model file needs to read further files like these."""
    area: np.ndarray = field(init=False)
    """Each cell's weight in the loss and the metrics. It broadcasts to (H, W)."""
    regions: dict[str, np.ndarray] = field(init=False)
    """The (H, W) mask of each region that is scored by itself."""

    def __post_init__(self) -> None:
        grid = self.series.grid
        if self.options.areas == "cells":
            areas = cell_areas(grid) if self.series.areas is None else self.series.areas
            self.area = areas / areas[areas > 0].mean()
        else:
            self.area = grid.area_weights()
        self.regions = region_masks(grid, self.options.regions or [])

    @property
    def turns(self) -> np.ndarray | None:
        """A full turn for each scored field that is a direction and else 0, (F, 1, 1), or None if none is."""
        directions = dict(self.form.directions)
        turns = [directions.get(name, 0.0) for name, _ in self.form.with_angles.outputs.members]
        return np.reshape(turns, (-1, 1, 1)) if any(turns) else None

    def bounds(self) -> dict[str, list[float | None]]:
        """Returns `data.bounds`, keyed by the model's names for the variables."""
        names = {self.series.labels[name]: name for name in self.form.outputs.spans}
        directions = [self.series.labels[name] for name, _ in self.form.directions]
        for label, pair in self.options.bounds.items():
            if label in directions:
                raise OptionError(f"data.bounds.{label}", pair, "a direction has no bounds. Leave this out.")
            if label not in names:
                problem = f"the model predicts no variable of this name. {suggest(label, names)}"
                raise OptionError(f"data.bounds.{label}", pair, problem)
        return {names[label]: pair for label, pair in self.options.bounds.items()}

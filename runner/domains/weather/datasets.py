"""The weather data sets: a series, its splits, and what the model sees of it."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from runner.contracts import Data, InputError, OptionError, Task
from runner.domains.weather.clock import HOUR, format_time
from runner.domains.weather.data.archive import Archive, requests_of
from runner.domains.weather.data.files import ARRAY_SUFFIXES, Files, find_files
from runner.domains.weather.data.samples import Forecasts, States, check_lead, within
from runner.domains.weather.data.series import Series
from runner.domains.weather.data.simulated import SimulatedSeries
from runner.domains.weather.data.table import TABLE_SUFFIXES, read_tables
from runner.domains.weather.form import Form, Variables
from runner.domains.weather.model.inputs import check_roll_out
from runner.domains.weather.options import GridDataOptions, SimulatedAtmosphereOptions, StationDataOptions
from runner.domains.weather.options.data import FileOptions, SampleOptions
from runner.domains.weather.task import ForecastTask

SPLITS = ("train", "val", "test")


class WeatherData(Data):
    """Subclasses open a series and call `_split`."""

    options: SampleOptions
    train: Forecasts
    val: Forecasts | None = None
    test: Forecasts | None = None
    normalisation_file: str | None = None

    def task(self, loss: Any, datasets: Mapping[str, Any]) -> Task:
        for name, data in datasets.items():
            if not isinstance(data, WeatherData):
                raise InputError(f"The source '{name}' is not weather data, so it cannot be mixed with it.")
        return ForecastTask(loss, datasets)

    def _steps(self, split: str) -> int:
        o = self.options
        return o.rollout_steps if split == "train" else o.val_rollout_steps or o.rollout_steps

    def _split(
        self, series: Series, times: Mapping[str, np.ndarray], inputs: Variables, outputs: Variables
    ) -> None:
        """`times` holds those of `train`, and of `val` and `test` if they exist."""
        o = self.options
        self.series = series
        self.form = Form(inputs, outputs, series.static_names, series.grid, o.lead_hours, o.history)
        check_roll_out(self.form, max(map(self._steps, SPLITS)))
        if o.masking.vertical and not inputs.atmos:
            raise OptionError(
                "data.masking.vertical", o.masking.vertical, "this source has no levels to mask."
            )
        if not set(o.plot_levels or ()) <= set(outputs.levels):
            raise OptionError("data.plot_levels", o.plot_levels, f"the levels are {list(outputs.levels)}.")
        for split, own in times.items():
            setattr(self, split, Forecasts(States(series, own), o.lead_hours, o.history, self._steps(split)))


class SimulatedAtmosphere(WeatherData):
    def __init__(self, **options: Any) -> None:
        self.options = o = SimulatedAtmosphereOptions.parse(options)
        if o.lead_hours * HOUR < 1:
            raise OptionError("data.lead_hours", o.lead_hours, "must be at least a second.")
        lengths = {
            split: count + o.history + self._steps(split) - 1
            for split in SPLITS
            if (count := getattr(o, f"num_{split}"))
        }
        series = SimulatedSeries(o, sum(lengths.values()))
        parts = np.split(series.times, np.cumsum(list(lengths.values()))[:-1])
        self._split(series, dict(zip(lengths, parts, strict=True)), series.variables, series.variables)


class FileData(WeatherData):
    options: FileOptions

    def _split_by_windows(self, series: Series) -> None:
        o = self.options
        self.normalisation_file = o.normalisation_file
        check_lead(series, o.lead_hours)
        windows = {split: window for split in SPLITS if (window := getattr(o, f"{split}_window"))}
        inside = {split: within(series, f"{split}_window", window) for split, window in windows.items()}
        for index, interval in enumerate(o.skip_intervals):
            inside["train"] &= ~within(series, f"skip_intervals.{index}", interval)
        for earlier, later in itertools.combinations(inside, 2):
            if (shared := series.times[inside[earlier] & inside[later]]).size:
                first, last = (format_time(time, series.calendar) for time in shared[[0, -1]])
                owner = "training" if earlier == "train" else "validation"
                cure = ", or add these to data.skip_intervals" if earlier == "train" else ""
                problem = f"{owner} has {first} to {last} too. Move a window{cure}."
                raise OptionError(f"data.{later}_window", windows[later], problem)
        inputs = _without(series, o, o.output_only, o.atmos_levels)
        outputs = _without(series, o, o.input_only, o.output_levels or o.atmos_levels)
        self._split(series, {split: series.times[mask] for split, mask in inside.items()}, inputs, outputs)
        for name, window in windows.items():
            if not len(split := getattr(self, name)):
                raise OptionError(
                    f"data.{name}_window",
                    window,
                    f"it holds no sample, which needs {len(split.offsets)} times {o.lead_hours:g} h apart. "
                    f"The data has {series.describe_times()}.",
                )


def _without(
    series: Series, options: FileOptions, listed: list[str], levels: list[float] | None
) -> Variables:
    names = [r.name for r in requests_of(options) if r.listed in listed and r.group != "static"]
    surf, atmos = (
        tuple(name for name in group if name not in names)
        for group in (series.variables.surf, series.variables.atmos)
    )
    return Variables(surf, atmos, tuple(sorted(set(levels or series.variables.levels))) if atmos else ())


class GridData(FileData):
    """Fields on a regular or curvilinear grid, in NetCDF files or Zarr stores."""

    def __init__(self, **options: Any) -> None:
        self.options = o = GridDataOptions.parse(options)
        paths = find_files(o.path, ARRAY_SUFFIXES)
        self._split_by_windows(Archive(paths, Files(o.max_open_files, o.scratch_gb), o, stations=False))


class StationData(FileData):
    """Reports from fixed places: long tables, or NetCDF and Zarr with coordinates for each station."""

    def __init__(self, **options: Any) -> None:
        self.options = o = StationDataOptions.parse(options)
        paths = find_files(o.path, TABLE_SUFFIXES + ARRAY_SUFFIXES)
        tables = [path for path in paths if not path.is_dir() and path.suffix.lower() not in ARRAY_SUFFIXES]
        if not tables:
            for key in StationDataOptions.declared().keys() - FileOptions.declared().keys():
                if getattr(o, key) != StationDataOptions.defaults()[key]:
                    raise OptionError(
                        f"data.{key}", getattr(o, key), "this is for tables, and data.path names none."
                    )
            self._split_by_windows(Archive(paths, Files(o.max_open_files, o.scratch_gb), o, stations=True))
            return
        if len(tables) < len(paths):
            raise OptionError(
                "data.path", o.path, "one source is either tables or arrays. Use data=mix for both."
            )
        if o.atmos_vars:
            raise OptionError(
                "data.atmos_vars", o.atmos_vars, "a station table has no levels. Use surf_vars."
            )
        files = Files(o.max_open_files, o.scratch_gb, {tables[0]: read_tables(tables, requests_of(o), o)})
        series = Archive(tables[:1], files, o, stations=True)
        series.paths = tables
        self._split_by_windows(series)

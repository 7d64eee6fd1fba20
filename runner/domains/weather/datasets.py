"""The weather data sets: a series, its splits, and what the model sees of it."""

import itertools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from runner.base.errors import suggest
from runner.contracts import Data, InputError, OptionError, Task
from runner.domains.weather.areas import cell_areas, region_masks
from runner.domains.weather.clock import HOUR, MONTH_HOURS, format_time, parse_span
from runner.domains.weather.data.archive import Archive, requests_of
from runner.domains.weather.data.climatology_file import ClimatologyFile
from runner.domains.weather.data.files import ARRAY_SUFFIXES, Files, find_files, holds_arrays
from runner.domains.weather.data.samples import Forecasts, States, check_lead, within
from runner.domains.weather.data.series import Series
from runner.domains.weather.data.simulated import SimulatedSeries
from runner.domains.weather.data.table import TABLE_SUFFIXES, read_tables
from runner.domains.weather.form import Form, Variables
from runner.domains.weather.model.inputs import check_roll_out
from runner.domains.weather.options import GridDataOptions, SimulatedAtmosphereOptions, StationDataOptions
from runner.domains.weather.options.data import FileOptions, SampleOptions
from runner.domains.weather.task import ForecastTask

log = logging.getLogger(__name__)

SPLITS = ("train", "val", "test")
_OF_TABLES = sorted(StationDataOptions.declared().keys() - FileOptions.declared().keys())
_READING = ("valid_ranges", "variable_name_mapping", "select", "time_axis", "time_units", *_OF_TABLES)


class WeatherData(Data):
    """Subclasses open a series and call `_split`."""

    options: SampleOptions
    train: Forecasts
    val: Forecasts | None = None
    test: Forecasts | None = None
    normalisation_file: str | None = None
    climatology_file: ClimatologyFile | None = None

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
        self.series, months = series, series.lead_months
        hours = months * MONTH_HOURS or o.lead_hours
        self.form = Form(inputs, outputs, series.static_names, series.grid, hours, o.history, months)
        check_roll_out(self.form, max(map(self._steps, SPLITS)))
        self.weigh_cells()
        if o.masking.vertical and not inputs.atmos:
            raise OptionError(
                "data.masking.vertical", o.masking.vertical, "this source has no levels to mask."
            )
        if not set(o.plot_levels or ()) <= set(outputs.levels):
            raise OptionError("data.plot_levels", o.plot_levels, f"the levels are {list(outputs.levels)}.")
        for split, own in times.items():
            starts = None if split == "train" else o.start_hours
            setattr(self, split, Forecasts(States(series, own), self.form, self._steps(split), starts))

    def weigh_cells(self) -> None:
        o, series = self.options, self.series
        areas = cell_areas(series.grid) if series.areas is None else series.areas
        self.area = areas / areas[areas > 0].mean() if o.areas == "cells" else series.grid.area_weights()
        """Broadcasts to (H, W)."""
        self.regions = region_masks(series.grid, o.regions or [])

    def reading(self) -> dict[str, Any]:
        """The options, other than defaults, that a model file needs to read further files like these."""
        given, usual = self.options.as_dict(), self.options.defaults()
        reading = {key: given[key] for key in _READING if key in given and given[key] != usual[key]}
        if "valid_ranges" in reading:  # By the names and in the units that the model has.
            reading["valid_ranges"] = {
                r.label: [bound * r.spellings.get(r.listed, 1) for bound in given["valid_ranges"][r.listed]]
                for r in requests_of(self.options)  # type: ignore[arg-type]
                if r.listed in given["valid_ranges"]
            }
        return reading

    def bounds(self) -> dict[str, list[float | None]]:
        """By the model's names."""
        names = {self.series.labels[name]: name for name in self.form.outputs.spans}
        for label in self.options.bounds.keys() - names.keys():
            problem = f"no variable of this name is predicted. {suggest(label, names)}"
            raise OptionError(f"data.bounds.{label}", self.options.bounds[label], problem)
        return {names[label]: pair for label, pair in self.options.bounds.items()}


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
        if o.needs_windows and not series.lead_months:
            check_lead(series, o.lead_hours)
        windows = {split: window for split in SPLITS if (window := getattr(o, f"{split}_window"))}
        inside = {split: within(series, f"{split}_window", window) for split, window in windows.items()}
        for index, interval in enumerate(o.skip_intervals if o.train_window else ()):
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
        if not o.needs_windows:
            self._keep_what_is_there()
        for name, window in windows.items() if o.needs_windows else ():
            if not len(split := getattr(self, name)):
                raise OptionError(
                    f"data.{name}_window",
                    window,
                    f"it holds no sample, which needs {o.history + split.steps} times "
                    f"{self.form.describe_lead()} apart"
                    f"{' and a start at data.start_hours' * bool(o.start_hours and name != 'train')}. "
                    f"The data has {series.describe_times()}.",
                )
        if o.climatology_file and any(split and split.steps for split in (self.val, self.test)):
            self.climatology_file = ClimatologyFile(o, series, outputs)

    def _keep_what_is_there(self) -> None:
        """Files that reach back to the validation window give its samples, and others their last states."""
        series, form, o = self.series, self.form, self.options

        def reaches_back(window: list[str] | None) -> bool:
            return bool(
                window
                and series.times[0] <= parse_span(window[0], series.calendar)[1] + form.lead_hours * HOUR
            )

        for split in SPLITS:
            setattr(self, split, getattr(self, split, None) or None)
        # A model file has no windows, so one beside it is the user's own.
        uses_window = self.val and (self.train or reaches_back(o.val_window) or o.train_window is None)
        if not (uses_window and reaches_back(o.train_window)):
            self.train = None  # type: ignore[assignment]
        if uses_window:
            return
        if o.val_window and o.train_window is None:
            raise OptionError(
                "data.val_window", o.val_window, f"it holds no sample of the {series.describe_times()}."
            )
        if o.val_window:
            log.info("The files do not cover data.val_window, so their latest states are used.")
        # A file with forcings for the time to come is empty there in the other variables.
        own = [series.variables.fields.index(f) for f in form.inputs.fields if f not in form.forcings.fields]
        starts = Forecasts(States(series, series.times), form, 0, self.options.start_hours).times
        known = (
            time for time in series.times[::-1] if not own or not np.isnan(series.state(time)[own]).all()
        )
        latest = next(known, series.times[-1])
        if self.options.start_hours:
            if not (earlier := starts[starts <= latest]).size:
                raise OptionError(
                    "data.start_hours", o.start_hours, "the files have no such start. Give null."
                )
            latest = earlier[-1]
        if latest not in starts:
            raise InputError(
                f"data.path: a forecast from {format_time(latest, series.calendar)} needs "
                f"{form.history} states {form.describe_lead()} apart. The data has {series.describe_times()}."
            )
        self.val = Forecasts(States(series, form.times_around(latest, 0, series.calendar)), form, 0)

    def _files(self, in_memory: dict[Any, Any] | None = None) -> Files:
        o = self.options
        return Files(o.max_open_files, o.scratch_gb, in_memory, o.time_axis, o.time_units)


def _without(
    series: Series, options: FileOptions, listed: list[str], levels: list[float] | None
) -> Variables:
    names = [r.name for r in requests_of(options) if r.listed in listed and r.group != "static"]
    surf, atmos = (
        tuple(name for name in group if name not in names)
        for group in (series.variables.surf, series.variables.atmos)
    )
    present = {*(levels or series.variables.levels)} & {*series.variables.levels}
    return Variables(surf, atmos, tuple(sorted(present)) if atmos else ())


class GridData(FileData):
    """Fields on a regular or curvilinear grid, in NetCDF or GRIB files or Zarr stores."""

    def __init__(self, **options: Any) -> None:
        self.options = o = GridDataOptions.parse(options)
        paths = find_files(o.path, ARRAY_SUFFIXES)
        self._split_by_windows(Archive(paths, self._files(), o, stations=False))


class StationData(FileData):
    """Reports from fixed places: long tables, or NetCDF and Zarr with coordinates for each station."""

    def __init__(self, **options: Any) -> None:
        self.options = o = StationDataOptions.parse(options)
        paths = find_files(o.path, TABLE_SUFFIXES + ARRAY_SUFFIXES)
        tables = [Path(path) for path in paths if not holds_arrays(path)]
        if not tables:
            for key in _OF_TABLES if o.needs_windows else ():
                if getattr(o, key) != StationDataOptions.defaults()[key]:
                    raise OptionError(
                        f"data.{key}", getattr(o, key), "this is for tables, and data.path names none."
                    )
            self._split_by_windows(Archive(paths, self._files(), o, stations=True))
            return
        if len(tables) < len(paths):
            raise OptionError(
                "data.path", o.path, "one source is either tables or arrays. Use data=mix for both."
            )
        if o.atmos_vars:
            raise OptionError(
                "data.atmos_vars", o.atmos_vars, "a station table has no levels. Use surf_vars."
            )
        files = self._files({tables[0]: read_tables(tables, requests_of(o), o)})
        series = Archive(tables[:1], files, o, stations=True)
        series.paths = tables
        self._split_by_windows(series)

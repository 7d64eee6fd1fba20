"""The weather data objects. Each opens a series, cuts it into splits, and describes it to the task."""

import itertools
import logging
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from runner.contracts import Data, InputError, OptionError, Purpose, Task
from runner.domains.weather.clock import HOUR, MONTH_HOURS, format_time, parse_span
from runner.domains.weather.data.boundary import KEY, Boundary, check_ring, open_driver
from runner.domains.weather.data.climatology_file import ClimatologyFile
from runner.domains.weather.data.components import Components
from runner.domains.weather.data.names import requests_of
from runner.domains.weather.data.opening import READER_KEYS, open_grid
from runner.domains.weather.data.samples import Forecasts, States, check_lead, within
from runner.domains.weather.data.series import Series
from runner.domains.weather.data.simulated import SimulatedSeries
from runner.domains.weather.data.station_files import TABLE_KEYS, open_stations
from runner.domains.weather.description import WeatherDescription
from runner.domains.weather.directions import full_turn, is_direction, split_variables
from runner.domains.weather.form import COMPUTED_FORCINGS, Form, Variables
from runner.domains.weather.model.inputs import check_roll_out
from runner.domains.weather.options import GridDataOptions, SimulatedAtmosphereOptions, StationDataOptions
from runner.domains.weather.options.data import SampleOptions
from runner.domains.weather.options.files import FileOptions
from runner.domains.weather.task import ForecastTask

log = logging.getLogger(__name__)

SPLITS = ("train", "val", "test")


class WeatherData(Data):
    """A weather source. A subclass opens a series, and calls `_make_splits`."""

    options: SampleOptions
    train: Forecasts = None  # type: ignore[assignment]
    val: Forecasts | None = None
    test: Forecasts | None = None
    boundary: Boundary | None = None

    def description(self) -> WeatherDescription:
        """Returns all that the task needs to know about this source."""
        return WeatherDescription(
            series=self.series,
            form=self.form,
            train=self.train,
            val=self.val,
            test=self.test,
            options=self.options,
            boundary=self.boundary,
        )

    def task(self, loss: Any, datasets: Mapping[str, Any]) -> Task:
        for name, data in datasets.items():
            if not isinstance(data, WeatherData):
                raise InputError(
                    f"The source '{name}' is not weather data, so it cannot be mixed with weather data. "
                    "Train it as a separate task, under `tasks`."
                )
        return ForecastTask(loss, {name: data.description() for name, data in datasets.items()})

    def _steps(self, split: str) -> int:
        """Returns the number of steps that a sample of this split forecasts."""
        if split == "train":
            return self.options.rollout_steps
        return self.options.val_rollout_steps or self.options.rollout_steps

    def _make_splits(
        self,
        series: Series,
        times: Mapping[str, np.ndarray],
        inputs: Variables,
        outputs: Variables,
        turns: Mapping[str, float],
    ) -> None:
        """Sets `series`, `form` and `boundary`, and makes a split for each entry of `times`.

        `turns` has the full turn of each variable that is a direction.
        """
        o, months = self.options, series.lead_months
        self.series = series = Components(series, turns) if turns else series
        chosen = [fields for key, fields in COMPUTED_FORCINGS.items() if key in o.computed_forcings]
        self.form = Form(
            inputs=split_variables(inputs, turns),
            outputs=split_variables(outputs, turns),
            static=series.static_names,
            grid=series.grid,
            lead_hours=months * MONTH_HOURS if months else o.lead_hours,
            history=o.history,
            lead_months=months,
            level_units=series.level_units,
            computed=tuple(itertools.chain(*chosen)),
            boundary_cells=o.boundary_cells,
            directions=tuple(sorted(turns.items())),
        )
        check_roll_out(self.form, max(map(self._steps, SPLITS)))
        self._check_computed_forcings()
        driver = self._set_boundary() if o.boundary_cells else None
        if o.masking.vertical and not inputs.atmos:
            raise OptionError(
                "data.masking.vertical", o.masking.vertical, "this source has no levels to mask."
            )
        if not set(o.plot_levels or ()) <= set(outputs.levels):
            raise OptionError(
                "data.plot_levels",
                o.plot_levels,
                f"choose among the predicted levels, which are {list(outputs.levels)}.",
            )
        for split in times:
            starts = None if split == "train" else o.start_hours
            states = States(series, times[split])
            setattr(self, split, Forecasts(states, self.form, self._steps(split), starts, driver))

    def _check_computed_forcings(self) -> None:
        """Refuses a computed forcing that the files give too, or that monthly steps cannot have."""
        form, listed = self.form, self.options.computed_forcings
        if twice := {*form.computed} & {*form.with_angles.inputs.surf, *form.static}:
            problem = (
                f"'{min(twice)}' is read from the files too. Leave it out here, or in the list of variables."
            )
            raise OptionError("data.computed_forcings", listed, problem)
        if form.lead_months and (daily := [key for key in listed if key != "day_of_year"]):
            problem = f"{daily[0]} changes within a day, but the steps are months. Use day_of_year alone."
            raise OptionError("data.computed_forcings", listed, problem)

    def _set_boundary(self) -> Series | None:
        """Sets `boundary`, and returns the driving series, or None if the source's own gives the ring."""
        check_ring(self.form)
        driver = self._open_driver()
        self.boundary = Boundary(driver or self.series, self.form)
        log.info(
            "The boundary values come from %s.",
            KEY if driver else "the data itself, so they are the true values",
        )
        if driver and (shared := np.intersect1d(self.series.times, driver.times)).size:
            self.boundary.check_values(self.series, shared[0])
        return driver

    def _open_driver(self) -> Series | None:
        """Opens the series that gives the boundary, unless the source's own series does."""
        return None


class SimulatedAtmosphere(WeatherData):
    """A small generated atmosphere (`data=atmosphere`), whose splits follow each other in time."""

    def __init__(self, **options: Any) -> None:
        self.options = o = SimulatedAtmosphereOptions.parse(options)
        if o.lead_hours * HOUR < 1:
            raise OptionError("data.lead_hours", o.lead_hours, "must be at least a second.")
        counts = {"train": o.num_train, "val": o.num_val, "test": o.num_test}
        lengths = {split: n + o.history + self._steps(split) - 1 for split, n in counts.items() if n}
        series = SimulatedSeries(o, sum(lengths.values()))
        parts = np.split(series.times, np.cumsum(list(lengths.values()))[:-1])
        times = dict(zip(lengths, parts, strict=True))
        self._make_splits(series, times, series.variables, series.variables, {})


class FileData(WeatherData):
    """A series that is read from files, and split by windows of dates.

    With `data.needs_windows`, the files are the training files, so every window and every key must fit them.
    Other files give only the splits that they cover. If they lack the validation window, `purpose` decides:
    scoring is refused, and predicting starts from their latest states.
    """

    takes_purpose = True
    options: FileOptions

    def __init__(self, options: FileOptions, purpose: Purpose) -> None:
        self.options = o = options
        self._has_training, self._purpose = o.needs_windows, purpose
        series = self._open()
        if self._has_training and not series.lead_months:
            check_lead(series, o.lead_hours)
        inputs = _without(series, o, o.output_only, o.atmos_levels)
        outputs = _without(series, o, o.input_only, o.output_levels or o.atmos_levels)
        self._make_splits(series, _times_of_splits(series, o), inputs, outputs, _directions(series, o))
        if self._has_training:
            self._refuse_empty_splits()
        else:
            self._drop_uncovered_splits()
            if self.val is None and purpose != "scoring":
                self.val = self._latest_states()
        if purpose == "scoring" and not (self._has_training or self.val or self.test):
            problem = (
                "there is nothing to evaluate. Give the first and last day to evaluate; the files must "
                "reach back to the first."
            )
            raise OptionError("data.val_window", None, problem)
        self._climatology_file = None
        if o.climatology_file and any(split and split.steps for split in (self.val, self.test)):
            self._climatology_file = ClimatologyFile(o, series, outputs)

    @abstractmethod
    def _open(self) -> Series:
        """Opens the files of `data.path`."""

    def description(self) -> WeatherDescription:
        return replace(
            super().description(),
            purpose=self._purpose,
            normalisation_file=self.options.normalisation_file,
            climatology_file=self._climatology_file,
            reader_options=_reader_options(self.options, self.series),
        )

    def _refuse_empty_splits(self) -> None:
        o = self.options
        for name in SPLITS:
            split = getattr(self, name)
            if split is None or len(split):
                continue
            needs = f"{o.history + split.steps} times {self.form.describe_lead()} apart"
            if o.start_hours and name != "train":
                needs += " and a start at data.start_hours"
            if self.boundary and self.boundary.series is not self.series:
                needs += f", and the targets' times in {KEY} ({self.boundary.series.describe_times()})"
            problem = (
                f"it holds no sample. A sample needs {needs}. The data has {self.series.describe_times()}."
            )
            raise OptionError(f"data.{name}_window", getattr(o, f"{name}_window"), problem)

    def _drop_uncovered_splits(self) -> None:
        """Drops the splits that have no sample, or whose window begins before the files do."""
        series, o = self.series, self.options

        def reaches_back(window: list[str] | None) -> bool:
            lead = self.form.lead_hours * HOUR
            return window is not None and series.times[0] <= parse_span(window[0], series.calendar)[1] + lead

        for split in SPLITS:
            setattr(self, split, getattr(self, split) or None)
        # A model file has no windows. So without a training window, the user gave the validation window.
        is_given = o.train_window is None
        if not (self.train or is_given or reaches_back(o.val_window)):
            self.val = None
        if not (self.val and reaches_back(o.train_window)):
            self.train = None  # type: ignore[assignment]
        if self.val is None and o.val_window and is_given:
            raise OptionError(
                "data.val_window",
                o.val_window,
                f"it holds no sample. The data has {series.describe_times()}.",
            )

    def _latest_states(self) -> Forecasts:
        """Returns one sample without a target, which starts from the latest time that has values.

        `fit_to_model` checks that the files hold its states, once it knows that their spacing is the model's.
        """
        series, form, o = self.series, self.form, self.options
        # A file with forcings or a boundary for the time to come is otherwise empty there.
        fields = series.variables.fields
        places = [fields.index(field) for field in form.inputs.fields if field not in form.forcings.fields]
        inside = ~form.ring
        known = (
            time
            for time in series.times[::-1]
            if not places or not np.isnan(series.state(time)[places][:, inside]).all()
        )
        latest = next(known, series.times[-1])
        if o.start_hours:
            starts = Forecasts(States(series, series.times), form, 0, o.start_hours).times
            if not (earlier := starts[starts <= latest]).size:
                raise OptionError(
                    "data.start_hours",
                    o.start_hours,
                    "no forecast from these files can start at these hours. Give null.",
                )
            latest = earlier[-1]
        return Forecasts(States(series, form.times_around(latest, 0, series.calendar)), form, 0)


def _times_of_splits(series: Series, options: FileOptions) -> dict[str, np.ndarray]:
    """Returns the times of each split that has a window, and refuses splits that share a time."""
    windows = {split: getattr(options, f"{split}_window") for split in SPLITS}
    inside = {split: within(series, f"{split}_window", window) for split, window in windows.items() if window}
    if "train" in inside:
        for index, interval in enumerate(options.skip_intervals):
            inside["train"] &= ~within(series, f"skip_intervals.{index}", interval)
    for earlier, later in itertools.combinations(inside, 2):
        if (shared := series.times[inside[earlier] & inside[later]]).size:
            first, last = (format_time(time, series.calendar) for time in shared[[0, -1]])
            owner = "training" if earlier == "train" else "validation"
            advice = ", or add these to data.skip_intervals" if earlier == "train" else ""
            problem = (
                f"{owner} has {first} to {last} too, but splits must not overlap. Move a window{advice}."
            )
            raise OptionError(f"data.{later}_window", windows[later], problem)
    return {split: series.times[mask] for split, mask in inside.items()}


def _without(
    series: Series, options: FileOptions, listed: list[str], levels: list[float] | None
) -> Variables:
    """Returns the series' variables without the `listed` ones, at those of `levels` that it has."""
    names = [r.name for r in requests_of(options) if r.listed in listed and r.group != "static"]
    surf = tuple(name for name in series.variables.surf if name not in names)
    atmos = tuple(name for name in series.variables.atmos if name not in names)
    present = {*(levels or series.variables.levels)} & {*series.variables.levels}
    return Variables(surf, atmos, tuple(sorted(present)) if atmos else ())


def _directions(series: Series, options: FileOptions) -> dict[str, float]:
    """Returns the full turn of each variable that is a direction, by the model's name."""
    turns = {}
    for request in requests_of(options):
        if request.group == "static" or request.name not in series.variables.spans:
            continue
        units = series.units[request.name]
        if options.directions is not None:
            is_angle = request.listed in options.directions
        else:
            is_angle = is_direction(request.listed, series.standard_names.get(request.name, ""), units)
        if is_angle:
            turns[request.name] = full_turn(units)
            log.info("'%s' is a direction, so the model learns its sine and cosine.", request.label)
    return turns


def _reader_options(options: FileOptions, series: Series) -> dict[str, Any]:
    given, usual = options.as_dict(), options.defaults()
    # The few states that a forecast starts from cannot show how they are summed.
    given["accumulations"] = {**series.accumulations, **options.accumulations}
    chosen = {
        key: given[key] for key in (*READER_KEYS, *TABLE_KEYS) if key in given and given[key] != usual[key]
    }
    if ranges := options.valid_ranges:  # A model keeps them by its own names, and in its own units.
        chosen["valid_ranges"] = {
            r.label: [bound * r.spellings.get(r.listed, 1) for bound in ranges[r.listed]]
            for r in requests_of(options)
            if r.listed in ranges
        }
    return chosen


class GridData(FileData):
    """Fields on a regular or curvilinear grid, in NetCDF or GRIB files or Zarr stores (`data=grid`)."""

    options: GridDataOptions

    def __init__(self, *, purpose: Purpose = "training", **options: Any) -> None:
        super().__init__(GridDataOptions.parse(options), purpose)

    def _open(self) -> Series:
        return open_grid(self.options)

    def _open_driver(self) -> Series | None:
        if not self.options.boundary_path:
            return None
        return open_driver(self.options, self.series, self.form)


class StationData(FileData):
    """Reports from fixed places, in long tables or in NetCDF and Zarr (`data=stations`)."""

    options: StationDataOptions

    def __init__(self, *, purpose: Purpose = "training", **options: Any) -> None:
        super().__init__(StationDataOptions.parse(options), purpose)

    def _open(self) -> Series:
        return open_stations(self.options)

"""A series whose variables, levels and times are spread over any number of files."""

import functools
import hashlib
import itertools
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from runner.base.stamps import cached_for_files
from runner.contracts import InputError, OptionError
from runner.domains.weather.areas import without_repeated_columns
from runner.domains.weather.clock import DAY, HOUR, MONTH_HOURS, format_time, mid_month
from runner.domains.weather.data.accumulations import UnknownSumError, find_sums
from runner.domains.weather.data.contents import Contents
from runner.domains.weather.data.files import Files, Place
from runner.domains.weather.data.joined import Interpolated, Joined
from runner.domains.weather.data.levels import describe_kind, describe_levels
from runner.domains.weather.data.means import interval_of, place_means
from runner.domains.weather.data.names import CONVERTED_UNITS, Request, plain_units, requests_of, units_differ
from runner.domains.weather.data.series import Interval, Series
from runner.domains.weather.data.stored import Parts, StoredVariable
from runner.domains.weather.data.summed import Summed, step_interval
from runner.domains.weather.data.times import series_calendar
from runner.domains.weather.form import Variables, field_name
from runner.domains.weather.options.files import FileOptions

log = logging.getLogger(__name__)


class Archive(Series):
    """The series in a list of files. Its times are those that every variable on the grid has.

    With `is_strict`, everything that the options name must be in the files. Otherwise the files may lack
    variables and levels that are only outputs, and the axes of `select` and `time_axis`.
    """

    stored_as: dict[str, str]
    standard_names: dict[str, str]
    name_attributes: dict[str, dict[str, str]]
    intervals: dict[str, Interval]
    accumulations: dict[str, str]

    def __init__(
        self, paths: Sequence[Place], files: Files, options: FileOptions, *, stations: bool, is_strict: bool
    ) -> None:
        self._files, self._options, self._is_strict = files, options, is_strict
        self.paths = [path for path in paths if isinstance(path, Path)]
        self._is_local = len(self.paths) == len(paths)
        self._cache: dict[int, np.ndarray] = {}
        requests = requests_of(options)
        try:
            contents = Contents(paths, files, options, requests, stations)
            contents.check(is_strict)
            self.replaced = contents.replaced
            found = [(r, parts) for r, parts in zip(requests, contents.parts, strict=True) if parts]
            everything = [part for _, parts in found for part in parts]
            self._adopt_axes(everything)
            self.labels, self.units, self.stored_as, self.standard_names = {}, {}, {}, {}
            self.name_attributes = {}
            self._join([(r, parts) for r, parts in found if r.group != "static"])
            self._read_static([(r, parts) for r, parts in found if r.group == "static"])
            self._find_areas(everything, contents)
        finally:
            files.close()

    def state(self, time: int) -> np.ndarray:
        if time in self._cache:
            return self._cache[time]
        state = np.concatenate([variable.read(self._files, time) for variable in self._variables.values()])
        # Training reads at random, so no rule of eviction would find more than keeping the first states.
        if (len(self._cache) + 1) * state.nbytes <= self._options.cache_mb * 1e6:
            self._cache[time] = state
        return state

    def fields(self, time: int, variables: Variables) -> np.ndarray:
        parts = []
        for name in variables.spans:
            try:
                values = self._variables[name].read(self._files, time)
            except KeyError:
                values = np.full((len(self.variables.levels) or 1, *self.grid.shape), np.nan)
            levels = map(self.variables.levels.index, variables.levels) if name in variables.atmos else [0]
            parts.append(values[list(levels)])
        return np.concatenate(parts)

    def static(self) -> np.ndarray:
        return self._static

    def fingerprint(self, times: np.ndarray) -> str:
        # A store's chunks can change while its folder does not.
        files = self.paths if self._is_local and not any(map(Path.is_dir, self.paths)) else []
        options = self._options.as_dict()
        decisive = {
            key: options[key] for key, (_, rules) in self._options.declared().items() if not rules.machine
        }
        settings = ["series", decisive, hashlib.sha256(times.tobytes()).hexdigest()]
        return cached_for_files(settings, files, partial(super().fingerprint, times))

    def _count_in_months(self, variables: Sequence[Parts]) -> None:
        """Moves all times to the middle of their month, if the steps are calendar months.

        That is the case with `data.lead_months`, or if `data.lead_hours` is about whole months and
        the data is monthly.
        """
        hours, months = self._options.lead_hours, self._options.lead_months
        count = round(hours / MONTH_HOURS) if months is None else months
        if not count or (months is None and not 28 * count <= hours * HOUR / DAY <= 31 * count):
            return
        for parts in variables:
            times = np.unique(np.concatenate([np.ravel(part.times) for part in parts]))
            is_monthly = len(np.unique(mid_month(times, self.calendar))) == len(times)
            is_even = len(times) > 2 and not (np.diff(times) % round(hours * HOUR)).any()
            if parts[0].grid and months and not is_monthly:
                raise OptionError(
                    "data.lead_months",
                    months,
                    f"{parts[0]} has several times in a month. Give monthly data, or use data.lead_hours.",
                )
            if parts[0].grid and not months and (is_even or not is_monthly):
                return
        self.lead_months = count
        for part in itertools.chain(*variables):
            if part.grid:
                part.times = mid_month(np.ravel(part.times), self.calendar)

    def _find_areas(self, parts: Parts, contents: Contents) -> None:
        if self._options.areas != "cells":
            return
        if named := next((part for part in parts if part.area_name), None):
            self.areas = self._stated_areas(named, contents)
        if self._options.conventions:
            self.areas = without_repeated_columns(self.grid, self.areas)

    def _stated_areas(self, named: StoredVariable, contents: Contents) -> np.ndarray | None:
        """Reads the cell areas that `cell_measures` names. CMIP keeps them in a file of their own."""
        name = str(named.area_name)
        for path in (named.path, contents.holders.get(name, named.path)):
            for group, dataset in enumerate(self._files[path]):
                if name in dataset.variables:
                    areas = contents.stored(path, group, name)
                    self._check_grid(areas, named)
                    return np.nan_to_num(areas.read(self._files, 0)[0].astype(np.float64))
        log.info("No file has the cell areas '%s', so they come from the coordinates.", name)
        return None

    def _check_grid(self, part: StoredVariable, first: StoredVariable) -> None:
        if part.grid and part.grid != self.grid and not part.grid.is_close(self.grid):
            raise InputError(
                f"{part} lies on {part.grid.describe()}, but {first} on {self.grid.describe()}. "
                "One source has one grid: use data=mix for several."
            )

    def _adopt_axes(self, parts: list[StoredVariable]) -> None:
        """Takes the grid and the calendar from the first variable that has both."""
        first = next((part for part in parts if part.grid is not None and part.times is not None), None)
        if first is None or first.grid is None:
            raise InputError(f"{parts[0]} has no latitude and longitude, and no other variable has them.")
        self.grid, self.axis_names, self.calendar = first.grid, first.grid_dims, str(first.calendar)
        if (given := self._options.calendar) and series_calendar(given) != self.calendar:
            problem = (
                f"this applies only to times that are stored as numbers, but {first} holds dates of the "
                f"{self.calendar} calendar. Unset it."
            )
            raise OptionError("data.calendar", given, problem)
        dataset = self._files[first.path][first.group]
        if self.grid.is_stations and len(self.axis_names) == 1 and self.axis_names[0] in dataset.variables:
            self.station_names = dataset[self.axis_names[0]].values.astype(str)
        for part in parts:
            self._check_grid(part, first)

    def _describe(self, key: str, request: Request, parts: Parts) -> None:
        """Notes a variable's names and units under `key`."""
        _check_conversion(request, parts)
        self.labels[key], self.stored_as[key] = request.label, parts[0].name
        self.units[key] = next(filter(None, (_units(request, part) for part in parts)), "")
        if stated := next((p.standard_name for p in parts if p.standard_name and p.factor == 1), None):
            self.standard_names[key] = stated
        if parts[0].factor == 1:  # A converted variable is another quantity.
            self.name_attributes[key] = parts[0].name_attributes

    def _read_static(self, found: list[tuple[Request, list[StoredVariable]]]) -> None:
        self.static_names = tuple(request.name for request, _ in found)
        for request, parts in found:
            self._describe(f"static_{request.name}", request, parts[:1])
        self._static = np.reshape(
            [parts[0].read(self._files, 0) for _, parts in found], (-1, *self.grid.shape)
        )

    def _join(self, found: list[tuple[Request, list[StoredVariable]]]) -> None:
        """Joins each variable's parts along time."""
        sums: dict[str, Parts] = {}
        self.accumulations = {}
        for request, parts in list(found):
            self._check_alike(request, parts)
            with self._unless_needed(request, found):
                if summed := find_sums(request.listed, parts, self._files, self._options):
                    sums[request.name] = summed.parts
                    if summed.rule:
                        self.accumulations[request.listed] = summed.rule
        place_means([parts for r, parts in found if r.name not in sums], list(sums.values()))
        self._count_in_months([parts for _, parts in found])
        self.intervals = {
            request.name: interval
            for request, parts in found
            if parts[0].grid
            and request.name not in sums
            and (interval := interval_of(parts, bool(self.lead_months)))
        }
        ahead = next((interval.ahead for interval in self.intervals.values()), 0)
        levels = self._choose_levels([parts for r, parts in found if r.group == "atmos"])
        self._variables: dict[str, Joined | Summed | Interpolated] = {}
        for request, parts in list(found):
            with self._unless_needed(request, found):
                self._add(request, parts, sums.get(request.name), levels, ahead)
        surf, atmos = (tuple(r.name for r, _ in found if r.group == group) for group in ("surf", "atmos"))
        self.variables = Variables(surf, atmos, levels if atmos else ())
        self.times = self._shared_times()

    @contextmanager
    def _unless_needed(self, request: Request, found: list[tuple[Request, Any]]) -> Iterator[None]:
        """Catches an `UnknownSumError` for a variable that the files may lack, and drops it from `found`."""
        try:
            yield
        except UnknownSumError as error:
            if self._is_strict or request.listed not in self._options.output_only:
                raise
            log.info(
                "'%s' is not read, since the model does not need it as an input. %s", request.listed, error
            )
            found[:] = [pair for pair in found if pair[0] != request]

    def _add(
        self, request: Request, parts: Parts, sums: Parts | None, levels: tuple[float, ...], ahead: int
    ) -> None:
        """Adds one variable. `ahead` is the time by which the means beside it end after their times."""
        o, wanted = self._options, levels if request.group == "atmos" else (None,)
        factor = request.spellings.get(request.listed, 1.0)
        bounds = [bound * factor for bound in o.valid_ranges.get(request.listed, [])]
        variable: Joined | Summed
        if sums:
            interval = step_interval(sums, o.lead_hours, self.lead_months, ahead)
            variable = Summed(request.listed, sums, wanted, bounds, interval)
            variable.require(o.history)
            self.intervals[request.name] = interval
        else:
            variable = Joined(parts, wanted, bounds)
        self._describe(request.name, request, parts)
        lacking = [level for level, has in zip(wanted, variable.has_level, strict=True) if not has]
        self.absent |= {field_name(request.name, level) for level in lacking}
        self._variables[request.name] = variable
        if isinstance(variable, Joined) and parts[0].grid is None:
            self._variables[request.name] = Interpolated(variable, self._files, self.grid)

    def _shared_times(self) -> np.ndarray:
        """Returns the times that all variables on the grid have."""
        times = {name: v.times for name, v in self._variables.items() if not isinstance(v, Interpolated)}
        shared = functools.reduce(np.intersect1d, list(times.values()) or [np.empty(0, np.int64)])
        if not len(shared):
            firsts = "".join(
                f" '{self.labels[name]}' begins at {format_time(each[0], self.calendar)}."
                for name, each in times.items()
                if len(each)
            )
            if self.intervals:
                firsts += " A mean that is stamped at the end of its time bounds counts at their middle."
            raise InputError(
                f"data.path: there is no time at which the files have all the variables on a grid.{firsts}"
            )
        return shared

    def _choose_levels(self, variables: Sequence[Parts]) -> tuple[float, ...]:
        """Returns the levels that are inputs or outputs, in rising order, and notes their kind."""
        _check_kind_of_levels(list(itertools.chain(*variables)))
        if variables:
            first = variables[0][0]
            self.level_units, self.level_attributes = first.level_units, first.level_attributes
        held = [np.unique(np.concatenate([np.ravel(part.levels) for part in parts])) for parts in variables]
        everywhere = sorted({float(level) for levels in held for level in levels})
        inputs = self._options.atmos_levels or everywhere
        outputs = self._options.output_levels or []
        if not self._is_strict:
            outputs = [level for level in outputs if np.isclose(everywhere, level, rtol=1e-5).any()]
        wanted = sorted({*inputs, *outputs})
        describe = partial(describe_levels, units=self.level_units)
        for level in wanted:
            if not np.isclose(everywhere, level, rtol=1e-5).any():
                key = "atmos_levels" if level in inputs else "output_levels"
                listing = f"The files hold {describe(everywhere)}."
                raise InputError(f"data.{key}: there is no level at {describe([level])}. {listing}")
        for parts, levels in zip(variables, held, strict=True):
            if not np.isclose(levels[:, None], wanted, rtol=1e-5).any():
                raise InputError(
                    f"data.atmos_levels: {parts[0]} has none of these levels. It has only {describe(levels)}."
                )
        return tuple(wanted)

    def _check_alike(self, request: Request, parts: list[StoredVariable]) -> None:
        """Refuses parts that differ in calendar or unit, which would join into one series without a trace."""
        for part in parts:
            if part.calendar != self.calendar:
                raise InputError(
                    f"{part} has the {part.calendar} calendar, but the other data has the {self.calendar} "
                    "calendar. Convert one."
                )
        stated = [(part, units) for part in parts if (units := _units(request, part))]
        for (other, theirs), (part, ours) in itertools.pairwise(stated):
            if units_differ(ours, theirs):
                verb = "is" if part.factor == 1 else "is read"
                raise InputError(f"{part} {verb} in {ours}, but {other} in {theirs}. Convert one.")


def _check_kind_of_levels(parts: Parts) -> None:
    def kind(part: StoredVariable) -> str:
        return f"{describe_kind(part.level_units)} ({describe_levels(part.levels[:3], part.level_units)})"

    for other, part in itertools.pairwise(parts):
        ways = {each.level_attributes.get("positive", "").lower() for each in (other, part)}
        if part.level_units != other.level_units or ways == {"up", "down"}:
            raise InputError(
                f"data.atmos_vars: {part} lies on {kind(part)}, but {other} on another kind, {kind(other)}. "
                "One source has one kind of levels: use data=mix for several."
            )


def _units(request: Request, part: StoredVariable) -> str:
    """Returns the units of the values that `part` reads, after any conversion."""
    return part.units if part.factor == 1 else CONVERTED_UNITS[request.name]


def _check_conversion(request: Request, parts: Parts) -> None:
    converted = [part for part in parts if part.factor != 1]
    for part in converted:
        if plain_units(part.units) == plain_units(_units(request, part)):
            raise InputError(f"{part} is in {part.units} already. Rename it to '{request.name}' in the file.")
    if converted:
        part = converted[0]
        log.info("'%s' is multiplied by %g, and called '%s'.", part.name, part.factor, request.label)

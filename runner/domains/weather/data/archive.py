"""A series whose variables, levels and times are spread over any number of files."""

import functools
import hashlib
import itertools
import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from runner.base.stamps import cached_for_files
from runner.contracts import InputError, OptionError
from runner.domains.weather.clock import DAY, HOUR, MONTH_HOURS, mid_month
from runner.domains.weather.data.files import ARRAY_SUFFIXES, Files, Place
from runner.domains.weather.data.joined import Interpolated, Joined
from runner.domains.weather.data.names import CONVERTED_UNITS, Request, plain_units, resolve
from runner.domains.weather.data.series import Series
from runner.domains.weather.data.stored import StoredVariable
from runner.domains.weather.form import Variables, field_name
from runner.domains.weather.grid import Grid
from runner.domains.weather.options.files import FileOptions

log = logging.getLogger(__name__)


def requests_of(options: FileOptions) -> list[Request]:
    """Returns the listed variables: surface, then upper-air, then static, each sorted by the model's name."""
    requests: list[Request] = []
    for group in ("surf", "atmos", "static"):
        labels = getattr(options, f"{group}_vars")
        resolved = [resolve(group, label, options.variable_name_mapping) for label in labels]
        for request in sorted(resolved, key=lambda request: request.name):
            for other in requests:
                may_share = (other.group, group) == ("atmos", "static")
                if not may_share and (other.name == request.name or other.label == request.label):
                    problem = (
                        f"'{request.listed}' and '{other.listed}' of {other.group}_vars are one variable."
                    )
                    raise OptionError(f"data.{group}_vars", labels, f"{problem} List it once, or rename one.")
            requests.append(request)
    return requests


class Archive(Series):
    """The series in a list of files. Its times are those that every variable on the grid has.

    With `is_strict`, everything that the options name must be in the files. Otherwise the files may lack
    variables and levels that are only outputs, and the axes of `select` and `time_axis`.
    """

    stored_as: dict[str, str]

    def __init__(
        self, paths: Sequence[Place], files: Files, options: FileOptions, *, stations: bool, is_strict: bool
    ) -> None:
        self._files, self._options, self._is_strict = files, options, is_strict
        self.paths = [path for path in paths if isinstance(path, Path)]
        self._is_local = len(self.paths) == len(paths)
        self._cache: dict[int, np.ndarray] = {}
        self._holders: dict[str, Place] = {}
        requests = requests_of(options)
        try:
            found = self._find_parts(paths, requests, stations)
            requests = list(itertools.compress(requests, found))
            found = list(filter(None, found))
            everything = [part for parts in found for part in parts]
            self._adopt_axes(everything)
            self._count_in_months(
                [parts for r, parts in zip(requests, found, strict=True) if r.group != "static"]
            )
            self._join(requests, found)
            self._find_areas(everything, stations)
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

    def _find_parts(
        self, paths: Sequence[Place], requests: list[Request], stations: bool
    ) -> list[list[StoredVariable]]:
        """Returns, for each request, the stored variables that serve it: at most one in each file."""
        found: list[list[StoredVariable]] = [[] for _ in requests]
        contents: dict[str, None] = {}
        axes: set[str] = set()
        grids: dict[str | None, Grid | None] = {None: None}
        settings = ["variables", [(r.group, r.spellings) for r in requests], self._options.select, stations]
        settings += [self._options.time_axis, self._options.time_units]
        for path in paths:
            index = partial(self._index, path, requests, stations)
            held, dims, entries = cached_for_files(settings, _if_array_file(path), index)
            contents |= dict.fromkeys(held)
            self._holders |= {each.partition(" (")[0]: path for each in held}
            axes.update(dims)
            for entry, parts in zip(entries, found, strict=True):
                if not entry:
                    continue
                if entry["grid"] not in grids:
                    dataset = self._files[path][entry["group"]]
                    first = StoredVariable(dataset, path, entry["name"], self._options.select, stations)
                    grids[entry["grid"]] = first.grid
                entry = entry if self._options.cf_valid_range else entry | {"valid_range": ()}
                parts.append(StoredVariable.from_json(entry, path, grids[entry["grid"]]))
        holds = f"{paths[0]}{' with the other files' if len(paths) > 1 else ''} holds: {'; '.join(contents)}."
        if all(request.group == "static" for request in requests):
            raise InputError(f"Name the variables to forecast, in data.surf_vars or data.atmos_vars. {holds}")
        for request, parts in zip(requests, found, strict=True):
            if not parts and (self._is_strict or request.listed not in self._options.output_only):
                problem = f"there is no '{request.listed}' {NEEDS[request.group]}."
                raise InputError(f"data.{request.group}_vars: {problem} {holds}")
        if self._is_strict and (unknown := self._options.select.keys() - axes):
            raise InputError(f"data.select.{min(unknown)}: there is no such axis. {holds}")
        if self._is_strict and self._options.time_axis not in (None, *axes):
            raise InputError(f"data.time_axis: there is no '{self._options.time_axis}'. {holds}")
        return found

    def _index(self, path: Place, requests: list[Request], stations: bool) -> list[Any]:
        """Returns what the file holds, its axes, and the variable that serves each request, or None."""
        datasets, entries = self._files[path], []
        for request in requests:
            candidates = (
                StoredVariable(dataset, path, name, self._options.select, stations, factor, group)
                for name, factor in request.spellings.items()
                for group, dataset in enumerate(datasets)
                if name in dataset.variables
            )
            entries.append(next((part.as_json() for part in candidates if _suits(part, request.group)), None))
        held = [f"{name} ({', '.join(v.dims)})" for each in datasets for name, v in each.data_vars.items()]
        times = [name for each in datasets for name in each.variables if name == self._options.time_axis]
        return [held, [dim for each in datasets for dim in each.dims] + times, entries]

    def _count_in_months(self, variables: list[list[StoredVariable]]) -> None:
        """Moves all times to the middle of their month, if the steps are calendar months.

        They are with `data.lead_months`, or if `data.lead_hours` is about whole months on monthly data.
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
                raise OptionError("data.lead_months", months, f"{parts[0]} has several times in a month.")
            if parts[0].grid and not months and (is_even or not is_monthly):
                return
        self.lead_months = count
        for part in itertools.chain(*variables):
            if part.grid:
                part.times = mid_month(np.ravel(part.times), self.calendar)

    def _find_areas(self, parts: list[StoredVariable], stations: bool) -> None:
        """Reads the cell areas that `cell_measures` names. CMIP keeps them in a file of their own."""
        named = next((part for part in parts if part.area_name), None)
        if named is None or self._options.areas != "cells":
            return
        name = str(named.area_name)
        for path in (named.path, self._holders.get(name, named.path)):
            for group, dataset in enumerate(self._files[path]):
                if name in dataset.variables:
                    areas = StoredVariable(dataset, path, name, self._options.select, stations, group=group)
                    self._check_grid(areas, named)
                    self.areas = np.nan_to_num(areas.read(self._files, 0)[0].astype(np.float64))
                    return
        log.info("No file has the cell areas '%s', so they come from the coordinates.", name)

    def _check_grid(self, part: StoredVariable, first: StoredVariable) -> None:
        if part.grid and part.grid != self.grid and not part.grid.is_close(self.grid):
            raise InputError(
                f"{part} lies on {part.grid.describe()}, but {first} on {self.grid.describe()}. "
                "One source has one grid: use data=mix for several."
            )

    def _adopt_axes(self, parts: list[StoredVariable]) -> None:
        """Takes the grid and the calendar from the first variable that has both.

        Forecasts are written on it.
        """
        first = next((part for part in parts if part.grid is not None and part.times is not None), None)
        if first is None or first.grid is None:
            raise InputError(f"{parts[0]} has no latitude and longitude, and no other variable has them.")
        self.grid, self.axis_names, self.calendar = first.grid, first.grid_dims, str(first.calendar)
        dataset = self._files[first.path][first.group]
        if self.grid.is_stations and len(self.axis_names) == 1 and self.axis_names[0] in dataset.variables:
            self.station_names = dataset[self.axis_names[0]].values.astype(str)
        for part in parts:
            self._check_grid(part, first)

    def _join(self, requests: list[Request], found: list[list[StoredVariable]]) -> None:
        """Joins each variable's parts along time, and reads the static fields."""
        names = {g: tuple(r.name for r in requests if r.group == g) for g in ("surf", "atmos", "static")}
        levels = self._choose_levels(
            [parts for r, parts in zip(requests, found, strict=True) if r.group == "atmos"]
        )
        self.variables, self.static_names = Variables(names["surf"], names["atmos"], levels), names["static"]
        self.labels, self.units, self.stored_as = {}, {}, {}
        self._variables: dict[str, Joined | Interpolated] = {}
        static, times = [], []
        for request, parts in zip(requests, found, strict=True):
            _check_conversion(request, parts)
            if request.group == "static":
                self.labels[f"static_{request.name}"] = request.label
                self.units[f"static_{request.name}"] = _units(request, parts[0])
                self.stored_as[f"static_{request.name}"] = parts[0].name
                static.append(parts[0].read(self._files, 0))
                continue
            self._check_alike(request, parts)
            self.labels[request.name], self.stored_as[request.name] = request.label, parts[0].name
            self.units[request.name] = next(filter(None, (_units(request, part) for part in parts)), "")
            factor = request.spellings.get(request.listed, 1.0)
            bounds = [bound * factor for bound in self._options.valid_ranges.get(request.listed, [])]
            joined = Joined(parts, levels if request.group == "atmos" else (None,), bounds)
            lacking = [level for level, has in zip(joined.levels, joined.has_level, strict=True) if not has]
            self.absent |= {field_name(request.name, level) for level in lacking}
            if parts[0].grid is None:
                self._variables[request.name] = Interpolated(joined, self._files, self.grid)
            else:
                self._variables[request.name] = joined
                times.append(joined.times)
        self._static = np.reshape(static, (-1, *self.grid.shape))
        self.times = functools.reduce(np.intersect1d, times or [np.empty(0, np.int64)])
        if not len(self.times):
            raise InputError(
                "data.path: there is no time at which the files have all the variables on a grid."
            )

    def _choose_levels(self, variables: list[list[StoredVariable]]) -> tuple[float, ...]:
        """Returns the levels that are inputs or outputs, in rising order."""
        held = [np.unique(np.concatenate([np.ravel(part.levels) for part in parts])) for parts in variables]
        everywhere = sorted({float(level) for levels in held for level in levels})
        inputs = self._options.atmos_levels or everywhere
        outputs = self._options.output_levels or []
        if not self._is_strict:
            outputs = [level for level in outputs if np.isclose(everywhere, level, rtol=1e-5).any()]
        wanted = sorted({*inputs, *outputs})
        listing = f"The files hold {', '.join(f'{level:g}' for level in everywhere)} hPa."
        for level in wanted:
            if not np.isclose(everywhere, level, rtol=1e-5).any():
                key = "atmos_levels" if level in inputs else "output_levels"
                raise InputError(f"data.{key}: there is no level at {level:g} hPa. {listing}")
        for parts, levels in zip(variables, held, strict=True):
            if not np.isclose(levels[:, None], wanted, rtol=1e-5).any():
                raise InputError(
                    f"data.atmos_levels: {parts[0]} has none of them, only {levels.tolist()} hPa."
                )
        return tuple(wanted)

    def _check_alike(self, request: Request, parts: list[StoredVariable]) -> None:
        """Refuses parts that differ in calendar or unit, which would join into one series without a trace."""
        for part in parts:
            if part.calendar != self.calendar:
                raise InputError(f"{part} has the {part.calendar} calendar, and other data {self.calendar}.")
        stated = [(part, units) for part in parts if (units := _units(request, part))]
        for (other, theirs), (part, ours) in itertools.pairwise(stated):
            if plain_units(ours) != plain_units(theirs):
                verb = "is" if part.factor == 1 else "is read"
                raise InputError(f"{part} {verb} in {ours}, but {other} in {theirs}. Convert one.")


def _if_array_file(path: Place) -> list[Path]:
    return (
        [path] if isinstance(path, Path) and path.suffix.lower() in ARRAY_SUFFIXES and path.is_file() else []
    )


def _units(request: Request, part: StoredVariable) -> str:
    """Returns the units of the values that `part` reads, after any conversion."""
    return part.units if part.factor == 1 else CONVERTED_UNITS[request.name]


def _check_conversion(request: Request, parts: list[StoredVariable]) -> None:
    converted = [part for part in parts if part.factor != 1]
    for part in converted:
        if plain_units(part.units) == plain_units(_units(request, part)):
            raise InputError(f"{part} is in {part.units} already. Rename it to '{request.name}' in the file.")
    if converted:
        part = converted[0]
        log.info("'%s' is multiplied by %g, and called '%s'.", part.name, part.factor, request.label)


NEEDS = {
    "surf": "with a time axis and no levels",
    "atmos": "with a time axis and pressure levels",
    "static": "on the grid and without levels",
}


def _suits(part: StoredVariable, group: str) -> bool:
    if group == "static":
        return part.grid is not None and part.levels is None
    if group == "atmos":
        return part.times is not None and part.grid is not None and part.levels is not None
    return part.times is not None and not part.level_dims

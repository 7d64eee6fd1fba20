"""Finds the stored variables that serve each listed variable, in any number of files."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from functools import partial
from pathlib import Path
from typing import Any

from runner.base.stamps import cached_for_files
from runner.contracts import InputError, OptionError
from runner.domains.weather.data.axes import attribute
from runner.domains.weather.data.files import Files, Place, holds_arrays
from runner.domains.weather.data.names import Request
from runner.domains.weather.data.places import NoPlacesError, is_grid_file
from runner.domains.weather.data.stored import NAME_THE_TIME, StoredVariable
from runner.domains.weather.data.times import GIVEN_KEYS
from runner.domains.weather.grid import Grid
from runner.domains.weather.options.files import FileOptions

log = logging.getLogger(__name__)

_INDEX_VERSION = 3
"""Part of the key of a cached index. Raise it whenever a file would be indexed in another way."""
_NEEDS = {
    "surf": "with a time axis and no levels",
    "atmos": "with a time axis and levels",
    "static": "on the grid and without levels",
}


class Contents:
    """An index of where the files `paths` store each of the listed variables, the `requests`."""

    parts: list[list[StoredVariable]]
    """For each request, the stored variables that serve it."""
    holders: dict[str, Place]
    """A file that holds each variable."""

    def __init__(
        self,
        paths: Sequence[Place],
        files: Files,
        options: FileOptions,
        requests: list[Request],
        stations: bool,
    ) -> None:
        self._paths, self._files, self._options = paths, files, options
        self._requests, self._stations = requests, stations
        try:
            self._read([])
        except NoPlacesError:
            grid_file = next((path for path in paths if is_grid_file(files[path][0])), None)
            if grid_file is None:
                raise
            files.use_grid_file(grid_file)
            self._read([grid_file])
        self._drop_surface_fields()

    def stored(self, path: Place, group: int, name: str, factor: float = 1.0) -> StoredVariable:
        """Returns the variable `name` in Dataset number `group` of a file."""
        o, dataset = self._options, self._files[path][group]
        return StoredVariable(dataset, path, name, o.select, self._stations, factor, group, o.conventions)

    @property
    def replaced(self) -> dict[str, str]:
        """The files' own time units and calendar that an option has replaced, as in `Series.replaced`."""
        return {key: own for key, own in self._given.items() if own}

    def check(self, is_strict: bool) -> None:
        """Refuses options that name what the files lack. Without `is_strict`, only inputs must be there."""
        o, others = self._options, " with the other files" if len(self._paths) > 1 else ""
        holds = f"{self._paths[0]}{others} holds: {'; '.join(self._held)}."
        if all(request.group == "static" for request in self._requests):
            raise InputError(f"Name the variables to forecast, in data.surf_vars or data.atmos_vars. {holds}")
        for request, parts in zip(self._requests, self.parts, strict=True):
            if not parts and (is_strict or request.listed not in o.output_only):
                problem = f"there is no '{request.listed}' {_NEEDS[request.group]}."
                raise InputError(f"data.{request.group}_vars: {problem} {holds}")
            if o.conventions:
                _refuse_stray_forecasts(parts)
        if is_strict and (unknown := o.select.keys() - self._axes):
            raise InputError(f"data.select.{min(unknown)}: there is no such axis. {holds}")
        if is_strict and o.time_axis not in (None, *self._axes):
            raise InputError(f"data.time_axis: there is no '{o.time_axis}'. {holds}")
        if is_strict and o.conventions and o.time_units and "time_units" not in self._given:
            raise OptionError(
                "data.time_units", o.time_units, "no file stores its times as numbers. Unset it."
            )
        # A trained model brings these keys to other files, which may not need them.
        if not is_strict:
            for key, own in self.replaced.items():
                message = "data.%s=%s replaces the files' own '%s'. To keep that, give data.%s=null."
                log.warning(message, key, getattr(o, key), own, key)

    def _read(self, grid_files: list[Place]) -> None:
        self.parts, self.holders = [[] for _ in self._requests], {}
        self._held: dict[str, None] = {}
        self._axes: set[str] = set()
        self._given: dict[str, str] = {}
        grids: dict[str | None, Grid | None] = {None: None}
        settings = ["variables", _INDEX_VERSION, [(r.group, r.spellings) for r in self._requests]]
        settings += [self._options.select, self._stations, astuple(self._files.decoding)]
        for path in self._paths:
            sources = [path, *grid_files] if all(map(_is_array_file, [path, *grid_files])) else []
            held, axes, given, entries = cached_for_files(settings, sources, partial(self._index, path))
            self._held |= dict.fromkeys(held)
            self.holders |= {each.partition(" (")[0]: path for each in held}
            self._axes.update(axes)
            self._given |= {key: own for key, own in given.items() if not self._given.get(key)}
            for number, entry in entries:
                if entry["grid"] not in grids:
                    grids[entry["grid"]] = self.stored(path, entry["group"], entry["name"]).grid
                part = StoredVariable.from_json(entry, path, grids[entry["grid"]])
                self.parts[number].append(part)
                if not self._options.cf_valid_range:
                    part.valid_range = (part.every_step or part).valid_range = ()

    def _index(self, path: Place) -> list[Any]:
        """Returns a file's variables, its axes, the options that its times took, and each request's parts."""
        datasets = self._files[path]
        entries = [
            (number, part.as_json())
            for number, request in enumerate(self._requests)
            for part in self._parts_in(path, request)
        ]
        held = [f"{name} ({', '.join(v.dims)})" for each in datasets for name, v in each.data_vars.items()]
        axes = [dim for each in datasets for dim in each.dims]
        axes += [name for each in datasets for name in each.variables if name == self._options.time_axis]
        return [held, axes, datasets[0].encoding.get(GIVEN_KEYS, {}) if datasets else {}, entries]

    def _parts_in(self, path: Place, request: Request) -> list[StoredVariable]:
        """Returns the parts of one file that serve a request.

        cfgrib gives several if the messages differ in edition, or if some are analyses and others forecasts.
        """
        best = self._best(path, request)
        if not self._options.conventions or request.group == "static":
            return [best] if best else []
        if best is None:
            _refuse_timeless(self._candidates(path, request), request.group)
            return []
        others = (
            self.stored(path, group, best.name, best.factor)
            for group, dataset in enumerate(self._files[path])
            if group != best.group and best.name in dataset.variables
        )
        return [
            best,
            *(part for part in others if _suits(part, request.group) and self._are_alike(best, part)),
        ]

    def _are_alike(self, *parts: StoredVariable) -> bool:
        """Tells whether parts of one name in a GRIB file have one type of level and one type of step."""
        editions, levels, steps = set(), set(), set()
        for part in parts:
            dataset = self._files[part.path][part.group]
            variable = dataset.variables[part.name]
            editions.add(attribute(dataset, "GRIB_edition"))
            levels.add("hPa" if part.level_units == "hPa" else attribute(variable, "GRIB_typeOfLevel"))
            steps.add("accum" if part.periods.method == "sum" else attribute(variable, "GRIB_stepType"))
        # The temperature at 2 m lies on the `surface` in GRIB 1, and at a `heightAboveGround` in GRIB 2.
        is_renamed = len(editions) > 1 and levels <= {"surface", "heightAboveGround", "meanSea"}
        return len(steps) == 1 and (len(levels) == 1 or is_renamed)

    def _best(self, path: Place, request: Request) -> StoredVariable | None:
        """Returns the part that serves a request. GRIB may have one name on several kinds of levels."""
        others = []
        for part in self._candidates(path, request):
            if _suits(part, request.group):
                if request.group != "atmos" or part.level_units == "hPa":
                    return part
                others.append(part)
        return max(others, key=lambda part: len(part.levels), default=None)

    def _candidates(self, path: Place, request: Request) -> Iterator[StoredVariable]:
        for name, factor in request.spellings.items():
            for group, dataset in enumerate(self._files[path]):
                if name in dataset.variables:
                    yield self.stored(path, group, name, factor)

    def _drop_surface_fields(self) -> None:
        """Leaves out of the upper-air variables the fields at one height, if others lie on pressures."""
        upper_air = [parts for r, parts in zip(self._requests, self.parts, strict=True) if r.group == "atmos"]
        if any(part.level_units == "hPa" for parts in upper_air for part in parts):
            for parts in upper_air:
                parts[:] = [part for part in parts if part.level_dims or part.level_units == "hPa"]


def _is_array_file(path: Place) -> bool:
    return isinstance(path, Path) and path.is_file() and holds_arrays(path)


def _suits(part: StoredVariable, group: str) -> bool:
    if group == "static":
        return part.grid is not None and not part.level_dims and part.level_units != "hPa"
    if group == "atmos":
        return part.times is not None and part.grid is not None and part.levels is not None
    return part.times is not None and not part.level_dims


def _refuse_timeless(candidates: Iterator[StoredVariable], group: str) -> None:
    """Refuses a field that lacks only its time, since its file would otherwise be left out unnoticed."""
    for part in candidates:
        if part.grid and part.times is None and bool(part.level_dims) == (group == "atmos"):
            raise InputError(
                f"data.{group}_vars: {part} has no time coordinate. Add one, or leave the file out of "
                f"data.path. A field that never changes belongs in data.static_vars. {NAME_THE_TIME}"
            )


def _refuse_stray_forecasts(parts: list[StoredVariable]) -> None:
    """Refuses a result of `predict` in a subfolder of the data, which would be taken for the truth."""
    folders = {Path(part.path).parent for part in parts if not part.is_own_forecast}
    for part in parts:
        if part.is_own_forecast and folders & set(Path(part.path).parent.parents):
            raise InputError(
                f"data.path: {part.path} was written by `predict`. Move it out of the data's folder."
            )

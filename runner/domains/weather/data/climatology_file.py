"""Reads a climatology in WeatherBench 2's layout: a field for each `dayofyear` and `hour`."""

import numpy as np

from runner.contracts import InputError
from runner.domains.weather.clock import dates_of
from runner.domains.weather.data.files import ARRAY_SUFFIXES, Files, find_files
from runner.domains.weather.data.joined import match_levels
from runner.domains.weather.data.levels import describe_kind
from runner.domains.weather.data.names import resolve, units_differ
from runner.domains.weather.data.series import Series
from runner.domains.weather.data.stored import StoredVariable
from runner.domains.weather.data.times import Decoding
from runner.domains.weather.form import Variables
from runner.domains.weather.options.files import FileOptions

_KEY = "data.climatology_file"


class ClimatologyFile:
    """The climatology of `data.climatology_file` for the fields `outputs`. Values are read on demand."""

    def __init__(self, options: FileOptions, series: Series, outputs: Variables) -> None:
        self._series, self._outputs, conventions = series, outputs, options.conventions
        self._files = Files(1, 0, decoding=Decoding(conventions=conventions))
        self._path, *others = find_files(
            str(options.climatology_file), ARRAY_SUFFIXES, _KEY, conventions=conventions
        )
        if others and conventions:
            raise InputError(
                f"{_KEY} names {self._path} and {len(others)} more files. Name one file, or merge them."
            )
        dataset = self._files[self._path][0]
        if "dayofyear" not in dataset.dims:
            raise InputError(f"{_KEY}: {self._path} has no axis `dayofyear`, only {', '.join(dataset.dims)}.")
        self._axes = {
            dim: dataset[dim].values.tolist() for dim in ("dayofyear", "hour") if dim in dataset.dims
        }
        first = {dim: values[0] for dim, values in self._axes.items()}
        self._parts = []
        for name in outputs.spans:
            label, group = series.labels[name], "surf" if name in outputs.surf else "atmos"
            spellings = resolve(group, label, options.variable_name_mapping).spellings
            found = next((each for each in spellings if each in dataset.data_vars), None)
            if found is None:
                raise InputError(
                    f"{_KEY}: {self._path} has no '{label}', only {', '.join(dataset.data_vars)}."
                )
            part = StoredVariable(
                dataset,
                self._path,
                found,
                first,
                series.grid.is_stations,
                spellings[found],
                conventions=conventions,
            )
            self._parts.append((part, self._level_places(part, name)))
        self._files.close()

    def _level_places(self, part: StoredVariable, name: str) -> list[int] | None:
        """Checks that `part` fits the data, and returns the places of the wanted levels in it."""
        grid, units = self._series.grid, self._series.units.get(name, "")
        if part.grid is None or not part.grid.is_close(grid):
            raise InputError(f"{_KEY}: {part} does not lie on the data's {grid.describe()}. Regrid it.")
        if part.factor == 1 and units_differ(part.units, units):
            raise InputError(f"{_KEY}: {part} is in {part.units}, but the data in {units}. Convert it.")
        wanted = self._outputs.levels if name in self._outputs.atmos else (None,)
        if name in self._outputs.atmos and part.level_units not in ("", self._series.level_units):
            ours, theirs = describe_kind(part.level_units), describe_kind(self._series.level_units)
            raise InputError(f"{_KEY}: {part} lies on {ours}, but the data on {theirs}. Interpolate it.")
        rows, places = match_levels(part, wanted)
        if len(rows) < len(wanted) or (places is None and part.level_dims):
            raise InputError(f"{_KEY}: {part} lacks some of the data's levels, {wanted}.")
        return places and [place for _, place in sorted(zip(rows, places, strict=True))]

    def at(self, times: np.ndarray) -> np.ndarray:
        """Returns the climatology (..., F, H, W) at the times (...).

        It is NaN where the file has no value.
        """
        states = []
        for date in dates_of(times, self._series.calendar):
            where = {}
            for dim, values in self._axes.items():
                if (value := date.hour if dim == "hour" else date.dayofyr) not in values:
                    advice = (
                        "Complete the file, or avoid those times with data.start_hours and data.val_window."
                    )
                    raise InputError(f"{_KEY}: {self._path} has no {dim} {value}. {advice}")
                where[dim] = values.index(value)
            fields = []
            for part, levels in self._parts:
                picked = {dim: index for dim, index in where.items() if dim in part.dims}
                fields.append(part.read(self._files, 0, levels, **picked))
            states.append(np.concatenate(fields))
        return np.reshape(states, (*times.shape, *states[0].shape)).astype(np.float64)

"""A climatology in WeatherBench 2's layout: a field for each `dayofyear` and `hour`."""

import numpy as np

from runner.contracts import InputError
from runner.domains.weather.clock import dates_of
from runner.domains.weather.data.files import ARRAY_SUFFIXES, Files, find_files
from runner.domains.weather.data.joined import match_levels
from runner.domains.weather.data.names import plain_units, resolve
from runner.domains.weather.data.series import Series
from runner.domains.weather.data.stored import StoredVariable
from runner.domains.weather.form import Variables
from runner.domains.weather.options.data import FileOptions

_KEY = "data.climatology_file"


class ClimatologyFile:
    """It is read as it is needed."""

    def __init__(self, options: FileOptions, series: Series, outputs: Variables) -> None:
        self._files, self._series, self._outputs = Files(1, 0), series, outputs
        self._path = find_files(str(options.climatology_file), ARRAY_SUFFIXES, _KEY)[0]
        dataset = self._files[self._path][0]
        if "dayofyear" not in dataset.dims:
            raise InputError(f"{_KEY}: {self._path} has no axis `dayofyear`, only {', '.join(dataset.dims)}.")
        self._axes = {
            dim: dataset[dim].values.tolist() for dim in ("dayofyear", "hour") if dim in dataset.dims
        }
        first, self._parts = {dim: values[0] for dim, values in self._axes.items()}, []
        for name in outputs.spans:
            label, group = series.labels[name], "surf" if name in outputs.surf else "atmos"
            spellings = resolve(group, label, options.variable_name_mapping).spellings
            if (own := next((each for each in spellings if each in dataset.data_vars), None)) is None:
                raise InputError(
                    f"{_KEY}: {self._path} has no '{label}', only {', '.join(dataset.data_vars)}."
                )
            part = StoredVariable(dataset, self._path, own, first, series.grid.is_stations, spellings[own])
            self._parts.append((part, self._fitted(part, name)))
        self._files.close()

    def _fitted(self, part: StoredVariable, name: str) -> list[int] | None:
        """The places of the wanted levels."""
        grid, units = self._series.grid, self._series.units.get(name, "")
        if part.grid is None or not part.grid.is_close(grid):
            raise InputError(f"{_KEY}: {part} does not lie on the data's {grid.describe()}. Regrid it.")
        if part.factor == 1 and part.units and units and plain_units(part.units) != plain_units(units):
            raise InputError(f"{_KEY}: {part} is in {part.units}, but the data in {units}. Convert it.")
        wanted = self._outputs.levels if name in self._outputs.atmos else (None,)
        rows, places = match_levels(part, wanted)
        if len(rows) < len(wanted) or (places is None and part.level_dims):
            raise InputError(f"{_KEY}: {part} lacks some of the data's levels, {wanted}.")
        return places and [place for _, place in sorted(zip(rows, places, strict=True))]

    def at(self, times: np.ndarray) -> np.ndarray:
        """(...) seconds to (..., F, H, W). Where the file has no value it is NaN."""
        states = []
        for date in dates_of(times, self._series.calendar):
            where = {}
            for dim, values in self._axes.items():
                if (value := date.hour if dim == "hour" else date.dayofyr) not in values:
                    cure = (
                        "Score other times with data.start_hours and data.val_window, or complete the file."
                    )
                    raise InputError(f"{_KEY}: {self._path} has no {dim} {value}. {cure}")
                where[dim] = values.index(value)
            states.append(
                np.concatenate(
                    [
                        part.read(
                            self._files, 0, levels, **{d: i for d, i in where.items() if d in part.dims}
                        )
                        for part, levels in self._parts
                    ]
                )
            )
        return np.reshape(states, (*times.shape, *states[0].shape)).astype(np.float64)

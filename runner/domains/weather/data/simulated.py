"""A small atmosphere made on demand: waves carried around a globe, with levels and a daily cycle."""

import numpy as np

from runner.contracts import derive_key, fingerprint
from runner.domains.weather.clock import DAY, GREGORIAN, HOUR
from runner.domains.weather.data.series import Series
from runner.domains.weather.form import Variables
from runner.domains.weather.grid import Grid
from runner.domains.weather.options import SimulatedAtmosphereOptions

START = 946_684_800
"""The first time, 2000-01-01."""
NUM_WAVES = 16
WAVE_LIFE_DAYS = 3
AXIS_TILT = np.deg2rad(20)
CACHE_BYTES = 64e6


class SimulatedSeries(Series):
    """An atmosphere in which each level turns as a solid body about a tilted axis, faster aloft.

    It carries two tracers, for temperature and pressure. They are sums of waves whose amplitudes wander at
    random, so no function of the time alone can forecast them.
    """

    def __init__(self, options: SimulatedAtmosphereOptions, num_times: int) -> None:
        self._seed = options.seed
        self._cache: dict[int, np.ndarray] = {}
        surf, atmos = (tuple(sorted(set(names))) for names in (options.surf_vars, options.atmos_vars))
        levels = tuple(sorted(set(options.atmos_levels))) if atmos else ()
        self.variables = Variables(surf, atmos if levels else (), levels)
        self._places = self.variables.places_in(Variables(("2t", "msl"), ("t", "z"), levels))
        self.static_names = ("lsm",)
        self.labels = {name: name for name in self.variables.spans} | {"static_lsm": "lsm"}
        self.units = {"2t": "K", "msl": "Pa", "t": "K", "z": "m2 s-2"}
        self.times, self.calendar = START + np.arange(num_times) * round(options.lead_hours * HOUR), GREGORIAN
        rows, columns = options.num_latitudes, options.num_longitudes or 2 * options.num_latitudes
        self.grid = Grid(90 - 180 / rows * (np.arange(rows) + 0.5), 360 / columns * np.arange(columns))

        lat, self._lon = np.broadcast_arrays(np.deg2rad(self.grid.lat), np.deg2rad(self.grid.lon))
        self._warmth = np.cos(lat)
        x, y, z = self._warmth * np.cos(self._lon), self._warmth * np.sin(self._lon), np.sin(lat)
        self._land = (np.sin(4 * x + 1) + np.sin(3 * y) * np.cos(3 * z) > 0.4).astype(np.float64)
        cos, sin = np.cos(AXIS_TILT), np.sin(AXIS_TILT)
        self._points = np.stack([cos * x - sin * z, y, sin * x + cos * z]).reshape(3, -1).astype(np.float32)
        self._waves = 2 * np.random.default_rng(derive_key(self._seed, "waves")).normal(size=(NUM_WAVES, 3))
        self._pressures = np.array([1000.0, *levels])

    def static(self) -> np.ndarray:
        return self._land[None]

    def state(self, time: int) -> np.ndarray:
        """Returns a state. The first ones are cached: making them takes a tenth of a tiny model's step."""
        if (state := self._cache.get(time)) is None:
            state = self._simulate(time)
            if (len(self._cache) + 1) * state.nbytes <= CACHE_BYTES:
                self._cache[time] = state
        return state

    def _simulate(self, time: int) -> np.ndarray:
        days = (time - START) / DAY
        heat, mass = self._tracers(days)
        pressures = self._pressures[:, None, None]
        temperature = (250 + 45 * self._warmth) * (pressures / 1000) ** 0.19 + 4 * heat
        sun = self._warmth * np.cos(2 * np.pi * (days % 1 - 14 / 24) + self._lon)
        surface = [temperature[0] + (1 + 5 * self._land) * sun, 101_300 + 900 * mass[0]]
        geopotential = 287 * (235 + 35 * self._warmth) * np.log(1013 / pressures) + 700 * mass
        return np.concatenate([surface, temperature[1:], geopotential[1:]])[self._places]

    def fingerprint(self, times: np.ndarray) -> str:
        return fingerprint([self._seed, self.grid.shape, self.variables.fields, times.tolist()])

    def _tracers(self, days: float) -> np.ndarray:
        """Returns both tracers, (2, levels + 1, H, W), each with a variance near 1."""
        turns = np.deg2rad(48 + 0.06 * (1000 - self._pressures))[:, None] * days
        across = (self._waves[:, 0] + 1j * self._waves[:, 1]) * np.exp(1j * turns)
        waves = np.stack(np.broadcast_arrays(across.real, across.imag, self._waves[:, 2]), -1)
        phases = waves.astype(np.float32) @ self._points
        knot, fraction = divmod(days / WAVE_LIFE_DAYS, 1)
        earlier, later = (
            np.random.default_rng([self._seed, int(knot) + step]).normal(size=(2, 2, NUM_WAVES))
            for step in (0, 1)
        )
        amplitudes = earlier * np.cos(fraction * np.pi / 2) + later * np.sin(fraction * np.pi / 2)
        even, odd = (amplitudes / np.sqrt(NUM_WAVES)).astype(np.float32)
        return (even @ np.cos(phases) + odd @ np.sin(phases)).swapaxes(0, 1).reshape(2, -1, *self.grid.shape)

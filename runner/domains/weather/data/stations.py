"""Puts the reports of some stations at the places where a trained model has them."""

import logging
from collections.abc import Sequence

import numpy as np

from runner.contracts import InputError
from runner.domains.weather.data.series import Series, SeriesView
from runner.domains.weather.form import Variables
from runner.domains.weather.grid import Grid

log = logging.getLogger(__name__)


class AtStations(SeriesView):
    """Presents `series` on the stations `names` of `grid`, with NaN for the stations that it lacks."""

    def __init__(self, series: Series, names: Sequence[str], grid: Grid) -> None:
        super().__init__(series)
        given = {name: place for place, name in enumerate(np.ravel(series.station_names).tolist())}  # type: ignore[arg-type]
        if not given.keys() & names:
            raise InputError(
                f"data.path has none of the model's stations, such as {names[0]}. Check the spelling of "
                "their names."
            )
        for which, some in (
            ("have no reports", set(names) - given.keys()),
            ("are not the model's", given.keys() - names),
        ):
            if some:
                log.warning("%d stations %s, such as %s.", len(some), which, min(some))
        self._places = [given.get(name, -1) for name in names]
        self.grid, self.station_names, self.areas = grid, np.array(names), None

    def _moved(self, values: np.ndarray) -> np.ndarray:
        # A missing station has the place -1, which selects the column of NaN that is appended here.
        padded = np.pad(self._series.grid.unpack(values), ((0, 0), (0, 1)), constant_values=np.nan)
        return self.grid.pack(padded[:, self._places])

    def state(self, time: int) -> np.ndarray:
        return self._moved(self._series.state(time))

    def fields(self, time: int, variables: Variables) -> np.ndarray:
        return self._moved(self._series.fields(time, variables))

    def static(self) -> np.ndarray:
        values = self._series.static()
        return self._moved(values) if len(values) else np.empty((0, *self.grid.shape))

"""Presents each direction of a series as two variables, its sine and its cosine."""

from collections.abc import Mapping

import numpy as np

from runner.contracts import InputError, fingerprint
from runner.domains.weather.clock import format_time
from runner.domains.weather.data.series import Series, SeriesView
from runner.domains.weather.directions import split_variables, to_components
from runner.domains.weather.form import COMPONENTS, Variables, join_variables


class Components(SeriesView):
    """The `series` with the components of the directions in `turns`, which gives each one's full turn.

    `labels` and `units` have the directions as well as their components.
    """

    def __init__(self, series: Series, turns: Mapping[str, float]) -> None:
        super().__init__(series)
        self._turns = turns
        self.variables = split_variables(series.variables, turns)
        labels = {name + end: series.labels[name] + end for name in turns for end in COMPONENTS}
        if taken := labels.keys() & series.labels.keys():
            raise InputError(
                f"The variable '{min(taken)}' has the name that the sine or cosine of a direction gets. "
                "Leave out one of the two."
            )
        self.labels, self.units = series.labels | labels, series.units | dict.fromkeys(labels, "")
        self.absent = series.absent | {
            field.replace(name, name + end, 1)
            for field, (name, _) in zip(series.variables.fields, series.variables.members, strict=True)
            for end in COMPONENTS
            if name in turns and field in series.absent
        }

    def state(self, time: int) -> np.ndarray:
        return self._split(self._series.state(time), self._series.variables, time)

    def fields(self, time: int, variables: Variables) -> np.ndarray:
        joined = join_variables(variables, self._turns)
        return self._split(self._series.fields(time, joined), joined, time)

    def _split(self, values: np.ndarray, variables: Variables, time: int) -> np.ndarray:
        """Converts the directions, and refuses a code such as 999, which would pass for an angle."""
        for name in self._turns.keys() & variables.spans.keys():
            angles, turn = values[variables.spans[name]], self._turns[name]
            if (beyond := angles[np.abs(angles) > 1.001 * turn]).size:
                label, when = self.labels[name], format_time(time, self.calendar)
                raise InputError(
                    f"The direction '{label}' is {beyond[0]:g} at {when}, which is more than a full turn. If "
                    f"that marks a missing value, give 'data.valid_ranges={{{label}:[0,{turn:g}]}}'."
                )
        return to_components(values, variables, self._turns)

    def static(self) -> np.ndarray:
        return self._series.static()

    def fingerprint(self, times: np.ndarray) -> str:
        return fingerprint([self._series.fingerprint(times), dict(self._turns)])

"""Decides whether a climatology knows the season of the scored days.

If it does not, the seasonal cycle counts as skill in the ACC, and against the climatology.
"""

from collections.abc import Sequence

import numpy as np
import torch

from runner.domains.weather.clock import ClimatologySlots, model_hours
from runner.domains.weather.data.samples import States

HALF_MONTHS = 24
LONGEST_SEASON = 4
"""The half-months over which the seasonal cycle is small beside the weather."""


def parts_of_year(states: States, slots: ClimatologySlots) -> list[int]:
    """Returns the climatology's seasons in which the states lie, or their half-months if it has none."""
    parts = ClimatologySlots(slots.num_seasons if slots.num_seasons > 1 else HALF_MONTHS, 0, 24)
    hours = torch.from_numpy(model_hours(states.times, states.series.calendar))
    return parts.of(hours).unique().tolist()


def knows_season(slots: ClimatologySlots, trained: Sequence[int], scored: States) -> bool:
    """Tells whether a climatology that was measured in the `trained` parts of the year fits `scored`."""
    if slots.harmonics:
        return True
    parts = sorted({*trained, *parts_of_year(scored, slots)})
    if slots.num_seasons > 1:
        return len(parts) == len(trained)
    longest_gap = np.diff(parts, append=parts[0] + HALF_MONTHS).max()
    return HALF_MONTHS - longest_gap + 1 <= LONGEST_SEASON

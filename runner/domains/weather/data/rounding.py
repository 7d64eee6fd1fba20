"""Moves station reports at irregular minutes to whole steps (`data.round_minutes`)."""

import math
from typing import Any

import numpy as np

from runner.contracts import OptionError
from runner.domains.weather.options import StationDataOptions

MIN_SHARE_IN_STEP = 0.8
"""The share of the reports that rounding would keep, which exact times must keep to count as regular."""


def rounded(times: Any, minutes: int | None) -> Any:
    """Returns the whole step nearest to each time, counted from midnight UTC. None leaves the times alone.

    A time halfway between two steps goes to the later one, at which the report is already known.
    """
    if minutes is None:
        return times
    return (times + np.timedelta64(30 * minutes, "s")).dt.floor(f"{minutes}min")


def nearest_reports(reports: Any) -> Any:
    """Returns the report that is nearest to each station's `step`.

    Of two that are equally near, it takes the earlier one, and of two at one time, the first in the files.
    """
    ranks = np.lexsort((reports.time, (reports.time - reports.step).abs()))
    return reports.iloc[ranks].drop_duplicates(["station", "step"])


def refuse_irregular(reports: Any, options: StationDataOptions) -> None:
    """Refuses reports of which too few share a minute, since a sample needs times that match exactly."""
    minutes = math.gcd(round(options.lead_hours * 60), 60)
    if options.lead_months or not math.isclose(options.lead_hours * 60, round(options.lead_hours * 60)):
        return
    times = reports[["station", "time"]].drop_duplicates()
    steps = rounded(times.time, minutes)
    share = (times.time - steps).value_counts().max() / len(times.assign(time=steps).drop_duplicates())
    if share < MIN_SHARE_IN_STEP:
        examples = " and ".join(map(str, times.time[~(times.time - steps).duplicated()][:2]))
        raise OptionError(
            "data.round_minutes",
            None,
            f"the reports come at irregular minutes, such as {examples}. At most {share:.0%} of them share a "
            f"minute, so exact times leave few or incomplete samples. Set data.round_minutes={minutes} to "
            "take the report nearest to each step, or data.conventions=false to match times exactly.",
        )

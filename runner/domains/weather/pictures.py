"""Chooses what the plots of one source show."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from runner.domains.weather.clock import DAY, format_time
from runner.domains.weather.description import WeatherDescription
from runner.domains.weather.form import field_name
from runner.domains.weather.plots import draw_curves, draw_maps
from runner.domains.weather.scores import BASELINES, lead_suffix

MOST_STATIONS = 5


class _Shown(NamedTuple):
    place: int
    label: str
    units: str


def _shown(data: WeatherDescription) -> list[_Shown]:
    """Returns the fields to plot: the surface variables, and the others at `data.plot_levels`."""
    outputs, series = data.form.outputs, data.series
    levels = data.options.plot_levels or outputs.levels[len(outputs.levels) // 2 :][:1]
    return [
        _Shown(place, field_name(series.labels[name], level), series.units[name])
        for place, (name, level) in enumerate(outputs.members)
        if level is None or level in levels
    ]


def example_figures(
    data: WeatherDescription, examples: Sequence[Any], unobserved: np.ndarray
) -> dict[str, Figure]:
    """Draws maps of the first example, and for stations the series over all examples.

    Each example has its start time, and the truth and the forecast of the last step, both (F, H, W).
    `unobserved` marks the cells that had no value in training.
    """
    assert data.val is not None
    form, series, figures = data.form, data.series, {}
    times, truth, forecast = map(np.array, zip(*examples, strict=True))
    forecast = np.where(unobserved, np.nan, forecast)
    lead, start = form.describe_lead(data.val.steps), format_time(times[0], series.calendar)
    for place, label, units in _shown(data):
        stem, title = re.sub(r"[^\w-]", "_", label), f"{label}, {lead} after {start} UTC"
        figures[f"map_{stem}"] = draw_maps(truth[0, place], forecast[0, place], form.grid, title, units)
        if form.grid.is_stations:
            sides = {"observed": truth[:, place], f"forecast, {lead} ahead": forecast[:, place]}
            sides = {name: form.grid.unpack(values).reshape(len(times), -1) for name, values in sides.items()}
            days = (form.times_around(times, data.val.steps, series.calendar)[:, -1] - times[0]) / DAY
            panels = {}
            for cell in np.isnan(sides["observed"]).sum(0).argsort(kind="stable")[:MOST_STATIONS]:
                curves = {name: (days, values[:, cell]) for name, values in sides.items()}
                panels[series.describe_cell(cell)] = f"{label} {units}", curves
            figures[f"series_{stem}"] = draw_curves(panels, f"days after {start} UTC", from_zero=False)
    return figures


def metric_figures(
    data: WeatherDescription, scores: Mapping[str, float], num_members: int
) -> dict[str, Figure]:
    """Draws the RMSE against the lead time, and for an ensemble against the spread."""
    assert data.val is not None
    form, steps = data.form, range(data.val.steps)

    def curve(score: str, label: str) -> Any:
        keys = (f"{score}/{label}{lead_suffix(form.describe_lead, step)}" for step in steps)
        return np.array([scores.get(key, np.nan) for key in keys], float)

    leads = [(step + 1) * (form.lead_months or form.lead_hours) for step in steps]
    by_lead: dict[str, Any] = {}
    by_spread: dict[str, Any] = {}
    for _, label, units in _shown(data):
        errors = {"model": curve("rmse", label)} | {name: curve(f"{name}_rmse", label) for name in BASELINES}
        by_lead[label] = f"RMSE {units}", {name: (leads, values) for name, values in errors.items()}
        spread = curve("spread", label) * math.sqrt(1 + 1 / num_members)
        diagonal = [0, np.nan_to_num([spread, errors["model"]]).max()]
        by_spread[label] = (
            f"RMSE {units}",
            {"each lead": (spread, errors["model"]), "calibrated": (diagonal, diagonal)},
        )
    figures = {
        "score_by_lead": draw_curves(by_lead, f"lead time in {'months' if form.lead_months else 'hours'}")
    }
    if num_members > 1:
        figures["spread_and_error"] = draw_curves(by_spread, "spread · √(1 + 1/members)")
    return figures

"""Chooses what the plots of one source show."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from runner.domains.weather.clock import DAY, format_time
from runner.domains.weather.description import WeatherDescription
from runner.domains.weather.diagnostics import Example
from runner.domains.weather.form import field_name
from runner.domains.weather.plots import (
    MapStyle,
    draw_curves,
    draw_maps,
    draw_members,
    draw_rank_histograms,
    draw_spectra,
)
from runner.domains.weather.scores import BASELINES, lead_suffix

MAX_STATIONS = 5


class _Shown(NamedTuple):
    """A field to plot. `place` is its index among the outputs."""

    place: int
    label: str
    units: str
    turn: float
    """A full turn if the field is a direction, and else 0."""


def _shown(data: WeatherDescription) -> list[_Shown]:
    """Returns the fields to plot: the surface variables, and the others at `data.plot_levels`."""
    outputs, series = data.form.with_angles.outputs, data.series
    turns = dict(data.form.directions)
    levels = data.options.plot_levels or outputs.levels[len(outputs.levels) // 2 :][:1]
    return [
        _Shown(place, field_name(series.labels[name], level), series.units[name], turns.get(name, 0))
        for place, (name, level) in enumerate(outputs.members)
        if level is None or level in levels
    ]


def example_figures(
    data: WeatherDescription, examples: Sequence[Example], is_hidden: np.ndarray
) -> dict[str, Figure]:
    """Draws maps of the first example, and series, rank histograms and spectra over all examples.

    `is_hidden` marks the cells, (F, H, W), in which the forecast means nothing.
    """
    assert data.val is not None
    form, series, first, figures = data.form, data.series, examples[0], {}
    lead, start = form.describe_lead(data.val.steps), format_time(first.time, series.calendar)
    land = series.static()[form.static.index("lsm")] if "lsm" in form.static else None
    for shown in _shown(data):
        stem, title = re.sub(r"[^\w-]", "_", shown.label), f"{shown.label}, {lead} after {start} UTC"
        style = MapStyle(form.grid, title, shown.units, shown.turn, land)
        forecast, members = (
            np.where(is_hidden, np.nan, each)[..., shown.place, :, :]
            for each in (first.forecast, first.members)
        )
        figures[f"map_{stem}"] = draw_maps(first.truth[shown.place], forecast, style)
        if len(members) > 1:
            figures[f"members_{stem}"] = draw_members(first.truth[shown.place], members, style)
        if form.grid.is_stations:
            figures[f"series_{stem}"] = _station_series(data, examples, is_hidden, shown)
    return figures | _diagnostic_figures(data, examples)


def _station_series(
    data: WeatherDescription, examples: Sequence[Example], is_hidden: np.ndarray, shown: _Shown
) -> Figure:
    assert data.val is not None
    form, series, steps = data.form, data.series, data.val.steps
    times = np.array([example.time for example in examples])
    sides = {
        "observed": np.array([example.truth for example in examples]),
        f"forecast, {form.describe_lead(steps)} ahead": np.where(
            is_hidden, np.nan, [each.forecast for each in examples]
        ),
    }
    sides = {
        name: form.grid.unpack(each[:, shown.place]).reshape(len(times), -1) for name, each in sides.items()
    }
    days = (form.times_around(times, steps, series.calendar)[:, -1] - times[0]) / DAY
    panels = {}
    for cell in np.isnan(sides["observed"]).sum(0).argsort(kind="stable")[:MAX_STATIONS]:
        curves = {name: (days, values[:, cell]) for name, values in sides.items()}
        panels[series.describe_cell(cell)] = f"{shown.label} {shown.units}", curves
    return draw_curves(panels, f"days after {format_time(times[0], series.calendar)} UTC", from_zero=False)


def _diagnostic_figures(data: WeatherDescription, examples: Sequence[Example]) -> dict[str, Figure]:
    """Draws the rank histograms and the power spectra of the first and the last step."""
    assert data.val is not None
    leads = {data.form.describe_lead(step + 1): step for step in (0, data.val.steps - 1)}
    figures, title = {}, f"{len(examples)} forecasts"
    if examples[0].ranks is not None:
        ranks = np.sum([example.ranks for example in examples], 0)
        panels = {s.label: {lead: ranks[step, s.place] for lead, step in leads.items()} for s in _shown(data)}
        figures["rank_histograms"] = draw_rank_histograms(panels, title)
    if examples[0].power is not None:
        power, truth = np.mean([(example.power, example.true_power) for example in examples], 0)
        panels = {
            s.label: {"truth": truth[-1, s.place]}
            | {f"forecast, {lead}": power[step, s.place] for lead, step in leads.items()}
            for s in _shown(data)
        }
        figures["spectra"] = draw_spectra(panels, data.form.grid.shape[1], title)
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
    for _, label, units, _ in _shown(data):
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

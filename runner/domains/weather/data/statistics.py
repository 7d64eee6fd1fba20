"""Measures each field's mean and standard deviation, and the climatology, in one pass over the times."""

import json
import logging
import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from runner.contracts import Arrays, InputError, OptionError, Statistic, deviation, merge_moments, moments_of
from runner.domains.weather.clock import DAY, HOUR, YEAR_DAYS, ClimatologySlots, model_hours
from runner.domains.weather.data.samples import Sample, States
from runner.domains.weather.options.data import SampleOptions

log = logging.getLogger(__name__)

LONGEST_STEP_DAYS = 31
"""A longer pause is a hole in the data, and not its time step."""
MONTHS, USUAL_HARMONICS = 12, 3
FEWEST_MONTHS = (8, 11)
"""The months with data that one harmonic needs, and that more need. With fewer, a fit invents seasons."""
BYTES_PER_CLIMATOLOGY_VALUE = 24
"""Each value takes a count and a sum while it is measured, and then the mean."""


def choose_slots(states: States, options: SampleOptions, source: str) -> ClimatologySlots:
    """Chooses the seasons and times of day of a source's climatology, and logs the choice."""
    hours = np.unique(states.times // HOUR % 24).tolist()
    every = options.climatology_hours or math.gcd(24, *(hour - hours[0] for hour in hours))
    num_days = _days_covered(states.times)
    # Each time of day has its own means, so a season needs a sample at that time of day.
    periods = np.unique((states.times // HOUR - hours[0]) // every)
    per_year = np.bincount(periods % (24 // every)).max() * YEAR_DAYS[states.series.calendar] / num_days
    seasons = min(24, max(1, round(per_year))) if num_days >= 3 * 360 else 1
    slots = ClimatologySlots(options.climatology_seasons or seasons, hours[0], every)
    hours_of = torch.from_numpy(model_hours(states.times, states.series.calendar))
    by_month = np.bincount(ClimatologySlots(MONTHS, 0, 24).of(hours_of).numpy())
    months = _months_covered(by_month, options.climatology_weighs_months).item()
    smooth = ClimatologySlots(MONTHS, hours[0], every, options.climatology_harmonics or USUAL_HARMONICS)
    is_open = options.climatology_harmonics is None and not options.climatology_seasons and seasons == 1
    if options.climatology_harmonics and months < FEWEST_MONTHS[0]:
        problem = (
            f"training covers {months} months of the year, but a fit of harmonics needs {FEWEST_MONTHS[0]}. "
            "Unset it, or train on more months."
        )
        raise OptionError("data.climatology_harmonics", options.climatology_harmonics, problem)
    fits = months >= FEWEST_MONTHS[0] and _gigabytes(smooth, states) <= options.climatology_harmonics_gb
    slots = smooth if options.climatology_harmonics or (is_open and fits) else slots
    label = f" of {source}" if source else ""
    year = (
        f"up to {slots.harmonics} annual harmonic(s)" if slots.harmonics else f"{slots.num_seasons} season(s)"
    )
    log.info(
        "Climatology%s: %s and %d time(s) of day, from %d times that cover %d days.",
        *(label, year, slots.times_of_day, len(states), num_days),
    )
    if (size := _gigabytes(slots, states)) > options.max_memory_gb:
        raise InputError(
            f"The climatology ({slots.num_seasons} seasons, {24 // every} times of day) needs {size:.1f} "
            "GB in each process. Coarsen data.climatology_seasons or data.climatology_hours, or raise "
            "data.max_memory_gb."
        )
    return slots


def _months_covered(counts: np.ndarray, weighs_months: bool) -> np.ndarray:
    """Maps the number of values in each month of the year, (..., months), to the months covered, (..., 1).

    With `weighs_months`, a month counts by its share of a full month's values. Otherwise a window that
    reaches a day into a month would pass for covering it, and the harmonics would run wild in the gap.
    """
    present = np.count_nonzero(counts, -1, keepdims=True)
    if not weighs_months:
        return present
    # A full month has the lower quartile, since some months may come in more years than others.
    place = counts.shape[-1] - present + present // 4
    full = np.take_along_axis(np.sort(counts), place.clip(max=counts.shape[-1] - 1), -1)
    return np.minimum(1, counts / full.clip(min=1)).sum(-1, keepdims=True).round().astype(int)


def _gigabytes(slots: ClimatologySlots, states: States) -> float:
    cells = len(states.series.variables.fields) * math.prod(states.series.grid.shape)
    return 1e-9 * BYTES_PER_CLIMATOLOGY_VALUE * len(slots) * cells


def _days_covered(times: np.ndarray) -> int:
    """Counts the days that the times cover.

    Each day with data lasts until the next. Before a hole and at the end, it lasts for the usual step.
    """
    steps = np.diff(np.unique(times // DAY))
    usual = np.median(steps) if steps.size else 1
    return int(np.where(steps <= LONGEST_STEP_DAYS, steps, usual).sum() + usual)


def requests(states: States, slots: ClimatologySlots) -> list[Statistic]:
    """Returns the statistics to measure: the moments, then the sums of the climatology."""
    settings = {"fields": states.series.variables.fields}

    def measure_moments(samples: list[Sample]) -> Arrays:
        return {"moments": moments_of(np.stack([sample.states[0] for sample in samples]), (0, 2, 3))}

    def measure_climatology(samples: list[Sample]) -> Arrays:
        sums: Arrays = {}
        for times, (state,) in samples:
            key = f"slot_{slots.of(torch.from_numpy(model_hours(times, states.series.calendar))).item()}"
            sums[key] = sums.get(key, 0) + np.stack(
                [~np.isnan(state), np.nan_to_num(state)], dtype=np.float64
            )
        return sums

    return [
        Statistic(
            name="moments", source=states, settings=settings, measure=measure_moments, merge=merge_moments
        ),
        Statistic(
            name="climatology",
            source=states,
            settings=settings | slots.as_json(),
            measure=measure_climatology,
            merge=np.add,
        ),
    ]


class Climate:
    """The statistics of one source, in physical units.

    `moments` and `sums` are the results of `requests`. The locations and scales in `file` replace the
    measured ones. `weighs_months` is `data.climatology_weighs_months`.
    """

    def __init__(
        self,
        states: States,
        slots: ClimatologySlots,
        moments: Arrays,
        sums: Arrays,
        file: str | None,
        weighs_months: bool,
    ) -> None:
        series = states.series
        fields = series.variables.fields
        static = [f"static_{name}" for name in series.static_names]
        measured = np.concatenate([moments["moments"], moments_of(series.static(), (1, 2))], 1)
        for field, count in zip(fields + static, measured[0], strict=True):
            if not count and field not in series.absent:
                raise InputError(
                    f"'{field}' has no value in data.train_window. Leave it out, or move the window."
                )
        spread = deviation(measured)
        is_constant = spread <= 1e-12 * np.abs(measured[1])
        self.locations = dict(zip(fields + static, measured[1].tolist(), strict=True))
        self.scales = dict(zip(fields + static, np.where(is_constant, 1, spread).tolist(), strict=True))
        if file:
            self._read_normalisation(
                Path(file), [field for field in fields + static if field not in series.absent]
            )

        self.slots = slots
        count, total = sum(sums.values(), np.zeros((2, len(fields), *series.grid.shape)))
        self.unobserved: np.ndarray = count == 0
        """Marks the cells without any value, (F, H, W)."""
        overall = np.where(count > 0, total / np.maximum(count, 1), measured[1, : len(fields), None, None])
        self.means = np.repeat(overall[None], slots.num_rows, 0)
        """The table, (rows, F, H, W). An empty entry has its cell's overall mean, or else its field's."""
        by_slot = {int(key.removeprefix("slot_")): pair for key, pair in sums.items()}
        if slots.harmonics:
            hours = torch.from_numpy(model_hours(states.times, series.calendar))
            self._fit_harmonics(by_slot, hours, weighs_months)
        else:
            for slot, (count, total) in by_slot.items():
                np.divide(total, count, out=self.means[slot], where=count > 0)

    def at(self, hours: Tensor) -> np.ndarray:
        """Returns the climatology (..., F, H, W) at the times (...), which come from `model_hours`."""
        return self.slots.look_up([torch.from_numpy(self.means)], hours)[0].numpy()

    def _fit_harmonics(self, sums: dict[int, np.ndarray], hours: Tensor, weighs_months: bool) -> None:
        """Fits the harmonics to the monthly means by least squares, for each time of day and row of cells."""
        slots = self.slots
        waves, slot_of = slots.waves(hours).numpy(), slots.of(hours).numpy()
        table = self.means.reshape(waves.shape[1], slots.times_of_day, *self.means.shape[1:])
        table[1:] = 0
        order = (np.arange(len(table)) + 1) // 2
        for time_of_day in {slot % slots.times_of_day for slot in sums}:
            present = [slot for slot in sorted(sums) if slot % slots.times_of_day == time_of_day]
            design = np.stack([waves[slot_of == slot].mean(0) for slot in present])
            for field, row in np.ndindex(table.shape[2:4]):
                count, total = np.stack([sums[slot][:, field, row] for slot in present], -1)
                months = _months_covered(count, weighs_months)
                is_fitted = months >= np.array([1, *FEWEST_MONTHS])[order.clip(max=2)]
                used = design * is_fitted[:, None]
                normal = (
                    used.transpose(0, 2, 1) @ (used * count[..., None])
                    + np.eye(len(order)) * ~is_fitted[:, None]
                )
                fitted = np.linalg.solve(normal, used.transpose(0, 2, 1) @ total[..., None])[..., 0]
                np.copyto(table[:, time_of_day, field, row], fitted.T, where=is_fitted.T)

    def _read_normalisation(self, path: Path, fields: list[str]) -> None:
        try:
            given = json.loads(path.read_text(encoding="utf-8-sig"))
            for field in fields:
                key = field.removeprefix("static_")
                self.locations[field], self.scales[field] = (
                    float(given[p][key]) for p in ("locations", "scales")
                )
                if not (math.isfinite(self.locations[field]) and 0 < self.scales[field] < math.inf):
                    raise ValueError(f"'{key}' needs a finite location and a positive scale")
        except KeyError as error:
            raise InputError(
                f"data.normalisation_file: {path} lacks {error}. Give `locations` and `scales` for "
                f"{', '.join(field.removeprefix('static_') for field in fields)}."
            ) from None
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"data.normalisation_file: {path} cannot be used: {error}.") from error

"""What one pass over the training times tells: each field's mean and deviation, and the climatology."""

import json
import logging
import math
from pathlib import Path

import numpy as np
import torch

from runner.contracts import Arrays, InputError, Statistic, deviation, merge_moments, moments_of
from runner.domains.weather.clock import DAY, HOUR, YEAR_DAYS, Slots, model_hours
from runner.domains.weather.data.samples import Sample, States
from runner.domains.weather.data.series import Series
from runner.domains.weather.options.data import SampleOptions

log = logging.getLogger(__name__)

LONGEST_STEP_DAYS = 31
"""A longer pause is a hole in the data, and not its pace."""
BYTES_PER_CLIMATOLOGY_VALUE = 24
"""A count and a sum while measuring, and the mean."""


def choose_slots(states: States, options: SampleOptions, source: str) -> Slots:
    hours = np.unique(states.times // HOUR % 24).tolist()
    every = options.climatology_hours or math.gcd(24, *(hour - hours[0] for hour in hours))
    num_days = _days_covered(states.times)
    # Each time of day has its own means, so a season needs a sample at that time of day.
    periods = np.unique((states.times // HOUR - hours[0]) // every)
    per_year = np.bincount(periods % (24 // every)).max() * YEAR_DAYS[states.series.calendar] / num_days
    seasons = min(24, max(1, round(per_year))) if num_days >= 3 * 360 else 1
    slots = Slots(options.climatology_seasons or seasons, hours[0], every)
    log.info(
        "Climatology%s: %d season(s) and %d time(s) of day, from %d times that cover %d days.",
        f" of {source}" if source else "",
        slots.num_seasons,
        24 // every,
        len(states),
        num_days,
    )
    num_values = len(slots) * len(states.series.variables.fields) * math.prod(states.series.grid.shape)
    if (size := 1e-9 * BYTES_PER_CLIMATOLOGY_VALUE * num_values) > options.max_memory_gb:
        raise InputError(
            f"The climatology ({slots.num_seasons} seasons, {24 // every} times of day) needs {size:.1f} "
            "GB in each process. Coarsen data.climatology_seasons or data.climatology_hours, or raise "
            "data.max_memory_gb."
        )
    return slots


def _days_covered(times: np.ndarray) -> int:
    """Each day with data lasts until the next; before a hole and at the end, for the usual step."""
    steps = np.diff(np.unique(times // DAY))
    usual = np.median(steps) if steps.size else 1
    return int(np.where(steps <= LONGEST_STEP_DAYS, steps, usual).sum() + usual)


def requests(states: States, slots: Slots) -> list[Statistic]:
    """The moments, then the climatology."""
    settings = {"fields": states.series.variables.fields}

    def measure_moments(samples: list[Sample]) -> Arrays:
        return {"moments": moments_of(np.stack([sample.parts[0] for sample in samples]), (0, 2, 3))}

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
            settings=settings | vars(slots),
            measure=measure_climatology,
            merge=np.add,
        ),
    ]


class Climate:
    """The statistics of one source, in physical units."""

    def __init__(self, series: Series, slots: Slots, moments: Arrays, sums: Arrays, file: str | None) -> None:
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
            self._adopt(Path(file), [field for field in fields + static if field not in series.absent])

        self.slots = slots
        count, total = sum(sums.values(), np.zeros((2, len(fields), *series.grid.shape)))
        self.unobserved: np.ndarray = count == 0
        """(F, H, W)."""
        overall = np.where(count > 0, total / np.maximum(count, 1), measured[1, : len(fields), None, None])
        self.means = np.repeat(overall[None], len(slots), 0)
        """(slots, F, H, W). An empty entry has its cell's mean over all times, or else its field's."""
        for key, (count, total) in sums.items():
            np.divide(total, count, out=self.means[int(key.removeprefix("slot_"))], where=count > 0)

    def _adopt(self, path: Path, fields: list[str]) -> None:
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

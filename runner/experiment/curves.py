"""Averages the learning curves of a line's runs, over steps, samples or seconds."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

import numpy as np

from runner.report.metrics import LogEntry
from runner.report.plots import Curve
from runner.store.run_record import RunRecord
from runner.store.stored_run import starts_in

Axis = Literal["step", "samples", "seconds"]
Series = tuple[np.ndarray, np.ndarray]
"""Steps in rising order, and a value for each."""


def mean_curves(runs: Sequence[RunRecord], axis: Axis, first_step: int = 0) -> tuple[Curve, Curve]:
    """Returns the training loss and the validation objective, from the last entry at `first_step` on."""
    losses, objectives, clocks = [], [], []
    for run in runs:
        entries = run.run.rows
        losses.append(_series(entries, "train", ["loss"]))
        objectives.append(_series(entries, "val", run.objective_names or ()))
        if axis != "step":
            steps, values = _seconds(run, entries) if axis == "seconds" else _series(entries, "train", [axis])
            clocks.append((np.r_[0, steps], np.r_[0, values]))
    return _mean(losses, clocks, first_step), _mean(objectives, clocks, first_step)


def _series(entries: Sequence[LogEntry], split: str, names: Sequence[str]) -> Series:
    """Returns the mean of some metrics, at each step that has them all."""
    values = {}
    for entry in entries if names else ():
        if entry["split"] == split:
            with suppress(KeyError, TypeError, ValueError):
                values[int(entry["step"])] = sum(map(entry.__getitem__, names)) / len(names)
    steps = sorted(step for step, value in values.items() if math.isfinite(value))
    return np.array(steps, float), np.array([values[step] for step in steps], float)


def _seconds(run: RunRecord, entries: Sequence[LogEntry]) -> Series:
    """Returns the time that the updates took up to each entry. Validation, saving and pauses do not count."""
    steps, milliseconds = _series(entries, "train", ["time/step_ms"])
    lengths = np.diff(steps, prepend=0)
    durations = lengths * milliseconds
    starts = [start["step"] for start in starts_in(run.run.provenance)]
    for number, start in enumerate(starts):
        place = np.searchsorted(steps, start, side="right")
        if place < len(steps) and start <= min(starts[number:]):
            # This entry has timed only the steps since the start, of which the first is a slow warm-up.
            timed = steps[place] - start
            durations[place] = timed * milliseconds[place] + (lengths[place] - timed) * np.median(
                milliseconds
            )
    return steps, np.cumsum(durations) / 1e3


def _mean(many: Sequence[Series], clocks: Sequence[Series], first_step: int) -> Curve:
    """Averages over the steps that all runs span, so that a run which ends early causes no jump."""
    many = [series for series in many if len(series[0])]
    clocks = [clock for clock in clocks if len(clock[0]) > 1] or clocks[:1]
    if not many or any(len(steps) == 1 for steps, _ in clocks):
        return Curve(*np.empty((3, 0)))
    steps = np.unique(np.concatenate([steps for steps, _ in many]))
    start = max(*(own[0] for own, _ in many), steps[steps <= first_step].max(initial=0))
    steps = steps[(start <= steps) & (steps <= min(own[-1] for own, _ in many))]
    values = np.array([np.interp(steps, *series) for series in many])
    deviation = values.std(0, ddof=1) if len(many) > 1 else np.zeros(len(steps))
    x = np.mean([_at(steps, clock) for clock in clocks], 0) if clocks else steps
    return Curve(x, values.mean(0), deviation)


def _at(steps: np.ndarray, clock: Series) -> np.ndarray:
    """Returns the samples or seconds at any `steps`. Beyond the last log entry, it extrapolates linearly."""
    known, values = clock
    return np.where(steps <= known[-1], np.interp(steps, known, values), steps * values[-1] / known[-1])

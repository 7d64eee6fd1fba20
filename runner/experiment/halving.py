"""Successive halving (Jamieson and Talwalkar, 2016): trains jobs to a rung, and chooses those that go on.

A rung is a fraction of each job's own length. A job stops there, and its checkpoint is evaluated, since one
more validation within the run would change its log, its best models and what its callbacks see. The result
is kept in the job's summary. The choice is a function of the summaries alone, so a resumed sweep repeats it.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from runner.base.errors import InputError
from runner.config.options import OptionError
from runner.config.overrides import keys_of
from runner.config.settings import Settings
from runner.experiment.comparison import basis_of
from runner.experiment.launcher import Launcher
from runner.experiment.lines import cost, hashable, lines_of, mean_of
from runner.store.labels import relabel
from runner.store.run_directory import RunDirectory
from runner.store.run_record import RunRecord, read_record
from runner.store.stored_run import StoredRun


def divisors(factor: int) -> tuple[int, int]:
    """Returns the numbers by which a job's length is divided to give its rungs, in their order."""
    return factor**2, factor


def _rung_step(summary: Mapping[str, Any], steps: int | None, divisor: int) -> int | None:
    """Returns the step of a job's rung, or None if its length is not known yet. `steps` is the config's."""
    # `best.patience` and `resume.extend_to` change the summary's `total_steps`, but must not move the rungs.
    length = summary.get("planned_steps", summary.get("total_steps")) if steps is None else steps
    return None if length is None else math.ceil(length / divisor)


def train_to_rung(launcher: Launcher, settings: Settings, divisor: int) -> dict[str, Any]:
    """Trains a job to its rung, records its objective there, and returns its summary.

    It does only what is left of that. The job's own stop limits may stop it earlier.
    """
    directory, steps = RunDirectory(str(settings.run_dir)), settings.training.steps
    if steps is None and "planned_steps" not in directory.summary and not directory.is_finished:
        # The length depends on the data, so only a start of the job tells it.
        _record(directory, planned_steps=_train_until(launcher, settings, 0)["total_steps"])
    with directory.locked():  # No start would store the labels of a job that is dropped.
        relabel(directory, settings.as_dict(), keys_of(launcher.command))
    summary = directory.summary
    step = _rung_step(summary, steps, divisor)
    if step is None or directory.is_finished or str(step) in summary.get("rungs", {}):
        return summary
    summary = _train_until(launcher, settings, step)
    if summary["status"] == "stopped" and summary["step"] == step:
        objective = _evaluate(launcher, settings, summary)
        _record(directory, rungs=summary.get("rungs", {}) | {str(step): objective})
    return directory.summary


def _train_until(launcher: Launcher, settings: Settings, step: int) -> dict[str, Any]:
    limit = settings.training.stop_at_step
    training = replace(settings.training, stop_at_step=step if limit is None else min(step, limit))
    return launcher.train(
        replace(settings, training=training, logging=replace(settings.logging, plots=False))
    )


def _evaluate(launcher: Launcher, settings: Settings, summary: Mapping[str, Any]) -> float | None:
    """Returns the objective of the checkpoint at which a job has stopped."""
    if not (names := summary["objective_scores"]):
        return None
    if summary["objective_step"] == summary["step"] and "subset_samples" not in summary["val"]:
        return summary["objective"]
    metrics = launcher.start("evaluate", settings, source=settings.run_dir, weights="last", split="val")
    return mean_of([metrics.get(name) for name in names])


def _record(directory: RunDirectory, **entries: Any) -> None:
    if directory.config_file.exists():  # The lock would create a folder that was renamed anew.
        with directory.locked():
            directory.update_summary(**entries)


def refuse_early_amendments(configs: Mapping[Path, Mapping[str, Any]]) -> None:
    """Refuses `resume.*` keys while jobs are on their way, since they would act again at every rung."""
    for path, config in configs.items():
        summary = StoredRun(path).summary
        is_over = summary.get("status") in ("finished", "failed") or _is_dropped(summary)
        for key, value in config.get("resume", {}).items():
            if value and not is_over and len(summary.get("rungs", {})) < 2:
                problem = (
                    f"sweep.halving has yet to rank {path}. First resume the sweep without this key, and "
                    "then again with it."
                )
                raise OptionError(f"resume.{key}", value, problem)


def refuse_job_without_objective(job: StoredRun) -> None:
    """Raises an `InputError` if a job has shown that it has no validation data to be ranked on."""
    if job.summary.get("objective_scores") == []:
        raise InputError(
            f"sweep.halving ranks the jobs on their validation data, and {job.path} has none. Start a sweep "
            "with data.val in another folder, or add sweep.halving=null to train every job to its end."
        )


def mark(jobs: Iterable[Path], is_dropped: bool) -> None:
    """Notes in the summaries of stopped jobs whether they are dropped. A running job is left alone."""
    for job in map(RunDirectory, jobs):
        summary = job.summary
        if summary.get("status") == "stopped" and _is_dropped(summary) != is_dropped:
            with suppress(InputError):
                _record(job, dropped_at_step=summary["step"] if is_dropped else None)


def _is_dropped(summary: Mapping[str, Any]) -> bool:
    return summary.get("status") == "stopped" and summary.get("dropped_at_step") == summary["step"]


@dataclass
class RungResult:
    """Holds the outcome of one rung: which jobs go on. A job is named by its folder."""

    promoted: list[Path] = field(default_factory=list)
    dropped: list[Path] = field(default_factory=list)
    behind: list[Path] = field(default_factory=list)
    """The jobs that have not reached the rung, and were left out."""
    num_contests: int = 0
    """The number of different objectives. Jobs compete only with those that have the same one."""


def rank(jobs: Sequence[Path], failed: Collection[Path], divisor: int, factor: int) -> RungResult:
    """Ranks the `jobs` at a rung, and promotes one in `factor` of them, rounded up.

    Jobs that differ only in their seed count as one, with their mean objective. A job that has `failed`, or
    whose objective is not finite, is never promoted. A tie goes to the earlier job. A job that passed the
    rung without being ranked there goes on, and takes no other job's place.
    """
    ranking = RungResult()
    values: dict[RunRecord, float | None] = {}
    for job in filter(None, map(_as_planned, jobs)):
        summary = job.run.summary
        step = _rung_step(summary, job.experiment["training.steps"], divisor)
        value = _value_at(summary, step)
        if value is None and (job.run.path in failed or summary.get("status") == "failed"):
            value = math.nan
        if value is None and (step is None or job.step <= step):
            ranking.behind.append(job.run.path)
        else:
            values[job] = value
    contests: dict[Hashable, list[tuple[float, list[Path]]]] = defaultdict(list)
    num_hopeless = 0
    for line in lines_of(list(values), group=True):
        paths = [job.run.path for job in line.runs]
        if (mean := mean_of([values[job] for job in line.runs if values[job] is not None])) is None:
            ranking.promoted += paths
        elif math.isfinite(mean):
            contests[hashable(basis_of(line.runs))].append((cost(mean, line.runs[0].mode), paths))
        else:
            ranking.dropped += paths
            num_hopeless += 1
    ranking.num_contests = len(contests)
    for entries in contests.values():
        # A failed job may not have told its objective, so it counts only if there is no other contest.
        places = math.ceil((len(entries) + num_hopeless * (len(contests) == 1)) / factor)
        for place, (_, paths) in enumerate(sorted(entries, key=lambda entry: entry[0])):
            (ranking.promoted if place < places else ranking.dropped).extend(paths)
    return ranking


def _as_planned(path: Path) -> RunRecord | None:
    """Returns a job's record without what may change after its rungs, or None if it cannot be read."""
    job = read_record(StoredRun(path))
    if job.status == "damaged":
        return None
    experiment = {key: value for key, value in job.experiment.items() if not key.startswith("resume.")}
    return replace(job, status="stopped", experiment=experiment, code={})


def _value_at(summary: Mapping[str, Any], step: int | None) -> float | None:
    """Returns a job's objective at the rung `step`, which is NaN if not finite, or None if it has none."""
    values = dict(summary.get("rungs", {}))
    if step is not None and summary.get("status") == "finished" and summary["step"] <= step:
        values[str(step)] = summary.get("objective")
    if str(step) not in values:
        return None
    return math.nan if values[str(step)] is None else values[str(step)]

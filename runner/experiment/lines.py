"""Joins the runs that differ only in their seed into one line of a comparison."""

import re
import statistics
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from runner.base.fingerprint import fingerprint
from runner.store.run_record import INITIAL_WEIGHTS, RunRecord

ItemT = TypeVar("ItemT")
Keys = dict[str, Any]

CODE, DATA, PRETRAINED = "code", "data fingerprint", "init_from fingerprint"
"""The differences between runs that no config shows. A line holds them among its keys."""
DATA_KEY = re.compile(r"(tasks\.[^.]+\.)?data(\.|$)")
SEED_KEY = re.compile(rf"(?i)(seed|random_state)[^.]*$|^{INITIAL_WEIGHTS}$")
"""Matches the keys that may follow the run's seed."""
_NESTED = (dict, list, tuple)
BY_SEED = "by seed"
"""Stands for the values of a key that follows the run's seed, as `model.seed=${seed}` does."""


@dataclass(eq=False)
class Line:
    """Holds one line of a comparison: the runs of one experiment, with any seeds."""

    keys: Keys
    runs: list[RunRecord] = field(default_factory=list)

    @cached_property
    def counted(self) -> list[RunRecord]:
        """The first finished run of each seed. A reproduction or a copy is no further sample."""
        finished = [run for run in self.runs if run.is_finished]
        by_seed = grouped(finished, lambda run: run.experiment["seed"])
        return [min(same, key=lambda run: run.started) for same in by_seed]

    @cached_property
    def left_out(self) -> Counter[str]:
        """The number of runs that are not averaged, by their status. A finished one is `repeated`."""
        others = (run for run in self.runs if run not in self.counted)
        return Counter("repeated" if run.is_finished else run.status for run in others)

    @cached_property
    def _objectives(self) -> list[float]:
        return [run.objective for run in self.counted if run.objective is not None]

    @cached_property
    def mean(self) -> float | None:
        return mean_of(self._objectives)

    @cached_property
    def deviation(self) -> float | None:
        """The sample standard deviation of the objective over the seeds, if there are several."""
        return statistics.stdev(self._objectives) if len(self._objectives) > 1 else None

    @cached_property
    def best(self) -> RunRecord:
        """The counted run with the best objective. Without one, it is the run that has come furthest."""
        if self.mean is None:
            return min(self.counted or self.runs, key=lambda run: (-run.step, cost(run.objective, run.mode)))
        return min(self.counted, key=lambda run: cost(run.objective, run.mode))

    @cached_property
    def metrics(self) -> dict[str, float | None]:
        """The mean of each final metric over the counted runs. It is None if any of them lacks the metric."""
        names = dict.fromkeys(name for run in self.counted for name in run.metrics)
        return {name: mean_of([run.metrics.get(name) for run in self.counted]) for name in names}

    @property
    def seconds_per_step(self) -> float | None:
        return mean_of([run.seconds_per_step for run in self.counted or self.runs if run.seconds_per_step])


def cost(objective: float | None, mode: str) -> float:
    """Returns a number that is lower for a better objective."""
    if objective is None:
        return float("inf")
    return -objective if mode == "max" else objective


def mean_of(values: Sequence[Any]) -> float | None:
    """Returns the mean, or None if there is no value or one of them is None."""
    return None if not values or None in values else statistics.fmean(values)


def grouped(items: Iterable[ItemT], by: Callable[[ItemT], Any]) -> list[list[ItemT]]:
    """Groups the items for which `by` gives equal plain data, and keeps their order."""
    groups: dict[Hashable, list[ItemT]] = {}
    for item in items:
        groups.setdefault(hashable(by(item)), []).append(item)
    return list(groups.values())


def hashable(value: Any) -> Hashable:
    """Returns plain data in a form that can be the key of a dict."""
    if isinstance(value, dict):
        return frozenset([(k, hashable(v)) if type(v) in _NESTED else (k, v) for k, v in value.items()])
    return tuple(map(hashable, value)) if type(value) in _NESTED else value


def differing(many: Sequence[Mapping[str, Any]]) -> list[str]:
    """Returns the keys that do not have the same value in all of the mappings."""
    keys = dict.fromkeys(key for each in many for key in each)
    return [key for key in keys if any(each.get(key, ...) != many[0].get(key, ...) for each in many)]


def changed_code(runs: Iterable[RunRecord]) -> list[str]:
    """Returns the parts of the code of which the runs have different versions."""
    versions = {(part, version) for run in runs for part, version in run.code.items()}
    return sorted(part for part, count in Counter(part for part, _ in versions).items() if count > 1)


def lines_of(runs: Sequence[RunRecord], group: bool) -> list[Line]:
    """Returns a line for each experiment, or without `group` for each run."""
    keys = _keys_of(runs)
    if not group:
        return [Line(keys[run], [run]) for run in runs]
    _mark_keys_that_follow_the_seed(keys)
    for each in keys.values():
        del each["seed"]
    started = [run for run in runs if run.data]
    lines = [Line(keys[same[0]], same) for same in grouped(started, keys.__getitem__)]
    for run in (run for run in runs if not run.data):
        # Its data and code are not known yet.
        line = next((line for line in lines if keys[run].items() <= line.keys.items()), None)
        if line is None:
            lines.append(line := Line(keys[run]))
        line.runs.append(run)
    return lines


def _keys_of(runs: Sequence[RunRecord]) -> dict[RunRecord, Keys]:
    """Returns all that tells a run from another: its keys, data, pretrained weights and code."""
    changed, swept = changed_code(runs), _swept_machine_keys(runs)
    keys = {}
    for run in runs:
        keys[run] = run.experiment | {key: run.machine[key] for key in swept if key in run.machine}
        if run.data:
            keys[run][DATA] = fingerprint(run.data)[:8]
        if run.pretrained:
            keys[run][PRETRAINED] = str(run.pretrained)[:8]
        if versions := {part: run.code[part] for part in changed if part in run.code}:
            keys[run][CODE] = fingerprint(versions)[:8]
    return keys


def _swept_machine_keys(runs: Sequence[RunRecord]) -> list[str]:
    """Returns the machine keys that a sweep varies by themselves, as `multirun_sweeps=zero_stages` does."""
    swept: dict[str, None] = {}
    for same in grouped(runs, lambda run: run.experiment):
        for jobs in grouped(same, lambda run: run.run.sweep_folder) if len(same) > 1 else ():
            # A reproduction that was put into the sweep's folder has a name of its own.
            numbered = [job for job in jobs if job.run.path.name.isdecimal() or "=" in job.run.path.name]
            if jobs[0].run.sweep_folder:
                swept |= dict.fromkeys(differing([job.machine for job in numbered]))
    # The fingerprint says whether two paths hold the same data.
    return [key for key in swept if key not in ("tags", "note", "fork.parent") and not DATA_KEY.match(key)]


def _mark_keys_that_follow_the_seed(keys: Mapping[RunRecord, Keys]) -> None:
    """Puts `BY_SEED` in place of each further seed that changes if, and only if, the run's seed does."""
    seeds = set(filter(SEED_KEY.search, set().union(*keys.values())))

    def paths(run: RunRecord) -> Keys:
        return {key: value for key, value in run.machine.items() if DATA_KEY.match(key)}

    def without_seeds(run: RunRecord) -> Any:
        return [{key: value for key, value in run.experiment.items() if key not in seeds}, paths(run)]

    for runs in grouped(keys, without_seeds):
        for key in seeds - {"seed"}:
            pairs = {(keys[run]["seed"], hashable(keys[run].get(key))) for run in runs}
            if 1 < len(pairs) == len(dict(pairs)) == len({value for _, value in pairs}):
                # Each seed then has data of its own, unless the files have changed between two runs.
                has_own_data = DATA_KEY.match(key) and all(
                    len(grouped(same, lambda run: run.data)) == 1
                    for same in grouped((run for run in runs if run.data), lambda run: keys[run]["seed"])
                )
                for run in runs:
                    keys[run][key] = BY_SEED
                    if has_own_data and run.data:
                        keys[run][DATA] = f"{BY_SEED} {fingerprint(paths(run))[:8]}"

"""Ranks experiments by their objective, in one table for each set of runs whose objectives compare."""

import copy
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from runner.config.options import Options, option
from runner.config.recipes import options_class
from runner.experiment.lines import (
    CODE,
    DATA,
    DATA_KEY,
    PRETRAINED,
    SEED_KEY,
    Keys,
    Line,
    cost,
    differing,
    grouped,
    lines_of,
)
from runner.experiment.selection import Where, find_runs, selected
from runner.store.code_copy import CodeCopy
from runner.store.definitions import definition_digest
from runner.store.run_record import STATUSES, RunRecord

VALIDATION_DATA, SUBSET = "validation data", "validation samples"
CODE_OF = "code of "
"""Begins the name of a checksum of the user's class or function that a key names."""
_SCORING_KEY = re.compile(r"(tasks\.[^.]+\.)?(data|loss|metrics)(\.|$)|best\.(score|mode)|validation\.limit")
_EXPLAINED_BY = {
    "fork.new_length": "",
    "fork.first_seed": "",
    "fork.before": "",
    PRETRAINED: "init_from",
    DATA: DATA_KEY.pattern,
}
"""These keys get a column only if they differ between lines that agree in the columns of this pattern."""


class Ranking(Options):
    """Holds the options that `compare` and `runner.runs` share."""

    top: int | None = option(
        None, "Shows only this many of the best lines of each table. With null, it shows all.", minimum=1
    )
    where: Any = option(
        None,
        (
            "Keeps only the runs with these config values, such as `optimizer:AdamW` or "
            "`[tags:paper,start_lr:0.01]`."
        ),
    )
    group: bool = option(True, "Averages the runs that differ only in `seed`. With false, lists each run.")


@dataclass(eq=False)
class Table:
    """Holds the lines that have the same objective on the same validation data, best first."""

    objective_names: tuple[str, ...]
    mode: str
    basis: Keys
    """What the objective was measured on, and the keys that define it."""
    lines: list[Line]

    @property
    def objective(self) -> str:
        """The objective's name. With several tasks, the objective is the mean of one metric of each."""
        names = self.objective_names
        if len(names) < 2:
            return "".join(names)
        return f"mean {', '.join(dict.fromkeys(name.partition('/')[2] for name in names))}"

    @cached_property
    def _differing(self) -> list[str]:
        """The keys that differ between the lines, section by section. A class comes before its options."""
        found = differing([line.keys for line in self.lines])
        sections = [key.partition(".")[0] for key in found]
        return sorted(found, key=lambda key: (sections.index(key.partition(".")[0]), key.count(".")))

    @cached_property
    def defaults(self) -> list[str]:
        """The options that differ only because each class has a default of its own."""
        return [key for key in self._differing if self._num_values(key) > 1 and self._is_default(key)]

    @cached_property
    def columns(self) -> list[str]:
        """The keys that differ between the lines, except the options that merely come with another class."""
        keys = [line.keys for line in self.lines]
        plain = (key for key in self._differing if key not in _EXPLAINED_BY and key not in self.defaults)
        columns = list(filter(self._is_informative, plain))
        for key, pattern in _EXPLAINED_BY.items():
            known = [each for each in keys if key in each]
            if not _determines([column for column in columns if re.match(pattern, column)], key, known):
                columns.append(key)
        return columns

    def _num_values(self, key: str) -> int:
        return len(grouped((line.keys for line in self.lines if key in line.keys), lambda each: each[key]))

    def _is_default(self, key: str) -> bool:
        section, _, name = key.rpartition(".")
        having = (line.keys for line in self.lines if key in line.keys)
        return all(_defaults_of(str(each.get(section))).get(name, ...) == each[key] for each in having)

    def _is_informative(self, key: str) -> bool:
        """Tells whether a key needs a column: it says more than the classes of the lines do."""
        if self._num_values(key) > 1:
            return True
        # One value is left, which some lines lack. An empty list has given way to the keys of its items.
        has_items = any(each.startswith(f"{key}.") for each in self._differing)
        is_unset = all(line.keys.get(key) is None for line in self.lines)
        if key == CODE or is_unset or (has_items and self._is_empty(key)):
            return False
        classes = [
            each for each in self._differing if key.startswith(f"{each}.") and not self._is_empty(each)
        ]
        return not _determines(classes, key, [line.keys | {key: key in line.keys} for line in self.lines])

    def _is_empty(self, key: str) -> bool:
        return all(line.keys.get(key) in (None, [], {}) for line in self.lines)

    def is_near_first(self, line: Line) -> bool:
        """Tells whether a line's mean is no further from the first's than the larger of their deviations."""
        first = self.lines[0]
        deviations = [each.deviation for each in (first, line) if each.deviation is not None]
        if line is first or line.mean is None or first.mean is None or not deviations:
            return False
        return abs(line.mean - first.mean) <= max(deviations)


@cache
def _defaults_of(target: str) -> Keys:
    """Returns the defaults of a built-in class. A user's class is never imported."""
    declared = options_class(target) if target.startswith("runner.") else None
    return declared.defaults() if declared else {}


def _determines(columns: Sequence[str], key: str, many: Sequence[Keys]) -> bool:
    """Tells whether the mappings that agree in `columns` also agree in `key`."""
    groups = grouped(many, lambda each: [each.get(column, ...) for column in columns])
    return all(each[key] == same[0][key] for same in groups for each in same)


class Comparison:
    """Finds the runs at or below some folders, and ranks them in `tables`."""

    def __init__(self, folders: Sequence[Path], ranking: Ranking) -> None:
        self.ranking = ranking
        self.found = find_runs(folders)
        self.runs = selected(self.found, ranking.where)
        self.damaged = [run for run in self.found if run.status == "damaged"]
        lines = lines_of([run for run in self.runs if run.status != "damaged"], ranking.group)
        self.tables = _tables(lines)
        for table in self.tables:
            _show_paths(table.lines, with_machine_keys=not ranking.group)

    def shown(self, table: Table) -> list[Line]:
        """Returns the lines of a table that `top` leaves."""
        return table.lines[: self.ranking.top]

    def edges(self, table: Table) -> dict[str, str]:
        """Returns the numeric keys whose best value is the `lowest` or `highest` that was tried.

        A value counts as tried also if its runs have failed or were dropped, or if `where` leaves them out.
        """
        first = table.lines[0]
        if first.mean is None:
            return {}
        best = first.best.experiment
        keys = [key for key in table.columns if key in best and not SEED_KEY.search(key)]
        numeric = [key for key in keys if _is_number(best[key]) and not key.startswith("fork.")]
        elsewhere = {run for each in self.tables if each is not table for ln in each.lines for run in ln.runs}
        # A learning rate that was tried only with another optimizer says nothing about this one.
        fixed = {key: value for key, value in best.items() if not (_is_number(value) or value is None)}
        alike = [
            r.experiment for r in self.found if r not in elsewhere and fixed.items() <= r.experiment.items()
        ]
        edges = {}
        for key in numeric:
            tried = {each[key] for each in alike if _is_number(each.get(key))}
            # A learning rate or a weight of zero leaves nothing to try below it.
            if len(tried) > 1 and best[key] != 0 and best[key] in (min(tried), max(tried)):
                edges[key] = "lowest" if best[key] == min(tried) else "highest"
        return edges

    def records(self) -> list[dict[str, Any]]:
        """Returns plain data for each line that is shown, and for each damaged run."""
        columns = dict.fromkeys(key for table in self.tables for key in table.columns)
        records = [
            self._record(number, table, place, line, list(columns))
            for number, table in enumerate(self.tables, 1)
            for place, line in enumerate(self.shown(table), 1)
        ]
        for run in self.damaged:
            nowhere = Table((), "", {}, [Line({}, [run])])
            records.append(self._record(None, nowhere, 0, nowhere.lines[0], list(columns)))
        return copy.deepcopy(records)  # Runs share the lists among their values.

    def _record(
        self, number: int | None, table: Table, place: int, line: Line, columns: Sequence[str]
    ) -> dict[str, Any]:
        best = line.best
        left_out = (*STATUSES[1:], "repeated")
        notes = dict.fromkeys(note for run in line.runs if (note := run.machine.get("note")))
        return {
            "table": number,
            "rank": None if line.mean is None else place,
            **{key: line.keys.get(key) for key in columns},
            "objective": table.objective or None,
            "mode": table.mode if table.objective else None,
            "n": len(line.counted),
            "mean": line.mean,
            "deviation": line.deviation,
            "within_spread": table.is_near_first(line),
            "at_edge": list(self.edges(table)) if place == 1 else [],
            "run": best.name,
            "path": str(best.run.path),
            "status": best.status,
            "step": best.step,
            "runs": [run.name for run in line.counted],
            **{status.replace(" ", "_"): line.left_out[status] for status in left_out},
            "seconds_per_step": line.seconds_per_step,
            "tags": list(dict.fromkeys(tag for run in line.runs for tag in run.machine.get("tags") or ())),
            "note": "; ".join(map(str, notes)) or None,
            **line.metrics,
            "config": line.keys,
        }


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _tables(lines: Sequence[Line]) -> list[Table]:
    """Puts the lines whose objectives compare into one table, and sorts each table."""
    parts = [part for line in lines for part in _by_objective(line)]
    results = [part for part in parts if part.counted]
    bases = {line: basis_of(line.counted) for line in results}
    # An unfinished line goes with the runs that it will compare with. Those that know most come first.
    waiting = [part for part in parts if not part.counted]
    for line in sorted(waiting, key=lambda line: (line.best.objective_names is None, not line.best.data)):
        peer = next((other for other in bases if _is_scored_alike(line.best, other.best)), None)
        bases[line] = bases[peer] if peer else basis_of([line.best])
    tables = []
    for same in grouped(bases, bases.__getitem__):
        names, mode, basis = bases[same[0]]
        same.sort(key=lambda line: (cost(line.mean, mode), -line.best.step, cost(line.best.objective, mode)))
        tables.append(Table(names, mode, basis, same))
    return sorted(tables, key=lambda table: -len(table.lines))


def _by_objective(line: Line) -> Iterator[Line]:
    """Splits a line whose runs name different objectives, as after an edit to the task."""
    finished = [run for run in line.runs if run.is_finished]
    _, *others = grouped(finished, lambda run: [run.objective_names, run.mode, run.subset]) or [[]]
    yield Line(line.keys, [run for run in line.runs if not any(run in other for other in others)])
    yield from (Line(dict(line.keys), other) for other in others)


def basis_of(runs: Sequence[RunRecord]) -> tuple[tuple[str, ...], str, Keys]:
    """Returns what two lines must have in common for their objectives to be comparable."""
    run = runs[0]
    names = run.objective_names or ()
    # A line has several sets of validation data if its split follows the seed.
    data = sorted({_validation_data(each) for each in runs})
    basis: Keys = {VALIDATION_DATA: data}
    if subset := run.subset if run.is_finished else run.machine.get("validation.limit"):
        basis[SUBSET] = subset
    # A name such as `loss` or `accuracy` means only what the config makes it mean.
    words = {word for name in names for word in name.split("/")}
    sections = [rf"metrics\.{re.escape(word)}" for word in words]
    if "loss" in words:
        sections += ["loss", r"training\.weighting"]
    defining = re.compile(rf"(tasks\.[^.]+\.)?({'|'.join(sections)})(\.|$)")
    for key, value in run.experiment.items():
        if defining.match(key) and not SEED_KEY.search(key):
            basis[key] = value
            if digest := _code_behind(run, value):
                basis[CODE_OF + key] = digest
    return names, run.mode, basis


def _code_behind(run: RunRecord, value: Any) -> str | None:
    """Returns a digest of the user's class or function that a key's value names, if it names one."""
    if not isinstance(value, str) or value.startswith(("runner.", "torch.")) or not run.code:
        return None
    return run.code.get(value, "")[:8] or definition_digest(CodeCopy(run.run.path), value)


def _validation_data(run: RunRecord) -> tuple[tuple[str, str], ...]:
    return tuple(sorted(each for each in run.data.items() if each[0].rpartition("/")[2] == "val"))


def _is_scored_alike(run: RunRecord, other: RunRecord) -> bool:
    """Tells whether an unfinished run will have the same objective as `other`, as far as is known."""
    if not run.data:
        changed = differing([run.experiment | run.machine, other.experiment | other.machine])
        return not any(map(_SCORING_KEY.match, changed))
    if run.objective_names is None:
        if any(run.experiment[key] != other.experiment[key] for key in ("best.score", "best.mode")):
            return False
        run = replace(run, objective_names=other.objective_names, mode=other.mode)
    return basis_of([run]) == basis_of([replace(other, status=run.status)])


def _show_paths(lines: Sequence[Line], with_machine_keys: bool) -> None:
    """Adds the machine keys that say more than a fingerprint does, or that tell two listed runs apart."""
    changed = differing([line.best.machine for line in lines])
    has_other_data = len({line.keys[DATA] for line in lines if DATA in line.keys}) > 1
    added = [key for key in changed if DATA_KEY.match(key)] if has_other_data else []
    for same in grouped(lines, lambda line: line.keys) if with_machine_keys else ():
        added += [
            key for key in differing([line.best.machine for line in same]) if key not in ("tags", "note")
        ]
    for line in lines:
        line.keys |= {key: line.best.machine[key] for key in added if key in line.best.machine}


def runs(
    *paths: str | os.PathLike[str], top: int | None = None, where: Where = None, group: bool = True
) -> list[dict[str, Any]]:
    """Ranks the runs in some folders, and returns the data behind `python -m runner compare`.

    Runs that differ only in their seed are averaged into one line. Neither torch nor your code is imported.

    Args:
        *paths: Run directories, or folders with runs at any depth. The default is the working directory.
        top: Keeps only this many of the best lines of each table.
        where: Keeps only the runs with these config values, such as `{"optimizer": "AdamW"}`. It may also be
            a string as on the command line, such as `"optimizer:AdamW"`.
        group: With `False`, each run is a line of its own.

    Returns:
        A dict for each line, best first, which suits `pandas.DataFrame`. It has the config keys that differ
            between the lines, the objective's `mean` and `deviation` over `n` seeds, the best run's `path`,
            and the metrics as `val/NAME`. Only lines with the same `table` have comparable objectives.

    Raises:
        InputError: If a path holds no run, or if no run matches `where`.

    Example:
        ```python
        import runner

        best = runner.runs("runs")[0]
        model = runner.load(best["path"])
        ```
    """
    folders = [Path(path).expanduser().resolve() for path in paths or ["."]]
    return Comparison(folders, Ranking(top=top, where=where, group=group)).records()

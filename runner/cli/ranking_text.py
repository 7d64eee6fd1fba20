"""Formats a comparison as text: its tables, the notes below them, and the labels of its plot."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from runner.cli.columns import Column, laid_out, wrapped
from runner.experiment.comparison import CODE_OF, SUBSET, VALIDATION_DATA, Comparison, Table
from runner.experiment.lines import (
    BY_SEED,
    CODE,
    DATA,
    DATA_KEY,
    SEED_KEY,
    Line,
    changed_code,
    differing,
    grouped,
)
from runner.experiment.selection import short_key
from runner.store.run_record import STATUSES, as_text

_OTHER_METRICS = 3
_MOST_NAMES = 5
_WORDS = {"running": "running or killed", "dropped": "dropped by halving", "planned": "not started"}


def report(comparison: Comparison, width: int) -> Iterator[str]:
    """Yields the lines that the command prints."""
    for table in comparison.tables:
        if len(comparison.tables) > 1:
            yield from wrapped(heading(table, comparison.tables), width)
        lines = comparison.shown(table)
        remarks = [_remark(table, line, comparison.ranking.group) for line in lines]
        yield from laid_out(_columns(table, lines, comparison.ranking.group), remarks, width)
        for note in _notes(comparison, table):
            yield from wrapped(note, width)
        yield ""
    for note in _counts(comparison):
        yield from wrapped(note, width)


def heading(table: Table, tables: Sequence[Table]) -> str:
    """Names a table's objective and data, and what sets it apart from the others with that objective."""
    keys = table.lines[0].keys
    title = table.objective or ("No validation" if table.lines[0].counted else "Not validated yet")
    data = _cells([keys["data"]])[0] if keys.get("data") else ", ".join(keys.get("tasks (order)", ()))
    rivals = [each for each in tables if each.objective == table.objective]
    described = [_description(each) for each in rivals]
    own = described[rivals.index(table)]
    apart = [key for key in differing(described) if key in own and key != "data"]
    # The options of a class that only this table has would say nothing more than its name.
    apart = [key for key in apart if "." not in key or len({str(d[key]) for d in described if key in d}) > 1]
    for key in [key for key in apart if key.startswith(CODE_OF)]:
        named = key.removeprefix(CODE_OF)
        if all(other.get(key) == own[key] for other in described if other.get(named) == own[named]):
            apart.remove(key)  # Another class has other code in any case.
    if any(
        other is not own
        and all(other.get(key) == own[key] for key in apart)
        and other.get("data") == own.get("data")
        for other in described
    ):
        apart.append(VALIDATION_DATA)
        own[VALIDATION_DATA] = (
            "+".join(d[:8] for each in table.basis[VALIDATION_DATA] for _, d in each) or "unknown"
        )
    details = [f"{key}={_cells([own[key]])[0]}" for key in apart]
    return ", ".join([f"{title} on {data}", *details]) + ":"


def _description(table: Table) -> dict[str, Any]:
    """Returns the keys that define the objective, as far as all lines of a table agree in them."""
    many = [line.best.machine | line.keys for line in table.lines]
    varied = {*differing(many), DATA}
    common = {key: value for key, value in many[0].items() if DATA_KEY.match(key) and key not in varied}
    basis = {key: value for key, value in table.basis.items() if key != VALIDATION_DATA}
    return common | basis | {"best.mode": table.mode}


def key_columns(table: Table, lines: Sequence[Line]) -> list[Column]:
    """Returns a column for each key in which the table's lines differ."""
    known = {key for line in table.lines for key in line.keys | line.best.machine}
    columns = []
    for key in table.columns:
        # These would be misread without their section.
        is_whole = (
            SEED_KEY.search(key) or key.startswith(("fork.", "resume.")) or key.endswith(("train", "path"))
        )
        name = (
            key if is_whole else short_key(key, known, taken=("n", "run", "step", "status", table.objective))
        )
        columns.append(Column(name, _cells([line.keys.get(key, ...) for line in lines]), "fold"))
    return columns


def _columns(table: Table, lines: Sequence[Line], is_grouped: bool) -> list[Column]:
    keys, names = key_columns(table, lines), [line.best.name for line in lines]
    taken = [column.heading for column in keys]

    def title(metric: str) -> str:
        return f"val/{metric}" if metric in taken else metric

    results = [Column(title(table.objective), _objectives(lines))] if table.objective else []
    metrics = dict.fromkeys(name for line in lines for name in line.metrics if name.startswith("val/"))
    hidden = [table.objective, "subset_samples"]
    for name in [name for name in metrics if name[4:] not in hidden][:_OTHER_METRICS]:
        results.append(
            Column(title(name[4:]), _numbers([line.metrics.get(name) for line in lines], 4, 4), "drop")
        )
    results.append(Column("s/step", _numbers([line.seconds_per_step for line in lines], 3, 3), "drop"))
    labels = []
    for key in ("tags", "note"):
        texts = [", ".join(_labels(line, key)) or "-" for line in lines]
        if set(texts) != {"-"}:
            labels.append(Column(key, texts, "fold"))
    if is_grouped:
        counts = Column("n", [str(len(line.counted)) for line in lines])
        return [*keys, counts, *results, Column("best run", names), *labels]
    status = Column("status", [line.best.status for line in lines])
    steps = Column("step", [str(line.best.step) for line in lines])
    return [Column("run", names), *keys, status, steps, *results, *labels]


def _labels(line: Line, key: str) -> dict[str, None]:
    values = (run.machine.get(key) or [] for run in line.runs)
    return dict.fromkeys(
        str(each) for value in values for each in (value if isinstance(value, list) else [value])
    )


def _objectives(lines: Sequence[Line]) -> list[str]:
    """Returns each line's mean and deviation as text."""
    has_spread = any(line.deviation for line in lines)
    means = _numbers([line.mean for line in lines], most=4 if has_spread else 6)
    return [
        mean if line.deviation is None else f"{mean} ± {line.deviation:.2g}"
        for mean, line in zip(means, lines, strict=True)
    ]


def _numbers(values: Sequence[float | None], fewest: int = 4, most: int = 6) -> list[str]:
    """Formats numbers with as many digits as it takes to tell them apart, within these limits."""

    def texts(digits: int) -> list[str]:
        return ["-" if value is None else f"{value:.{digits}g}" for value in values]

    count = len(set(texts(most)))
    return next(texts(digits) for digits in range(fewest, most + 1) if len(set(texts(digits))) == count)


def _cells(values: Sequence[Any]) -> list[str]:
    """Formats one key's values, without the modules or folders that they share. `...` is no value."""
    floats = [value for value in values if isinstance(value, float)]
    texts = {value: value for value in values if isinstance(value, str)}
    classes = {t: t.rpartition(".")[2] for t in texts if all(map(str.isidentifier, t.split(".")))}
    classes = {text: name for text, name in classes.items() if name[0].isupper()}
    short = texts | {text: name for text, name in classes.items() if [*classes.values()].count(name) == 1}
    if len(paths := [text for text in texts if text.startswith("/")]) > 1:
        folder = os.path.commonpath([os.path.split(path)[0] for path in paths]).rstrip("/")
        short |= {path: f"…{path.removeprefix(folder)}" for path in paths if folder}
    numbers = dict(zip(floats, _numbers(floats, 4, 17), strict=True))

    def cell(value: Any) -> str:
        if isinstance(value, str | float):
            return short[value] if isinstance(value, str) else numbers[value]
        return "-" if value is ... else as_text(value)

    return [cell(value) for value in values]


def _remark(table: Table, line: Line, is_grouped: bool) -> str:
    remarks = ["within the spread of the first"] if table.is_near_first(line) else []
    if is_grouped and line.left_out:
        remarks.append(", ".join(f"{count} {status}" for status, count in line.left_out.items()))
    if not line.counted and line.best.step:
        best = line.best
        if best.objective is not None:
            what = "best run" if is_grouped else "so far"
            remarks.append(f"{what} {best.objective:.4g} at step {best.objective_step}")
        elif is_grouped:
            remarks[-1] += f" at step {best.step}"
    return "; ".join(remarks)


def _notes(comparison: Comparison, table: Table) -> Iterator[str]:
    """Yields what a reader must know before trusting a table's order."""
    first, hidden = table.lines[0], len(table.lines) - len(comparison.shown(table))
    if first.mean is not None:
        what = f"The mean of {', '.join(table.objective_names)}" if len(table.objective_names) > 1 else ""
        samples = f", on a subset of {table.basis[SUBSET]} samples" if SUBSET in table.basis else ""
        direction = "higher" if table.mode == "max" else "lower"
        more = f" top={comparison.ranking.top} hides {hidden} of {len(table.lines)} lines." if hidden else ""
        yield f"{what or table.objective}{samples}: {direction} is better.{more}"
    elif hidden:
        yield f"top={comparison.ranking.top} hides {hidden} of {len(table.lines)} lines."
    if first.mean is not None and len(first.counted) < (most := max(len(ln.counted) for ln in table.lines)):
        yield f"The first line rests on fewer seeds than others: {len(first.counted)} against {most}."
    for key, edge in comparison.edges(table).items():
        value, beyond = _cells([first.keys[key]])[0], "lower" if edge == "lowest" else "higher"
        yield f"The best {key}, {value}, is at the edge of the swept range. Try a {beyond} one."
    for section in grouped(table.defaults, lambda key: key.rpartition(".")[0]):
        names = ", ".join(key.rpartition(".")[2] for key in section)
        yield f"Each {section[0].rpartition('.')[0]} has its own default of {names}."
    if CODE in table.columns:
        yield f"The code differs in {', '.join(changed_code(r for ln in table.lines for r in ln.runs))}."
    following = dict.fromkeys(
        key for line in table.lines for key, value in line.keys.items() if value is BY_SEED
    )
    if following:
        yield f"These keys follow the seed, and are averaged over: {', '.join(following)}."


def _counts(comparison: Comparison) -> Iterator[str]:
    """Yields the number of runs of each status, and names those that need attention."""
    runs = comparison.runs
    counts: Mapping[str, int] = Counter(run.status for run in runs)
    parts = []
    for status in filter(counts.get, STATUSES):
        names = [run.name for run in runs if run.status == status]
        listed = ", ".join([*names[:_MOST_NAMES], *["..."] * (len(names) > _MOST_NAMES)])
        where = f" ({listed})" if status in ("failed", "not finite") else ""
        parts.append(f"{counts[status]} {_WORDS.get(status, status)}{where}")
    total = f"{len(runs)} of {len(comparison.found)}" if len(runs) < len(comparison.found) else len(runs)
    yield f"{total} {'run' if total == 1 else 'runs'}: {', '.join(parts)}."
    if repeated := sum(line.left_out["repeated"] for table in comparison.tables for line in table.lines):
        yield f"Repeated runs ({repeated}) have the keys and seed of an earlier run, so n leaves them out."
    for run in comparison.damaged:
        yield f"Left out: {run.name}. {run.problem}"

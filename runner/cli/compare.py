"""Implements the command `compare`, which ranks runs and plots their learning curves."""

import csv
import json
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from runner.base.errors import InputError
from runner.cli import overrides, ranking_text
from runner.cli.columns import printable
from runner.config.options import OptionError, option
from runner.experiment.comparison import Comparison, Ranking, Table
from runner.experiment.launcher import Launcher
from runner.store.run_record import as_text
from runner.store.stored_run import SWEEP_FILE

_LINES_IN_PICTURE = 8
_TABLES_IN_PICTURE = 4


class CompareOptions(Ranking):
    """Holds the options of the command `compare`."""

    format: Literal["table", "csv", "json"] = option(
        "table", "The form of the output: `table`, `csv` or `json`."
    )
    x: Literal["step", "samples", "seconds"] = option(
        "step", "The x axis of the curves: `step`, `samples` or `seconds` of training."
    )
    plot: str | Literal[False] | None = option(
        None,
        "The image file for the curves, or false for none. With null, it is `compare.png`, in the sweep's "
        "folder or else in the working directory.",
    )

    def check(self) -> None:
        if self.plot is False and self.x != "step":
            raise OptionError("x", self.x, "it applies to the picture. Leave out x or plot=false.")


def compare(paths: list[Path], keys: dict[str, Any], launcher: Launcher) -> int:
    """Ranks the runs at or below `paths`, and plots the learning curves of the best."""
    # Of any other key the last value counts, but a forgotten condition would change the answer.
    if len(conditions := [each for each in launcher.command if each.startswith("where=")]) > 1:
        keys["where"] = [overrides.parse([each])["where"] for each in conditions]
    options = CompareOptions.parse(keys)
    comparison = Comparison(paths, options)
    if options.format == "json":
        print(json.dumps(comparison.records(), indent=2, allow_nan=False))
    elif options.format == "csv":
        _print_csv(comparison.records())
    else:
        print(*ranking_text.report(comparison, shutil.get_terminal_size((100, 0)).columns), sep="\n")
    if options.plot is not False and comparison.tables:
        is_one_sweep = len(paths) == 1 and (paths[0] / SWEEP_FILE).exists()
        picture = Path(options.plot or (paths[0] if is_one_sweep else Path.cwd()) / "compare.png")
        _plot(comparison, options, picture)
        part = f" (the first {_TABLES_IN_PICTURE} tables)" * (len(comparison.tables) > _TABLES_IN_PICTURE)
        stream = sys.stdout if options.format == "table" else sys.stderr
        print(printable(f"Curves{part}: {picture}"), file=stream)
    return 0


def _print_csv(records: Sequence[dict[str, Any]]) -> None:
    names = dict.fromkeys(name for record in records for name in record if name != "config")
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(_csv_cell, names))
    for record in records:
        record |= {name: ", ".join(map(str, record[name])) for name in ("at_edge", "runs", "tags")}
        writer.writerow(_csv_cell(record.get(name)) for name in names)


def _csv_cell(value: Any) -> Any:
    """Returns a number as it is, and other values as text that a spreadsheet does not run as a formula."""
    if value is None or type(value) in (int, float):
        return value
    # Where the separator is a semicolon, a spreadsheet begins a new cell after each one.
    parts = printable(as_text(value)).split(";")
    return ";".join(f"'{part}" if part.lstrip(' "').startswith(tuple("=+-@")) else part for part in parts)


def _plot(comparison: Comparison, options: CompareOptions, path: Path) -> None:
    from runner.report.plots import compared_curves  # matplotlib is slow to import.

    rows = []
    for table in comparison.tables[:_TABLES_IN_PICTURE]:
        is_alone = len(comparison.tables) == 1
        title = table.objective if is_alone else ranking_text.heading(table, comparison.tables).rstrip(":")
        rows.append((printable(f"Validation {title}"), _curves_of_best(comparison, table, options)))
    figure = compared_curves(rows, "seconds of training" if options.x == "seconds" else options.x)
    try:
        figure.savefig(path.expanduser(), dpi=110)
    except (OSError, ValueError) as error:
        raise InputError(f"plot={path} cannot be written ({error}). Choose another.") from error


def _curves_of_best(comparison: Comparison, table: Table, options: CompareOptions) -> list[Any]:
    """Returns the label and the curves of each of a table's best lines."""
    from runner.experiment.curves import mean_curves
    from runner.report.plots import Contestant

    lines = [line for line in comparison.shown(table) if line.best.step][:_LINES_IN_PICTURE]
    columns = [each for each in ranking_text.key_columns(table, lines) if len(set(each.cells)) > 1]
    drawn = {run.run.path for line in lines for run in line.counted or [line.best]}
    contestants = []
    for row, line in enumerate(lines):
        best, count = line.best, len(line.counted)
        keys = [
            f"{each.heading}={each.cells[row]}" for each in columns if each.cells[row] not in ("-", "null")
        ]
        detail = f"n={count}" if count > 1 else best.name if count else f"{best.name}, {best.status}"
        # A fork's log begins with its parent's, which it would hide.
        has_parent = Path(best.machine.get("fork.parent") or "") in drawn
        first_step = best.experiment["fork.step"] if has_parent else 0
        curves = mean_curves(line.counted or [best], options.x, first_step)
        label = printable(" ".join([f"{row + 1}.", f"({detail})", *keys]))
        contestants.append(Contestant(label, *curves, is_finished=bool(count)))
    return contestants

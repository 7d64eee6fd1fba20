"""`compare`: a table of what differs between runs, with their scores and times, and their curves."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runner.base.errors import InputError
from runner.cli import sweeps
from runner.config.options import Options, option
from runner.report.metrics import read_rows
from runner.store.run_directory import RunDirectory

_MOST_SCORES = 4


class CompareOptions(Options):
    plot: str | None = option(None, "The picture to write; null is `compare.png` in a sweep, or else here.")


def compare(paths: list[Path], keys: dict[str, Any], launcher: object) -> int:
    options = CompareOptions.parse(keys)
    directories = [directory for path in paths for directory in _runs_in(path)]
    root = Path(os.path.commonpath([directory.path.parent for directory in directories]))
    runs = {str(directory.path.relative_to(root)): directory for directory in directories}
    summaries = {name: directory.read_summary() for name, directory in runs.items()}
    objectives = list(
        dict.fromkeys(name for s in summaries.values() for name in s.get("objective_scores", ()))
    )
    others = [name for summary in summaries.values() for name in summary.get("val", ())]
    scores = list(dict.fromkeys(objectives + others))[: max(_MOST_SCORES, len(objectives))]
    configs = {name: _keys(directory) for name, directory in runs.items()}
    differing = _differing_keys([config for config in configs.values() if config])

    table = [["run", *differing, "status", "step", *scores, "s/step"]]
    for name, summary in summaries.items():
        cells = [name, *(configs[name].get(key) for key in differing)]
        cells += [summary.get("status", "planned"), summary.get("step", 0)]
        cells += [*(summary.get("val", {}).get(score) for score in scores), summary.get("seconds_per_step")]
        table.append(list(map(_cell, cells)))
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())

    shown = [key.rpartition(".")[2] for key in differing[:2]]
    labels = {row[0]: "  ".join([row[0], *map("{}={}".format, shown, row[1:])]) for row in table[1:]}
    home = paths[0] if len(paths) == 1 and sweeps.read_sweep(paths[0]) else Path.cwd()
    _plot(
        {labels[_cell(name)]: run for name, run in runs.items()},
        objectives,
        Path(options.plot or home / "compare.png"),
    )
    return 0


def _runs_in(path: Path) -> list[RunDirectory]:
    if found := sweeps.job_directories(path):
        return found
    raise InputError(f"{path} is neither a run directory nor a folder of runs: no config.yaml was found.")


def _keys(directory: RunDirectory) -> dict[str, Any]:
    keys = _dotted(directory.read_config()) if directory.config_file.exists() else ()
    return {key.removesuffix("._target_"): value for key, value in keys if key != "run_dir"}


def _dotted(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Without the declarations, for which the runs' own classes would have to be imported."""
    for key, value in values.items():
        is_section = isinstance(value, dict) and value
        yield from _dotted(value, f"{prefix}{key}.") if is_section else [(f"{prefix}{key}", value)]


def _differing_keys(configs: list[dict[str, Any]]) -> list[str]:
    """Leaves out what only follows from the choice of a part, such as each optimizer's defaults."""
    keys = dict.fromkeys(key for config in configs for key in config)
    differing = [key for key in keys if any(config.get(key) != configs[0].get(key) for config in configs)]

    def follows_from_part(key: str) -> bool:
        part = key.split(".")[0]
        pairs = {(str(config.get(part)), str(config.get(key))) for config in configs}
        return key != part and part in differing and len(pairs) == len({name for name, _ in pairs})

    return [key for key in differing if not follows_from_part(key)]


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    text = "-" if value is None else str(value)
    text = text.rpartition(".")[2] if text.startswith("runner.") else text
    return text if text.isprintable() else repr(text)


def _plot(runs: dict[str, RunDirectory], scores: list[str], path: Path) -> None:
    from runner.report.plots import learning_curves

    figure = learning_curves({label: read_rows(run.metrics_file) for label, run in runs.items()}, scores)
    try:
        figure.savefig(path.expanduser(), dpi=110)
    except (OSError, ValueError) as error:
        raise InputError(f"plot={path} cannot be written ({error}). Choose another.") from error
    print(f"Curves: {path}")

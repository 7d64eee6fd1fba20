"""Compares runs: a table of the keys that differ, with each run's metrics and speed, and their curves."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from runner.base.errors import InputError
from runner.store.stored_run import StoredRun, runs_in

_MOST_METRICS = 4
_KEYS_IN_LEGEND = 2


class Comparison:
    """The runs at or below some folders, side by side. Each is named by its path from their common folder."""

    def __init__(self, folders: Sequence[Path]) -> None:
        runs = [run for folder in folders for run in _at_least_one_run(folder)]
        root = Path(os.path.commonpath([run.path.parent for run in runs]))
        self._runs = {str(run.path.relative_to(root)): run for run in runs}
        self._summaries = {name: run.summary for name, run in self._runs.items()}
        self._configs = {name: _flat_config(run) for name, run in self._runs.items()}
        self._keys = _differing_keys([config for config in self._configs.values() if config])
        self._objectives = self._names_under("objective_scores")

    def _names_under(self, entry: str) -> list[str]:
        """Returns each metric name that this entry of any summary has, once."""
        return list(dict.fromkeys(name for each in self._summaries.values() for name in each.get(entry, ())))

    def table(self) -> str:
        """Returns aligned text, with a line for each run. The objectives come first among the metrics."""
        metrics = list(dict.fromkeys(self._objectives + self._names_under("val")))
        metrics = metrics[: max(_MOST_METRICS, len(self._objectives))]
        rows = [["run", *self._keys, "status", "step", *metrics, "s/step"]]
        for name, summary in self._summaries.items():
            values = [name, *(self._configs[name].get(key) for key in self._keys)]
            values += [summary.get("status", "planned"), summary.get("step", 0)]
            # A run with early stopping stands for its best model.
            scores = summary.get("best_val") or summary.get("val", {})
            values += [scores.get(metric) for metric in metrics]
            rows.append([_cell(value) for value in (*values, summary.get("seconds_per_step"))])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    def plot(self, path: Path) -> None:
        """Draws the learning curves of all runs into the picture file `path`."""
        from runner.report.plots import learning_curves

        curves = {self._label(name): run.rows for name, run in self._runs.items()}
        figure = learning_curves(curves, self._objectives)
        try:
            figure.savefig(path.expanduser(), dpi=110)
        except (OSError, ValueError) as error:
            raise InputError(f"plot={path} cannot be written ({error}). Choose another.") from error

    def _label(self, name: str) -> str:
        config, keys = self._configs[name], self._keys[:_KEYS_IN_LEGEND]
        return "  ".join(
            [_cell(name), *(f"{key.rpartition('.')[2]}={_cell(config.get(key))}" for key in keys)]
        )


def _at_least_one_run(folder: Path) -> list[StoredRun]:
    if runs := runs_in(folder):
        return runs
    raise InputError(f"{folder} is neither a run directory nor a folder of runs: no config.yaml was found.")


def _flat_config(run: StoredRun) -> dict[str, Any]:
    """Returns a run's config by dotted key, with each `_target_` under the name of its section."""
    if not run.config_file.exists():
        return {}
    return {key.removesuffix("._target_"): value for key, value in _dotted(run.config) if key != "run_dir"}


def _dotted(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each value with its dotted key. Unlike `config.recipes.flatten`, it imports no `_target_`."""
    for key, value in values.items():
        if isinstance(value, dict) and value:
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _differing_keys(configs: list[dict[str, Any]]) -> list[str]:
    """Returns the keys whose values differ, except those that follow from the choice of a `_target_`."""
    keys = dict.fromkeys(key for config in configs for key in config)
    differing = [key for key in keys if any(config.get(key) != configs[0].get(key) for config in configs)]

    def follows_from_target(key: str) -> bool:
        section = key.split(".")[0]
        pairs = {(str(config.get(section)), str(config.get(key))) for config in configs}
        has_one_value_per_target = len(pairs) == len({target for target, _ in pairs})
        return key != section and section in differing and has_one_value_per_target

    return [key for key in differing if not follows_from_target(key)]


def _cell(value: Any) -> str:
    """Formats a value for the table. A built-in `_target_` is shortened to its class name."""
    if isinstance(value, float):
        return f"{value:.4g}"
    text = "-" if value is None else str(value)
    if text.startswith("runner."):
        text = text.rpartition(".")[2]
    return text if text.isprintable() else repr(text)

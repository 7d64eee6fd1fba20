"""Writes the learning curve in the format of DeePMD-kit's lcurve.out."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from runner.domains.atomistic.training.losses.terms import Term

Record = Mapping[str, Any]

REMARK = "# _trn is the mean since the previous row, _val covers the validated frames; nan means no labels."


def monitor_name(term: Term, kind: str) -> str:
    """Returns the name of the loss term of weight zero that follows a metric through training."""
    return f"{'mse' if kind == 'rmse' else 'mae'}_{term.metric}"


def format_lcurve(records: Sequence[Record], terms: Sequence[Term], kind: str) -> list[str]:
    """Returns two lines of header, and one for each validation or, without any, for each training entry."""
    validated = {record["step"]: record for record in records if record["split"] == "val"}
    trained = {record["step"]: record for record in records if record["split"] == "train"}
    metrics = sorted([("rmse", ""), *((f"{kind}_{term.metric}", monitor_name(term, kind)) for term in terms)])
    splits = ("val", "trn") if validated else ("trn",)
    columns = [f"{metric}_{split}" for metric, _ in metrics for split in splits]
    lines = ["#  step " + " ".join(f"{column:>12}" for column in columns) + "       lr", REMARK]

    interval: list[Record] = []
    for step in sorted(trained.keys() | validated.keys()):
        if step in trained:
            interval.append(trained[step])
        if validated and step not in validated:
            continue
        latest = interval[-1] if interval else {}
        values = []
        for metric, monitor in metrics:
            if validation := validated.get(step):
                values.append(
                    _number(validation, metric) if monitor else _total(validation, terms, latest) ** 0.5
                )
            mean = _mean(interval, f"loss/{monitor}" if monitor else "loss")
            values.append(mean if metric.startswith("mae") else mean**0.5)
        numbers = " ".join(f"{value:12.2e}" for value in values)
        lines.append(f"{step:7d} {numbers} {_number(latest, 'lr'):8.1e}")
        interval = []
    return [f"{line}\n" for line in lines]


class LearningCurve:
    """The file lcurve.out. A process first writes it whole, which drops what a killed one had added."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._num_written = 0
        self._has_validated = False

    def write(self, records: Sequence[Record], terms: Sequence[Term], kind: str) -> None:
        """Appends the lines for the new log entries. `kind` is rmse or mae."""
        has_validated = any(record["split"] == "val" for record in records[self._num_written :])
        start = self._num_written if has_validated == self._has_validated and self._path.exists() else 0
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("a" if start else "w", encoding="utf-8") as file:
            file.writelines(format_lcurve(records[start:], terms, kind)[2 if start else 0 :])
        self._num_written, self._has_validated = len(records), has_validated


def _number(record: Record, key: str) -> float:
    return math.nan if record.get(key) is None else float(record[key])


def _mean(records: Sequence[Record], key: str) -> float:
    values = [_number(record, key) for record in records if record.get(key) is not None]
    return sum(values) / len(values) if values else math.nan


def _total(validation: Record, terms: Sequence[Term], latest: Record) -> float:
    """Returns the validation loss under the prefactors of the latest update."""
    lr_ratio = _number(latest, "lr_ratio")
    return sum(term.weight(lr_ratio) * (validation.get(f"loss/{term.name}") or 0.0) for term in terms)

"""Reports on the data that a run would see, and warns a new run of likely mistakes in its data."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils._pytree import keystr, tree_leaves_with_path

from runner.base.errors import InputError, RunError
from runner.contracts import Quantity, Source
from runner.data.dataset_source import DatasetSource, sample_bytes
from runner.data.loader import fixed_subset
from runner.data.overview import QuantitySummary, survey
from runner.data.seeding import read_seeded
from runner.data.task_data import Split, TaskData, sources_by_name
from runner.jobs.context import Context
from runner.jobs.overlap import find_overlap
from runner.jobs.probing import few_ids
from runner.jobs.workload import build_workload

log = logging.getLogger(__name__)

_TOKENS_INSPECTED = 1 << 24
_TOKENS_BEFORE_TRAINING = 1 << 16
_MOST_SAMPLES = 50_000
_SAMPLES_READ_TWICE = 8
_MOST_WARNINGS = 5
_MOST_OUTLIERS = 3


def _ids(split: Split, tokens: int, samples: int | None = None) -> Sequence[int]:
    """Returns the ids of a fixed subset of `samples` samples, or else of about `tokens` tokens."""
    most = samples or int(np.clip(tokens // max(split.mean_size, 1), 2, _MOST_SAMPLES))
    return fixed_subset(len(split.sizes), most) or range(len(split.sizes))


def warn_of_doubtful_data(task_data: Iterable[TaskData]) -> None:
    """Reads a few samples of each split, and warns of likely mistakes and of the worst outliers."""
    for data in task_data:
        for name, split in data.splits.items():
            source, ids = split.source, _ids(split, _TOKENS_BEFORE_TRAINING)
            with suppress(InputError):  # The run itself reports a sample that cannot be read.
                summaries = survey(source, ids, source.quantities)
                worst = [each.describe_outlier(*each.outliers[0]) for each in summaries if each.outliers]
                for line in [*source.doubts(ids), *worst][:_MOST_WARNINGS]:
                    log.warning("data.%s: %s", data.with_prefix(name), line)


def refuse_unrepeatable_data(task_data: Iterable[TaskData]) -> None:
    """Reads a few samples of each custom source twice, in different orders, and refuses any that differ."""
    for name, source in sources_by_name(task_data).items():
        if isinstance(source, DatasetSource):
            is_tested = source.seed_generators
        else:
            is_tested = not type(source).__module__.startswith("runner.")
        if is_tested and (index := _unrepeatable_sample(source)) is not None:
            raise InputError(
                f"data.{name}: sample {index} differs between two reads, so the run could neither be resumed "
                "nor repeated. Draw random numbers from a generator that the dataset holds, or from the "
                "global ones (a Source must then set uses_global_rng), and make no new generator in each "
                "read. data.seed_generators=false accepts such a dataset."
            )


def _unrepeatable_sample(source: Source) -> int | None:
    def read(ids: list[int]) -> dict[int, bytes]:
        return {index: sample_bytes(read_seeded(source, [index], [index])[0]) for index in ids}

    ids = few_ids(source, _SAMPLES_READ_TWICE)
    with suppress(OSError, RunError):  # The run itself reports a sample that cannot be read.
        first, second = read(ids), read(ids[::-1])
        return next((index for index in ids if first[index] != second[index]), None)
    return None


def inspect(context: Context, samples: int | None, output: str) -> str:
    """Returns a report on each split of the data, and draws histograms into the picture `output`."""
    from runner.report.plots import histograms

    lines = []
    values = defaultdict[str, dict[str, np.ndarray]](dict)
    task_data = build_workload(context).task_data.values()
    context.world.no_timeout.on_main(lambda: find_overlap(task_data))
    for data in task_data:
        for name, split in data.splits.items():
            source, ids = split.source, _ids(split, _TOKENS_INSPECTED, samples)
            summaries = survey(source, ids, source.quantities) or survey(
                source, ids, partial(_leaves, source)
            )
            part = f", of which {len(ids)} are read" if len(ids) < len(source) else ""
            lines += [f"{data.with_prefix(name)}: {source.describe()}{part}", *_table(summaries, len(ids))]
            for summary in summaries:
                outliers = summary.outliers[:_MOST_OUTLIERS]
                lines += [f"  Outlier: {summary.describe_outlier(*outlier)}" for outlier in outliers]
                if len(summary.values):
                    title = data.with_prefix(summary.quantity.name)
                    if summary.quantity.unit:
                        title += f" ({summary.quantity.unit})"
                    # A summary keeps only some of the values, which may not include the outliers.
                    left_out = np.setdiff1d([value for value, _ in outliers], summary.values)
                    values[title][name] = np.r_[summary.values, left_out]
            lines += [f"  {_printable(line)}" for line in source.show(0).splitlines()]
            lines += [*(f"  Doubt: {doubt}" for doubt in source.doubts(ids)), ""]
    if values and context.world.is_main:
        Path(output).parent.mkdir(parents=True, exist_ok=True)
        histograms(values).savefig(output, dpi=100)
        lines.append(output)
    return "\n".join(lines)


def _printable(text: str) -> str:
    """Spells out the control characters in a user's data, which a terminal would obey."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def _leaves(source: Source, ids: list[int]) -> list[Quantity]:
    """Returns each array of these samples as a quantity, for a source that does not describe itself."""
    found = defaultdict[str, dict[int, Any]](dict)
    for index, sample in zip(ids, read_seeded(source, ids, ids), strict=True):
        for path, leaf in tree_leaves_with_path(sample):
            if isinstance(leaf, Tensor):
                leaf = (leaf.abs() if leaf.is_complex() else leaf).detach().cpu().double().numpy()
            is_array = isinstance(leaf, np.ndarray | np.generic | int | float)
            if is_array and np.asarray(leaf).dtype.kind in "biuf":
                found[f"sample{keystr(path)}"][index] = np.asarray(leaf, np.float64)
    return [Quantity(name=name, values=values) for name, values in found.items()]


def _table(columns: Sequence[QuantitySummary], num_samples: int) -> list[str]:
    """Returns the lines of a table of the numeric quantities, and a line for each categorical one."""
    rows = [["quantity", "from", "unit", "samples", "missing", "min", "median", "max"]]
    counted = []
    for column in columns:
        if column.categories:
            counts = (f"{name} {n} ({_share(n, column.num_values)})" for name, n in column.categories.items())
            counted.append(f"  {column.quantity.name}: {', '.join(counts)}")
            continue
        ends = [value for value, _ in column.extremes]
        figures = [min(ends), np.median(column.values), max(ends)] if ends else []
        shares = _share(column.num_samples, num_samples), _share(column.num_missing, column.num_values)
        names = column.quantity.name, ", ".join(column.stored_as), column.quantity.unit
        rows.append([*names, *shares, *([f"{figure:.5g}" for figure in figures] or [""] * 3)])
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    return [*(f"  {'  '.join(map(str.ljust, row, widths))}".rstrip() for row in rows), *counted]


def _share(part: int, whole: int) -> str:
    """Formats a percentage, so that only all is 100% and only none is 0%."""
    percent = 100 * part / max(whole, 1)
    return f"{min(percent, 99.9 if part < whole else 100):.3g}%"

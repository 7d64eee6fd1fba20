"""Answers a task's requests for statistics: from the cache, or measured by all ranks."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from runner.base.errors import InputError
from runner.base.fingerprint import fingerprint
from runner.base.signals import stopped_by
from runner.contracts import Arrays, Source, Statistic
from runner.data.statistics import as_arrays, as_tensors, measure_all, refuse_non_finite
from runner.data.task_data import TaskData, sources_by_name
from runner.data.watch import DataWatch
from runner.jobs.context import Context
from runner.store.statistics_cache import Entry, StatisticsFile

log = logging.getLogger(__name__)


class CachedStatistics:
    """Implements the function `Statistics` for tasks. With `may_write`, it adds new results to the cache."""

    def __init__(self, context: Context, watch: DataWatch, may_write: bool) -> None:
        self._context, self._options, self._may_write = context, context.settings.stats, may_write
        self._watch = watch
        self._file = StatisticsFile(Path(self._options.file or context.directory.stats_file))
        self._fingerprints: dict[int, tuple[Source, str]] = {}

    def fingerprint(self, source: Source) -> str:
        """Returns a source's fingerprint, which is computed only once. Only rank 0 calls it."""
        if id(source) not in self._fingerprints:
            self._fingerprints[id(source)] = source, source.fingerprint()
        return self._fingerprints[id(source)][1]

    def fingerprints(self, task_data: Iterable[TaskData]) -> dict[str, str]:
        """Returns the fingerprint of every split of these data sets, by name. Only rank 0 calls it."""
        return {name: self.fingerprint(source) for name, source in sources_by_name(task_data).items()}

    def __call__(self, statistics: Sequence[Statistic]) -> list[Arrays]:
        """Returns the values of these statistics on every rank. All ranks must call it."""
        channel = self._context.world.no_timeout
        results: dict[int, Arrays] = {}

        def look_up() -> list[int]:
            found = self._file.read([self._entry(statistic) for statistic in statistics])
            results.update({index: arrays for index, arrays in enumerate(found) if arrays is not None})
            missing = [index for index in range(len(statistics)) if index not in results]
            self._announce([statistics[index].name for index in missing])
            return missing

        def keep() -> list[dict[str, torch.Tensor]]:
            for statistic, arrays in zip(wanted, measured, strict=True):
                refuse_non_finite(statistic, arrays)
            if wanted and self._may_write:
                self._watch.refuse_changes()
                self._file.add([self._entry(statistic) for statistic in wanted], measured)
            results.update(zip(missing, measured, strict=True))
            return [as_tensors(results[index]) for index in range(len(statistics))]

        missing = channel.on_main(look_up)
        wanted = [statistics[index] for index in missing]
        measured = measure_all(wanted, self._stop_if_signalled, channel)
        return [as_arrays(tensors) for tensors in channel.on_main(keep)]

    def _announce(self, missing: Sequence[str]) -> None:
        """Logs which statistics will be measured, or refuses to measure any under `stats.mode=read`."""
        names, path = ", ".join(missing), self._file.path
        if missing and self._options.mode == "read" and self._may_write:
            lack = "has no sound entry for this data and these settings" if path.exists() else "is absent"
            raise InputError(f"stats.mode=read, but {path} {lack}. Missing: {names}. Use stats.mode=update.")
        if missing:
            log.info("Measuring statistics: %s", names)

    def _entry(self, statistic: Statistic) -> Entry:
        samples = "all" if statistic.ids is None else fingerprint([int(index) for index in statistic.ids])
        key = {
            "data": self.fingerprint(statistic.source),
            "samples": samples,
            "settings": dict(statistic.settings),
        }
        return Entry(statistic.name, key)

    def _stop_if_signalled(self) -> None:
        if number := self._context.signals.received:
            raise stopped_by(number, "Training had not begun.")

"""Answers a task's requests for statistics: rank 0 looks in the cache or measures, and tells the others."""

import logging
from collections.abc import Sequence
from pathlib import Path

import torch

from runner.base.errors import InputError
from runner.base.fingerprint import fingerprint
from runner.base.signals import stopped_by
from runner.contracts import Arrays, Source, Statistic
from runner.data.statistics import measure_all
from runner.jobs.context import Context
from runner.store.statistics_cache import Entry, StatisticsFile

log = logging.getLogger(__name__)


class CachedStatistics:
    def __init__(self, context: Context, may_write: bool) -> None:
        self._context, self._options, self._may_write = context, context.settings.stats, may_write
        self._file = StatisticsFile(Path(self._options.file or context.directory.stats_file))
        self._fingerprints: dict[int, tuple[Source, str]] = {}

    def fingerprint(self, source: Source) -> str:
        """On rank 0."""
        if id(source) not in self._fingerprints:
            self._fingerprints[id(source)] = source, source.fingerprint()
        return self._fingerprints[id(source)][1]

    def __call__(self, statistics: Sequence[Statistic]) -> list[Arrays]:
        def as_tensors() -> list[dict[str, torch.Tensor]]:
            return [
                {name: torch.from_numpy(a) for name, a in arrays.items()} for arrays in self._get(statistics)
            ]

        results = self._context.world.untimed.on_main(as_tensors)
        return [{name: tensor.numpy() for name, tensor in tensors.items()} for tensors in results]

    def _get(self, statistics: Sequence[Statistic]) -> list[Arrays]:
        entries = [self._entry(statistic) for statistic in statistics]
        results = self._file.read(entries)
        if missing := [index for index, result in enumerate(results) if result is None]:
            names = ", ".join(entries[index].name for index in missing)
            if self._options.mode == "read" and self._may_write:
                lack = (
                    "has no sound entry for this data and these settings"
                    if self._file.path.exists()
                    else "is absent"
                )
                raise InputError(
                    f"stats.mode=read, but {self._file.path} {lack}. Missing: {names}. Use stats.mode=update."
                )
            log.info("Measuring statistics: %s", names)
            measured = measure_all([statistics[index] for index in missing], self._stop_if_signalled)
            if self._may_write:
                self._file.add([entries[index] for index in missing], measured)
            for index, arrays in zip(missing, measured, strict=True):
                results[index] = arrays
        return [result for result in results if result is not None]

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

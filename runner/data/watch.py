"""Notices data files that change under a job."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice

from runner.base.errors import InputError
from runner.base.heartbeat import beat
from runner.base.stamps import Stamp, stamp
from runner.contracts import Source
from runner.parallel.world import World

_MOST_IN_A_FOLDER = 100_000
_TIME_SHARE = 0.005


class DataWatch:
    """The ranks of a node share the looking. Nothing is saved or scored without a look after the reading."""

    def __init__(self, sources: Iterable[Source], world: World) -> None:
        self._world, self._next_look = world, 0.0
        paths = dict.fromkeys(str(path) for source in sources for path in source.files())
        self._stamps = {file: stamp(file) for path in paths for file in _within(path)}
        self._own = list(self._stamps.items())[world.rank % world.num_local_ranks :: world.num_local_ranks]

    def poll(self) -> InputError | None:
        """Looks only if that keeps to a small share of the time."""
        if (started := time.perf_counter()) < self._next_look:
            return None
        change = _first_change(self._own)
        self._next_look = started + (time.perf_counter() - started) / _TIME_SHARE
        return change

    def verify(self) -> None:
        """Collective."""
        if self._stamps:
            with self._world.host.failing_together():
                if change := _first_change(self._own):
                    raise change

    def refuse_changes(self) -> None:
        """On one rank."""
        if change := _first_change(self._stamps.items()):
            raise change

    @contextmanager
    def blaming_changed_files(self) -> Iterator[None]:
        """A changed file can cause any failure, so it is told in that one's place."""
        try:
            yield
        except Exception as error:
            if getattr(error, "exit_status", 1) < 128 and (change := _first_change(self._stamps.items())):
                change.on_all_ranks = getattr(error, "on_all_ranks", False)
                raise change from error
            raise


def _within(path: str) -> Iterable[str]:
    """A file, or those of a folder such as a Zarr store."""
    walked = (f"{folder}/{name}" for folder, _, names in os.walk(path) for name in sorted(names))
    return sorted(islice(walked, _MOST_IN_A_FOLDER)) if os.path.isdir(path) else [path]  # noqa: PTH112


def _first_change(stamps: Iterable[tuple[str, Stamp | None]]) -> InputError | None:
    for file, before in stamps:
        if (now := stamp(file)) != before:
            return InputError(
                f"{file} was {'changed' if now else 'removed'} during the run. Nothing that was learnt since "
                "is saved. Restore the file, unless it was only touched, then resume."
            )
    beat()
    return None

"""Detects data files that are changed or removed while a job reads them."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice

from runner.base.errors import InputError, RunError
from runner.base.heartbeat import beat
from runner.base.stamps import Stamp, stamp
from runner.contracts import Source
from runner.parallel.world import World

_MAX_FILES_IN_A_FOLDER = 100_000
_MAX_TIME_FRACTION = 0.005


class DataWatch:
    """Compares the size and the time stamps of each data file with those that it had when the job started.

    The ranks of a node divide the files among them. Nothing is saved and no metric is reported unless the
    files have been checked after the data was read.
    """

    def __init__(self, sources: Iterable[Source], world: World) -> None:
        self._world = world
        self._next_poll = 0.0
        paths = dict.fromkeys(str(path) for source in sources for path in source.files())
        self._stamps = {file: stamp(file) for path in paths for file in _files_at(path)}
        stride = world.num_local_ranks
        self._local_stamps = list(self._stamps.items())[world.rank % stride :: stride]

    def poll(self) -> InputError | None:
        """Checks this rank's files, and returns an error for the first one that has changed.

        It may be called at every step: it skips checks so that they take at most 0.5% of the time.
        """
        started = time.perf_counter()
        if started < self._next_poll:
            return None
        change = _first_change(self._local_stamps)
        self._next_poll = started + (time.perf_counter() - started) / _MAX_TIME_FRACTION
        return change

    def verify(self) -> None:
        """Checks all files, and raises an `InputError` if one has changed. All ranks must call it."""
        if self._stamps:
            with self._world.host.failing_together():
                if change := _first_change(self._local_stamps):
                    raise change

    def refuse_changes(self) -> None:
        """Checks all files on this rank alone, and raises an `InputError` if one has changed."""
        if change := _first_change(self._stamps.items()):
            raise change

    @contextmanager
    def blaming_changed_files(self) -> Iterator[None]:
        """Reports a changed file in place of an error from the `with` block, which it has probably caused."""
        try:
            yield
        except Exception as error:
            if isinstance(error, RunError) and error.exit_status >= 128:  # A signal stopped the job.
                raise
            if change := _first_change(self._stamps.items()):
                change.on_all_ranks = isinstance(error, RunError) and error.on_all_ranks
                raise change from error
            raise


def _files_at(path: str) -> list[str]:
    """Returns the file `path`, or the files under it if it is a folder such as a Zarr store."""
    if not os.path.isdir(path):  # noqa: PTH112
        return [path]
    files = (f"{folder}/{name}" for folder, _, names in os.walk(path) for name in sorted(names))
    return sorted(islice(files, _MAX_FILES_IN_A_FOLDER))


def _first_change(stamps: Iterable[tuple[str, Stamp | None]]) -> InputError | None:
    """Returns an error for the first file that no longer has its recorded stamp, or None."""
    for file, before in stamps:
        if (now := stamp(file)) != before:
            return InputError(
                f"{file} was {'changed' if now else 'removed'} during the run. Nothing that was learnt since "
                "is saved. Restore the file, unless it was only touched, then resume."
            )
    beat()
    return None

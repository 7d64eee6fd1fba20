"""Detects data files that are changed or removed while a job reads them, and a run directory that is lost."""

import functools
import os
import time
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import accumulate, chain, islice
from pathlib import Path

from runner.base.errors import InputError, RunError
from runner.base.fingerprint import file_checksum
from runner.base.followed import lost_folder
from runner.base.heartbeat import beat
from runner.base.stamps import Stamp, cached_for_files, stamp
from runner.contracts import Source
from runner.parallel.world import World

_MAX_FILES_IN_A_FOLDER = 100_000
_MAX_TIME_FRACTION = 0.005
_MAX_CHECKSUM_BYTES = 16 << 30
"""How much data a first start reads whole. Later starts find the checksums in the index."""
_READING_THREADS = 4


class DataWatch:
    """Compares the size and the time stamps of each data file with those that it had when the job started.

    If only the time stamps differ, as after `touch` or `chmod`, the file's checksum decides. That covers the
    whole file, whereas a source's fingerprint may cover only a part.

    The ranks of a node divide the files among them. Nothing is saved and no metric is reported unless the
    files have been checked after the data was read.
    """

    def __init__(self, sources: Iterable[Source], world: World) -> None:
        self._world = world
        self._next_poll = 0.0
        files_at = functools.cache(_files_at)  # The splits may have a large store in common.
        self._files_by_source = [
            [file for path in source.files() for file in files_at(str(path))] for source in sources
        ]
        self._stamps = {file: stamp(file) for file in dict.fromkeys(chain(*self._files_by_source))}
        self._checksums: dict[str, str] = {}
        stride = world.num_local_ranks
        self._local_files = list(self._stamps)[world.rank % stride :: stride]

    def take_checksums(self) -> None:
        """Reads the files, so that a touch can later be told from a change. All ranks must call it."""
        self._checksums = self._world.no_timeout.on_main(self._checksums_within_budget)

    def _checksums_within_budget(self) -> dict[str, str]:
        """Returns the checksums of the smallest files that together have `_MAX_CHECKSUM_BYTES`."""
        sizes = {file: found[0] for file, found in self._stamps.items() if found}
        by_size = sorted(sizes, key=sizes.__getitem__)
        count = bisect_right(list(accumulate(sizes[file] for file in by_size)), _MAX_CHECKSUM_BYTES)
        chosen = set(by_size[:count])
        checksums: dict[str, str | None] = {}
        for of_source in self._files_by_source:
            files = [file for file in of_source if file in chosen and file not in checksums]
            found = cached_for_files("checksums", files, functools.partial(_checksums_of, files))
            checksums.update(zip(files, found, strict=True))
        # A file that has changed since it was stamped would vouch for content that the source never saw.
        return {file: each for file, each in checksums.items() if each and stamp(file) == self._stamps[file]}

    def poll(self) -> InputError | None:
        """Checks this rank's files, and returns an error for the first one that has changed.

        It also returns one if the run directory is gone, since nothing more could be saved.

        It may be called at every step: it skips checks so that they take at most 0.5% of the time.
        """
        started = time.perf_counter()
        if started < self._next_poll:
            return None
        restamped, lost = self._restamped(self._local_files), lost_folder()
        self._next_poll = started + (time.perf_counter() - started) / _MAX_TIME_FRACTION
        return lost or self._first_change(restamped)

    def verify(self) -> None:
        """Checks all files, and raises an `InputError` if one has changed. All ranks must call it."""
        with self._world.host.failing_together():
            if change := lost_folder() or self._first_change(self._restamped(self._local_files)):
                raise change

    def refuse_changes(self) -> None:
        """Checks all files on this rank alone, and raises an `InputError` if one has changed."""
        if change := self._first_change(self._restamped(self._stamps)):
            raise change

    @contextmanager
    def blaming_changed_files(self) -> Iterator[None]:
        """Reports a changed file in place of an error from the `with` block, which it has probably caused."""
        try:
            yield
        except Exception as error:
            if isinstance(error, RunError) and error.exit_status >= 128:  # A signal stopped the job.
                raise
            if change := self._first_change(self._restamped(self._stamps)):
                change.on_all_ranks = isinstance(error, RunError) and error.on_all_ranks
                raise change from error
            raise

    def _restamped(self, files: Iterable[str]) -> dict[str, Stamp | None]:
        """Returns the present stamp of each file that no longer has its recorded one."""
        found = {file: now for file in files if (now := stamp(file)) != self._stamps[file]}
        beat()
        return found

    def _first_change(self, restamped: Mapping[str, Stamp | None]) -> InputError | None:
        """Returns an error for the first file whose content may have changed. Any other was only touched."""
        for file, now in restamped.items():
            before = self._stamps[file]
            has_its_size = now is not None and before is not None and now[0] == before[0]
            if has_its_size and file not in self._checksums:
                return InputError(
                    f"{file} was changed or touched during the run. Its content cannot be compared, because "
                    f"only {_MAX_CHECKSUM_BYTES >> 30} GiB of the data have checksums. Nothing that was "
                    "learnt since is saved. Restore the file, unless it was only touched, then resume."
                )
            if not has_its_size or _checksum_of(file) != self._checksums[file]:
                return InputError(
                    f"{file} was {'changed' if now else 'removed'} during the run. Nothing that was learnt "
                    "since is saved. Restore the file, then resume."
                )
            # The stamp is from before the reading, so a change during it is found at the next check.
            self._stamps[file] = now
        return None


def _checksum_of(file: str) -> str | None:
    """Returns a file's checksum, or None if it cannot be read. Reading a pipe would empty it."""
    with suppress(OSError):
        return file_checksum(file) if Path(file).is_file() else None
    return None


def _checksums_of(files: list[str]) -> list[str | None]:
    with ThreadPoolExecutor(_READING_THREADS) as pool:
        return list(pool.map(_checksum_of, files))


def _files_at(path: str) -> list[str]:
    """Returns the file `path`, or the files under it if it is a folder such as a Zarr store."""
    if not os.path.isdir(path):  # noqa: PTH112
        return [path]
    files = (f"{folder}/{name}" for folder, _, names in os.walk(path) for name in sorted(names))
    return sorted(islice(files, _MAX_FILES_IN_A_FOLDER))

"""Shows the progress of a sweep whose jobs run in parallel, and whose own output goes to files."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Self

from tqdm import tqdm

from runner.store.stored_run import StoredRun


class SweepProgress:
    """Keeps one line of progress on a terminal. Elsewhere, it prints a line whenever a job ends.

    Unless it `is_shown`, it prints only what `tell` is given.
    """

    def __init__(self, folder: Path, num_jobs: int, is_shown: bool) -> None:
        self._folder, self._num_jobs, self._is_shown = folder, num_jobs, is_shown
        self._num_ended = 0
        layout = "{n}/{total} jobs [{elapsed}] {desc}"
        self._bar = tqdm(total=num_jobs, bar_format=layout, disable=None if is_shown else True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._bar.set_description_str("")
        self._bar.close()

    def name(self, job: StoredRun) -> str:
        """Returns a job's folder within the sweep."""
        return str(job.path.relative_to(self._folder))

    def show(self, running: Iterable[StoredRun]) -> None:
        """Shows the running jobs, each with the step of its last validation or checkpoint."""
        if not self._bar.disable:
            steps = (f"{self.name(job)}: step {job.summary.get('step', 0)}" for job in running)
            self._bar.set_description_str(", ".join(steps))

    def count(self, job: StoredRun, has_failed: bool) -> None:
        """Counts a job that has ended."""
        self._num_ended += 1
        self._bar.update()
        if self._is_shown and self._bar.disable:
            summary = job.summary
            outcome = "failed" if has_failed else f"{summary.get('status')} at step {summary.get('step')}"
            self.tell(f"{self._num_ended}/{self._num_jobs} jobs. Job {self.name(job)} has {outcome}.")

    def tell(self, text: str) -> None:
        """Prints a line above the line of progress."""
        with suppress(OSError):  # A terminal that has gone away must not end the sweep.
            tqdm.write(text)
            sys.stdout.flush()

    def tell_failure(self, job: StoredRun, reason: str) -> None:
        """Prints why a job has failed, to standard error."""
        with suppress(OSError):
            tqdm.write(f"Error in job {self.name(job)}: {reason}", sys.stderr)

"""Keeps a sweep's jobs out of a process whose GPU a sticky error has made unusable.

After a device-side assertion or an illegal memory access, every CUDA call fails until the process ends. The
process remembers such an error, and so does the job's folder, since the job would probably repeat it.
"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.base.errors import RunError, explain, is_sticky
from runner.config.check import resume_command
from runner.store.stored_run import StoredRun

if TYPE_CHECKING:
    from runner.parallel.cluster import Cluster

_FILE = "device_error.log"

culprit: StoredRun | None = None
"""The run that has made the GPU unusable for this process, if one has."""


def note_failure(job: Mapping[str, Any], error: Exception, cluster: "Cluster | None") -> None:
    """Finds out whether the `error` of a job in this process has left the GPU unusable, and records that.

    If all ranks have raised the error together, all must call it.
    """
    from runner.parallel.health import device_fails

    global culprit
    if job["name"] != "train":
        return
    run = StoredRun(job["config"]["run_dir"])
    is_in_step = not cluster or (isinstance(error, RunError) and error.on_all_ranks)
    is_lost = is_sticky(error) or (is_in_step and device_fails())
    if is_lost:
        with suppress(OSError):
            (run.path / _FILE).write_text(explain(error)[0] + "\n", encoding="utf-8")
    if any(cluster.channel.gather(is_lost)) if cluster and is_in_step else is_lost:
        culprit = run


def had_sticky_error(run: StoredRun) -> bool:
    """Tells whether the latest start of `run` has ended in a sticky error."""
    return (run.path / _FILE).exists()


def forget(run: StoredRun) -> None:
    """Removes the record of a sticky error from a run that is started again."""
    with suppress(OSError):
        (run.path / _FILE).unlink()


def why_not_repeated(run: StoredRun) -> str:
    """Returns the message for a job that is left out, because it would spoil the process of the others."""
    return (
        f"{run.path} is left out, because its last start left the GPU unusable for the whole process: see "
        f"its {_FILE}. Try it alone with: {resume_command(run.path)}"
    )


def sweep_must_stop(folder: Path) -> RunError:
    """Returns the error that ends the sweep in `folder`, whose next job cannot run in this process."""
    assert culprit is not None
    return RunError(
        f"The sweep has stopped, because {culprit.path} has made the GPU unusable for this process: see its "
        f"{_FILE}. The other jobs are unharmed. Continue with: {resume_command(folder)}"
    )

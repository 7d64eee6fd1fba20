"""Writes `provenance.json`: what ran, on which machine and data, and each start and stop."""

import importlib.metadata
import platform
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from runner.base.errors import InputError
from runner.store.files import write_json
from runner.store.run_directory import RunDirectory

_PACKAGES = ("runner", "torch", "numpy", "scipy", "h5py", "hydra-core", "ase", "vesin", "xarray")


def versions() -> dict[str, str]:
    """Returns the versions of Python and of the installed packages that results depend on."""
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def git_commit() -> str | None:
    """Returns the commit of the working directory, where a user's code lies, with `-dirty` after edits."""
    command = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=10).stdout.strip()
    return None


class Provenance:
    """Adds to a run's provenance. To read it, use `StoredRun.provenance`.

    The top level of `record` describes the first start. Under `events` it lists each start and stop, and
    under `amendments` the `resume.*` options that were used, each with the step at which it applies.
    """

    def __init__(self, directory: RunDirectory) -> None:
        self._path = directory.provenance_file
        self.record, self.damage = directory.read_provenance()

    def essentials(self) -> dict[str, Any]:
        """Returns the entries that a run cannot continue without. Each checkpoint holds a copy of them."""
        return {key: self.record[key] for key in ("amendments", "data", "working_directory", "processes")}

    def record_start(self, step: int, fingerprints: Mapping[str, str], layout: Mapping[str, Any]) -> None:
        """Records a start at `step`, with the data's fingerprints and the device, processes and threads."""
        context = {
            "versions": versions(),
            "git_commit": git_commit(),
            "command": sys.orig_argv,
            "working_directory": str(Path.cwd()),
            **layout,
        }
        self.record = {**context, "data": dict(fingerprints), **self.record}
        self._add(event="start", step=step, reason="resume" if self.record["events"] else "new", **context)

    def record_stop(self, step: int, reason: str) -> None:
        """Records that the run stopped at `step`, and why."""
        self._add(event="stop", step=step, reason=reason)

    def write(self) -> None:
        """Writes the record. A damaged file is kept beside it."""
        if self.damage and self._path.exists():
            self._path.replace(self._path.with_name(f"{self._path.name}.damaged"))
        self.damage = ""
        write_json(self._path, self.record)

    def _add(self, **event: Any) -> None:
        self.record["events"].append({"time": datetime.now().astimezone().isoformat("T", "seconds"), **event})
        self.write()


def record_failure(directory: RunDirectory, message: str) -> None:
    """Marks a run as failed. The caller must hold its lock.

    Errors in writing are ignored, since a full disk must not hide the failure that is being recorded.
    """
    with suppress(OSError, InputError):
        with directory.log_file.open("a", encoding="utf-8") as log:
            log.write(message + "\n")
        previous = directory.summary.get("status")
        if previous in (None, "running", "failed"):
            summary = directory.update_summary(status="failed", error=message)
            if previous == "running":
                Provenance(directory).record_stop(summary["step"], f"failed: {message.splitlines()[-1]}")

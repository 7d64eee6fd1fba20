"""`provenance.json`: what ran, on what, and each start and stop."""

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
from runner.store.files import read_json, write_json
from runner.store.run_directory import RunDirectory

_PACKAGES = ("runner", "torch", "numpy", "scipy", "h5py", "hydra-core", "ase", "vesin", "xarray")


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def git_commit() -> str | None:
    """Of the working directory, where a user's own code lies; it ends in `-dirty` if that was edited."""
    command = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=10).stdout.strip()
    return None


class Provenance:
    """The top level describes the first start. `amendments` are the `resume.*` options that were used."""

    def __init__(self, directory: RunDirectory) -> None:
        self._path = directory.provenance_file
        self.record: dict[str, Any] = {"amendments": [], "events": []}
        if self._path.exists():
            self.record = read_json(self._path)

    def refuse_other_data(self, fingerprints: Mapping[str, str]) -> None:
        before = self.record.get("data", fingerprints)
        if changed := [
            name for name in {**before, **fingerprints} if before.get(name) != fingerprints.get(name)
        ]:
            raise InputError(
                f"The data has changed since {self._path.parent} started: {', '.join(changed)}. "
                "Point the data keys at the original files, or use another run_dir."
            )

    def started(self, step: int, fingerprints: Mapping[str, str], layout: Mapping[str, Any]) -> None:
        context = {
            "versions": versions(),
            "git_commit": git_commit(),
            "command": sys.orig_argv,
            "working_directory": str(Path.cwd()),
            **layout,
        }
        self.record = {**context, "data": dict(fingerprints), **self.record}
        self._add(event="start", step=step, reason="resume" if self.record["events"] else "new", **context)

    def stopped(self, step: int, reason: str) -> None:
        self._add(event="stop", step=step, reason=reason)

    def write(self) -> None:
        write_json(self._path, self.record)

    def _add(self, **event: Any) -> None:
        self.record["events"].append({"time": datetime.now().astimezone().isoformat("T", "seconds"), **event})
        self.write()


def record_failure(directory: RunDirectory, message: str) -> None:
    """Marks a run as failed, for whoever holds its lock. A full disk must not hide the first error."""
    with suppress(OSError, InputError):
        with directory.log_file.open("a", encoding="utf-8") as log:
            log.write(message + "\n")
        previous = directory.read_summary().get("status")
        if previous in (None, "running", "failed"):
            summary = directory.update_summary(status="failed", error=message)
            if previous == "running":
                Provenance(directory).stopped(summary["step"], f"failed: {message.splitlines()[-1]}")

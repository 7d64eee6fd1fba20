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
from runner.store.files import DamagedFile, read_json, write_json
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
        self.damage = ""
        try:
            stored = read_json(self._path, "provenance")
            if not all(isinstance(stored.get(key), list) for key in self.record):
                raise DamagedFile(f"{self._path} is incomplete.")
            self.record = stored
        except DamagedFile as error:
            manifests = sorted(directory.checkpoints.glob("step_*/manifest.json"))
            self.damage = str(error) if manifests or self._path.exists() else ""
            for manifest in manifests:
                self.record |= _gist_in(manifest)

    def gist(self) -> dict[str, Any]:
        """What a run cannot go on without."""
        return {key: self.record[key] for key in ("amendments", "data", "working_directory", "processes")}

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
        if self.damage and self._path.exists():
            self._path.replace(self._path.with_name(f"{self._path.name}.damaged"))
        self.damage = ""
        write_json(self._path, self.record)

    def _add(self, **event: Any) -> None:
        self.record["events"].append({"time": datetime.now().astimezone().isoformat("T", "seconds"), **event})
        self.write()


def _gist_in(manifest: Path) -> dict[str, Any]:
    with suppress(DamagedFile, KeyError, TypeError):
        return read_json(manifest, "manifest")["content"]["provenance"]
    return {}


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

"""Reads a run directory. Imports no torch, so that commands such as `compare` start quickly."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from runner.base.errors import InputError
from runner.base.followed import present
from runner.base.paths import in_order
from runner.base.yaml_text import read_yaml_text
from runner.store.files import DamagedFile, read_json
from runner.store.upgrade import upgraded

SWEEP_FILE = "sweep.json"
_SAFE_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_OWN_FOLDERS = {"assets", "checkpoints", "code", "tensorboard", "wandb"}
"""The folders of a run that hold no other run, whatever their files are called."""


class _Entry:
    """An attribute of `StoredRun` that gives the path of one file or folder in the run."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, run: "StoredRun", owner: type) -> Path:
        return run.path / self._name


class StoredRun:
    """A read-only view of a run directory, which may be unfinished, live, or of an earlier format.

    Each property reads its file anew, and returns the content in today's format. Nothing in the directory
    depends on where it lies, so it can be moved or copied.
    """

    config_file = _Entry("config.yaml")
    summary_file = _Entry("summary.json")
    provenance_file = _Entry("provenance.json")
    metrics_file = _Entry("metrics.jsonl")
    model_file = _Entry("model.safetensors")
    average_file = _Entry("model_ema.safetensors")
    stats_file = _Entry("stats.h5")
    index_file = _Entry("index.json")
    log_file = _Entry("run.log")
    assets = _Entry("assets")
    checkpoints = _Entry("checkpoints")
    plots_folder = _Entry("plots")

    def __init__(self, path: Path | str) -> None:
        self._path = Path(path).expanduser().resolve()

    @property
    def path(self) -> Path:
        """Where the directory lies. In the job that trains in it, this follows a rename."""
        self._path = present(self._path)
        return self._path

    @property
    def sweep_folder(self) -> Path | None:
        """The folder of the sweep whose job this is, or None. A run inside another run is no job."""
        for folder in self.path.parents:
            if (folder / SWEEP_FILE).is_file():
                return folder
            if (folder / "provenance.json").is_file():
                break
        return None

    def best_file(self, kind: str, step: int) -> Path:
        """Returns the path of the best model that was saved at `step`. `kind` is `best` or `best_ema`."""
        return self.path / kind / f"step_{step:08d}.safetensors"

    @property
    def config(self) -> dict[str, Any]:
        """The resolved config with which the run began. Raises an `InputError` if there is none."""
        if not self.config_file.is_file():
            if (self.path / SWEEP_FILE).is_file():
                raise InputError(f"{self.path} is a sweep. Name one of its jobs, such as {self.path / '0'}.")
            raise InputError(f"{self.path} is not a run directory: it has no config.yaml.")
        try:
            config = yaml.load(read_yaml_text(self.config_file), _SAFE_LOADER)
            if not isinstance(config, dict) or "training" not in config:
                raise ValueError("it has no training section")
            return upgraded("config", config, self.config_file)
        except (yaml.YAMLError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError(f"{self.config_file} is not the saved config of a run: {error}.") from error

    @property
    def summary(self) -> dict[str, Any]:
        """The run's status and last metrics. It is empty before the first start, or if it is damaged."""
        with suppress(DamagedFile):
            return read_json(self.summary_file, "summary")
        return {}

    @property
    def is_finished(self) -> bool:
        return self.summary.get("status") == "finished"

    @property
    def provenance(self) -> dict[str, Any]:
        """What ran, on which machine and data, and each start and stop."""
        return self.read_provenance()[0]

    def read_provenance(self) -> tuple[dict[str, Any], str]:
        """Returns the provenance, and what is wrong with its file, or "" if nothing is.

        In place of a lost or damaged file, it returns the essential entries, which each checkpoint holds too.
        """
        record: dict[str, Any] = {"amendments": [], "events": []}
        try:
            stored = read_json(self.provenance_file, "provenance")
            if all(isinstance(stored.get(key), list) for key in record):
                return stored, ""
            damage = f"{self.provenance_file} is incomplete."
        except DamagedFile as error:
            damage = str(error)
        manifests = sorted(self.checkpoints.glob("step_*/manifest.json"))
        for manifest in manifests:
            with suppress(DamagedFile, KeyError, TypeError):
                record |= read_json(manifest, "manifest")["content"]["provenance"]
        has_run = bool(manifests) or self.provenance_file.exists()
        return record, damage if has_run else ""

    @property
    def rows(self) -> list[dict[str, Any]]:
        """The log entries of `metrics.jsonl`, without damaged lines or an unfinished last one."""
        if not self.metrics_file.exists():
            return []
        entries = []
        for line in self.metrics_file.read_bytes().split(b"\n")[:-1]:
            with suppress(ValueError):
                entry = json.loads(line)
                if isinstance(entry, dict) and {"step", "split"} <= entry.keys():
                    entries.append(entry)
        return entries


def starts_in(provenance: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns the record of each start of a run, oldest first."""
    return [event for event in provenance["events"] if event["event"] == "start"]


def runs_in(folder: Path) -> list[StoredRun]:
    """Returns every run at or below `folder`. A sweep's jobs come in the order of their numbers."""
    return [StoredRun(path) for path in run_folders(folder)]


def run_folders(folder: Path, follow_links: bool = False) -> list[Path]:
    """Returns each folder at or below `folder` that has a config or a summary, but no hidden one.

    A folder that several links lead to is returned once, under its own path if that lies in `folder`.
    """
    found, seen, starts = [], set(), [folder]
    for start in starts:
        for place, names, files in os.walk(start):
            if (real := os.path.realpath(place)) in seen:
                names.clear()
                continue
            seen.add(real)
            if is_run := "config.yaml" in files or "summary.json" in files:
                found.append(Path(place))
            has_started = is_run and "provenance.json" in files
            names[:] = sorted(n for n in names if n[0] != "." and not (has_started and n in _OWN_FOLDERS))
            if follow_links:
                # A link to a folder above would bring in all the neighbours of `folder`.
                links = (path for name in names if (path := Path(place, name)).is_symlink())
                starts += [link for link in links if not Path(real).is_relative_to(link.resolve())]
    return in_order(found)

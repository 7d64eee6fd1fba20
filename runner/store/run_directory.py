"""Writes a run directory's config and summary, and holds its lock. Imports no torch."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import yaml

from runner.base.drafts import remove_drafts
from runner.base.errors import InputError
from runner.base.followed import following
from runner.base.locks import Lock
from runner.base.secrets import masked_values
from runner.config.check import refuse_secrets_in_models
from runner.store.files import write_atomically, write_json
from runner.store.stored_run import StoredRun
from runner.store.upgrade import FORMAT

ORIGIN = "origin"
"""The folder in which a fork keeps what it has started from."""
_FIRST_SUMMARY = {
    "status": "running",
    "step": 0,
    "val": {},
    "seconds_per_step": None,
    "seconds_to_first_step": None,
}


class _DumperWithoutAliases(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def to_yaml(config: Mapping[str, Any]) -> str:
    """Returns a config as YAML text, in its own order and with every value but its secrets written out."""
    return yaml.dump(
        masked_values(dict(config)), Dumper=_DumperWithoutAliases, sort_keys=False, allow_unicode=True
    )


class RunDirectory(StoredRun):
    """A run directory as the job that trains in it sees it. Code that only reads uses `StoredRun`."""

    def write_config(self, config: Mapping[str, Any]) -> None:
        """Saves a checked config. It is written once, when the run is first started or planned."""
        refuse_secrets_in_models(config)
        write_atomically(self.config_file, to_yaml({"format": FORMAT, **config}).encode())

    def update_summary(self, **values: Any) -> dict[str, Any]:
        """Changes these entries of the summary, and returns the whole of it."""
        summary = _FIRST_SUMMARY | self.summary | values
        if summary["status"] != "failed":
            summary.pop("error", None)
        if summary["status"] != "finished":
            summary.pop("test", None)
            summary.pop("best_val", None)
            summary.pop("review", None)
        write_json(self.summary_file, summary)
        return self.summary

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other jobs out of the directory, and follows it if it is renamed."""
        lock = Lock(self.path / ".lock")
        try:
            # The workers of a run that was just killed take a moment to notice.
            is_taken = lock.acquire(timeout=2)
        except OSError as error:
            raise InputError(f"run_dir={self.path} cannot be written ({error}). Choose another.") from error
        if not is_taken:
            live = f"{self.path} is in use by a live run. Stop that, or use another run_dir."
            raise InputError(
                f"{self.path} may be in use by a live run. {lock.advice}" if lock.advice else live
            )
        try:
            for folder in (self.path, self.assets, *self.path.glob("best*/")):
                remove_drafts(folder)
            with following(self.path):
                yield
        finally:
            lock.release()

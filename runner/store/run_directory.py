"""The folder of one run: its config, summary and lock. Imports no torch."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from runner.base.errors import InputError
from runner.base.yaml_text import read_yaml_text
from runner.store.files import DamagedFile, read_json, write_atomically, write_json
from runner.store.upgrade import FORMAT, upgraded


class _PlainDumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def to_yaml(config: Mapping[str, Any]) -> str:
    return yaml.dump(dict(config), Dumper=_PlainDumper, sort_keys=False, allow_unicode=True)


class RunDirectory:
    """Nothing in it depends on where it lies, so it can be moved or copied."""

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path).expanduser().resolve()
        self.config_file = self.path / "config.yaml"
        self.summary_file = self.path / "summary.json"
        self.provenance_file = self.path / "provenance.json"
        self.metrics_file = self.path / "metrics.jsonl"
        self.model_file = self.path / "model.safetensors"
        self.average_file = self.path / "model_ema.safetensors"
        self.stats_file = self.path / "stats.h5"
        self.index_file = self.path / "index.json"
        self.assets = self.path / "assets"
        self.log_file = self.path / "run.log"
        self.checkpoints = self.path / "checkpoints"

    def best_file(self, kind: str, step: int) -> Path:
        """`kind` is `best` or `best_ema`."""
        return self.path / kind / f"step_{step:08d}.safetensors"

    def read_config(self) -> dict[str, Any]:
        """Returns the saved config, upgraded to today's format."""
        if not self.config_file.is_file():
            raise InputError(f"{self.path} is no run directory: it has no config.yaml.")
        try:
            config = yaml.safe_load(read_yaml_text(self.config_file))
            if not isinstance(config, dict) or "training" not in config:
                raise ValueError("it has no training section")
            return upgraded("config", config, self.config_file)
        except (yaml.YAMLError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError(f"{self.config_file} is not the saved config of a run: {error}.") from error

    def write_config(self, config: Mapping[str, Any]) -> None:
        write_atomically(self.config_file, to_yaml({"format": FORMAT, **config}).encode())

    def read_summary(self) -> dict[str, Any]:
        """Empty before the first start, or if it is damaged: a resume then writes it anew."""
        with suppress(DamagedFile):
            return read_json(self.summary_file, "summary")
        return {}

    def update_summary(self, **values: Any) -> dict[str, Any]:
        blank = {
            "status": "running",
            "step": 0,
            "val": {},
            "seconds_per_step": None,
            "seconds_to_first_step": None,
        }
        summary = blank | self.read_summary() | values
        if summary["status"] != "failed":
            summary.pop("error", None)
        if summary["status"] != "finished":
            summary.pop("test", None)
        write_json(self.summary_file, summary)
        return self.read_summary()

    @property
    def is_finished(self) -> bool:
        return self.read_summary().get("status") == "finished"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system releases the lock when its holder dies, so a dead run's is no obstacle."""
        from filelock import FileLock, Timeout

        lock = FileLock(self.path / ".lock")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            # The workers of a run that was just killed take a moment to notice.
            lock.acquire(timeout=2)
        except Timeout:
            raise InputError(
                f"{self.path} is in use by a live run. Stop that, or use another run_dir."
            ) from None
        except OSError as error:
            raise InputError(f"run_dir={self.path} cannot be written ({error}). Choose another.") from error
        try:
            yield
        finally:
            lock.release()

"""Keeps what a fork has started from in its folder `origin/`, so that the fork does not need its parent."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from runner.base.drafts import replacing
from runner.base.errors import InputError
from runner.store.checkpoints import list_checkpoints, listed_files, read_manifest, step_of
from runner.store.code_copy import CodeCopy
from runner.store.files import DamagedFile, write_atomically, write_durably, write_json
from runner.store.model_file import read_model
from runner.store.run_directory import ORIGIN, to_yaml
from runner.store.stored_run import StoredRun
from runner.store.upgrade import FORMAT

_CHUNK_BYTES = 16 << 20
_LOGS = ("metrics.jsonl", "samples.jsonl")


class Origin(StoredRun):
    """The parent as it was at the fork's step: its config, provenance, checkpoint, logs and best models.

    It has no `config.yaml` and no summary, so that no command takes it for a run.
    """

    @classmethod
    def of(cls, fork: StoredRun) -> "Origin":
        """Returns the origin of a fork. It does not exist if the run is no fork."""
        return cls(fork.path / ORIGIN)

    @property
    def config_file(self) -> Path:  # type: ignore[override]
        return self.path / "parent.yaml"

    def copy_history(self, fork: StoredRun, best_files: set[Path]) -> None:
        """Begins the fork's logs with the parent's, and gives it those best models that it still ranks."""
        for target in (*(fork.path / name for name in _LOGS), *best_files):
            if (source := self.path / target.relative_to(fork.path)).exists():
                with source.open("rb") as file:
                    write_atomically(target, _chunks(file))


@dataclass(frozen=True)
class OpenCheckpoint:
    """A parent's checkpoint whose files are open, so that they can be copied although rotation removes it."""

    parent: StoredRun
    folder: Path
    manifest: dict[str, Any]
    files: dict[Path, BinaryIO]

    @property
    def step(self) -> int:
        return step_of(self.folder)

    def write_origin(self, origin: Origin, config: dict[str, Any], with_code: bool) -> None:
        """Writes a fork's origin, whole or not at all. `config` is the parent's, with all defaults."""
        parent = self.parent
        with replacing(origin.path) as path:
            draft = Origin(path)
            self._copy_checkpoint(draft)
            draft.config_file.write_text(to_yaml({"format": FORMAT, **config}), "utf-8")
            provenance = {key: value for key, value in parent.provenance.items() if key != "code"}
            write_json(draft.provenance_file, provenance)
            state = self.manifest["content"]["state"]
            for name in _LOGS:
                with suppress(FileNotFoundError), (parent.path / name).open("rb") as file:
                    (draft.path / name).write_bytes(file.read(state["log_bytes"].get(name, 0)))
            for kind in ("best", "best_ema"):
                for entry in state["rankings"].get(kind, ()):
                    _copy_best(parent, draft, kind, int(entry["step"]))
            if with_code:
                shutil.copytree(parent.path / "code", draft.path / "code")
                write_json(draft.path / "code.json", CodeCopy(parent.path).index)

    def _copy_checkpoint(self, draft: Origin) -> None:
        expected = listed_files(self.folder, self.manifest)
        for path, file in self.files.items():
            target = draft.checkpoints / path.parent.name / path.name
            target.parent.mkdir(parents=True, exist_ok=True)
            checksum = write_durably(target, _chunks(file))
            if path in expected and checksum != expected[path]["sha256"]:
                raise _damaged(self.parent, f"{path} does not match its checksum.")


def _chunks(file: BinaryIO) -> Iterator[bytes]:
    return iter(partial(file.read, _CHUNK_BYTES), b"")


def _copy_best(parent: StoredRun, draft: Origin, kind: str, step: int) -> None:
    """Copies a best model. If a later one has displaced it, a checkpoint of its step may still have it."""
    sources = [(parent.best_file(kind, step), "last")]
    for folder in (*list_checkpoints(draft.checkpoints), *list_checkpoints(parent.checkpoints)):
        if step_of(folder) == step:
            sources.append((folder, "ema" if kind == "best_ema" else "last"))
    for path, weights in sources:
        with suppress(InputError):
            read_model(path, weights).write(draft.best_file(kind, step), in_run=True)
            return


@contextmanager
def opened_checkpoint(parent: StoredRun, step: int | None) -> Iterator[OpenCheckpoint]:
    """Opens the checkpoint of `step`, or the newest, of a run that may be live."""
    while True:
        folder = _choose(parent, step)
        with ExitStack() as stack:
            try:
                manifest = read_manifest(folder)
                paths = [*listed_files(folder, manifest), folder / "manifest.json"]
                files: dict[Path, BinaryIO] = {path: stack.enter_context(path.open("rb")) for path in paths}
            except (DamagedFile, OSError) as error:
                if not folder.exists() and not folder.is_symlink():  # It has just been rotated out.
                    continue
                raise _damaged(parent, str(error)) from error
            yield OpenCheckpoint(parent, folder, manifest, files)
            return


def _choose(parent: StoredRun, step: int | None) -> Path:
    folders = {step_of(folder): folder for folder in list_checkpoints(parent.checkpoints)}
    if not folders and parent.is_finished:
        raise InputError(
            f"{parent.path} has no checkpoint left, as after `clean all=true`, and a fork needs the "
            f"optimizer's state. Start a new run from its weights, with init_from={parent.path}."
        )
    if not folders:
        raise InputError(f"{parent.path} has no checkpoint yet. Let it train until it has saved one.")
    if step is not None and step not in folders:
        raise InputError(
            f"step={step}: {parent.path} has no checkpoint there. {_steps_of(parent)} Rotation and `clean` "
            "remove old checkpoints, except those of checkpoint.keep_every_steps=N."
        )
    return folders[max(folders) if step is None else step]


def _steps_of(parent: StoredRun) -> str:
    steps = ", ".join(str(step_of(folder)) for folder in list_checkpoints(parent.checkpoints))
    return f"Its checkpoints are at steps {steps}."


def _damaged(parent: StoredRun, damage: str) -> InputError:
    return InputError(f"The checkpoint is damaged: {damage} Give another step. {_steps_of(parent)}")
